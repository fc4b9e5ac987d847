"""Captures a test's output in files that the supervisor can still read after a crash.

pytest's own capture keeps it in nameless files, and reads them whole into memory.
"""

from __future__ import annotations

import io
import sys
from typing import NoReturn

import pytest

from .clipping import read_clipped
from .slot import Slot
from .unpatched import os


class _NoInput(io.TextIOBase):
    encoding, name, mode = "utf-8", "<stdin>", "r"

    def read(self, size: int | None = -1) -> NoReturn:
        raise OSError("reading from stdin while output is captured: tests under gpumatrix have no input")

    readline = read

    def close(self) -> None:
        """The next test gets the same one."""

    @property
    def buffer(self) -> _NoInput:
        return self


class Capture:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._offsets = {"stdout": 0, "stderr": 0}
        self._streams = _NoInput(), sys.stdout, sys.stderr
        self._dirty = True
        # If a test closes this, it has closed pytest's descriptors too.
        self._canary = os.dup(slot.stdout)
        self._canary_inode = os.fstat(self._canary).st_ino
        self.damaged = False

    def begin_test(self) -> None:
        self._slot.redirect()
        sys.stdin, sys.stdout, sys.stderr = self._streams
        if self._dirty:
            self._slot.forget_output()
            self._offsets = {"stdout": 0, "stderr": 0}
            self._dirty = False

    def end_phase(self, item: pytest.Item, phase: str) -> None:
        for name, descriptor in (("stdout", self._slot.stdout), ("stderr", self._slot.stderr)):
            end = os.lseek(descriptor, 0, os.SEEK_END)
            if end > self._offsets[name]:
                item.add_report_section(phase, name, read_clipped(descriptor, self._offsets[name], end))
                self._offsets[name] = end
                self._dirty = True
        if not self._is_whole():
            self.damaged = True
            self._slot.redirect()

    def _is_whole(self) -> bool:
        try:
            whole = os.fstat(self._canary).st_ino == self._canary_inode
        except OSError:
            return False
        return whole and not self._streams[1].closed and not self._streams[2].closed
