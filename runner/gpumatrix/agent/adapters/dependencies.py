"""Tells pytest-dependency of tests that ran in an earlier worker. It would skip all that depend on them."""

from __future__ import annotations

import types
from typing import Any

import pytest

from ..processes import write_all
from ..protocol import Message, MessageReader, encode
from ..unpatched import os


class Dependencies:
    def __init__(self, plugin: Any, ledger: str) -> None:
        self._plugin, self._ledger = plugin, ledger
        self._items: dict[str, pytest.Item] = {}
        self._read_to = 0
        self._lines = MessageReader[Message]()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        marks_all = getattr(self._plugin, "_automark", False)
        self._items = {it.nodeid: it for it in session.items if marks_all or it.get_closest_marker("dependency")}

    def _open(self) -> int:
        return os.open(self._ledger, os.O_RDWR | os.O_APPEND | os.O_CREAT)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid in self._items and not hasattr(report, "context"):
            ledger = self._open()
            write_all(ledger, encode({"op": report.when, "test": report.nodeid, "outcome": report.outcome}))
            os.close(ledger)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if not self._items:
            return
        ledger = self._open()
        news = os.pread(ledger, os.fstat(ledger).st_size - self._read_to, self._read_to)
        os.close(ledger)
        self._read_to += len(news)
        for line in self._lines.feed(news):
            if line["test"] in self._items:
                self._replay(self._items[line["test"]], types.SimpleNamespace(when=line["op"], outcome=line["outcome"]))

    def _replay(self, item: pytest.Item, report: object) -> None:
        marker, managers = item.get_closest_marker("dependency"), self._plugin.DependencyManager
        for scope in managers.ScopeCls:
            if manager := managers.getManager(item, scope=scope):
                manager.addResult(item, marker and marker.kwargs.get("name"), report)
