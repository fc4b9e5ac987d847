"""The errors that a user sees, and the exit codes that they end in."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum


class ExitCode(IntEnum):
    GREEN = 0
    FAILED = 1
    USAGE = 2
    INCOMPLETE = 3
    INTERRUPTED = 130


class GpumatrixError(Exception):
    """Its text names the cause and the fix, and is shown without a traceback."""

    exit_code = ExitCode.INCOMPLETE


class UsageError(GpumatrixError):
    """A mistake in the command line, the matrix or a file that they name."""

    exit_code = ExitCode.USAGE


class InfrastructureError(GpumatrixError):
    """The machine let us down: an engine, a build, a driver or a disk."""


def did_you_mean(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence to append to a message, with its leading space, or "" when nothing is close."""
    from difflib import get_close_matches

    by_spelling = {choice.casefold(): choice for choice in choices}
    close = get_close_matches(word.casefold(), by_spelling, n=1, cutoff=likeness)
    return f' Did you mean "{by_spelling[close[0]]}"?' if close else ""
