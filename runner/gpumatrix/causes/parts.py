"""Recognise an error by its parts (parts.yaml), where no known sentence fits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpumatrix.causes.logs import Line, Passage, Weight
from gpumatrix.causes.patterns import Wording, read_yaml

# Words that lie further apart than this are not about one thing.
_REACH = 600
_MESSAGE_LINES = 4
_ASSERTION = re.compile(r"assertionerror\b|failed:")


@dataclass(frozen=True)
class _Rule:
    cause: str
    parts: tuple[Wording, ...]
    unless: Wording


@dataclass(frozen=True)
class _Parts:
    codes: tuple[tuple[str, re.Pattern[str]], ...]
    mistakes: Wording
    failure: Wording
    rules: tuple[_Rule, ...]


def by_parts(passage: Passage, ending: int | None = None) -> tuple[int, str, Line] | None:
    """The first matching rule's position, its cause and the line. A log's lines count from line number `ending`."""
    errors = [(line, _with_codes(line)) for line in _final_errors(passage, ending)]
    errors = [(line, text) for line, text in errors if not _known().mistakes.occurs_in(text)]
    if not errors:
        return None
    raised = [line.searched[:_REACH] for line in passage.lines if line.raises]
    context = "\n".join([*raised, *(text for _, text in errors)])
    for position, rule in enumerate(_known().rules):
        for line, text in errors:
            if all(part.occurs_in(text) for part in rule.parts) and not rule.unless.occurs_in(context):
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
        if asserted or not near or line.weight is not Weight.ERROR:
            continue
        if in_message or _known().failure.occurs_in(line.searched[:_REACH]):
            yield line


def _with_codes(line: Line) -> str:
    text = line.searched[:_REACH]
    return text + "".join(f" <{kind} {number}>" for kind, code in _known().codes for number in code.findall(text))


@cache
def _known() -> _Parts:
    data = read_yaml("parts.yaml")
    return _Parts(
        codes=tuple((kind, re.compile(source)) for kind, sources in data["codes"].items() for source in sources),
        mistakes=Wording(data["mistakes"]),
        failure=Wording(data["failure"]),
        rules=tuple(
            _Rule(rule["cause"], tuple(map(Wording, rule["all"])), Wording(_flat(rule.get("unless", []))))
            for rule in data["rules"]
        ),
    )


def _flat(sources: Any) -> list[str]:
    return [sources] if isinstance(sources, str) else [source for item in sources for source in _flat(item)]
