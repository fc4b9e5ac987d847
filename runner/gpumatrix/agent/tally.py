"""Folds all of pytest's reports for one test into one result. The worst one wins."""

from __future__ import annotations

import re
from typing import Any

from .clipping import clip, join_sections
from .failures import first_line_of, skip_reason, text_of
from .protocol import Message

RERUNS = ("rerun", "retried")  # what pytest-rerunfailures and pytest-retry call a failed try
_PLUGIN_TIMEOUT = re.compile(r"Failed: Timeout \(?>[\d.]+s")
_TRACEBACKS_KEPT = 10
_PROPERTIES_KEPT = 100
_LONGEST_PROPERTY = 1000


class Tally:
    def __init__(self) -> None:
        self._earlier: list[Message] = []
        self.skipped_by_marker = False
        self._reset()

    def _reset(self) -> None:
        self._outcome: str | None = None
        self._message: str | None = None
        self._errors: list[str] = []
        self._tracebacks: list[str] = []
        self._sections: list[tuple[str, str]] = []
        self._output = ""
        self._properties: list[tuple[object, object]] = []
        self._duration = 0.0

    @property
    def outcome(self) -> str | None:
        return "timeout" if self._errors and _PLUGIN_TIMEOUT.match(self._errors[0]) else self._outcome

    def add(self, report: Any) -> None:
        is_subtest = hasattr(report, "context")
        if not is_subtest:
            self._duration += report.duration
            self._sections = report.sections  # each phase's report repeats the earlier ones'
            self._properties = report.user_properties
        if report.outcome in ("failed", *RERUNS):
            where = f"in {report.when}: " if report.when in ("setup", "teardown") else ""
            self.fail(where + first_line_of(report), getattr(report, "gpumatrix_errors", []), report.longreprtext)
            if report.outcome in RERUNS:
                self._earlier.append(self._attempt())
                self._reset()
        elif is_subtest or self._outcome == "failed":
            return
        elif report.skipped and hasattr(report, "wasxfail"):
            self._outcome, self._message = "xfailed", report.wasxfail or None
        elif report.skipped and self._outcome is None:
            self.skip(skip_reason(report))
        elif report.passed and report.when == "call":
            self._outcome = "passed"

    def add_output(self, output: str) -> None:
        """For a test whose reports bring none, as when it crashed in a child."""
        self._output = output

    def skip(self, reason: str) -> None:
        self._outcome, self._message = "skipped", reason

    def fail(self, message: str, errors: list[str], traceback: str = "") -> None:
        if self._outcome != "failed":
            self._outcome, self._message = "failed", message
        if len(self._tracebacks) < _TRACEBACKS_KEPT:
            self._errors += errors or [message]
            self._tracebacks.append(clip(traceback))

    def _attempt(self) -> Message:
        attempt: Message = {"outcome": self.outcome, "duration": round(self._duration, 6)}
        if self._message:
            attempt["message"] = self._message
        if self._sections or self._output:
            attempt["output"] = join_sections(self._sections) or self._output
        if self._outcome == "failed":
            attempt["errors"] = self._errors
            attempt["traceback"] = clip("\n\n".join(filter(None, self._tracebacks)))
        return attempt

    def result(self) -> Message:
        if self._outcome is None:
            self.fail("pytest never called the test: a plugin or an option kept it from running", [])
        result = self._attempt()
        if self._properties:
            kept = self._properties[:_PROPERTIES_KEPT]
            result["properties"] = [[_text(name), _text(value)] for name, value in kept]
        if self.skipped_by_marker:
            result["by_marker"] = True
        if self._earlier:
            result["earlier"] = self._earlier
        return result


def _text(value: object) -> str:
    return clip(text_of(value), _LONGEST_PROPERTY)
