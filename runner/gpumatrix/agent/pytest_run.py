"""Runs pytest as the collector or as a worker, with gpumatrix in charge of its test loop."""

from __future__ import annotations

import gc
import glob
import io
import os
import random
import sys
from collections.abc import Generator
from typing import Any

import pytest

from . import processes
from .collection import Collection
from .fork_safety import ForkSafety, is_measured
from .forked_worker import disown_inheritance, work_and_exit
from .identity import Identity
from .keeper import fork_kept
from .naming import match
from .preload import ImportLog
from .slot import Slot
from .wire import Message
from .worker import Worker
from .zygote import read_spec

_MARKERS = (
    "needs_gpu(count=1, memory=None, capability=None, exclusive=False): what a test needs of its GPUs",
    "distributed(num_gpus): how many GPUs a test needs",
    "xdist_group(name): tests that run in one process",
    "timeout(seconds): a test's time limit",
)

# Options that would choose, stop or spread tests behind the plan's back, or write one file from every worker.
_OVERRIDES = {
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
    "maxfail": 0,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "usepdb": False,
    "trace": False,
    "cacheclear": False,
    "xmlpath": None,
}


def run_pytest(slot: Slot, spec: Message, role: str) -> int:
    safety = ForkSafety(slot)
    collection = Collection(slot, spec, safety)
    director = Director(slot, spec, role, collection, safety)
    arguments = [
        *_paths(spec),
        *spec["args"],
        f"--rootdir={spec['root']}",
        "--capture=no",
        "--color=no",
        "-pno:gpumatrix",
    ]
    sys.argv = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *arguments]
    return director.exit_code(int(pytest.main(arguments, plugins=[director, collection])))


def _paths(spec: Message) -> list[str]:
    paths = []
    for test in spec["tests"]:
        path, separator, rest = test.partition("::")
        whole = os.path.normpath(os.path.join(spec["root"], path))
        if os.path.exists(whole):
            # Relative, since pytest refuses brackets in an argument and the root may have them.
            paths.append(os.path.join(".", os.path.relpath(whole)) + separator + rest)
        elif matches := glob.glob(os.path.join(glob.escape(spec["root"]), path), recursive=True):
            paths += sorted(os.path.join(".", os.path.relpath(found)) for found in matches)
        else:
            paths.append(test if "--pyargs" in spec["args"] else os.path.relpath(whole))
    return paths


class Director:
    def __init__(self, slot: Slot, spec: Message, role: str, collection: Collection, safety: ForkSafety) -> None:
        self._slot, self._spec, self._role, self._collection, self._safety = slot, spec, role, collection, safety
        self._imports = ImportLog() if role == "collector" else None
        self._junit: str | None = None
        self._collected = False
        self._worked = False
        self._saw_failure = False
        self._summary = io.StringIO()

    def exit_code(self, code: int) -> int:
        """Failed tests have been reported. What is left to tell is a session that a hook failed."""
        if not self._collected:
            sys.stderr.write(self._summary.getvalue())
            return code
        if self._worked and (code == pytest.ExitCode.INTERNAL_ERROR or (code == 1 and not self._saw_failure)):
            sys.stderr.write(self._summary.getvalue())
            return code
        return 0

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        options = config.option
        if getattr(options, "xmlpath", None):
            self._junit = os.path.relpath(os.path.expanduser(os.path.expandvars(options.xmlpath)), self._spec["root"])
        for name, value in _OVERRIDES.items():
            if hasattr(options, name):
                setattr(options, name, value)
        for name in ("keyword", "markexpr"):
            own, narrower = getattr(options, name), self._spec[name]
            if narrower:
                setattr(options, name, f"({own}) and ({narrower})" if own else narrower)
        options.basetemp = self._slot.path("tmp")
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for marker in _MARKERS:
            config.addinivalue_line("markers", marker)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._slot.watch_stack()  # pytest has pointed faulthandler elsewhere
        manager = session.config.pluginmanager
        for name in ("lfplugin", "nfplugin"):  # each worker would overwrite the user's cache with its own part
            if manager.has_plugin(name):
                manager.unregister(name=name)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """Plugins expect a terminal reporter, but its output must not land in a test's."""
        manager = session.config.pluginmanager
        standard: Any = manager.get_plugin("terminalreporter")
        if standard is None:
            return
        standard._tw._file = self._summary
        # Nor may it keep every report in memory.
        manager.unregister(standard)
        standard.pytest_runtest_logstart = standard.pytest_runtest_logreport = standard.pytest_runtest_logfinish = None
        manager.register(standard, "terminalreporter")
        self._slot.forget_output()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._saw_failure |= report.failed

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._saw_failure |= report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._collected = True
        identities = self._collection.identities(session.items)
        if self._imports is None:
            self._work(session, identities)
            return True
        preload = self._imports.stop(self._spec["root"])
        description = self._collection.describe(session, identities)
        unsafe = self._safety.hazard(session.config)
        preload = preload if unsafe and not is_measured() else []
        self._slot.send({"op": "collected", **description, "unsafe": unsafe, "preload": preload, "junit": self._junit})
        del description
        self._serve(session, identities)
        return True

    def _serve(self, session: pytest.Session, identities: list[Identity]) -> None:
        places = None
        while (order := self._slot.next_order())["op"] == "fork":
            processes.reap()
            if places is None:
                places = self._places(identities)
                gc.freeze()  # or each worker's first collection would copy every page
            state = random.getstate()  # a fork reseeds it
            if fork_kept(order["folder"]):
                random.setstate(state)
                collector, self._slot = self._slot, Slot(order["folder"])
                self._slot.send({"op": "born", "pid": os.getpid()})
                disown_inheritance(session.config, collector, self._slot)
                work_and_exit(Worker(self._slot, session, places, self._spec["has_gpu"]).run, session)
        if order["op"] == "work":
            self._work(session, identities)

    def _places(self, identities: list[Identity]) -> list[int | None]:
        return match(read_spec(self._slot.folder, "catalog")["tests"], [(i.function, i.case, i.id) for i in identities])

    def _work(self, session: pytest.Session, identities: list[Identity]) -> None:
        self._worked = True
        Worker(self._slot, session, self._places(identities), self._spec["has_gpu"]).run()
