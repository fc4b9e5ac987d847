"""The process that stands for a session which several share, as xdist's controller does. It runs no test.

Each worker records pytest's reports, and they come by way of the host, to be replayed to the controller's plugins.
"""

from __future__ import annotations

import base64
import builtins
import json
import os
import warnings
import zlib
from typing import Any

import pytest

from ..channel import Channel
from ..plugins import xdist
from ..plugins.adapters import NewBenchmarks, restore_benchmarks, writes_reports
from ..plugins.known_packages import END_OF_SESSION, unknown_hooks
from ..protocol import PytestSpec, TranscriptEntry

_dumps = json.JSONEncoder(default=repr, skipkeys=True).encode  # bound now, since tests patch json


def is_needed(config: pytest.Config) -> bool:
    """Whether anything would take one worker's tests for all of them, or waits to be told of the workers."""
    return bool(unknown_hooks(config, *END_OF_SESSION, *xdist.CONTROLLER_HOOKS)) or writes_reports(config)


def control(channel: Channel, spec: PytestSpec, session: pytest.Session, first_environment: dict[str, str]) -> None:
    """Until the session closes, and its hooks and plugins have been told of every test."""
    variables = dict(os.environ.items() - first_environment.items())
    channel.send({"op": "controlling"})
    order = channel.next_order()
    while order["op"] == "configure_node":
        xdist.configure_node(session.config, spec, order["name"], order["folder"], variables)
        order = channel.next_order()
    _replay(session, channel.read_close()["transcript"], spec["root"])
    xdist.announce_nodes_down(session.config, spec["scratch"])


class ReportRecorder:
    """The pytest plugin that records in a worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._benchmarks = NewBenchmarks(config)
        self._reports: list[object] = []
        self._warnings: list[list[Any]] = []

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(self._config.hook.pytest_report_to_serializable(config=self._config, report=report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str, nodeid: str) -> None:
        if when == "runtest":
            seen = warning_message
            self._warnings.append([nodeid, str(seen.message), seen.category.__name__, seen.filename, seen.lineno])

    def take(self) -> str:
        """Packed, since the host keeps it, and each phase's report repeats the output of those before."""
        text = _dumps({"reports": self._reports, "warnings": self._warnings, "benchmarks": self._benchmarks.take()})
        self._reports, self._warnings = [], []
        return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def _replay(session: pytest.Session, transcript: list[TranscriptEntry], root: str) -> None:
    config = session.config
    for test in transcript:
        file, separator, rest = test["id"].partition("::")
        file = os.path.relpath(os.path.join(root, file), config.rootpath)
        outcome = "failed" if test["is_red"] else "skipped"
        reason = test["message"] if test["is_red"] else (file, 0, test["message"])
        if not separator:
            config.hook.pytest_collectreport(report=pytest.CollectReport(file, outcome, reason, []))  # type: ignore[arg-type]
            continue
        recorded = json.loads(zlib.decompress(base64.b64decode(test["recorded"]))) if test["recorded"] else {}
        reports = [_report(config, data) for data in recorded.get("reports", ())]
        # pytest knows nothing of a crash, a timeout or a spoiled context.
        if not reports or (test["is_red"] and not any(report.failed for report in reports)):
            node_id = reports[0].nodeid if reports else f"{file}::{rest}"
            phases = [("setup", "passed", None), ("call", outcome, reason), ("teardown", "passed", None)]
            reports = [pytest.TestReport(node_id, (file, 0, rest), {}, how, why, when) for when, how, why in phases]  # type: ignore[arg-type]
        session.testscollected += 1
        place = {"nodeid": reports[0].nodeid, "location": reports[0].location}
        config.hook.pytest_runtest_logstart(**place)
        for report in reports:
            config.hook.pytest_runtest_logreport(report=report)
        config.hook.pytest_runtest_logfinish(**place)
        for warning in recorded.get("warnings", ()):
            _warn(config, *warning)
        restore_benchmarks(config, recorded.get("benchmarks", ()))


def _report(config: pytest.Config, data: object) -> Any:
    report = config.hook.pytest_report_from_serializable(config=config, data=data)
    report.location = tuple(report.location)  # JSON has made lists of these
    report.sections = list(map(tuple, report.sections))
    report.user_properties = list(map(tuple, report.user_properties))
    if isinstance(report.longrepr, list):
        report.longrepr = tuple(report.longrepr)
    return report


def _warn(config: pytest.Config, node_id: str, text: str, kind: str, file: str, line: int) -> None:
    category = getattr(builtins, kind, None) or type(kind, (Warning,), {})
    message = warnings.WarningMessage(category(text), category, file, line)
    arguments = {"warning_message": message, "when": "runtest", "nodeid": node_id, "location": None}
    config.hook.pytest_warning_recorded.call_historic(kwargs=arguments)
