"""Puts into words where a cell's time went."""

from __future__ import annotations

from gpumatrix.events.types import TimeSpent
from gpumatrix.reports.wording import duration, plural

_NOTABLE_SECONDS = 0.05


def describe_time(spent: TimeSpent) -> str:
    stages = {
        "image": spent.image,
        "waiting for its turn": spent.waiting,
        "start-up": spent.startup,
        "collection": spent.collection,
    }
    parts = [f"{name} {duration(seconds)}" for name, seconds in stages.items() if seconds >= _NOTABLE_SECONDS]
    tests = f"tests {duration(spent.tests)}" + (f" in {plural(spent.workers, 'worker')}" if spent.workers > 1 else "")
    if spent.cores_busy is None:
        return ", ".join([*parts, tests])
    busy = [f"{spent.cores_busy:.1f} of {plural(spent.cores, 'core')} busy"]
    busy += [f"GPU {spent.gpu_busy:.0%} busy"] if spent.gpu_busy is not None else []
    busy += [f"compiling for {spent.compiling:.0%} of the time"] if spent.compiling else []
    return f"{', '.join([*parts, tests])} ({', '.join(busy)})"
