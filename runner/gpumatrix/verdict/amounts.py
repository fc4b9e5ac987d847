"""Counts tests and results apart. A test that ran on three targets is one test, and three results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class OfTest(Protocol):
    group: str
    entry: str | None
    test: str


class Amount(NamedTuple):
    tests: int
    results: int


TestKey = tuple[str, str | None, str]


def key_of(result: OfTest) -> TestKey:
    """What makes it the same test on another target."""
    return result.group, result.entry, result.test


def amount_of(results: Sequence[OfTest]) -> Amount:
    return Amount(len(set(map(key_of, results))), len(results))
