"""Turns pytest's reports and exceptions into a test's result, and its exit status into the session's."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from ..clipping import clip, join_sections
from ..plugins.known_packages import RERUNS, TIMEOUT_ERROR
from ..protocol import TryOutcome, TryResult

_CHAIN_LIMIT = 16
_MESSAGE_LIMIT = 16 * 1024
_TRACEBACKS_KEPT = 10
_PROPERTIES_KEPT = 100
_LONGEST_PROPERTY = 1000


class ResultBuilder:
    """Folds all of pytest's reports for one test into one result. The worst one wins."""

    def __init__(self) -> None:
        self._earlier: list[TryResult] = []
        self.skipped_by_marker = False
        self._reset()

    def _reset(self) -> None:
        self._outcome: TryOutcome | None = None
        self._message: str | None = None
        self._errors: list[str] = []
        self._tracebacks: list[str] = []
        self._sections: list[tuple[str, str]] = []
        self._output = ""
        self._properties: list[tuple[object, object]] = []
        self._duration = 0.0
        self._xpassed = False

    @property
    def outcome(self) -> TryOutcome | None:
        return "timeout" if self._errors and TIMEOUT_ERROR.match(self._errors[0]) else self._outcome

    def add(self, report: Any) -> None:
        is_subtest = hasattr(report, "context")
        if not is_subtest:
            self._duration += report.duration
            self._sections = report.sections  # each phase's report repeats the earlier ones'
            self._properties = report.user_properties
        if report.outcome in ("failed", *RERUNS):
            where = f"in {report.when}: " if report.when in ("setup", "teardown") else ""
            self.fail(where + first_line_of(report), getattr(report, "gpumatrix_errors", []), _traceback_of(report))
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
            if hasattr(report, "wasxfail"):
                self._xpassed, self._message = True, report.wasxfail or None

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

    def _attempt(self) -> TryResult:
        attempt: TryResult = {"outcome": self.outcome or "failed", "duration": round(self._duration, 6)}
        if self._message:
            attempt["message"] = self._message
        if self._sections or self._output:
            attempt["output"] = join_sections(self._sections) or self._output
        if self._outcome == "failed":
            attempt["errors"] = self._errors
            attempt["traceback"] = clip("\n\n".join(filter(None, self._tracebacks)))
        return attempt

    def result(self) -> TryResult:
        if self._outcome is None:
            self.fail("pytest never called the test: a plugin or an option kept it from running", [])
        result = self._attempt()
        if self._properties:
            result["properties"] = properties_as_text(self._properties)
        if self.skipped_by_marker:
            result["by_marker"] = True
        if self._xpassed and self._outcome == "passed":
            result["xpassed"] = True
        if self._earlier:
            result["earlier"] = self._earlier
        return result


def properties_as_text(pairs: Iterable[tuple[object, object]]) -> list[tuple[str, str]]:
    """Of too many, each name keeps some from all of its values, since they may be samples."""
    named = [(_property_text(name), value) for name, value in pairs]
    if len(named) > _PROPERTIES_KEPT:
        by_name = defaultdict(list)
        for pair in named:
            by_name[pair[0]].append(pair)
        most = max(1, _PROPERTIES_KEPT // len(by_name))
        named = [pair for own in by_name.values() for pair in own[:: math.ceil(len(own) / most)]]
    return [(name, _property_text(value)) for name, value in named[:_PROPERTIES_KEPT]]


def _property_text(value: Any) -> str:
    if type(value).__module__.partition(".")[0] == "torch":
        with contextlib.suppress(Exception):  # a tensor of one number prints too few of its digits
            value = value.item()
    return clip(_safe_str(value), _LONGEST_PROPERTY)


def error_chain(error: BaseException) -> list[str]:
    """Each exception that led to this one, outermost first."""
    chain = [error]
    for link in chain:
        members = getattr(link, "exceptions", ())
        earlier = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
        for other in (*(members if isinstance(members, tuple) else ()), earlier):
            if isinstance(other, BaseException) and len(chain) < _CHAIN_LIMIT and all(other is not c for c in chain):
                chain.append(other)
    return [_describe(link) for link in chain]


def _describe(error: BaseException) -> str:
    kind = type(error)
    name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    text = _safe_str(error)
    return clip(f"{name}: {text}" if text else name, _MESSAGE_LIMIT)


def _safe_str(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return "<its message could not be read>"


def first_line_of(report: Any) -> str:
    """pytest's own summary of a failure."""
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None:
        return clip(str(crash.message), _MESSAGE_LIMIT)
    explained = getattr(report.longrepr, "errorstring", None) or report.longreprtext
    lines = [line for line in str(explained).splitlines() if line.strip()]
    marked = [line[1:].strip() for line in lines if line.startswith("E ")]
    return clip((marked[-1:] or lines or ["failed"])[0], _MESSAGE_LIMIT)


def _traceback_of(report: Any) -> str:
    """Under --tb=line, pytest's terminal adds the line that says where."""
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None and getattr(getattr(report.longrepr, "reprtraceback", None), "style", None) == "line":
        return f"{report.longreprtext}\n{crash}"
    return str(report.longreprtext)


def skip_reason(report: Any) -> str:
    reason = str(report.longrepr[2] if isinstance(report.longrepr, (tuple, list)) else report.longreprtext)
    return clip(reason.removeprefix("Skipped: "), 1024)


class ExitStatus:
    """The pytest plugin that tells a session which a hook has failed from one whose tests have."""

    def __init__(self) -> None:
        self.failures: int | None = None  # how many the host was told of, once the last test has run
        self._explained: object = pytest.ExitCode.OK

    def is_failed_by_a_hook(self, session: pytest.Session) -> bool:
        is_explained = self.failures is None or session.exitstatus is self._explained
        return not is_explained and int(session.exitstatus) != 0

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, None]:
        if self.failures is None:
            pass
        elif session.testsfailed > self.failures or session.shouldfail or session.shouldstop:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED  # every test has run all the same
        elif session.exitstatus in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
            # An equal copy, so that a hook which sets the same status still shows: the failed test may be waived.
            session.exitstatus = self._explained = _copy(pytest.ExitCode(session.exitstatus))
        yield


def _copy(code: pytest.ExitCode) -> pytest.ExitCode:
    copy = int.__new__(pytest.ExitCode, code)
    vars(copy).update(vars(code))
    return copy
