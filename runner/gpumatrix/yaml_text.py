"""Writes YAML that reads like a hand-written file."""

from __future__ import annotations

import re

import yaml


class ReadableDumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: object) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        # Other parsers take more than PyYAML does for a number or a boolean, such as 1e3 and y.
        is_ambiguous = bool(re.fullmatch(r"[yn]|\d[\d.a-fox]*", text, re.IGNORECASE))
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else '"' * is_ambiguous or None)


ReadableDumper.add_representer(str, ReadableDumper.text)
