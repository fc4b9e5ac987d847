"""How much runs at once on a GPU: by its memory, and by its part of the machine's cores and RAM.

Memory is counted in shares: a test's is the greater of its part of the GPU and its part of the RAM.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from gpumatrix.scheduling.container import ContainerState, WorkerState, workers_in
from gpumatrix.scheduling.estimates import MemoryUse
from gpumatrix.scheduling.ports import Job, World

_MANY = 16  # tests of which so many fit at once are all alike in size
_OVERBOOKING = 2  # workers for each core, since some wait for a kernel that another is compiling
FIRST_RUN_WORKERS = 6  # until tests have shown what they take
# What a further worker costs the others: the driver makes and ends one CUDA context at a time, and they take turns.
_FORK_SECONDS, _CONTEXT_SECONDS = 0.02, 0.6
_WARM_UP_WEIGHT = 0.4  # a worker that is slow to warm up pays less, the later it comes
_USABLE = 0.97
_MARGIN, _MARGIN_MIB = 1.05, 256  # a peak can fall between two samples
_UNKNOWN_RAM_MIB = 2048
_EXCESS_SHARE, _EXCESS_MIB = 0.25, 2048  # of GPU memory that a worker keeps between tests


class Packing:
    def __init__(self, job: Job, world: World, sets_in_use: Callable[[], int]) -> None:
        """`sets_in_use` counts the GPUs, or sets of them, among which the cores and the RAM are divided."""
        self._job, self._world, self._sets_in_use = job, world, sets_in_use
        self._setting = job.choice.group.workers
        self.is_auto = self._setting == "auto"
        self._card_mib = min((gpu.memory_mib for gpu in job.choice.gpus), default=0)
        self._ram_mib = 0.0
        self._ram_read_at = -math.inf

    @property
    def cores(self) -> int:
        return max(1, self._world.machine.cores // max(1, self._sets_in_use()))

    @property
    def max_workers(self) -> int:
        return self.cores if self._setting == "auto" else self._setting

    def max_workers_in(self, container: ContainerState) -> int:
        return self.cores * _OVERBOOKING if self.is_auto and container.load.has_compiled else self.max_workers

    def expected_workers(self, container: ContainerState, entry: int) -> int:
        """From history alone, since thread pools are sized before anything is collected."""
        if not self.is_auto:
            return self.max_workers
        most = max(1, self.max_workers // len(container.peers))
        costs = [cost for cost in self._job.records[entry].tests.values() if cost.ram_mib]
        total = sum(cost.seconds for cost in costs)
        if not total:
            return min(most, math.ceil(FIRST_RUN_WORKERS / len(container.peers)))
        filled = sum(cost.seconds * self.share(MemoryUse(cost.gpu_mib, cost.ram_mib)) for cost in costs)
        usable = math.ceil(total / max(filled, *(cost.seconds for cost in costs)))
        return max(1, min(most, usable, self.best_worker_count(container, total)))

    def best_worker_count(self, container: ContainerState, seconds: float, warm_up: float = 0.0) -> int:
        """With T seconds of tests and a cost of c for each worker, the square root of T / c finishes soonest."""
        if self._job.choice.group.isolate != "none":  # the cost is then each test's, however many run at once
            return self.max_workers
        cost = max(_CONTEXT_SECONDS if container.gpus else _FORK_SECONDS, _WARM_UP_WEIGHT * warm_up)
        return round(math.sqrt(max(0.0, seconds) / cost))

    def share(self, memory: MemoryUse | None, container: ContainerState | None = None) -> float:
        card = min(gpu.memory_mib for gpu in container.gpus) if container and container.gpus else self._card_mib
        if memory is None:
            of_card = 1 / (FIRST_RUN_WORKERS + 1)
            if card and container and container.load.has_compiled:  # the first result may be minutes away
                held = max((worker.memory.mib for worker in container.workers.values()), default=0)
                of_card = min(of_card, max(2 * held / card, 1 / (self.max_workers_in(container) + 1)))
            return min(1.0, max(of_card * bool(card), _UNKNOWN_RAM_MIB / self._ram()))
        share = (memory.ram_mib * _MARGIN + _MARGIN_MIB) / self._ram()
        if card:
            share = max(share, (max(memory.gpu_mib, memory.share * card) * _MARGIN + _MARGIN_MIB) / (card * _USABLE))
        return min(1.0, share)

    def size_class(self, memory: MemoryUse | None) -> int:
        """Greater for tests of which fewer fit at once."""
        share = 0.0 if memory is None else self.share(memory)  # 0 also with no GPU, where the free RAM is not known
        return max(0, _MANY.bit_length() - int(1 / share).bit_length()) if share else 0

    def shares_taken(self, container: ContainerState, besides: WorkerState | None = None) -> list[float]:
        """What every other worker on its GPU holds, or may yet take for the tests that it has."""
        card = _USABLE * min((gpu.memory_mib for gpu in container.gpus), default=math.inf)
        return [
            max(worker.has_tests and self.share(worker.batch.memory, worker.container), worker.memory.mib / card)
            for worker in workers_in(container.peers)
            if worker is not besides
        ]

    def available_share(self, container: ContainerState) -> float:
        """The share that other programs leave."""
        return 1 - max((container.foreign_mib(gpu) / gpu.memory_mib for gpu in container.gpus), default=0.0)

    def holds_too_much(self, worker: WorkerState, next_needs: MemoryUse | None) -> bool:
        """Whether it holds GPU memory that its next test has no use for."""
        held = worker.memory.mib - worker.memory.baseline_mib
        if not self.is_auto or held < _EXCESS_MIB:
            return False
        too_much = _EXCESS_SHARE * min(gpu.memory_mib for gpu in worker.container.gpus)
        return held > (too_much if next_needs is None else min(too_much, 2 * next_needs.gpu_mib + _EXCESS_MIB))

    def has_ram_for_a_worker(self) -> bool:
        free = self._world.machine.free_ram_mib() if self.is_auto else None
        return free is None or free > _UNKNOWN_RAM_MIB / 2

    def _ram(self) -> float:
        """The most that has been free, since what is free now is less what the tests hold."""
        if self._world.clock() - self._ram_read_at > 1:
            self._ram_read_at = self._world.clock()
            free = self._world.machine.free_ram_mib()
            self._ram_mib = math.inf if free is None else max(self._ram_mib, _USABLE * free, 1)
        return self._ram_mib / max(1, self._sets_in_use())
