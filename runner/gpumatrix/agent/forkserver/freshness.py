"""Under --watch a fork server outlives edits. This tells whether its imports are still what the suite would get."""

from __future__ import annotations

import builtins
import functools
import gc
import importlib
import json
import os
import sys
import time
import types
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Callable, NoReturn

import pytest

from ..channel import Channel
from ..plugins.known_packages import HEAVY, installed_in, origin_of, package_of
from ..protocol import ROUND_VARIABLES, WORKER_VARIABLES, PytestSpec

_CLOCK_SLACK = 20 * 10**6  # nanoseconds; file times are coarser than the clock
_NOT_FOR_LIBRARIES = {*WORKER_VARIABLES, *ROUND_VARIABLES, "COVERAGE_FILE"}
_Step = tuple[str, dict[str, str]]  # a library, and the variables that it was imported with


class Imported:
    """What a server has loaded, and with which variables."""

    def __init__(self, folder: str, since: int) -> None:
        self.notes = Path(folder, "imports.json")  # what each collector leaves for the next
        self.notes.write_text(json.dumps({"importers": {}, "plugins": {}}))
        self.steps: dict[str, _Step] = {}  # by module
        self.own_variables: dict[str, str] = {}  # those that the libraries set
        self._stamps: dict[str, object] = {}
        self._packages = installed_in(sys.path[1:])
        gc.get_objects, gc.get_referrers = _thawing(gc.get_objects), _thawing(gc.get_referrers)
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
        gc.freeze()  # or else searching the libraries for garbage at each fork's exit would be most of a round

    def has_loaded(self, file: str) -> bool:
        return file in self._stamps

    def what_changed(self) -> str | None:
        if installed_in(sys.path[1:]) != self._packages:
            return "the installed packages have changed"
        return next((f"{file} has changed" for file, stamp in self._stamps.items() if _stamp(file) != stamp), None)


class FreshnessPlugin:
    """In a collector. The suite may now import a library with another variable or path, or later, or not at all."""

    def __init__(self, channel: Channel, spec: PytestSpec, imported: Imported) -> None:
        self._channel, self._root, self._imported = channel, spec["root"], imported
        self._unchecked = dict(imported.steps) if spec["kept"] else {}
        self._importers: dict[str, tuple[str, set[str]]] = {}  # each file's stamp, and the modules that it led to
        self._notes = json.loads(imported.notes.read_bytes())
        if spec["kept"] and (change := imported.what_changed()):
            self._give_up(change)
        for file, name in self._notes["plugins"].items():
            if name in self._unchecked and not imported.has_loaded(file):
                self._give_up(f"{name} imports {os.path.relpath(file, self._root)}")
        importlib.invalidate_caches()
        # No finder is asked for a module that is loaded already.
        self._import, self._import_module = builtins.__import__, importlib.import_module
        builtins.__import__, importlib.import_module = self._checked_import, self._checked_import_module

    def _checked_import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> types.ModuleType:
        __tracebackhide__ = True
        before = None if level else self._check(name, fromlist or ())
        try:
            return self._import(name, globals, locals, fromlist, level)
        finally:
            self._note_project_code(name, before)

    def _checked_import_module(self, name: str, package: str | None = None) -> types.ModuleType:
        __tracebackhide__ = True
        before = self._check(name, ())
        try:
            return self._import_module(name, package)
        finally:
            self._note_project_code(name, before)

    def _note_project_code(self, name: str, before: set[str] | None) -> None:
        """A library may import some, by a path that only pytest sets and so the server lacks."""
        for file in () if before is None else set(_module_files()) - before:
            if file.startswith(self._root + os.sep) and "-packages/" not in file:
                self._notes["plugins"][file] = name

    def _check(self, name: str, within: Iterable[str]) -> set[str] | None:
        """Returns the files that are loaded, if the suite is about to load a library itself."""
        library = str(name).partition(".")[0]
        if library not in HEAVY:
            return None
        modules = (library, name, *(f"{name}.{part}" for part in within))
        importers = _files_being_imported(self._root)
        for file in importers:
            self._importers.setdefault(file, (str(_stamp(file)), set()))[1].update(modules)
        for module in modules:
            if step := self._unchecked.get(module):
                self._unchecked = {
                    other: its
                    for other, its in self._unchecked.items()
                    if its is not step or library not in (step[0], other.partition(".")[0])
                }
                self._compare(library, step[1])
        return set(_module_files()) if importers and name not in sys.modules else None

    def _compare(self, library: str, then: dict[str, str]) -> None:
        now, own = dict(os.environ), self._imported.own_variables
        for name in sorted({name for name, _ in now.items() ^ then.items()} - _NOT_FOR_LIBRARIES):
            if name not in own or now.get(name) != own[name]:
                self._give_up(f"{name} has changed")
        if loaded := sys.modules.pop(library, None):
            origin, sys.modules[library] = origin_of(library), loaded
            if origin != getattr(loaded, "__file__", origin):
                self._give_up(f"{library} is now found elsewhere")

    def _check_dropped_imports(self) -> None:
        """A round may collect fewer files than the last, so only an edited file can be said to have dropped one."""
        before = self._notes["importers"]
        for file, (stamp, modules) in list(before.items()):
            if str(_stamp(file)) != stamp:
                del before[file]
                if dropped := self._unchecked.keys() & modules:
                    self._give_up(f"{os.path.relpath(file, self._root)} no longer imports {min(dropped)}")
        before.update({file: (stamp, list(modules)) for file, (stamp, modules) in self._importers.items()})

    def _give_up(self, reason: str) -> NoReturn:
        self._channel.send({"op": "stale", "reason": reason})
        os._exit(0)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, None]:
        yield
        if not session.testsfailed:  # a file with a syntax error has dropped nothing yet
            self._check_dropped_imports()
        draft = self._imported.notes.with_suffix(".new")
        draft.write_text(json.dumps(self._notes))
        draft.replace(self._imported.notes)
        self._unchecked = {}
        if builtins.__import__ == self._checked_import:
            builtins.__import__ = self._import
        if importlib.import_module == self._checked_import_module:
            importlib.import_module = self._import_module


def _files_being_imported(root: str) -> list[str]:
    """The project's. None count while a heavy library is at work."""
    frame: types.FrameType | None = sys._getframe(1)
    files = []
    while frame is not None:
        if package_of(frame) in HEAVY:
            return []
        file = str(frame.f_globals.get("__file__"))  # cached bytecode may name the checkout's place in another runtime
        if frame.f_code.co_name == "<module>" and file.startswith(root + os.sep):
            files.append(file)
        frame = frame.f_back
    return files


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


def _thawing(search: Callable[..., Any]) -> Callable[..., Any]:
    """A test that looks for leaks must see the frozen objects too."""

    @functools.wraps(search)
    def thawed(*arguments: Any, **keywords: Any) -> Any:
        gc.unfreeze()
        return [found for found in search(*arguments, **keywords) if found is not arguments]

    return thawed
