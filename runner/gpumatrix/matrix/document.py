"""Parses a YAML file, within limits, into nodes that keep each value as text and know their line."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from gpumatrix.text import decode

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 * 2**20

_TOO_DEEP = f"values are nested over {MAX_DEPTH} deep, the limit for a matrix"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_LINE_START = re.compile(r"^[ \xa0-]*(?:\w[\w.-]*:[ \xa0]+)?", re.MULTILINE)
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}


class Unreadable(Exception):
    """The file is not one YAML document within the limits."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def read_document(path: Path) -> yaml.Node:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Unreadable(1, f"the file is over {MAX_BYTES // 2**20} MiB, the limit for a matrix")
    text = _tidied(decode(data, path))
    try:
        # Composing recurses, in C, so it is safe only once the depth is known.
        _check_events(text)
        documents = [node for node in yaml.compose_all(text, Loader=_LOADER) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text) from None
    if not documents:
        raise Unreadable(1, "the file is empty; a matrix needs version, targets and groups")
    if len(documents) > 1:
        raise Unreadable(line_of(documents[1]), 'a second YAML document starts here; remove the "---" above it')
    root: yaml.Node = documents[0]
    return root


def line_of(item: yaml.Node | yaml.Event) -> int:
    return item.start_mark.line + 1 if item.start_mark else 1


def _tidied(text: str) -> str:
    # Web pages and chat programs put no-break spaces where YAML needs plain ones.
    text = _LINE_START.sub(lambda start: start[0].replace("\xa0", " "), text.lstrip("\ufeff"))
    if odd := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise Unreadable(line, f"control character U+{ord(odd[0]):04X} is not allowed in YAML; remove it")
    return text


@dataclass
class _Extent:
    """How large a value is once its aliases are expanded."""

    anchor: str | None = None
    values: int = 1
    characters: int = 0
    depth: int = 0


def _check_events(text: str) -> None:
    anchors: dict[str, _Extent] = {}
    enclosing = [_Extent()]
    for event in yaml.parse(text, Loader=_LOADER):
        tag = getattr(event, "tag", None)
        if tag is not None and tag not in _STANDARD_TAGS:
            raise Unreadable(line_of(event), f'YAML reads "{tag}" as a tag; put a value that starts with ! in quotes')
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append(_Extent(event.anchor))
            _check_limits(enclosing, line_of(event))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            value = enclosing.pop()
        elif isinstance(event, yaml.ScalarEvent):
            value = _Extent(event.anchor, characters=len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise Unreadable(
                    line_of(event),
                    f'no anchor "&{event.anchor}" ends before this alias; if it is meant as text, put it in quotes',
                )
            value = anchors[event.anchor]
        else:
            continue
        if value.anchor:
            anchors[value.anchor] = value
        parent = enclosing[-1]
        parent.values += value.values
        parent.characters += value.characters
        parent.depth = max(parent.depth, value.depth + 1)
        _check_limits(enclosing, line_of(event))


def _check_limits(enclosing: list[_Extent], line: int) -> None:
    inner = enclosing[-1]
    if len(enclosing) - 1 + inner.depth > MAX_DEPTH:
        raise Unreadable(line, _TOO_DEEP)
    if inner.values > MAX_VALUES or inner.characters > MAX_CHARACTERS:
        raise Unreadable(
            line,
            f"with its aliases expanded, the file is past the limit for a matrix: "
            f"{MAX_VALUES:,} values and {MAX_CHARACTERS // 2**20} MiB of text",
        )


def _explain(error: yaml.MarkedYAMLError, text: str) -> Unreadable:
    lines = text.split("\n")
    found, opened = (mark.line + 1 if mark else None for mark in (error.problem_mark, error.context_mark))
    number = min(found or opened or 1, len(text.rstrip("\n").split("\n")))
    line = lines[number - 1]
    if re.match(r"[ -]*\t", line):
        return Unreadable(number, "this line is indented with a tab, which YAML forbids; indent with spaces")
    if line.startswith("```"):
        return Unreadable(number, "this line is a Markdown code fence, not YAML; remove it")
    problem = error.problem or "cannot be parsed"
    if "nesting depth" in problem:  # libyaml scans ahead, and may meet its own limit first
        return Unreadable(number, _TOO_DEEP)
    if error.context:
        problem = f"{error.context}{f' from line {opened}' if opened not in (None, number) else ''}, {problem}"
    if "\\" in line and "escape" in problem:
        fix = "Put text with backslashes in single quotes."
    else:
        fix = 'Check indentation and brackets, and quote values that hold ": " or brackets, or start with * > @ or %.'
    return Unreadable(number, f"not valid YAML: {problem}. {fix}")
