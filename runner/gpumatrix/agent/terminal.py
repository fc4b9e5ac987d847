"""The pytest plugin that keeps pytest's own terminal output out of the tests'. Plugins expect a terminal reporter."""

from __future__ import annotations

import io
import threading
from collections.abc import Generator
from typing import Any

import pytest

from .hooks import END_OF_SESSION, unknown_hooks
from .processes import write_all
from .slot import Slot


class _Screen(io.StringIO):
    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() == self._thread:
            return super().write(text)
        write_all(2, text.encode("utf-8", "backslashreplace"))  # a watchdog's last words, such as pytest-timeout's
        return len(text)


class Terminal:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._screen = _Screen()

    @property
    def shown(self) -> str:
        return self._screen.getvalue()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, None]:
        reporter: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None:
            reporter._tw._file = self._screen
            self._slot.forget_output()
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
