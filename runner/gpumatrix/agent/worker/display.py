"""What the host needs to end a run as pytest would: its options for the terminal, warnings, and phases' times."""

from __future__ import annotations

import warnings
from typing import Any

import pytest

from ..clipping import clip
from ..protocol import DisplayOptions, RaisedWarning, TryDetails, TryOutcome

_MOST_WARNINGS = 50  # for one test, or for a collection
_LONGEST_WARNING = 1000


def display_options(config: pytest.Config, colour: str) -> DisplayOptions:
    """From pytest's own parser, and so from `addopts` too. An older pytest, or one with no terminal, lacks some."""

    def option(name: str, default: Any) -> Any:
        return getattr(config.option, name, default)

    asked = option("reportchars", "fE") != "fE"  # the failures have a section of their own
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    return {
        "verbosity": int(option("verbose", 0)),
        "report_chars": getattr(reporter, "reportchars", "") if asked else "",
        "fold_skipped": bool(option("fold_skipped", True)),
        "summary": not option("no_summary", False),
        "warnings": not option("disable_warnings", False),
        "traceback": option("tbstyle", "auto"),
        "full_trace": bool(option("fulltrace", False)),
        "show_capture": option("showcapture", "all"),
        "durations": option("durations", None),
        "durations_min": option("durations_min", None),
        "colour": colour,
    }


class WarningLog:
    """The pytest plugin that notes warnings. As it is registered, pytest tells it of all earlier ones."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.raised: dict[RaisedWarning, None] = {}

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if len(self.raised) < _MOST_WARNINGS:
            # Alike in every image and checkout.
            file = str(warning_message.filename).rpartition("-packages/")[2].removeprefix(f"{self._root}/")
            text = clip(str(warning_message.message), _LONGEST_WARNING)
            self.raised[warning_message.category.__name__, text, f"{file}:{warning_message.lineno}"] = None

    def take(self) -> list[RaisedWarning]:
        raised, self.raised = self.raised, {}
        return list(raised)


def warnings_so_far(config: pytest.Config, root: str) -> list[RaisedWarning]:
    log = WarningLog(root)
    config.pluginmanager.register(log)
    config.pluginmanager.unregister(log)
    return log.take()


class ReportExtras:
    """The pytest plugin for --durations and --xfail-tb."""

    def __init__(self, config: pytest.Config) -> None:
        self._is_timed = getattr(config.option, "durations", None) is not None
        self._quotes_xfail = getattr(config.option, "xfail_tb", False)
        self.is_wanted = self._is_timed or self._quotes_xfail
        self._phases: dict[str, float] = {}
        self._traceback = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_timed and not hasattr(report, "context"):
            self._phases[report.when] = round(report.duration, 6)
        if self._quotes_xfail and hasattr(report, "wasxfail"):
            self._traceback = clip(report.longreprtext)

    def add_to(self, details: TryDetails, outcome: TryOutcome | None) -> None:
        details["phases"] = self._phases
        if outcome == "xfailed":
            details["traceback"] = self._traceback
        self._phases, self._traceback = {}, ""
