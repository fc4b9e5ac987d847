"""Finds the processes that a test left behind and nobody owns. A library may need them, so they live on."""

from __future__ import annotations

import contextlib
import gc
import subprocess
import sys
import types
import weakref
from collections.abc import Iterator

from .. import processes
from ..channel import open_high
from ..unpatched import os

_MARK = "GPUMATRIX_FIXTURE"
_TIME_TO_EXIT = 0.3  # for one that was told to stop, and not waited for


class Leaks:
    def __init__(self) -> None:
        self._me, self._reaper = os.getpid(), os.getppid()
        try:
            self._orphans: int | None = open_high(f"/proc/{self._reaper}/task/{self._reaper}/children", os.O_RDONLY)
        except OSError:
            self._orphans = None
        self._owned: dict[object, set[int]] = {"collection": self._processes()}
        self._handles: dict[int, weakref.ref[object]] = {}
        self._found: set[int] = set()
        self._latest: list[int] = []

    def _processes(self) -> set[int]:
        """The top of each tree: this worker's children, and the daemons that its reaper adopted."""
        if self._has_none():
            return set()
        found = {*processes.children(self._me), *processes.children(self._reaper)} - {self._me}
        return set(filter(processes.is_alive, found))

    def _has_none(self) -> bool:
        """A quick look, since it comes after every test."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return self._orphans is not None and len(os.pread(self._orphans, 64, 0).split()) == 1
        return False

    @contextlib.contextmanager
    def owned_by(self, fixture: object) -> Iterator[None]:
        """The processes that start meanwhile are a shared fixture's, until it is disowned."""
        before = self._processes()
        # Inherited, so it also marks a daemon that appears only later. os.environ does not show it.
        os.putenv(_MARK, str(id(fixture)))
        yield
        os.unsetenv(_MARK)
        self._owned[fixture] = self._processes() - before

    def disown(self, fixture: object) -> None:
        self._owned.pop(fixture, None)

    def find(self) -> list[str]:
        """The command lines of those that are new."""
        self._latest = self._unowned()
        if self._latest:
            self._handles.update(_live_handles(self._latest))
            self._latest = processes.wait_until_gone(self._unowned(), _TIME_TO_EXIT)
            self._found.update(self._latest)
        return [processes.command_of(pid) for pid in self._latest]

    def on_the_gpu(self) -> list[int]:
        """Those in whose tree a process has loaded the driver."""
        self._found = set(filter(processes.is_alive, self._found))
        return [top for top in self._found if any(map(_has_driver, _trees([top])))]

    def end_latest(self) -> None:
        processes.end(_trees(self._latest))

    def end_those_on_the_gpu(self) -> None:
        processes.end(_trees(self.on_the_gpu()))

    def _unowned(self) -> list[int]:
        found = self._processes()
        if not found:
            return []
        owned = {pid for pid, handle in self._handles.items() if handle() is not None}.union(*self._owned.values())
        # An owned server may start daemons of its own.
        sessions = {processes.session_of(pid) for pid in owned} - {os.getsid(0), None}
        marks = {f"{_MARK}={id(fixture)}" for fixture in self._owned}
        return [
            pid
            for pid in found - owned - self._found
            if processes.session_of(pid) not in sessions
            and not processes.is_helper(pid)
            and marks.isdisjoint(processes.read_proc(f"/proc/{pid}/environ").split("\0"))
        ]


def _trees(tops: list[int]) -> list[int]:
    return [pid for top in tops for pid in (top, *processes.descendants(top))]


def _has_driver(pid: int) -> bool:
    return "/libcuda.so" in processes.read_proc(f"/proc/{pid}/maps")


def forget_last_failure() -> None:
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):  # they hold a failed test's variables
        with contextlib.suppress(AttributeError):
            delattr(sys, name)


def _live_handles(pids: list[int]) -> dict[int, weakref.ref[object]]:
    """A pool, or a fixture that starts servers on demand, still holds the objects that stand for its processes."""
    forget_last_failure()
    gc.collect()
    multiprocessing = sys.modules.get("multiprocessing.process")
    kinds = (subprocess.Popen, multiprocessing.BaseProcess) if multiprocessing else (subprocess.Popen,)
    handles = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    # The standard library's own lists of running children do not make an owner.
    ignored = (handles, getattr(subprocess, "_active", None), getattr(multiprocessing, "_children", None))
    held: dict[int, weakref.ref[object]] = {}
    for handle in handles:
        with contextlib.suppress(ValueError, AttributeError):  # closed, or never started
            if handle.pid in pids and _has_owner(handle, ignored):
                held[handle.pid] = weakref.ref(handle)
    return held


def _has_owner(handle: object, ignored: tuple[object, ...]) -> bool:
    if not any(handle in listed for listed in ignored[1:] if isinstance(listed, (list, set))):
        return True
    holders = gc.get_referrers(handle)
    return any(
        not isinstance(holder, (types.FrameType, types.CellType)) and all(holder is not other for other in ignored)
        for holder in holders
    )
