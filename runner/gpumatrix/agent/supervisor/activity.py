"""What a container is busy with: its processes' CPU time, and whether compilers are filling their caches."""

from __future__ import annotations

import os
from collections.abc import Iterable

from .. import processes
from ..protocol import HeartbeatMessage

_CPU_TIMES = slice(11, 15)  # in `status_of`: a process's own, and those of the children that have ended


class Activity:
    def __init__(self) -> None:
        self._changed_at: dict[str, int] = {}

    def watch(self, cache_folders: Iterable[str]) -> None:
        self._changed_at = {folder: _changed_at(folder) for folder in cache_folders}

    def heartbeat(self) -> HeartbeatMessage:
        before = self._changed_at
        self.watch(before)
        everyone = [os.getpid(), *processes.descendants(os.getpid())]
        ticks = sum(int(time) for pid in everyone for time in processes.status_of(pid)[_CPU_TIMES])
        seconds = ticks / os.sysconf("SC_CLK_TCK")
        return {"op": "heartbeat", "cpu_seconds": seconds, "compiled": self._changed_at != before}


def _changed_at(folder: str) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0
