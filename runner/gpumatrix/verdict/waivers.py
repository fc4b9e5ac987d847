"""Which waiver covers what."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from datetime import date

from gpumatrix.matrix.model import Waiver


@functools.cache
def _pattern(text: str) -> re.Pattern[str]:
    """Only * is special, since ids are full of brackets. A file, class or function stands for its tests."""
    return re.compile(
        ".*".join(map(re.escape, re.split(r"\*+", text.rstrip("/")))) + r"(?:\Z|/|::|\[| #\d+(?:::)?\Z)", re.DOTALL
    )


def matches(pattern: str, test: str) -> bool:
    """`file.py::*` also names the file itself, which is a result where it cannot be imported."""
    return _pattern(pattern).match(test if "::" in test else f"{test}::") is not None


def applies(waiver: Waiver, target: str | None, group: str | None) -> bool:
    """None stands for something that belongs to no one target or group."""
    return all(
        name is None or not listed or name in listed
        for name, listed in ((target, waiver.targets), (group, waiver.groups))
    )


def is_expired(waiver: Waiver, today: date) -> bool:
    return waiver.until is not None and waiver.until < today


def covering(waivers: Sequence[Waiver], today: date, test: str, target: str | None, group: str | None) -> Waiver | None:
    live = (waiver for waiver in waivers if not is_expired(waiver, today))
    return next((waiver for waiver in live if applies(waiver, target, group) and matches(waiver.test, test)), None)
