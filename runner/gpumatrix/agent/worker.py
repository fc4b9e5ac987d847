"""The pytest plugin that runs the tests it is given, one at a time, and reports each."""

from __future__ import annotations

import traceback
from collections.abc import Generator
from typing import Any

import pytest

from . import artifacts, builds
from .adapters.max_warnings import WarningCount
from .capture import Capture
from .child_tests import HiddenSkips, end_stray_child
from .clipping import clip, read_output
from .cuda import Driver
from .failures import error_chain, first_line_of
from .fixtures import SetupClock, is_from_shared_teardown
from .footprint import Footprint
from .leaks import Leaks
from .lookahead import Lookahead
from .protocol import FINISH, PAUSE, Message
from .repeats import Repeats
from .retry import Retry
from .sanitizer import log as sanitizer
from .slot import Slot
from .tally import RERUNS, Tally
from .transcript import Recorder
from .unpatched import os, time


class Worker:
    def __init__(
        self,
        slot: Slot,
        session: pytest.Session,
        places: list[int | None],
        spec: Message,
        recorder: Recorder | None,
        warnings: WarningCount | None,
    ) -> None:
        self._slot, self._session, self._places = slot, session, places
        self._recorder, self._warnings = recorder, warnings
        self._pid = os.getpid()
        self._driver = Driver() if spec["has_gpu"] else None
        self._lockstep = spec["lockstep"]
        self._is_sanitized = bool(spec["sanitizer"])
        self._capture = Capture(slot)
        self._leaks = Leaks()
        self._footprint = Footprint(releases=not spec["sole_worker"])
        self._setups = SetupClock(slot)
        self._repeats = Repeats()
        self._retry = Retry(slot, self._leaks, allowed=spec["retries_in_place"])
        self._lookahead = Lookahead(slot, session, places, stays=lambda: self._retry.is_granted(self._tally))
        self._hidden_skips = HiddenSkips(slot)
        self._tally = Tally()
        self._retired = False
        self.failures = 0

    def run(self) -> bool:
        """True if it retired."""
        for plugin in filter(None, (self, self._leaks, self._setups, self._retry, self._recorder)):
            self._session.config.pluginmanager.register(plugin)
        self._hidden_skips.watch()
        self._slot.watch_stack()
        if self._is_sanitized and sanitizer.has_news(self._slot.folder):
            os._exit(1)  # an import is to blame, and not the first test
        if self._warnings is not None:
            self._warnings.take()  # the collector has told of these
        self._slot.send({"op": "working", "pid": self._pid})
        record = PAUSE
        while record != FINISH and not self._retired:
            if record == PAUSE:
                record = self._slot.next_record(idle=True)
                continue
            result = self._run_one(record)
            if self._slot.interrupted:  # the supervisor speaks for it
                return True
            self._slot.send({"op": "result", "test": record, **result})
            if "will_retry" in result:
                self._retry.wait()
            else:
                record = self._lookahead.take()
        self._capture.begin_test()
        self._slot.send({"op": "finishing"})
        return self._retired

    def _run_one(self, index: int) -> Message:
        place, items = self._places[index], self._session.items
        if place is None:
            return {"outcome": "missing", "message": "the process that was to run it collected other cases"}
        self._tally = Tally()
        self._retry.begin_test()
        self._capture.begin_test()
        self._repeats.prepare(items[place])
        self._slot.send({"op": "start", "test": index})
        if self._lockstep:
            self._slot.next_order()
        extras: Message = {}
        try:
            following = items[place + 1] if place + 1 < len(items) else None
            items[place].config.hook.pytest_runtest_protocol(item=items[place], nextitem=following)
            if not self._lookahead.has_chosen:
                self._close_protocol_of_a_plugin(items[place])
        except BaseException as error:  # pytest.exit, KeyboardInterrupt, or a plugin that broke
            if os.getpid() != self._pid:
                os._exit(1)
            errors = error_chain(error)
            self._tally.fail(f"it ended the pytest session: {errors[0]}", errors, traceback.format_exc())
            extras["output"] = read_output(self._slot.folder)
            self._retired = True
        if self._slot.interrupted:
            self._session.shouldfail = "a test was interrupted"
            return {}
        self._inspect(extras)
        self._measure(extras)
        if not self._retired and self._retry.is_granted(self._tally):
            extras["will_retry"] = True
        return {**self._tally.result(), **extras}

    def _close_protocol_of_a_plugin(self, item: pytest.Item) -> None:
        """One that runs the test in a child has left fixtures for the guessed `nextitem`, and not the real one."""
        self._session._setupstate.teardown_exact(self._lookahead.item_after(item))
        self._tally.add_output(read_output(self._slot.folder))
        self._capture.end_phase(item, "teardown")

    def _inspect(self, extras: Message) -> None:
        """Look at what the test did to this process."""
        if self._driver is not None and self._driver.has_context():
            extras["used_gpu"] = True
            fault = self._driver.fault()
            if fault is not None:
                self._retired = True
                extras["fault"] = fault
                self._tally.fail(f"it left the CUDA context spoiled: {fault}", [f"RuntimeError: CUDA error: {fault}"])
        if (hidden := self._hidden_skips.take()) and self._tally.outcome == "passed":
            self._tally.skip(hidden)
            extras["hidden_skip"] = True
        if leaked := self._leaks.find():
            extras["leaked"] = leaked
        if self._capture.damaged:
            self._retired = True
            try:  # now, since nothing is heard of a retired worker's end
                self._session._setupstate.teardown_exact(None)
            except (Exception, pytest.fail.Exception) as error:
                errors = error_chain(error)
                self._tally.fail(f"in teardown: {errors[0]}", errors, traceback.format_exc())
        if self._tally.outcome == "timeout":
            self._retired = True
        if self._is_sanitized and sanitizer.has_news(self._slot.folder, used_gpu="used_gpu" in extras):
            self._retired = True
        if self._retired:
            extras["retire"] = True

    def _measure(self, extras: Message) -> None:
        extras["peak_ram_mib"] = self._footprint.ram_mib()
        if setup := self._setups.take():
            extras["setup"] = setup
        if "used_gpu" in extras and not self._retired:
            extras.update(self._footprint.settle_gpu())
        if self._driver is not None:
            extras["ended"] = time.monotonic()
            extras["imported"] = builds.imported()
        if self._recorder is not None:
            extras["recorded"] = self._recorder.take()
        if self._warnings is not None:
            extras["warnings"] = self._warnings.take()
        extras.update(artifacts.set_aside(self._slot.folder))

    def _phase(self, item: pytest.Item, phase: str) -> Generator[None, Any, None]:
        pid = os.getpid()
        outcome = yield
        if os.getpid() != pid:
            end_stray_child(outcome.excinfo[1] if outcome.excinfo else None)
        self._capture.end_phase(item, phase)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, None]:
        if os.getpid() != self._pid:  # pytest-forked's child, whose own files are dropped unless it crashes
            self._capture.begin_test()
        yield from self._phase(item, "setup")
        self._setups.setup_ended()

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
        report, error = outcome.get_result(), call.excinfo.value
        if isinstance(error, pytest.skip.Exception):
            self._tally.skipped_by_marker = getattr(error, "_use_item_location", False)
        elif call.when != "call" and is_from_shared_teardown(error):
            self._retry.rule_out()  # the other tests that used the fixture would not run again
            if hasattr(report, "wasxfail"):  # the marker is about this test, which only happens to be the last
                report.outcome = "failed"
                del report.wasxfail
        if not report.skipped:
            report.gpumatrix_errors = error_chain(error)
        if report.failed and call.when != "teardown":  # which may hang or crash
            failure = {"message": first_line_of(report), "traceback": clip(report.longreprtext)}
            self._slot.send({"op": "failing", "errors": report.gpumatrix_errors, **failure})

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._tally.add(report)
        self.failures += report.failed
        if report.outcome in RERUNS:
            self._slot.send({"op": "rerun"})
