"""What the host knows of one container and its workers."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from gpumatrix.hardware.model import Gpu, Usage
from gpumatrix.planning.fit import Fit
from gpumatrix.scheduling.queue import Lane


class Phase(Enum):
    STARTING = auto()  # the container, the proof of hardware, and setup
    EMPTY = auto()  # no pytest session
    OPENING = auto()
    OPEN = auto()
    CLOSING = auto()
    STOPPING = auto()


class Mood(Enum):
    BUSY = auto()  # starting, or with tests to run
    ASKING = auto()  # inside a test's teardown, to learn what comes next
    IDLE = auto()
    FINISHING = auto()


@dataclass
class Worker:
    number: int
    mood: Mood = Mood.BUSY
    pid: int | None = None  # as the container numbers it
    leased: deque[tuple[int, Lane]] = field(default_factory=deque)  # not yet started
    running: tuple[int, Lane] | None = None
    since: float = 0.0  # when the running test started
    shared: bool = False  # another worker was there during the running test
    divisible: bool = False  # what it holds may go to other workers
    asked_back: bool = False  # during the running test
    batch: int = 1
    leased_at: float | None = None
    results: int = 0
    spent: bool = False  # it is to get no more tests
    memory_mib: int = 0
    peak_mib: int = 0  # during the running test

    @property
    def has_tests(self) -> bool:
        return self.running is not None or bool(self.leased)


@dataclass
class Station:
    number: int
    gpus: tuple[Gpu, ...]
    heard_at: float
    phase: Phase = Phase.STARTING
    entry: int = 0
    has_catalog: bool = False
    has_guessed: bool = False  # it has opened a session before the plan was known
    wound_down: bool = False  # its session takes no more workers
    cleans_up: bool = False  # the end of its session may remove what the cell's other sessions use
    workers_clean_up: bool = False  # so may the end of each worker
    workers: dict[int, Worker] = field(default_factory=dict)
    free_mib: dict[str, int] = field(default_factory=dict)
    _free_at_rest: dict[str, int] = field(default_factory=dict)
    _held: dict[str, dict[int, int]] = field(default_factory=dict)

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus]

    def serves(self, fit: Fit) -> bool:
        return self.phase is not Phase.STOPPING and len(self.gpus) == fit.count and fit.eligible.issuperset(self.uuids)

    def observe(self, uuid: str, usage: Usage, host_pid: int | None) -> None:
        """Charge each process on the GPU to the worker that it descends from."""
        by_pid = {worker.pid: worker for worker in self.workers.values()}
        held: dict[int, int] = {}
        for process in usage.processes:
            hosts = [host for host, _ in process.lineage]
            inside = process.lineage[: hosts.index(host_pid)] if host_pid in hosts else ()
            worker = next((by_pid[pid] for _, pid in inside if pid in by_pid), None)
            if worker is not None:
                held[worker.number] = held.get(worker.number, 0) + process.memory_mib
        if usage.free_mib is not None:
            self.free_mib[uuid] = usage.free_mib
            self._free_at_rest[uuid] = max(usage.free_mib, self._free_at_rest.get(uuid, 0))
            # Where gpumatrix itself runs in a container, NVML's process ids mean nothing. A lone worker is still known.
            if len(self.workers) == 1 and not held and not any(process.lineage for process in usage.processes):
                held = dict.fromkeys(self.workers, self._free_at_rest[uuid] - usage.free_mib)
        self._held[uuid] = held
        for worker in self.workers.values():
            worker.memory_mib = max(on_gpu.get(worker.number, 0) for on_gpu in self._held.values())
            worker.peak_mib = max(worker.peak_mib, worker.memory_mib)
