"""Writes a matrix as YAML that a person will go on to edit."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Collection, Mapping
from typing import Any

import yaml

from gpumatrix.reports.escaping import visible
from gpumatrix.yaml_text import ReadableDumper

WIDTH = 120
_LONGEST_NAME = 56  # leaves room, within a name's 64 characters, for a number that tells it from its like


def setting(key: str, value: object, depth: int = 0, remark: str = "") -> str:
    """`key: value` on one line if it fits, and else as a block."""
    margin = "  " * depth
    node = ReadableDumper(None, sort_keys=False).represent_data({key: value})  # type: ignore[arg-type]
    _lay_out(node.value[0][1], len(margin) + len(key) + 2, len(margin))
    node.flow_style = False  # type: ignore[attr-defined]
    first, newline, rest = textwrap.indent(_serialise(node), margin).partition("\n")
    if remark and len(first) + len(remark) + 4 > WIDTH:
        return comment(remark, depth) + first + newline + rest
    return first + (f"  # {_one_line(remark)}" if remark else "") + newline + rest


def comment(text: str, depth: int = 0, hang: int = 0) -> str:
    lead = "  " * depth + "# " + " " * hang
    lines = textwrap.wrap(
        _one_line(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=lead,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "".join(f"{line}\n" for line in lines)


def name_from(text: str, taken: Collection[str], otherwise: str) -> str:
    """A name that the matrix accepts, and that is not taken."""
    stem = re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-_")[:_LONGEST_NAME].rstrip("-_") or otherwise
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def without_blanks(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what is not set, and writes a list of one as that value."""
    return {
        key: value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str) else value
        for key, value in settings.items()
        if value
    }


def _lay_out(node: yaml.Node, column: int, margin: int) -> None:
    if not isinstance(node, yaml.CollectionNode):
        return
    node.flow_style = True
    line = _serialise(node)
    if column + len(line) <= WIDTH and "\\n" not in line:
        return
    node.flow_style = False
    for child in node.value:
        key, value = child if isinstance(child, tuple) else (None, child)
        _lay_out(value, margin + 4 + (len(key.value) if key else 0), margin + 2)


def _serialise(node: yaml.Node) -> str:
    return str(yaml.serialize(node, Dumper=ReadableDumper, width=2**30, allow_unicode=False))


def _one_line(text: str) -> str:
    return " ".join(visible(text).split())
