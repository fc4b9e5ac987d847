"""Standard output and error: what they can show, which CI system reads them, and how to write to them safely."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import TextIO

from gpumatrix.reports.escaping import plain

_CI_VARIABLES = ("CI", "GITHUB_ACTIONS", "GITLAB_CI", "BUILDKITE", "JENKINS_URL", "TEAMCITY_VERSION", "TF_BUILD")


class CiProvider(Enum):
    """A CI system that gpumatrix runs in. Each value is the variable that it sets to "true"."""

    GITHUB = "GITHUB_ACTIONS"
    GITLAB = "GITLAB_CI"
    BUILDKITE = "BUILDKITE"


def ci_provider(environ: Mapping[str, str]) -> CiProvider | None:
    return next((system for system in CiProvider if environ.get(system.value) == "true"), None)


def is_ci(environ: Mapping[str, str]) -> bool:
    return any(environ.get(name, "").lower() not in ("", "0", "false") for name in _CI_VARIABLES)


def say(text: str) -> None:
    """A line on standard output. It may hold users' text."""
    SafeStream(sys.stdout).write(plain(text) + "\n")


def say_on_stderr(text: str) -> None:
    """The same, on standard error."""
    SafeStream(sys.stderr).write(plain(text) + "\n")


def wants_colour(stream: TextIO, environ: Mapping[str, str]) -> bool:
    return _is_terminal(stream, environ) and not environ.get("NO_COLOR")


def wants_live_display(stream: TextIO, environ: Mapping[str, str]) -> bool:
    """Some CI systems give a job a terminal, and keep every frame in its log."""
    return _is_terminal(stream, environ) and not is_ci(environ)


def has_keyboard() -> bool:
    """Whether standard input and output are a terminal, and this is not a background job in it."""
    try:
        return os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def terminal_size(descriptor: int) -> tuple[int, int]:
    """Its columns and lines."""
    try:
        columns, lines = os.get_terminal_size(descriptor)
    except OSError:
        columns = lines = 0
    return columns or 80, lines or 24


def _is_terminal(stream: TextIO, environ: Mapping[str, str]) -> bool:
    try:
        return stream.isatty() and environ.get("TERM") not in ("dumb", "unknown")
    except ValueError:  # closed
        return False


class SafeStream:
    """Flushes each write, spells out what the encoding lacks, and outlives its reader."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> None:
        try:
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self._stream.flush()
        except (BlockingIOError, ValueError):  # full for now, or closed
            pass
        except OSError:
            self._discard_the_rest()

    def flush(self) -> None:
        """Each write has done so."""

    def size(self) -> tuple[int, int]:
        """The terminal's columns and lines."""
        try:
            return terminal_size(self._stream.fileno())
        except (OSError, ValueError):
            return terminal_size(-1)

    def _discard_the_rest(self) -> None:
        # Python flushes the standard streams again at exit, and would exit 120 on a closed pipe.
        with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
