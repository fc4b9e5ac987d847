"""What a container is busy with: its processes' CPU time, and whether compilers are filling their caches."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from .. import processes
from ..protocol import HeartbeatMessage

_CPU_TIMES = slice(11, 15)  # in `status_of`: a process's own, and those of the children that have ended


class Activity:
    def __init__(self) -> None:
        self._caches: list[_Cache] = []

    def watch(self, cache_folders: Iterable[str]) -> None:
        self._caches = [_Cache(folder) for folder in cache_folders]

    def heartbeat(self) -> HeartbeatMessage:
        everyone = [os.getpid(), *processes.descendants(os.getpid())]
        ticks = sum(int(time) for pid in everyone for time in processes.status_of(pid)[_CPU_TIMES])
        seconds = ticks / os.sysconf("SC_CLK_TCK")
        grown = [cache for cache in self._caches if cache.has_grown()]
        return {"op": "heartbeat", "cpu_seconds": seconds, "compiled": bool(grown)}


class _Cache:
    """A folder also changes where a hit renews an index or takes a lock, so its names are counted."""

    def __init__(self, folder: str) -> None:
        self._folder, self._changed_at, self._most_names = folder, 0, 0
        self.has_grown()

    def has_grown(self) -> bool:
        before = self._most_names
        with suppress(OSError):
            changed_at = os.stat(self._folder).st_mtime_ns
            if changed_at != self._changed_at:
                self._changed_at, self._most_names = changed_at, max(before, len(os.listdir(self._folder)))
        return self._most_names > before
