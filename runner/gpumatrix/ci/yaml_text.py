"""Pipelines as YAML."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml

from gpumatrix.yaml_text import ReadableDumper

Document = dict[str, Any]


class _PipelineDumper(ReadableDumper):
    def one_line(self, items: tuple[Any, ...]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


class OneLine(dict[str, Any]):
    """A mapping that is written on one line, as a tuple is."""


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
