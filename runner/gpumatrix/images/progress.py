"""Streams a build's output, keeps its last lines for the error, and lets another thread cancel it."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from gpumatrix.errors import InfrastructureError
from gpumatrix.text import without_escapes

_KEPT_LINES = 30
_ERROR = re.compile(r"\b(error|fatal|E):|: (command )?not found$", re.IGNORECASE)
_NOTICE = "gpumatrix: "  # as inside/tools.py marks one
_STEP = re.compile(r"Step \d+/\d+ : |#\d+ \[|(\[\d+/\d+\] )?STEP \d+/\d+: ")  # of Docker, BuildKit and Podman
_BUILDKIT_PREFIX = re.compile(r"^#\d+ \d+\.\d+ ")
# From here on, BuildKit repeats the step's output, and quotes the whole instruction several times.
_BUILDKIT_RECAP = re.compile(r"#\d+ ERROR: (executor failed running|process .* did not complete successfully)")


class Notice(str):
    """A line that the user sees even if the build succeeds. The others go only to its log and its progress line."""


class Cancellation:
    """Once cancelled, it stays so: a step that was just about to begin must not slip through."""

    def __init__(self) -> None:
        self._cancelled = False
        self._interrupts: list[Callable[[], None]] = []

    def cancel(self) -> None:
        self._cancelled = True
        for interrupt in list(self._interrupts):
            interrupt()

    def check(self) -> None:
        if self._cancelled:
            raise InfrastructureError("the build was cancelled")

    @contextmanager
    def on_cancel(self, interrupt: Callable[[], None]) -> Iterator[None]:
        self._interrupts.append(interrupt)
        try:
            if self._cancelled:
                interrupt()
            yield
        finally:
            self._interrupts.remove(interrupt)
            self.check()


class BuildProgress:
    def __init__(self, log: Callable[[str], None], cancellation: Cancellation) -> None:
        self.cancellation = cancellation
        self._log = log
        self._last: deque[str] = deque(maxlen=_KEPT_LINES)
        self._unfinished = ""
        self._last_error: str | None = None
        self._in_recap = False

    def say(self, line: str) -> None:
        self.flush()
        self._log(line)

    def notice(self, line: str) -> None:
        self.say(Notice(line))

    def feed(self, text: str) -> None:
        """Take output that may be cut anywhere."""
        *lines, self._unfinished = re.split(r"[\r\n]", self._unfinished + text)
        for line in lines:
            line = _BUILDKIT_PREFIX.sub("", without_escapes(line)).rstrip()
            self._in_recap |= bool(_BUILDKIT_RECAP.match(line))
            if self._in_recap:
                self._log(line)
            elif line:
                if _STEP.match(line):
                    self._last_error = None
                elif _ERROR.search(line) and not line.startswith("+ "):  # which echoes a command
                    self._last_error = line
                self._last.append(line)
                self._log(Notice(line.removeprefix(_NOTICE)) if line.startswith(_NOTICE) else line)

    def flush(self) -> None:
        self.feed("\n")

    def failure(self, what: str, fallback: str) -> InfrastructureError:
        """One line of reason, which quotes the failed step's last error, and then the last lines."""
        self.flush()
        error = " ".join((self._last_error or fallback).split())
        error = error if len(error) <= 300 else f"{error[:300]}..."  # by which the masker knows a secret that was cut
        return InfrastructureError("\n".join([f"{what}: {error}", *self._last]))

    def run(
        self,
        command: Sequence[str | Path],
        what: str,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: IO[bytes] | None = None,
    ) -> None:
        """Run a command, and raise `failure(what)` if it fails."""
        self.cancellation.check()
        self._last_error, self._in_recap = None, False
        with subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=stdin or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:

            def kill() -> None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            with self.cancellation.on_cancel(kill):
                try:
                    for line in process.stdout or ():
                        self.feed(line)
                except BaseException:
                    kill()
                    raise
        if process.returncode:
            raise self.failure(what, f"exit code {process.returncode}")
