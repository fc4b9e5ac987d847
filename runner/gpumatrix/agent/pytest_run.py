"""Runs pytest as the collector, a worker or the controller, with gpumatrix in charge of its test loop."""

from __future__ import annotations

import gc
import os
import random
import sys

import pytest

from . import arguments, builds, controller, forked_worker, packages, processes, randomness
from .adapters import benchmarks
from .adapters.plugin import Adapters
from .collection import Collection
from .exit_status import ExitStatus
from .fork_safety import ForkSafety
from .identity import Identity
from .keeper import fork_kept
from .measuring import Measuring
from .node_ids import match
from .options import Options
from .own_cleanups import OwnCleanups
from .preload import ImportLog
from .protocol import Message
from .restart import follow_restarts
from .slot import Slot
from .terminal import Terminal
from .transcript import Recorder, writes_reports
from .worker import Worker
from .xdist_role import XdistRole
from .zygote import read_spec, take_slot


def run_pytest(slot: Slot, spec: Message, role: str) -> int:
    safety = ForkSafety(slot, spec["root"])
    director = Director(slot, spec, role, safety)
    if spec["spread"]:
        safety.watch_exit_handlers()
    if role == "collector" and (spec["side_by_side"] or not spec["sole_worker"]):
        safety.culprits.watch(cuda=spec["has_gpu"] and not spec["sole_worker"])
    try:
        code = int(pytest.main(arguments.for_pytest(spec), plugins=director.plugins))
    finally:
        safety.culprits.stop()  # where pytest gave up early, its timer would kill the process as it exits
    return director.exit_code(code)


