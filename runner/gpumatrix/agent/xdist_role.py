"""What tells a suite whether its process is one of xdist's workers, and what passes between those and a controller."""

from __future__ import annotations

import os
import pickle
import sys
import time
from typing import Any

import pytest

from .culprits import Culprits
from .hooks import KNOWN_PLUGINS, REPORT_WRITERS
from .libraries import package_of
from .protocol import Message
from .seats import WORKER_ID

NODE, OUTPUT = "node", "workeroutput-"  # files: in a worker's folder, and beside it


def worker_input(spec: Message, name: str) -> Message:
    count = int(os.environ.get(f"{WORKER_ID}_COUNT", 1))
    return {"workerid": name, "workercount": count, "testrunuid": spec["run_id"], "mainargv": sys.argv}


class _Attribute:
    """Of `Config`. One that xdist itself sets, in a session within the session, comes first."""

    def __init__(self, role: XdistRole, name: str) -> None:
        self._role, self._name = role, name

    def __get__(self, config: object, _: object = None) -> Message:
        return self._role.look_up(config, self._name, sys._getframe(1))


class XdistRole:
    def __init__(self, spec: Message, culprits: Culprits, *, may_control: bool) -> None:
        self._spec, self._culprits = spec, culprits
        self._config: pytest.Config | None = None
        self._values: dict[str, Message] = {}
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
        self._values = {"workerinput": worker_input(self._spec, os.environ[WORKER_ID]), "workeroutput": {}}
        if self._spec["controlled"]:
            path = os.path.join(folder, NODE)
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
            with open(os.path.join(scratch, OUTPUT + name), "wb") as file:
                pickle.dump(self._values, file)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Any:
        self._config = early_config
        for name in ("workerinput", "workeroutput"):
            setattr(type(early_config), name, _Attribute(self, name))
        yield

    def look_up(self, config: object, name: str, frame: Any) -> Message:
        while package_of(frame) == "xdist":  # its helpers ask for their caller
            frame = frame.f_back
        package = package_of(frame)
        is_installed = bool(package) and "-packages/" in frame.f_code.co_filename
        if self._is_starting and is_installed and package not in REPORT_WRITERS:
            self._not_told.add(package)
        if config is not self._config or package in self._not_told:
            raise AttributeError(name)
        self._culprits.asked_role = True
        if package not in REPORT_WRITERS:
            self._culprits.note_own_value(frame, f"reads config.{name}")
        if not self._values:
            raise AttributeError(name)
        return self._values[name]
