"""Captures a test's output in files that the supervisor can still read after a crash, and keeps pytest's own apart.

pytest's own capture keeps it in nameless files, and reads them whole into memory.
"""

from __future__ import annotations

import io
import sys
import threading
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from ..channel import Channel
from ..clipping import read_clipped
from ..plugins.known_packages import END_OF_SESSION, unknown_hooks
from ..plugins.pytest_private import redirect_terminal
from ..processes import write_all
from ..unpatched import os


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
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._offsets = {"stdout": 0, "stderr": 0}
        self._streams = _NoInput(), sys.stdout, sys.stderr
        self._dirty = True
        # If a test closes this, it has closed pytest's descriptors too.
        self._canary = os.dup(channel.stdout)
        self._canary_inode = os.fstat(self._canary).st_ino
        self.damaged = False

    def begin_test(self) -> None:
        self._channel.redirect()
        sys.stdin, sys.stdout, sys.stderr = self._streams
        if self._dirty or self._channel.is_live:
            self._channel.forget_output()
            self._offsets = {"stdout": 0, "stderr": 0}
            self._dirty = False

    def end_phase(self, item: pytest.Item, phase: str) -> None:
        for name, descriptor in (("stdout", self._channel.stdout), ("stderr", self._channel.stderr)):
            end = os.lseek(descriptor, 0, os.SEEK_END)
            if end > self._offsets[name]:
                item.add_report_section(phase, name, read_clipped(descriptor, self._offsets[name], end))
                self._offsets[name] = end
                self._dirty = True
        if not self._is_whole():
            self.damaged = True
            self._channel.redirect()

    def _is_whole(self) -> bool:
        try:
            whole = os.fstat(self._canary).st_ino == self._canary_inode
        except OSError:
            return False
        return whole and not self._streams[1].closed and not self._streams[2].closed


class _Screen(io.StringIO):
    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() == self._thread:
            return super().write(text)
        write_all(2, text.encode("utf-8", "backslashreplace"))  # a watchdog's last words, such as pytest-timeout's
        return len(text)


class QuietTerminal:
    """The pytest plugin that hides the terminal reporter's output. It cannot be removed, since plugins expect one."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._screen = _Screen()

    @property
    def shown(self) -> str:
        return self._screen.getvalue()

    def hide(self, config: pytest.Config) -> None:
        if reporter := config.pluginmanager.get_plugin("terminalreporter"):
            redirect_terminal(reporter, self._screen)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, None]:
        self.hide(session.config)
        self._channel.forget_output()
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """The reporter keeps every report in memory, which is of use only to a hook that may judge by them."""
        manager = session.config.pluginmanager
        reporter: Any = manager.get_plugin("terminalreporter")
        if reporter is not None and not unknown_hooks(session.config, *END_OF_SESSION):
            manager.unregister(reporter)
            reporter.pytest_runtest_logstart = None
            reporter.pytest_runtest_logreport = reporter.pytest_runtest_logfinish = None
            reporter.summary_stats = lambda: None  # it would say that no tests ran
            reporter.stats.pop("deselected", None)  # Hypothesis would look through them all as each worker ends
            manager.register(reporter, "terminalreporter")
