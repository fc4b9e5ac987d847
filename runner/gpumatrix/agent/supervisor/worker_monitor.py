"""Watches one worker: passes on what it says, keeps its deadlines, and reports for it when it dies."""

from __future__ import annotations

import binascii
import os
import shutil
import signal
import stat
import time

from ..channel import ARTIFACTS
from ..plugins.known_packages import TIMEOUT_BANNER
from ..processes import describe_exit, send
from ..protocol import (
    DeathEvidence,
    ExitedMessage,
    ExitMessage,
    FailingMessage,
    FromChild,
    ResultMessage,
    Spec,
    ToWorker,
    TryOutcome,
)
from ..sanitizer import log as sanitizer
from .child import Child, add_evidence
from .host import HostConnection

_PLUGIN_HEAD_START = 1.0  # pytest-timeout, where it is installed, gets the first try at a test's own limit
_MOST_BYTES, _MOST_FILES = 32 << 20, 100  # of one test's artifacts


class WorkerMonitor:
    def __init__(
        self,
        number: int,
        child: Child,
        spec: Spec,
        timeouts: list[float | None],
        host: HostConnection,
        living: dict[int, WorkerMonitor],
    ) -> None:
        """It is in `living` until its worker has ended."""
        self._number, self._child, self._spec, self._timeouts = number, child, spec, timeouts
        self._host, self._living = host, living
        self._test: int | None = None
        self._started = 0.0
        self._between_tests = 2 * spec["shutdown_timeout"]  # a thread that a test left may hold the GIL
        self._stage = "starting"
        self._retired = False
        self._awaits_retry = False
        self._failure: FailingMessage | None = None  # the running test's, if it has failed before its teardown
        self._reported_leaks: set[str] = set()
        self._expired: str | None = None  # the host's reason for ending it
        self._session_status: int | None = None  # the exit status with which a hook failed its session
        living[number], child.on_message = self, self._from_worker
        child.set_deadline(2 * spec["collect_timeout"])  # the heavy libraries may have to be imported first

    def from_host(self, message: ToWorker) -> None:
        if message["op"] == "lease":
            self._child.enqueue(message["records"])
            if self._test is None and self._stage == "between tests" and not self._awaits_retry:
                self._child.set_deadline(self._between_tests)
        elif message["op"] == "reclaim":
            self._host.send({"op": "returned", "worker": self._number, "tests": self._child.take_back()})
        elif message["op"] == "expire":
            self._expired = message["reason"]
            self._child.expire()
        elif message["op"] == "break_in":
            if self._test is not None and self._child.pid is not None:
                send(self._child.pid, signal.SIGINT)
        else:
            self._child.order(message)

    def _from_worker(self, child: Child, message: FromChild) -> None:
        if message["op"] == "start":
            self._test, self._started, child.postponed = message["test"], time.monotonic(), 0.0
            self._begin_try(message["test"])
            self._host.send(message)
            if self._spec["lockstep"] and self._spec["op"] == "open_pytest":
                self._host.flush()
                child.order({"op": "go"})
        elif message["op"] == "result":
            self._finish_test(message)
        elif message["op"] == "want_tests":
            if self._test is None:
                child.set_deadline(None)
            self._host.send(message)
        elif message["op"] == "ask_retry" or message["op"] == "fixtures_ready" or message["op"] == "covered":
            self._host.send(message)
        elif message["op"] == "working":
            self._stage = "between tests"
            child.set_deadline(None)
            self._host.send(message)
        elif message["op"] == "rerun" and self._test is not None:
            self._begin_try(self._test)
        elif message["op"] == "failing":
            self._failure = self._failure or message
        elif message["op"] == "session_failed":
            self._session_status = message["status"]
        elif message["op"] == "collecting":
            child.set_deadline(self._spec["collect_timeout"])
        elif message["op"] == "finishing":
            self._stage, seconds = "shutting down", self._spec["shutdown_timeout"]
            child.set_deadline(min(5, seconds) if self._retired else seconds)
        elif message["op"] == "exit":
            self._host.send(self._ended(message))

    def _begin_try(self, test: int) -> None:
        limit, self._failure = self._timeouts[test], None
        self._child.set_deadline(None if limit is None else limit + min(limit, _PLUGIN_HEAD_START))

    def _finish_test(self, result: ResultMessage) -> None:
        child, self._test = self._child, None
        self._retired, self._awaits_retry = result.get("retire", False), "will_retry" in result
        self._reported_leaks.update(result.get("leaked", ()))
        child.set_deadline(None if self._awaits_retry else self._between_tests)
        if child.postponed:
            result["duration"], result["debugged"] = min(result.get("duration", 0.0), self._seconds_in_test()), True
        if child.descendants_mib:
            result["peak_ram_mib"], child.descendants_mib = result.get("peak_ram_mib", 0) + child.descendants_mib, 0
        if "artifacts" in result:
            _attach_artifacts(result, os.path.join(child.folder, result.pop("artifacts")))
        if self._spec["sanitizer"]:
            result["unchecked"] = sanitizer.checked_no_kernel(child.folder, self._spec["scratch"])
        if self._retired and (report := self._sanitizer_report()):
            sanitizer.charge(result, str(self._spec["sanitizer"]), report)
        self._host.send(result)

    def _seconds_in_test(self) -> float:
        return max(0.0, (self._child.interrupted_at or time.monotonic()) - self._started - self._child.postponed)

    def _sanitizer_report(self) -> sanitizer.SanitizerReport | None:
        return sanitizer.read(self._child.folder) if self._spec["sanitizer"] else None

    def _ended(self, message: ExitMessage) -> ExitedMessage:
        child, code = self._child, message["code"]
        evidence, report = child.evidence(code), self._sanitizer_report()
        result = None if self._test is None else self._result_of_death(self._test, code, evidence)
        child.close()
        del self._living[self._number]
        exited: ExitedMessage = {"op": "exited", "worker": self._number}
        if result is not None:
            if report is not None:
                sanitizer.charge(result, str(self._spec["sanitizer"]), report)
            self._host.send(result)
            return exited
        hook_failed_it = self._session_status is not None and code == self._session_status
        # What retired it may well spoil its end too. But a hook's verdict stands.
        if self._expired or (self._retired and not hook_failed_it):
            return exited
        if report is not None and not self._retired:
            trouble, evidence["traceback"] = (
                f"{self._spec['sanitizer']}, outside any test: {report.summary}",
                report.text,
            )
            exited["status"] = "failed" if report.is_finding else "incomplete"
        elif self._stage == "shutting down" and code == 0:
            return {**exited, "leaked": [left for left in message["leaked"] if left not in self._reported_leaks]}
        elif hook_failed_it:
            trouble = f"a plugin or conftest failed the pytest session, with exit status {code}"
        else:
            stage = self._stage if self._stage == "between tests" else f"while {self._stage}"
            trouble = f"a worker {child.describe_end(code)} {stage}"
        add_evidence(exited, evidence)
        return {**exited, "trouble": trouble}

    def _result_of_death(self, test: int, code: int | None, evidence: DeathEvidence) -> ResultMessage:
        duration = self._seconds_in_test()
        outcome, message = self._cause_of_death(self._timeouts[test], duration, code, evidence["output"])
        result: ResultMessage = {"op": "result", "worker": self._number, "test": test, "outcome": outcome}
        add_evidence(result, evidence)
        result.update({"message": message, "duration": duration, "retire": True})
        if outcome == "crashed":
            result["code"] = code
        if self._spec["op"] == "open_commands":
            result["traceback"] = ""
        if self._failure is not None:  # the test's own error comes first, and is often why its teardown hung
            result["outcome"], result["errors"] = "failed", self._failure["errors"]
            result["message"] = f"{self._failure['message']}\nThen, in teardown: {message}"
            result["traceback"] = f"{self._failure['traceback']}\n\n{result['traceback']}"
        _attach_artifacts(result, os.path.join(self._child.folder, ARTIFACTS))
        return result

    def _cause_of_death(
        self, limit: float | None, duration: float, code: int | None, output: str
    ) -> tuple[TryOutcome, str]:
        if self._expired:
            return "timeout", self._expired
        if limit is not None and duration >= limit * 0.99 and (self._child.overdue or code == 1):
            return "timeout", f"still running after {limit:g} s, and was killed"
        if code == 1 and TIMEOUT_BANNER in output:
            return "timeout", "still running at pytest-timeout's limit, and was killed"
        return "crashed", f"its process {describe_exit(code)}"


def _attach_artifacts(result: ResultMessage, folder: str) -> None:
    """Moves the plain files that a test wrote for keeping into its result, and remarks on those past the limits."""
    left_out = []
    bytes_left = _MOST_BYTES
    for parent, _, names in os.walk(folder):
        for path in sorted(os.path.join(parent, name) for name in names):
            name = os.path.relpath(path, folder)
            content = _read_artifact(path, bytes_left) if len(result.get("files", ())) < _MOST_FILES else None
            if content is None:
                left_out.append(name)
            else:
                bytes_left -= len(content)
                result.setdefault("files", {})[name] = binascii.b2a_base64(content, newline=False).decode()
    shutil.rmtree(folder, ignore_errors=True)
    if left_out:
        limits = f"only plain files are kept, up to {_MOST_FILES} and {_MOST_BYTES >> 20} MiB for each test"
        result["remark"] = f"{left_out[0]}{f' and {len(left_out) - 1} more' * (len(left_out) > 1)} left out: {limits}"


def _read_artifact(path: str, most: int) -> bytes | None:
    try:
        status = os.lstat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > most:
            return None
        with open(path, "rb") as file:
            return file.read(most)
    except OSError:
        return None
