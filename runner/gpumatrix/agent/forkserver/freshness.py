"""Under --watch a fork server outlives edits. This tells whether its imports are still what the suite would get."""

from __future__ import annotations

import builtins
import importlib
import os
import sys
import time
import types
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NoReturn

import pytest

from ..channel import Channel
from ..plugins.known_packages import HEAVY, installed_in, origin_of
from ..protocol import ROUND_VARIABLES, WORKER_VARIABLES, PytestSpec
from . import quick_exit

_CLOCK_SLACK = 20 * 10**6  # nanoseconds; file times are coarser than the clock
_Step = tuple[str, dict[str, str]]  # a library, and the variables that it was imported with


class Imported:
    """What a server has loaded, and with which variables."""

    def __init__(self, since: int) -> None:
        self.steps: dict[str, _Step] = {}  # by module
        self.own_variables: dict[str, str] = {}  # those that the libraries set
        self._stamps: dict[str, object] = {}
        self._packages = installed_in(sys.path[1:])
        quick_exit.before_imports()
        self.settle(since)

    def add_step(self, name: str, variables: dict[str, str]) -> None:
        """`name` has just been imported."""
        step = name.partition(".")[0], variables
        self.steps.update({new: step for new in sys.modules.keys() - self.steps if new.partition(".")[0] in HEAVY})
        self.own_variables.update(os.environ.items() - variables.items())

    def settle(self, since: int) -> None:
        """After some imports. A file that changed meanwhile never counts as the same."""
        now = time.time_ns()
        for file in set(_module_files()) - self._stamps.keys():
            stamp = _stamp(file)
            self._stamps[file] = "unknown" if stamp and since - _CLOCK_SLACK <= stamp[0] <= now else stamp
        quick_exit.spare_what_is_imported()

    def what_changed(self) -> str | None:
        if installed_in(sys.path[1:]) != self._packages:
            return "the installed packages have changed"
        return next((f"{file} has changed" for file, stamp in self._stamps.items() if _stamp(file) != stamp), None)


class FreshnessPlugin:
    """In a collector. A conftest may now set another variable, or another path, before it imports a library."""

    def __init__(self, channel: Channel, spec: PytestSpec, imported: Imported) -> None:
        self._channel, self._root, self._imported = channel, spec["root"], imported
        self._unchecked = dict(imported.steps) if spec["kept"] else {}
        if spec["kept"] and (change := imported.what_changed()):
            self._give_up(change)
        importlib.invalidate_caches()
        # No finder is asked for a module that is loaded already.
        self._import, self._import_module = builtins.__import__, importlib.import_module
        builtins.__import__, importlib.import_module = self._checked_import, self._checked_import_module

    def _checked_import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> types.ModuleType:
        __tracebackhide__ = True
        if not level:
            self._check(name, fromlist or ())
        return self._import(name, globals, locals, fromlist, level)

    def _checked_import_module(self, name: str, package: str | None = None) -> types.ModuleType:
        __tracebackhide__ = True
        self._check(name, ())
        return self._import_module(name, package)

    def _check(self, name: str, within: Iterable[str]) -> None:
        library = str(name).partition(".")[0]
        for module in (library, name, *(f"{name}.{part}" for part in within)) if library in HEAVY else ():
            if step := self._unchecked.get(module):
                self._unchecked = {
                    other: its
                    for other, its in self._unchecked.items()
                    if its is not step or library not in (step[0], other.partition(".")[0])
                }
                self._compare(library, step[1])

    def _compare(self, library: str, then: dict[str, str]) -> None:
        now, own = dict(os.environ), self._imported.own_variables
        for name in sorted({name for name, _ in now.items() ^ then.items()} - {*WORKER_VARIABLES, *ROUND_VARIABLES}):
            if name not in own or now.get(name) != own[name]:
                self._give_up(f"{name} has changed")
        if loaded := sys.modules.pop(library, None):
            origin, sys.modules[library] = origin_of(library), loaded
            if origin != getattr(loaded, "__file__", origin):
                self._give_up(f"{library} is now found elsewhere")

    def _give_up(self, reason: str) -> NoReturn:
        self._channel.send({"op": "stale", "reason": reason})
        os._exit(0)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self) -> Generator[None, Any, None]:
        yield
        self._unchecked = {}
        if builtins.__import__ == self._checked_import:
            builtins.__import__ = self._import
        if importlib.import_module == self._checked_import_module:
            importlib.import_module = self._import_module
        inside = self._root + os.sep
        files = [file.removeprefix(inside) for file in _module_files() if file.startswith(inside)]
        self._channel.send({"op": "project_modules", "files": files})


def _module_files() -> Iterator[str]:
    for module in list(sys.modules.values()):
        # Past any attribute hook, which would wake a lazy module.
        if issubclass(type(module), types.ModuleType):
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str):
                yield file


def _stamp(file: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
