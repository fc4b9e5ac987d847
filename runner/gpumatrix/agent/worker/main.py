"""Runs pytest as the collector, a worker or the controller, with gpumatrix in charge of its test loop."""

from __future__ import annotations

import gc
import os
import random
import sys
import time

import pytest

from .. import processes
from ..channel import Channel, open_channel
from ..node_ids import match
from ..plugins import adapters, gpu_libraries, pytest_private
from ..plugins.known_packages import installed_in
from ..plugins.pytest_cov import CoverageAdapter
from ..plugins.xdist import XdistRole
from ..protocol import CollectedMessage, ForkWorkerMessage, PytestSpec, Role
from ..reaper import fork_under_reaper
from ..tracing import logs
from . import controller, forking, own_code
from .capture import QuietTerminal
from .collection import CaseIdentity, CollectionPlugin
from .debugger import Debugger
from .display import display_options, warnings_so_far
from .fork_safety import ForkSafety, ImportLog
from .live import LiveOutput
from .options import OptionsPlugin
from .results import ExitStatus
from .run_tests import TestLoop


def run_pytest(channel: Channel, spec: PytestSpec, role: Role, arguments: list[str], plugins: list[object]) -> int:
    own_code.insist_on(spec["root"])
    logs.begin_collection()
    safety = ForkSafety(channel, spec["root"])
    plugin = MainPlugin(channel, spec, role, safety)
    if spec["spread"]:
        safety.watch_exit_handlers()
    if role == "collector" and (spec["side_by_side"] or not spec["sole_worker"]):
        safety.blockers.watch(cuda=spec["has_gpu"] and not spec["sole_worker"], names=not spec["serial"])
    try:
        code = int(pytest.main(arguments, plugins=[*plugin.plugins, *plugins]))
    finally:
        safety.blockers.stop()  # where pytest gave up early, its timer would kill the process as it exits
    return plugin.exit_code(code)