class Director:
    def __init__(self, slot: Slot, spec: Message, role: str, safety: ForkSafety) -> None:
        self._slot, self._spec, self._safety = slot, spec, safety
        self._stop_following = follow_restarts(slot.folder, role, spec["root"])
        self._options, self._adapters, self._terminal = Options(slot, spec), Adapters(spec), Terminal(slot)
        self._collection = Collection(slot, spec, safety)
        self._measuring = Measuring(lambda: self._slot, spec)
        self._status = ExitStatus()
        self.plugins: list[object] = [self._options, self._measuring, self._adapters, self._terminal, self._status]
        self.plugins += [self, self._collection]
        self._is_controller = role == "controller"
        # Only the suite's start shows whether it needs a controller, so the first process starts as one would.
        self._may_control = role == "collector" and spec["side_by_side"] and not spec["controlled"]
        self._role = XdistRole(spec, safety.culprits, may_control=self._may_control)
        if spec["side_by_side"]:
            self.plugins.append(self._role)
            if not self._may_control:
                self._role.join(slot.folder)
        self._first_environment = dict(os.environ)
        self._imports = ImportLog(slot, spec["root"], safety.culprits) if role == "collector" else None
        self._session: pytest.Session | None = None  # once it has collected

    def exit_code(self, code: int) -> int:
        """Failed tests have been reported. What is left to tell is a session that a hook or a plugin failed."""
        if self._session is not None:
            self._role.leave()
            if not self._status.objection(self._session):
                return 0
            self._slot.send({"op": "objection", "status": code})
        sys.stderr.write(self._terminal.shown)
        return code

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        if self._slot.interrupted:  # it has unwound, and the session's clean-up might remove what others use
            os._exit(1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        if self._may_control and (self._safety.culprits.asked_role or controller.is_needed(session.config)):
            self._is_controller = True
        if self._is_controller:
            return True
        self._role.start_collecting(self._slot.folder)
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._session = session
        self._stop_following()
        self._safety.culprits.stop()
        if self._imports is not None:
            self._imports.stop()
        if self._is_controller:
            controller.control(self._slot, self._spec, session, self._first_environment)
            self._status.failures = session.testsfailed
            return True
        identities = self._collection.identities(session.items)
        if self._imports is not None:
            self._announce(session, identities)
        self._serve(session, identities)
        return True

    def _announce(self, session: pytest.Session, identities: list[Identity]) -> None:
        facts = {
            "unsafe": self._why_not_fork(session.config),
            "cleans_up": self._safety.cleans_up(session.config),
            "has_context": self._safety.has_context(),
            "installed": packages.installed(),
            "imported": builds.imported(),
            "notices": self._adapters.notices,
            "junit": self._options.junit,
            "records": self._records(session.config),
            **self._measuring.after_collection(),
        }
        if warnings := self._adapters.warnings:
            facts["warnings"] = {"limit": warnings.limit, "on_import": warnings.take()}
        self._slot.send({"op": "collected", **self._collection.describe(session, identities), **facts})

    def _why_not_fork(self, config: pytest.Config) -> str | None:
        if self._spec["sole_worker"]:
            return "it is the only worker"
        if self._spec["sanitizer"]:
            return "it has its own sanitizer"
        return self._measuring.hazard() or self._safety.hazard(config)

    def _records(self, config: pytest.Config) -> bool:
        return bool(self._spec["controlled"] or writes_reports(config))

    def _serve(self, session: pytest.Session, identities: list[Identity]) -> None:
        places = None
        if self._records(session.config) and (self._spec["side_by_side"] or not self._spec["sole_worker"]):
            benchmarks.leave_saving_to_the_controller(session.config)
        while (order := self._slot.next_order())["op"] == "fork":
            processes.reap()
            if places is None:
                places = self._places(identities)
                _put_off_garbage_collection()
            state = random.getstate()  # a fork reseeds it
            if fork_kept(order["folder"]):
                if self._safety.culprits.seeded:
                    random.setstate(state)
                randomness.renew()
                os.environ.update(order["env"])
                self._work_as_fork(session, places, order["folder"])
        if order["op"] == "work":
            self._work(session, self._places(identities))
        else:
            gc.freeze()  # no test left garbage here, and pytest's last search for some takes seconds in a large heap

    def _work_as_fork(self, session: pytest.Session, places: list[int | None], folder: str) -> None:
        """Never returns."""
        with forked_worker.never_unwinding():
            collector, self._slot = self._slot, take_slot(folder)
            forked_worker.renew(session.config, collector, self._slot)
            forked_worker.drop_exit_handlers()
            if self._spec["side_by_side"]:
                self._role.join(folder)
            cleanups = OwnCleanups(session.config)
            self._run_tests(session, places)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if session.testsfailed else pytest.ExitCode.OK
            session.config.hook.pytest_sessionfinish(session=session, exitstatus=session.exitstatus)
            cleanups.run()
            forked_worker.exit_early(self.exit_code(int(session.exitstatus)))

    def _work(self, session: pytest.Session, places: list[int | None]) -> None:
        if self._run_tests(session, places) and self._spec["spread"]:
            # Retired while others work: the session's clean-up might remove what they use.
            with forked_worker.never_unwinding():
                session._setupstate.teardown_exact(None)
            os._exit(0)

    def _run_tests(self, session: pytest.Session, places: list[int | None]) -> bool:
        """True if it retired."""
        self._measuring.become_worker()
        recorder = Recorder(session.config) if self._records(session.config) else None
        worker = Worker(self._slot, session, places, self._spec, recorder, self._adapters.warnings)
        retired = worker.run()
        self._measuring.report()
        self._status.failures = self._collection.failures + worker.failures
        return retired

    def _places(self, identities: list[Identity]) -> list[int | None]:
        catalog = read_spec(self._slot.folder, "catalog")
        mine = [(identity.function, identity.case, identity.id) for identity in identities]
        return match(catalog["tests"], mine, by_position=catalog["same_gpus"])


def _put_off_garbage_collection() -> None:
    """If a garbage collection were nearly due, each worker would run it, and so copy every page that it visits.

    This restarts the counts. Objects that stayed frozen would never be freed, and `gc.get_referrers` would miss them.
    """
    if gc.get_freeze_count() < 10_000:  # else the suite has frozen its own; Python 3.12 starts with a few hundred
        gc.freeze()
        gc.unfreeze()
