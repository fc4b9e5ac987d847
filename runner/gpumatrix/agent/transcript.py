"""What pytest reported of each test: recorded in its worker, and played to the plugins of a controller."""

from __future__ import annotations

import base64
import builtins
import json
import os
import warnings
import zlib
from typing import Any

import pytest

from .adapters import benchmarks
from .protocol import Message

_REPORT_OPTIONS = ("htmlpath", "json_report", "report_log", "store_durations", *benchmarks.OPTIONS)
_dumps = json.JSONEncoder(default=repr, skipkeys=True).encode  # bound now, since tests patch json


def writes_reports(config: pytest.Config) -> bool:
    return any(getattr(config.option, name, None) for name in _REPORT_OPTIONS)


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._benchmarks = benchmarks.Taken(config)
        self._reports: list[Message] = []
        self._warnings: list[list[Any]] = []

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(self._config.hook.pytest_report_to_serializable(config=self._config, report=report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str, nodeid: str) -> None:
        if when == "runtest":
            heard = warning_message
            self._warnings.append([nodeid, str(heard.message), heard.category.__name__, heard.filename, heard.lineno])

    def take(self) -> str:
        """Packed, since the host keeps it, and each phase's report repeats the output of those before."""
        text = _dumps({"reports": self._reports, "warnings": self._warnings, "benchmarks": self._benchmarks.take()})
        self._reports, self._warnings = [], []
        return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def replay(session: pytest.Session, transcript: Message, root: str) -> None:
    config = session.config
    for test in transcript["tests"]:
        file, separator, rest = test["id"].partition("::")
        file = os.path.relpath(os.path.join(root, file), config.rootpath)
        outcome = "failed" if test["is_red"] else "skipped"
        reason = test["message"] if test["is_red"] else (file, 0, test["message"])
        if not separator:
            config.hook.pytest_collectreport(report=pytest.CollectReport(file, outcome, reason, []))  # type: ignore[arg-type]
            continue
        heard = json.loads(zlib.decompress(base64.b64decode(test["recorded"]))) if test["recorded"] else {}
        reports = [_report(config, data) for data in heard.get("reports", ())]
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
        for warning in heard.get("warnings", ()):
            _warn(config, *warning)
        benchmarks.restore(config, heard.get("benchmarks", ()))


def _report(config: pytest.Config, data: Message) -> Any:
    report = config.hook.pytest_report_from_serializable(config=config, data=data)
    report.location = tuple(report.location)  # JSON has made lists of these
    report.sections, report.user_properties = (
        list(map(tuple, report.sections)),
        list(map(tuple, report.user_properties)),
    )
    if isinstance(report.longrepr, list):
        report.longrepr = tuple(report.longrepr)
    return report


def _warn(config: pytest.Config, node_id: str, text: str, kind: str, file: str, line: int) -> None:
    category = getattr(builtins, kind, None) or type(kind, (Warning,), {})
    message = warnings.WarningMessage(category(text), category, file, line)
    arguments = {"warning_message": message, "when": "runtest", "nodeid": node_id, "location": None}
    config.hook.pytest_warning_recorded.call_historic(kwargs=arguments)
