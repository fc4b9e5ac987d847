"""How many workers share a container."""

from __future__ import annotations

from gpumatrix.matrix.model import Group
from gpumatrix.scheduling.ports import Machine
from gpumatrix.scheduling.station import Station

_MOST_WORKERS = 16
_LEAST_GPU_MIB = 2048
_LEAST_RAM_MIB = 3072


class Packing:
    """`workers: auto` starts with one, and grows while the cores, the RAM and the GPU plainly have room."""

    def __init__(self, group: Group, machine: Machine, containers: int) -> None:
        self._setting, self._machine = group.workers, machine
        self._cores = max(1, machine.cores // max(1, containers))
        self._ceiling = min(self._cores, _MOST_WORKERS) if group.workers == "auto" else group.workers
        self._largest_peak = 0

    @property
    def threads(self) -> int | None:
        """The size of each worker's thread pools, where several would otherwise each take every core."""
        return max(1, self._cores // self._ceiling) if self._ceiling > 1 else None

    def learn(self, peak_mib: int, crowded: bool, workers: int) -> None:
        self._largest_peak = max(self._largest_peak, peak_mib)
        if crowded and self._setting == "auto":
            self._ceiling = max(1, min(self._ceiling, workers // 2))

    def limit(self, station: Station) -> int:
        if self._setting != "auto":
            return self._ceiling
        workers = station.workers.values()
        present = len(workers)
        if present >= self._ceiling:
            return self._ceiling
        if not all(worker.results for worker in workers) or not present:
            return max(1, present)
        more = present  # at most double, and see what that takes
        if station.gpus:
            each = max(_LEAST_GPU_MIB, 2 * self._largest_peak)
            more = min(more, min(station.free_mib.values(), default=0) // each)
        ram = self._machine.free_ram_mib()
        if ram is not None:
            more = min(more, ram // _LEAST_RAM_MIB)
        return min(self._ceiling, present + more)
