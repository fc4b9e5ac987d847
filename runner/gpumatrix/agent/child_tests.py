"""Tests that fork. Some suites do for each test, and turn the child's skip into exit code 0."""

from __future__ import annotations

import contextlib
from typing import Any, NoReturn

import pytest

from .clipping import read_file
from .slot import Slot
from .unpatched import os


class HiddenSkips:
    def __init__(self, slot: Slot) -> None:
        self._path = slot.path("skipped-in-child")
        self._forked = False

    def watch(self) -> None:
        skipped: Any = pytest.skip.Exception
        original, pid = skipped.__init__, os.getpid()

        def record(exception: Any, *args: Any, **kwargs: Any) -> None:
            original(exception, *args, **kwargs)
            if os.getpid() != pid:
                with contextlib.suppress(OSError), open(self._path, "w", encoding="utf-8", errors="replace") as file:
                    file.write(exception.msg or "skipped")

        skipped.__init__ = record
        os.register_at_fork(after_in_parent=lambda: setattr(self, "_forked", True))

    def take(self) -> str:
        """Why a child has skipped since the last call, if one has."""
        if not self._forked:
            return ""
        self._forked = False
        reason = read_file(self._path)
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._path)
        return reason


def end_stray_child(error: BaseException | None) -> NoReturn:
    """One that has returned from its test would go on to run the rest of the suite."""
    if isinstance(error, SystemExit):
        os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
    os._exit(int(error is not None and not isinstance(error, pytest.skip.Exception)))
