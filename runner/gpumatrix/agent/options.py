"""The pytest plugin that bends a project's options to the plan."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from .protocol import Message
from .seats import WORKER_ID
from .slot import Slot, temporary_folder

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
    "color": "no",
}


class _XdistFixtures:
    """xdist's would call every worker "master"."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    @pytest.fixture(scope="session")
    def worker_id(self) -> str:
        return os.environ.get(WORKER_ID, "master")

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        return self._run_id


class Options:
    def __init__(self, slot: Slot, spec: Message) -> None:
        self._slot, self._spec = slot, spec
        self.junit: str | None = None  # where pytest was told to write its own report

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, None]:
        early_config.known_args_namespace.capture = "no"  # `Capture` does that, and the suite still sees its option
        object.__setattr__(early_config.invocation_params, "args", tuple(sys.argv[1:]))
        # After xdist's own, and before any conftest's.
        early_config.pluginmanager.register(_XdistFixtures(self._spec["run_id"]))
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        options = config.option
        if getattr(options, "xmlpath", None):
            self.junit = os.path.abspath(os.path.expanduser(os.path.expandvars(options.xmlpath)))
            if self.junit.startswith(self._spec["root"] + os.sep):
                self.junit = os.path.relpath(self.junit, self._spec["root"])
        for name, value in _OVERRIDES.items():
            if hasattr(options, name):
                setattr(options, name, value)
        for name in ("keyword", "markexpr"):
            own, narrower = getattr(options, name), self._spec[name]
            if narrower:
                setattr(options, name, f"({own}) and ({narrower})" if own else narrower)
        options.basetemp = temporary_folder(self._slot.folder)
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
