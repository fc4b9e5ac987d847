"""Watches one worker: relays what it says, keeps its time, and speaks for it when it dies."""

from __future__ import annotations

import os
import time
from typing import Callable

from . import artifacts
from .child import Child
from .processes import describe_exit
from .protocol import Message
from .sanitizer import launches
from .sanitizer import log as sanitizer

# pytest-timeout, where it is installed, gets the first try at a test's own limit.
_PLUGIN_HEAD_START = 1.0
_PLUGINS_BANNER = "+++ Timeout +++"  # in its thread mode, it ends the process itself


class WorkerWatch:
    _child: Child

    def __init__(
        self,
        number: int,
        spec: Message,
        timeouts: list[float | None],
        tell_host: Callable[[Message], None],
        living: dict[int, WorkerWatch],
    ) -> None:
        self._number, self._spec, self._timeouts, self._tell_host, self._living = (
            number,
            spec,
            timeouts,
            tell_host,
            living,
        )
        self._test: int | None = None
        self._started = 0.0
        self._between_tests = 2 * spec["shutdown_timeout"]  # a thread that a test left may hold the GIL
        self._stage = "starting"
        self._retired = False
        self._is_pausing = False  # before another try
        self._failure: Message | None = None  # the running test's, if it has failed before its teardown
        self._told_of: set[str] = set()  # leftover processes
        self._expired: str | None = None
        self._objection: int | None = None  # the exit status that a hook gave its session
        living[number] = self

    def adopt(self, child: Child) -> None:
        self._child = child
        child.on_message = self.on_message

    def let_go(self) -> None:
        self._child.order({"op": "go"})

    def obey(self, message: Message) -> None:
        if message["op"] == "lease":
            self._child.enqueue(message["records"])
            if self._test is None and self._stage == "between tests" and not self._is_pausing:
                self._child.allow(self._between_tests)
        elif message["op"] == "reclaim":
            self._tell({"op": "returned", "tests": self._child.take_back()})
        elif message["op"] in ("retry_answer", "retry"):
            self._child.order(message)
        elif message["op"] == "expire":
            self._expired = message["reason"]
            self._child.expire()

    def on_message(self, child: Child, message: Message) -> None:
        op = message["op"]
        if op == "start":
            self._test, self._started = message["test"], time.monotonic()
            self._allow_a_try(message["test"])
        elif op == "rerun" and self._test is not None:
            self._allow_a_try(self._test)
            return
        elif op == "failing":
            self._failure = self._failure or message
            return
        elif op == "objection":
            self._objection = message["status"]
            return
        elif op == "result":
            self._test = None
            self._retired = message.get("retire", False)
            self._is_pausing = "will_retry" in message
            self._told_of.update(message.get("leaked", ()))
            child.allow(None if self._is_pausing else self._between_tests)
            if child.offspring_mib:
                message["peak_ram_mib"], child.offspring_mib = message.get("peak_ram_mib", 0) + child.offspring_mib, 0
            if "artifacts" in message:
                message.update(artifacts.pack(os.path.join(child.folder, message.pop("artifacts"))))
            if self._spec["sanitizer"]:
                message["unchecked"] = launches.none_since_last_asked(child.folder, self._spec["scratch"])
            if self._retired:
                message = self._charged(message, self._sanitizer_report())
        elif op == "unforkable":
            return
        elif op == "want_tests" and self._test is None:
            child.allow(None)
        elif op == "working":
            self._stage = "between tests"
            child.allow(None)
        elif op == "collecting":
            child.allow(self._spec["collect_timeout"])
            return
        elif op == "finishing":
            self._stage = "shutting down"
            child.allow(min(5, self._spec["shutdown_timeout"]) if self._retired else self._spec["shutdown_timeout"])
            return
        elif op == "exit":
            message = self._ended(child, message["code"], message["leaked"])
        self._tell(message)

    def _allow_a_try(self, test: int) -> None:
        limit, self._failure = self._timeouts[test], None
        self._child.allow(None if limit is None else limit + min(limit, _PLUGIN_HEAD_START))

    def _tell(self, message: Message) -> None:
        message["worker"] = self._number
        self._tell_host(message)

    def _ended(self, child: Child, code: int | None, leaked: list[str]) -> Message:
        remains = child.remains(code)
        if self._test is not None:
            remains.update(artifacts.pack(os.path.join(child.folder, artifacts.FOLDER)))
        report = self._sanitizer_report()
        child.close()
        del self._living[self._number]
        if self._test is not None:
            self._tell(self._charged(self._after_failure(self._result_of_death(self._test, code, remains)), report))
            return {"op": "exited"}
        # What retired it may well spoil its end too. But a hook's verdict stands.
        if self._expired or (self._retired and (self._objection is None or code != self._objection)):
            return {"op": "exited"}
        if report is not None and not self._retired:
            trouble = f"{self._spec['sanitizer']}, outside any test: {report.summary}"
            status = "failed" if report.is_finding else "incomplete"
            return {"op": "exited", "trouble": trouble, "status": status, **remains, "traceback": report.text}
        if self._stage == "shutting down" and code == 0:
            return {"op": "exited", "leaked": [command for command in leaked if command not in self._told_of]}
        if self._objection is not None and code == self._objection:
            trouble = f"a plugin or conftest failed the pytest session, with exit status {code}"
            return {"op": "exited", "trouble": trouble, **remains}
        ending = "hung" if child.overdue else describe_exit(code)
        stage = self._stage if self._stage == "between tests" else f"while {self._stage}"
        return {"op": "exited", "trouble": f"a worker {ending} {stage}", "stage": self._stage, **remains}

    def _sanitizer_report(self) -> sanitizer.Report | None:
        return sanitizer.read(self._child.folder) if self._spec["sanitizer"] else None

    def _charged(self, result: Message, report: sanitizer.Report | None) -> Message:
        return result if report is None else sanitizer.charge(result, self._spec["sanitizer"], report)

    def _after_failure(self, death: Message) -> Message:
        """The test's own error comes first, and is often why its teardown hung."""
        if self._failure is None:
            return death
        message = f"{self._failure['message']}\nThen, in teardown: {death['message']}"
        traceback = f"{self._failure['traceback']}\n\n{death['traceback']}"
        return {
            **death,
            "outcome": "failed",
            "errors": self._failure["errors"],
            "message": message,
            "traceback": traceback,
        }

    def _result_of_death(self, test: int, code: int | None, remains: Message) -> Message:
        duration = (self._child.interrupted_at or time.monotonic()) - self._started
        limit = self._timeouts[test]
        if self._spec.get("commands"):
            remains["traceback"] = ""
        result = {"op": "result", "test": test, "duration": duration, "retire": True, **remains}
        if self._expired:
            return {**result, "outcome": "timeout", "message": self._expired}
        if limit is not None and duration >= limit * 0.99 and (self._child.overdue or code == 1):
            return {**result, "outcome": "timeout", "message": f"still running after {limit:g} s, and was killed"}
        if code == 1 and _PLUGINS_BANNER in remains["output"]:
            return {
                **result,
                "outcome": "timeout",
                "message": "still running at pytest-timeout's limit, and was killed",
            }
        return {**result, "outcome": "crashed", "code": code, "message": f"its process {describe_exit(code)}"}
