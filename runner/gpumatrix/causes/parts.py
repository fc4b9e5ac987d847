"""Guesses the cause of an error from the words in it (parts.yaml), where no known message in patterns.yaml fits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from gpumatrix.causes.logs import Line, Passage, Role
from gpumatrix.causes.patterns import NOTHING, PatternSet, read_yaml

# Words that lie further apart than this are not about one thing.
_REACH = 600
_MESSAGE_LINES = 4
_ASSERTION = re.compile(r"assertionerror\b|failed:")


@dataclass(frozen=True)
class _PartRule:
    cause: str
    all: tuple[PatternSet, ...]
    unless: PatternSet = NOTHING


@dataclass(frozen=True)
class _PartRules:
    """parts.yaml explains the fields."""

    codes: dict[str, list[str]]
    mistakes: PatternSet
    failure: PatternSet
    rules: tuple[_PartRule, ...]


def by_parts(passage: Passage, ending: int | None = None) -> tuple[int, str, Line] | None:
    """The first matching rule's position, its cause and the line. A log's lines count from line number `ending`."""
    errors = [(line, _with_codes(line)) for line in _final_errors(passage, ending)]
    errors = [(line, text) for line, text in errors if not _part_rules().mistakes.occurs_in(text)]
    if not errors:
        return None
    raised = [line.searched[:_REACH] for line in passage.lines if line.raises]
    context = "\n".join([*raised, *(text for _, text in errors)])
    for position, rule in enumerate(_part_rules().rules):
        for line, text in errors:
            if all(part.occurs_in(text) for part in rule.all) and not rule.unless.occurs_in(context):
                return position, rule.cause, line
    return None


def _final_errors(passage: Passage, ending: int | None) -> Iterator[Line]:
    """The start of each exception's message, and a log's last complaints. Nothing that an assertion says."""
    left, asserted = 0, False
    for line in passage.lines:
        if line.raises:
            left, asserted = _MESSAGE_LINES, bool(_ASSERTION.match(line.searched))
        # In a log, what follows an exception may be other output.
        in_message = line.raises or (left > 0 and ending is None)
        near = left > 0 or (ending is not None and line.number >= ending)
        left -= 1
        if asserted or not near or line.role is not Role.ERROR:
            continue
        if in_message or _part_rules().failure.occurs_in(line.searched[:_REACH]):
            yield line


def _with_codes(line: Line) -> str:
    text = line.searched[:_REACH]
    codes = ((kind, code) for kind, sources in _part_rules().codes.items() for code in sources)
    return text + "".join(f" <{kind} {number}>" for kind, code in codes for number in re.findall(code, text))


@cache
def _part_rules() -> _PartRules:
    return read_yaml("parts.yaml", _PartRules)