class MainPlugin:
    def __init__(self, channel: Channel, spec: PytestSpec, role: Role, safety: ForkSafety) -> None:
        self._channel, self._spec, self._safety = channel, spec, safety
        self._stop_following = forking.follow_restarts(channel.folder, role, spec["root"])
        self._options, self._adapters = OptionsPlugin(channel, spec), adapters.Adapters(spec)
        self._terminal = QuietTerminal(channel)
        self._collection = CollectionPlugin(channel, spec, safety)
        self._coverage = CoverageAdapter(lambda: self._channel, spec)
        self._status = ExitStatus()
        self._debugger = Debugger(lambda: self._channel, spec)
        self._live = LiveOutput(lambda: self._channel, self._terminal.hide, from_the_start=role == "collector")
        self.plugins: list[object] = [self._options, self._coverage, self._adapters, self._terminal, self._status]
        self.plugins += [self, self._collection, self._debugger, self._live]
        self._is_controller = role == "controller"
        # Only the suite's start shows whether it needs a controller, so the first process starts as one would.
        self._may_control = role == "collector" and spec["side_by_side"] and not spec["controlled"]
        self._xdist = XdistRole(spec, safety.blockers.note_role_asked, may_control=self._may_control)
        if spec["side_by_side"]:
            self.plugins.append(self._xdist)
            if not self._may_control:
                self._xdist.join(channel.folder)
        self._first_environment = dict(os.environ)
        self._imports = ImportLog(channel, spec["root"], safety.blockers) if role == "collector" else None
        self._session: pytest.Session | None = None  # once it has collected
        self._started, self._seconds_to_collect = time.monotonic(), 0.0

    def exit_code(self, code: int) -> int:
        """Failed tests have been reported. What is left to tell is a session that a hook or a plugin failed."""
        if self._session is not None:
            self._xdist.leave()
            if not self._status.is_failed_by_a_hook(self._session):
                return 0
            self._channel.send({"op": "session_failed", "status": code})
        sys.stderr.write(self._terminal.shown)
        return code

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        if self._channel.interrupted:  # it has unwound, and the session's clean-up might remove what others use
            os._exit(1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        if self._may_control and (self._safety.blockers.asked_role or controller.is_needed(session.config)):
            self._is_controller = True
        if self._is_controller:
            return True
        self._xdist.start_collecting(self._channel.folder)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._session = session
        self._seconds_to_collect = time.monotonic() - self._started
        logs.end_collection(session.config.pluginmanager.get_plugins())
        self._debugger.resume()
        self._stop_following()
        self._safety.blockers.stop()
        if self._imports is not None:
            self._imports.stop()
        if self._is_controller:
            controller.control(self._channel, self._spec, session, self._first_environment)
            self._status.failures = session.testsfailed
            return True
        identities = self._collection.identities(session.items)
        if self._imports is not None:
            self._send_collected(session, identities)
        self._serve(session, identities)
        return True

    def _send_collected(self, session: pytest.Session, identities: list[CaseIdentity]) -> None:
        collected: CollectedMessage = {
            "op": "collected",
            "unsafe": self._why_not_fork(session.config),
            "cleans_up": self._safety.cleans_up(session.config),
            "has_context": self._safety.has_context(),
            "installed": {"python": sys.version.split()[0], "packages": installed_in(sys.path)},
            "imported": gpu_libraries.loaded_paths(),
            "notices": self._adapters.notices,
            "junit": self._options.junit,
            "records": self._records(session.config),
            "spares": 0,  # the supervisor knows
            "tests": self._collection.describe_tests(session, identities),
            "files": self._collection.files(),
            "deselected": self._collection.deselected,
            "visited": self._collection.visited(),
            "patterns": session.config.getini("python_files"),
            "display": display_options(session.config, self._options.colour),
            "raised": warnings_so_far(session.config, self._spec["root"]),
        }
        self._coverage.add_to(collected)
        if warnings := self._adapters.warnings:
            collected["warnings"] = {"limit": warnings.limit, "on_import": warnings.take()}
        self._channel.send(collected)

    def _why_not_fork(self, config: pytest.Config) -> str | None:
        if self._spec["sole_worker"]:
            return "it is the only worker"
        if self._spec["sanitizer"]:
            return "it has its own sanitizer"
        return self._coverage.hazard() or self._safety.hazard(config)

    def _records(self, config: pytest.Config) -> bool:
        return bool(self._spec["controlled"] or adapters.writes_reports(config))

    def _serve(self, session: pytest.Session, identities: list[CaseIdentity]) -> None:
        places = None
        if self._records(session.config) and (self._spec["side_by_side"] or not self._spec["sole_worker"]):
            adapters.leave_benchmarks_unsaved(session.config)
        order = self._channel.next_order()
        while order["op"] == "fork_worker":
            processes.reap()
            if places is None:
                places = self._places(identities)
                forking.put_off_garbage_collection()
            state = random.getstate()  # a fork reseeds it
            if fork_under_reaper(order["folder"]):
                if self._safety.blockers.seeded:
                    random.setstate(state)
                gpu_libraries.reseed()
                os.environ.update(order["env"])
                self._work_as_fork(session, places, order)
            order = self._channel.next_order()
        if order["op"] == "work":
            self._channel.worker = order["worker"]
            self._work(session, self._places(identities))
        else:
            gc.freeze()  # no test left garbage here, and pytest's last search for some takes seconds in a large heap

    def _work_as_fork(self, session: pytest.Session, places: list[int | None], order: ForkWorkerMessage) -> None:
        """Never returns."""
        with forking.never_unwinding():
            collector, self._channel = self._channel, open_channel(order["folder"])
            self._channel.worker, self._seconds_to_collect = order["worker"], 0.0
            forking.switch_channel(session.config, collector, self._channel)
            forking.drop_exit_handlers()
            if self._spec["side_by_side"]:
                self._xdist.join(order["folder"])
            cleanups = pytest_private.WorkerCleanups(session.config)
            self._run_tests(session, places)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if session.testsfailed else pytest.ExitCode.OK
            session.config.hook.pytest_sessionfinish(session=session, exitstatus=session.exitstatus)
            cleanups.run()
            forking.exit_early(self.exit_code(int(session.exitstatus)))

    def _work(self, session: pytest.Session, places: list[int | None]) -> None:
        if self._run_tests(session, places) and self._spec["spread"]:
            # Retired while others work: the session's clean-up might remove what they use.
            with forking.never_unwinding():
                pytest_private.tear_down(session)
            os._exit(0)

    def _run_tests(self, session: pytest.Session, places: list[int | None]) -> bool:
        """True if it retired."""
        self._channel.forget_output()
        self._live.start()
        self._coverage.become_worker()
        recorder = controller.ReportRecorder(session.config) if self._records(session.config) else None
        loop = TestLoop(self._channel, session, places, self._spec, recorder, self._adapters.warnings, self._debugger)
        retired = loop.run(self._seconds_to_collect)
        self._coverage.report()
        self._status.failures = self._collection.failures + loop.failures
        return retired

    def _places(self, identities: list[CaseIdentity]) -> list[int | None]:
        """For each test of the catalog, its place in this process's collection."""
        catalog = self._channel.read_catalog()
        mine = [(identity.function, identity.case, identity.id) for identity in identities]
        return match(catalog["tests"], mine, by_position=catalog["same_gpus"])
