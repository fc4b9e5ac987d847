"""Pipelines as YAML that reads like a hand-written file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml

Document = dict[str, Any]


class _PipelineDumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        # Other parsers take more than PyYAML does for a number or a boolean, such as 1e3 and y.
        is_ambiguous = text.lower() in ("y", "n") or (text[:1].isdigit() and text.replace(".", "").isalnum())
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else '"' * is_ambiguous or None)

    def one_line(self, items: tuple[Any, ...]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


class OneLine(dict[str, Any]):
    """A mapping that is written on one line, as a tuple is."""


_PipelineDumper.add_representer(str, _PipelineDumper.text)
_PipelineDumper.add_representer(tuple, _PipelineDumper.one_line)
_PipelineDumper.add_representer(
    OneLine, lambda dumper, pairs: dumper.represent_mapping("tag:yaml.org,2002:map", pairs, True)
)


def dump(document: Mapping[str, Any]) -> str:
    return "\n".join(
        yaml.dump({key: value}, Dumper=_PipelineDumper, sort_keys=False, width=2**20) for key, value in document.items()
    )


def non_empty(**keys: Any) -> Document:
    return {key: value for key, value in keys.items() if value}


def script(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)
