"""How much runs at once on a GPU: by its memory, and by its part of the machine's cores and RAM.

Memory is reckoned in shares: a test's is the greater of its part of the GPU and its part of the RAM.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from gpumatrix.scheduling.container import Station, Worker
from gpumatrix.scheduling.estimates import Memory
from gpumatrix.scheduling.ports import Job, World

_MOST_WORKERS = 16
FIRST_RUN_WORKERS = 6  # until tests have shown what they take
# What a further worker costs the others: the driver makes and ends one CUDA context at a time, and they take turns.
_FORK_SECONDS, _CONTEXT_SECONDS = 0.02, 0.6
_WARM_UP_WEIGHT = 0.4  # a worker that is slow to warm up pays less, the later it comes
_USABLE = 0.97
_MARGIN, _MARGIN_MIB = 1.05, 256  # a peak can fall between two samples
_UNKNOWN_RAM_MIB = 2048
_HOARD_SHARE, _HOARD_MIB = 0.25, 2048


class Packing:
    def __init__(self, job: Job, world: World, places: Callable[[], int]) -> None:
        """`places` counts the GPUs, or sets of them, among which the cores and the RAM are divided."""
        self._job, self._world, self._places = job, world, places
        self._setting = job.choice.group.workers
        self.is_auto = self._setting == "auto"
        self._card_mib = min((gpu.memory_mib for gpu in job.choice.gpus), default=0)
        self._ram_mib = 0.0
        self._ram_read_at = -math.inf

    @property
    def cores(self) -> int:
        return max(1, self._world.machine.cores // max(1, self._places()))

    @property
    def ceiling(self) -> int:
        return min(self.cores, _MOST_WORKERS) if self._setting == "auto" else self._setting

    def expected_workers(self, station: Station, entry: int) -> int:
        """From history alone, since thread pools are sized before anything is collected."""
        if not self.is_auto:
            return self.ceiling
        ceiling = max(1, self.ceiling // len(station.peers))
        costs = [cost for cost in self._job.records[entry].tests.values() if cost.ram_mib]
        total = sum(cost.seconds for cost in costs)
        if not total:
            return min(ceiling, math.ceil(FIRST_RUN_WORKERS / len(station.peers)))
        filled = sum(cost.seconds * self.share(Memory(cost.gpu_mib, cost.ram_mib)) for cost in costs)
        usable = math.ceil(total / max(filled, *(cost.seconds for cost in costs)))
        return max(1, min(ceiling, usable, self.worthwhile(station, total)))

    def worthwhile(self, station: Station, seconds: float, warm_up: float = 0.0) -> int:
        """With T seconds of tests and a cost of c for each worker, the square root of T / c finishes soonest."""
        if self._job.choice.group.isolate != "none":  # the cost is then each test's, however many run at once
            return self.ceiling
        cost = max(_CONTEXT_SECONDS if station.gpus else _FORK_SECONDS, _WARM_UP_WEIGHT * warm_up)
        return round(math.sqrt(max(0.0, seconds) / cost))

    def share(self, memory: Memory | None, station: Station | None = None) -> float:
        if not self.is_auto:
            return 0.0
        card = min(gpu.memory_mib for gpu in station.gpus) if station and station.gpus else self._card_mib
        if memory is None:
            return min(1.0, max(bool(card) / (FIRST_RUN_WORKERS + 1), _UNKNOWN_RAM_MIB / self._ram()))
        share = (memory.ram_mib * _MARGIN + _MARGIN_MIB) / self._ram()
        if card:
            share = max(share, (max(memory.gpu_mib, memory.share * card) * _MARGIN + _MARGIN_MIB) / (card * _USABLE))
        return min(1.0, share)

    def bulk(self, memory: Memory | None) -> int:
        """Greater for tests of which fewer fit at once."""
        if memory is None or not self.is_auto:
            return 0
        return max(0, _MOST_WORKERS.bit_length() - int(1 / self.share(memory)).bit_length())

    def claims(self, station: Station, besides: Worker | None = None) -> list[float]:
        """What every other worker on its GPU holds, or may yet take for the tests that it has."""
        card = _USABLE * min((gpu.memory_mib for gpu in station.gpus), default=math.inf)
        return [
            max(worker.share * worker.has_tests, worker.memory_mib / card)
            for worker in workers_beside(station)
            if worker is not besides
        ]

    def room(self, station: Station) -> float:
        """The share that other programs leave."""
        return 1 - max((station.foreign_mib(gpu) / gpu.memory_mib for gpu in station.gpus), default=0.0)

    def hoards(self, station: Station, worker: Worker, next_needs: Memory | None) -> bool:
        """Whether it holds GPU memory that its next test has no use for."""
        held = worker.memory_mib - worker.born_with_mib
        if not self.is_auto or held < _HOARD_MIB:
            return False
        too_much = _HOARD_SHARE * min(gpu.memory_mib for gpu in station.gpus)
        return held > (too_much if next_needs is None else min(too_much, 2 * next_needs.gpu_mib + _HOARD_MIB))

    def has_ram_for_a_worker(self) -> bool:
        free = self._world.machine.free_ram_mib() if self.is_auto else None
        return free is None or free > _UNKNOWN_RAM_MIB / 2

    def _ram(self) -> float:
        """The most that has been free, since what is free now is less what the tests hold."""
        if self._world.clock() - self._ram_read_at > 1:
            self._ram_read_at = self._world.clock()
            free = self._world.machine.free_ram_mib()
            self._ram_mib = math.inf if free is None else max(self._ram_mib, _USABLE * free, 1)
        return self._ram_mib / max(1, self._places())


def workers_beside(station: Station) -> Iterator[Worker]:
    """All on its GPU, its own included."""
    return (worker for peer in station.peers for worker in peer.workers.values())
