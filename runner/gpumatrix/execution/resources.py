"""The cores and RAM that this process may really use."""

from __future__ import annotations

import math
import os
from pathlib import Path

from gpumatrix.agent.processes import available_ram_mib, cgroup_files, read_proc


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for path in cgroup_files("cpu", "cpu.max", "cpu.cfs_quota_us"):
        # Version 2 has the quota and the period in one file, and version 1 in two.
        words = read_proc(path).split() + read_proc(str(Path(path).with_name("cpu.cfs_period_us"))).split()
        if len(words) > 1 and words[0].isdigit():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def free_ram_mib() -> int | None:
    available = available_ram_mib()
    amounts = [] if available is None else [available]
    for path in cgroup_files("memory", "memory.max", "memory.limit_in_bytes"):
        limit = read_proc(path).strip()
        if limit.isdigit():
            # The page cache gives way, so only the processes' own memory counts as used.
            counts = dict(line.split() for line in read_proc(str(Path(path).with_name("memory.stat"))).splitlines())
            amounts.append((int(limit) - int(counts.get("anon") or counts.get("total_rss") or 0)) >> 20)
    return min(amounts, default=None)
