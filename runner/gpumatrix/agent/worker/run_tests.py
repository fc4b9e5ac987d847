"""The pytest plugin that runs a worker's tests, one at a time, and reports each."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from ..channel import Channel
from ..clipping import clip, read_file, read_output
from ..cuda import Driver
from ..plugins import gpu_libraries, kernel_turns, pytest_private
from ..plugins.adapters import WarningCount
from ..plugins.known_packages import RERUNS
from ..protocol import FINISH, PAUSE, QUIT, PytestSpec, TryDetails, TryResult
from ..sanitizer import log as sanitizer
from ..tracing.logs import WorkerLogs
from ..unpatched import os, time
from .capture import Capture
from .controller import ReportRecorder
from .debugger import Debugger
from .display import ReportExtras, WarningLog
from .leaks import Leaks
from .memory_use import MemoryMeter
from .metrics import TestMetrics, metric_fixtures
from .next_test import Lookahead, RetryInPlace
from .results import ResultBuilder, error_chain, first_line_of


class TestLoop:
    def __init__(
        self,
        channel: Channel,
        session: pytest.Session,
        places: list[int | None],
        spec: PytestSpec,
        recorder: ReportRecorder | None,
        warnings: WarningCount | None,
        debugger: Debugger,
    ) -> None:
        self._channel, self._session, self._places = channel, session, places
        self._recorder, self._warnings = recorder, warnings
        self._debugger = debugger
        self._pid = os.getpid()
        self._driver = Driver() if spec["has_gpu"] else None
        self._lockstep = spec["lockstep"]
        self._is_sanitized = bool(spec["sanitizer"])
        self._logs = WorkerLogs(channel.worker) if spec["tracing"] else None
        self._capture = Capture(channel)
        self._leaks = Leaks()
        self._memory = MemoryMeter(releases=not spec["sole_worker"])
        self._fixtures = _SharedFixtures(channel, self._leaks)
        self._resetter = pytest_private.ItemResetter()
        self._retry = RetryInPlace(channel, self._leaks, allowed=spec["retries_in_place"])
        self._lookahead = Lookahead(channel, session, places, stays=lambda: self._retry.is_granted(self._builder))
        self._warning_log = WarningLog(spec["root"])
        self._extras = extras if (extras := ReportExtras(session.config)).is_wanted else None
        self._metrics = TestMetrics(
            channel, session.config, spec["root"], self._is_in_shared_code, tolerances=spec["tolerances"]
        )
        self._hidden_skips = _HiddenSkips(channel)
        self._builder = ResultBuilder()
        self._retired = self._tearing_down = False
        self.failures = 0

    def run(self, seconds_to_collect: float) -> bool:
        """True if it retired."""
        self._fixtures.renewal = seconds_to_collect
        for plugin in filter(None, (self, self._fixtures, self._recorder, self._warning_log, self._extras)):
            self._session.config.pluginmanager.register(plugin)
        self._hidden_skips.watch()
        self._channel.watch_stack()
        if self._is_sanitized and sanitizer.has_report(self._channel.folder):
            os._exit(1)  # an import is to blame, and not the first test
        self._warning_log.take()  # the collector has reported these
        if self._warnings is not None:
            self._warnings.take()
        self._channel.send({"op": "working", "worker": self._channel.worker, "pid": self._pid})
        record = PAUSE
        while record != FINISH and not self._retired:
            if record == PAUSE:
                record = self._channel.next_record(idle=True, pooled=gpu_libraries.has_pool())
                continue
            result = self._run_one(record)
            if result is None or self._channel.interrupted:  # the supervisor reports for it
                return True
            self._channel.send({"op": "result", "worker": self._channel.worker, "test": record, **result})
            if "will_retry" in result:
                self._retry.wait()
                self._fixtures.forget_errors()
            else:
                record = self._lookahead.take()
        if self._logs:
            self._logs.end()
        self._channel.subject = ""
        self._capture.begin_test()
        self._channel.send({"op": "finishing"})
        return self._retired

    def _run_one(self, index: int) -> TryResult | None:
        """None if it was interrupted."""
        place, items = self._places[index], self._session.items
        if place is None:
            return {"outcome": "missing", "message": "the process that was to run it collected other cases"}
        self._builder = ResultBuilder()
        if self._logs:
            self._logs.begin_test(items[place].path)
        self._retry.begin_test()
        self._channel.subject = items[place].nodeid
        self._capture.begin_test()
        self._resetter.prepare(items[place])
        kernel_turns.begin_test(items[place], records_timing=bool(metric_fixtures(items[place])))
        self._metrics.begin_test(items[place])
        self._channel.send({"op": "start", "worker": self._channel.worker, "test": index})
        if self._lockstep:
            self._channel.next_order()
        details: TryDetails = {}
        try:
            following = items[place + 1] if place + 1 < len(items) else None
            items[place].config.hook.pytest_runtest_protocol(item=items[place], nextitem=following)
            if not self._lookahead.has_chosen:
                self._close_protocol_of_a_plugin(items[place])
        except BaseException as error:  # pytest.exit, KeyboardInterrupt, or a plugin that broke
            if os.getpid() != self._pid:
                os._exit(1)
            errors = error_chain(error)
            if not self._debugger.has_quit:
                self._builder.fail(f"it ended the pytest session: {errors[0]}", errors, traceback.format_exc())
            details["output"] = read_output(self._channel.folder)
            self._retired = True
        if self._channel.interrupted:
            self._session.shouldfail = "a test was interrupted"
            return None
        self._inspect(details)
        self._measure(details)
        if not self._retired and self._retry.is_granted(self._builder):
            details["will_retry"] = True
        result: TryResult = {**self._builder.result(), **details}
        self._metrics.add_to(result)
        return result

    def _close_protocol_of_a_plugin(self, item: pytest.Item) -> None:
        """One that runs the test in a child has left fixtures for the guessed `nextitem`, and not the real one."""
        pytest_private.tear_down(self._session, keep_for=self._lookahead.item_after(item))
        self._builder.add_output(read_output(self._channel.folder))
        self._capture.end_phase(item, "teardown")

    def _inspect(self, details: TryDetails) -> None:
        """Look at what the test did to this process."""
        if self._driver is not None and self._driver.has_context():
            details["used_gpu"] = True
            fault = self._driver.fault()
            if fault is not None:
                self._retired = True
                details["fault"] = fault
                self._builder.fail(f"it left the CUDA context spoiled: {fault}", [f"RuntimeError: CUDA error: {fault}"])
        if (hidden := self._hidden_skips.take()) and self._builder.outcome == "passed":
            self._builder.skip(hidden)
            details["hidden_skip"] = True
        if leaked := self._leaks.find():
            details["leaked"] = leaked
        if self._debugger.has_quit and self._builder.outcome != "failed":
            self._builder.fail(QUIT, [])
        if self._capture.damaged or self._debugger.has_quit:
            self._retired = True
            try:  # now, since a retired worker's end is not reported
                pytest_private.tear_down(self._session)
            except (Exception, pytest.fail.Exception) as error:
                errors = error_chain(error)
                self._builder.fail(f"in teardown: {errors[0]}", errors, traceback.format_exc())
        if self._builder.outcome == "timeout":
            self._retired = True
        if self._is_sanitized and sanitizer.has_report(self._channel.folder, used_gpu="used_gpu" in details):
            self._retired = True
        if self._retired:
            details["retire"] = True

    def _measure(self, details: TryDetails) -> None:
        details["peak_ram_mib"] = self._memory.ram_mib()
        if setup := self._fixtures.take_seconds():
            details["setup"] = setup
        if self._logs:
            details["renewal"], details["logs"] = round(self._fixtures.renewal, 3), self._logs.count
        if "used_gpu" in details and not self._retired:
            self._memory.measure_and_release_gpu(details)
        if self._driver is not None:
            details["ended"] = time.monotonic()
            details["imported"] = gpu_libraries.loaded_paths()
        if self._recorder is not None:
            details["recorded"] = self._recorder.take()
        if self._warnings is not None:
            details["warnings"] = self._warnings.take()
        if self._warning_log.raised:
            details["raised"] = self._warning_log.take()
        if self._extras is not None:
            self._extras.add_to(details, self._builder.outcome)
        if artifacts := self._channel.set_artifacts_aside():
            details["artifacts"] = artifacts

    def _is_in_shared_code(self) -> bool:
        """Which test that runs in depends on their order."""
        return self._tearing_down or self._fixtures.is_setting_up

    def _phase(self, item: pytest.Item, phase: str) -> Generator[None, Any, None]:
        pid, self._tearing_down = os.getpid(), phase == "teardown"
        outcome = yield
        if os.getpid() != pid:
            _end_stray_child(outcome.excinfo[1] if outcome.excinfo else None)
        self._debugger.resume()
        self._capture.end_phase(item, phase)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, None]:
        if os.getpid() != self._pid:  # pytest-forked's child, whose own files are dropped unless it crashes
            self._capture.begin_test()
        yield from self._phase(item, "setup")
        self._fixtures.setup_ended()

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        yield from self._phase(item, "call")

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, Any, None]:
        yield from self._phase(item, "teardown")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        outcome = yield
        self._lookahead.note(call.when, passed=not outcome.excinfo and outcome.get_result().passed)
        if call.excinfo is None or outcome.excinfo is not None:
            return
        self._metrics.note_error(call.excinfo)
        report, error = outcome.get_result(), call.excinfo.value
        if isinstance(error, pytest.skip.Exception):
            self._builder.skipped_by_marker = pytest_private.is_skip_by_marker(error)
        elif call.when != "call" and pytest_private.is_from_shared_teardown(error):
            self._retry.rule_out()  # the other tests that used the fixture would not run again
            if hasattr(report, "wasxfail"):  # the marker is about this test, which only happens to be the last
                report.outcome = "failed"
                del report.wasxfail
        if not report.skipped:
            report.gpumatrix_errors = error_chain(error)
        if report.failed and call.when != "teardown":  # which may hang or crash
            message, errors, text = first_line_of(report), report.gpumatrix_errors, clip(report.longreprtext)
            self._channel.send({"op": "failing", "message": message, "errors": errors, "traceback": text})

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._builder.add(report)
        self.failures += report.failed
        if report.outcome in RERUNS:
            self._channel.send({"op": "rerun"})


class _SharedFixtures:
    """Follows the fixtures that outlive a test: how long their setup takes, what it starts, and whether it fails."""

    def __init__(self, channel: Channel, leaks: Leaks) -> None:
        self._channel, self._leaks = channel, leaks
        self._seconds: float | None = None
        self._depth = 0
        self.renewal = 0.0  # the seconds of those that outlive a file too
        self._failed: list[tuple[Any, pytest.FixtureRequest]] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, None]:
        if request.scope == "function":
            yield
            return
        started = time.monotonic()
        self._depth += 1
        with self._leaks.owned_by(fixturedef):
            outcome = yield
        self._depth -= 1
        if not self._depth:  # or it is part of another's time
            self._seconds = (self._seconds or 0.0) + time.monotonic() - started
        if request.scope in ("session", "package"):
            self.renewal += time.monotonic() - started
        if outcome.excinfo:
            self._failed.append((fixturedef, request))

    @property
    def is_setting_up(self) -> bool:
        return self._depth > 0

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._leaks.disown(fixturedef)

    def setup_ended(self) -> None:
        """Sent before the test's body, since other workers may be waiting to learn whether joining in pays."""
        if self._seconds is not None:
            seconds = round(self._seconds, 3)
            self._channel.send({"op": "fixtures_ready", "worker": self._channel.worker, "seconds": seconds})

    def take_seconds(self) -> float:
        seconds, self._seconds = self._seconds or 0.0, None
        return round(seconds, 3)

    def forget_errors(self) -> None:
        while self._failed:
            pytest_private.forget_setup_error(*self._failed.pop())


class _HiddenSkips:
    """Some suites fork for each test, and turn the child's skip into exit code 0."""

    def __init__(self, channel: Channel) -> None:
        self._path = channel.path("skipped-in-child")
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


def _end_stray_child(error: BaseException | None) -> NoReturn:
    """A test's fork that has returned from the test would go on to run the rest of the suite."""
    if isinstance(error, SystemExit):
        os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
    os._exit(int(error is not None and not isinstance(error, pytest.skip.Exception)))
