"""Makes workers look like xdist's to the suite, and carries what passes between those and a controller."""

from __future__ import annotations

import contextlib
import glob
import os
import pickle
import sys
import time
import types
from typing import Any, Callable

import pytest

from ..protocol import WORKER_ID, PytestSpec
from .known_packages import KNOWN_PLUGINS, REPORT_WRITERS, package_of, unknown_hooks

TURNED_OFF = {"numprocesses": 0, "dist": "no", "distload": False, "tx": [], "looponfail": False}  # its options
CONTROLLER_HOOKS = ("pytest_configure_node", "pytest_testnodedown")
_INPUT, _OUTPUT = "node", "workeroutput-"  # files: in a worker's folder, and beside it


def as_without_xdist(call: Callable[[], Any]) -> Any:
    """A plugin that sees xdist's variables may leave its work to xdist's own controller."""
    hidden = {name: os.environ.pop(name) for name in (WORKER_ID, f"{WORKER_ID}_COUNT") if name in os.environ}
    try:
        return call()
    finally:
        os.environ.update(hidden)


class XdistFixtures:
    """xdist's would call every worker "master"."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    @pytest.fixture(scope="session")
    def worker_id(self) -> str:
        return os.environ.get(WORKER_ID, "master")

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        return self._run_id


# In a worker


class _Attribute:
    """Of `Config`. One that xdist itself sets, in a session within the session, comes first."""

    def __init__(self, role: XdistRole, name: str) -> None:
        self._role, self._name = role, name

    def __get__(self, config: object, _: object = None) -> dict[str, object]:
        return self._role.look_up(config, self._name, sys._getframe(1))


class XdistRole:
    def __init__(self, spec: PytestSpec, on_asked: Callable[[Any, str], None], *, may_control: bool) -> None:
        """`on_asked` gets the frame and the attribute's name whenever the suite looks whether this is a worker."""
        self._spec, self._on_asked = spec, on_asked
        self._config: pytest.Config | None = None
        self._values: dict[str, dict[str, object]] = {}
        self._name_for_later = f"gw{spec['first_worker_id']}" if may_control else None
        if may_control:
            os.environ.pop(WORKER_ID, None)
        self._is_starting = True
        # Installed plugins that ask as pytest starts go on to look for xdist's own controller.
        self._not_told = {*KNOWN_PLUGINS, "pluggy"}
        self._folder = ""

    def join(self, folder: str) -> None:
        """Become the worker that the environment names."""
        self._folder = folder
        self._values = {"workerinput": _worker_input(self._spec, os.environ[WORKER_ID]), "workeroutput": {}}
        if self._spec["controlled"]:
            path = os.path.join(folder, _INPUT)
            while not os.path.exists(path):
                time.sleep(0.002)
            with open(path, "rb") as file:
                self._values["workerinput"], variables = pickle.load(file)
            if self._is_starting:  # a fork has them, and whatever its collection made of them
                os.environ.update(variables)

    def start_collecting(self, folder: str) -> None:
        """A process that may have become the controller is no worker until now."""
        if self._name_for_later is not None:
            os.environ[WORKER_ID] = self._name_for_later
            self.join(folder)
        self._is_starting = False

    def leave(self) -> None:
        if self._spec["controlled"] and self._values:
            scratch, name = os.path.split(self._folder)
            with open(os.path.join(scratch, _OUTPUT + name), "wb") as file:
                pickle.dump(self._values, file)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Any:
        self._config = early_config
        for name in ("workerinput", "workeroutput"):
            setattr(type(early_config), name, _Attribute(self, name))
        yield

    def look_up(self, config: object, name: str, frame: Any) -> dict[str, object]:
        while package_of(frame) == "xdist":  # its helpers ask for their caller
            frame = frame.f_back
        package = package_of(frame)
        is_installed = bool(package) and "-packages/" in frame.f_code.co_filename
        if self._is_starting and is_installed and package not in REPORT_WRITERS:
            self._not_told.add(package)
        if config is not self._config or package in self._not_told:
            raise AttributeError(name)
        self._on_asked(frame, name)
        if not self._values:
            raise AttributeError(name)
        return self._values[name]


def _worker_input(spec: PytestSpec, name: str) -> dict[str, object]:
    count = int(os.environ.get(f"{WORKER_ID}_COUNT", 1))
    return {"workerid": name, "workercount": count, "testrunuid": spec["run_id"], "mainargv": sys.argv}


# In the controller


def configure_node(config: pytest.Config, spec: PytestSpec, name: str, folder: str, variables: dict[str, str]) -> None:
    """Lets the suite add to a worker's `workerinput`, and leaves that in its folder with the controller's variables."""
    given = _worker_input(spec, name)
    _call(config, "pytest_configure_node", node=_node(config, workerinput=given))
    path = os.path.join(folder, _INPUT)
    with contextlib.suppress(FileNotFoundError):  # a spare that is no longer wanted
        with open(f"{path}.part", "wb") as file:
            pickle.dump((given, variables), file)
        os.rename(f"{path}.part", path)


def announce_nodes_down(config: pytest.Config, scratch: str) -> None:
    for path in sorted(glob.glob(glob.escape(os.path.join(scratch, _OUTPUT)) + "*")):
        with open(path, "rb") as file:
            _call(config, "pytest_testnodedown", node=_node(config, **pickle.load(file)), error=None)
        os.remove(path)


def _node(config: pytest.Config, **values: dict[str, object]) -> types.SimpleNamespace:
    gateway = types.SimpleNamespace(id=values["workerinput"]["workerid"])
    return types.SimpleNamespace(config=config, gateway=gateway, **values)


def _call(config: pytest.Config, name: str, **arguments: object) -> None:
    for implementation in reversed(unknown_hooks(config, name)):
        implementation.function(*(arguments[argument] for argument in implementation.argnames))
