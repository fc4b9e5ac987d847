"""Tells the paths on a pytest command line from its options, without pytest or the project's plugins."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_PYTHON = re.compile(r"python[0-9.]*")
TAKES_NOTHING = re.compile(
    r"-[vqsxl]+|-[^-].+|--(verbose|quiet|showlocals|full-trace|runxfail|exitfirst|pyargs|forked|doctest-modules"
    r"|continue-on-collection-errors|lf|ff|no-.*|disable-.*|strict.*)",
    re.DOTALL,
)
TAKES_A_VALUE = re.compile(
    r"-[vqsxl]*[ckmnoprW]|--(basetemp|config-file|confcutdir|cov|cov-config|cov-report|deselect|dist|durations|ignore"
    r"|ignore-glob|import-mode|junit-?xml|log-file|maxfail|rootdir|tb|timeout)"
)


@dataclass(frozen=True)
class Argument:
    """An option with its value, or a path."""

    words: tuple[str, ...]
    option: str | None  # None for a path or a node id
    value: str | None
    sure: bool = True  # False after a plugin's option, where the next word may be its value or a path


def pytest_arguments(words: Sequence[str]) -> Sequence[str] | None:
    """What follows `pytest` or `python -m pytest`; None for any other program."""
    program = posixpath.basename(words[0]) if words else ""
    if program in ("pytest", "py.test"):
        return words[1:]
    return words[3:] if _PYTHON.fullmatch(program) and tuple(words[1:3]) == ("-m", "pytest") else None


def read_arguments(words: Sequence[str]) -> Iterator[Argument]:
    rest = [word for word in reversed(words) if word != "--"]
    while rest:
        word = rest.pop()
        option, equals, value = word.partition("=")
        if word.startswith("@"):  # a file of further arguments
            yield Argument((word,), "@", word[1:])
        elif not word.startswith("-"):
            yield Argument((word,), None, word)
        elif equals and word.startswith("--"):
            yield Argument((word,), option, value)
        elif rest and TAKES_A_VALUE.fullmatch(word) and not rest[-1].startswith("-"):
            yield Argument((word, rest[-1]), word, rest.pop())
        elif rest and not TAKES_NOTHING.fullmatch(word) and not rest[-1].startswith("-"):
            yield Argument((word, rest[-1]), word, rest.pop(), sure=False)
        else:
            yield Argument((word,), word, None)
