"""A pytest plugin that appends each test's outcome to $PARITY_RECORD. It shares no code with gpumatrix.

$PARITY_ONLY, a JSON list of ids, picks the tests to run and their order.
"""

from __future__ import annotations

import json
import os
from collections.abc import Generator
from pathlib import Path

import pytest

_WORST_FIRST = ("failed", "xfailed", "passed", "skipped")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config))


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._start = config.invocation_params.dir
        self._file = os.open(os.environ["PARITY_RECORD"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        self._only = json.loads(os.environ.get("PARITY_ONLY", "null"))
        self._records_files = getattr(config, "workerinput", {"workerid": "gw0"})["workerid"] == "gw0"
        self._seen: list[str] = []

    def _id(self, node: pytest.Item | pytest.Collector) -> str:
        """pytest's own ids for an installed package depend on the arguments, and may leave out the file."""
        _, installed, inside = str(node.path).rpartition("-packages/")
        file = inside if installed else Path(os.path.relpath(node.path, self._start)).as_posix()
        return file + "".join(node.nodeid.partition("::")[1:])

    def _write(self, node: pytest.Item | pytest.Collector, outcome: str) -> None:
        os.write(self._file, (json.dumps([self._id(node), outcome]) + "\n").encode())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator:
        report = (yield).get_result()
        if not report.passed and self._records_files:
            self._write(collector, report.outcome)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._only is not None:
            by_id = {self._id(item): item for item in session.items}
            session.items[:] = [by_id[test] for test in self._only if test in by_id]

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator:
        self._seen = []
        if (yield).excinfo is None:
            self._write(item, min(self._seen, key=_WORST_FIRST.index, default="not called"))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._seen.append("failed")
        elif hasattr(report, "context"):  # a subtest decides nothing unless it fails
            return
        elif report.skipped:
            self._seen.append("xfailed" if hasattr(report, "wasxfail") else "skipped")
        elif report.passed and report.when == "call":
            self._seen.append("passed")
