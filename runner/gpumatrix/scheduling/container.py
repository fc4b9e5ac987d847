"""What the host knows of one container and its workers."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gpumatrix.hardware.gpus import Gpu, Usage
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


class Again(NamedTuple):
    """Another try of a test, in the worker where it failed."""

    at: float = 0.0
    alone: bool = False  # once the tests beside it have ended
    needs_room: bool = False  # what earlier tests left on the GPU is ended first


@dataclass(eq=False)
class Worker:
    number: int
    mood: Mood = Mood.BUSY
    pid: int | None = None  # as the container numbers it
    leased: deque[tuple[int, Lane]] = field(default_factory=deque)  # not yet started
    running: tuple[int, Lane] | None = None
    again: Again | None = None  # granted to its running test, or else to the first that it holds
    since: float = 0.0  # when the running test started
    shared: bool = False  # another worker was there during the running test
    divisible: bool = False  # what it holds may go to other workers
    asked_back: bool = False  # during the running test
    batch: int = 1
    leased_at: float | None = None
    results: int = 0
    spent: bool = False  # it is to get no more tests
    memory_mib: int = 0
    seen_on_gpu: bool = False  # NVML has listed one of its processes
    peak_mib: int = 0  # of the test that last ended
    rises: list[tuple[float, int]] = field(default_factory=list)  # each sample since then that set a record
    born_with_mib: int = 0
    share: float = 0.0  # of the memory, that its tests may take
    kin: int | str | None = None  # of the bundle that it last took from

    @property
    def has_tests(self) -> bool:
        return self.running is not None or bool(self.leased)

    @property
    def is_pausing(self) -> bool:
        return self.again is not None and self.running is None

    def close_peak(self, ended: float) -> None:
        """A result arrives late, so the newest samples may be of the next test."""
        own = [mib for at, mib in self.rises if at <= ended]
        self.peak_mib = own[-1] if own else min(self.memory_mib, self.peak_mib or self.memory_mib)
        self.rises = self.rises[len(own) :]

    @property
    def is_alone(self) -> bool:
        """Whether it holds a test that must have the GPU to itself."""
        return bool((self.running and self.running[1].fit.alone) or (self.leased and self.leased[-1][1].fit.alone))


@dataclass(eq=False)
class Station:
    number: int
    gpus: tuple[Gpu, ...]
    heard_at: float
    peers: list[Station]  # all on its GPUs, itself included; they share this list
    phase: Phase = Phase.STARTING
    entry: int = 0
    has_catalog: bool = False
    has_guessed: bool = False  # it has opened a session before the plan was known
    had_peers: bool = False
    wound_down: bool = False  # its session takes no more workers
    cleans_up: bool = False  # the end of its session may remove what the cell's other sessions use
    workers_clean_up: bool = False  # so may the end of each worker
    may_keep_spares: bool = False
    records: bool = False  # its session's plugins are to hear of every test of the entry
    spares: int = 0
    next_lane: Lane | None = None
    seconds_left: float = 0.0  # in that lane
    workers: dict[int, Worker] = field(default_factory=dict)
    observed_at: float = 0.0
    _used_mib: dict[str, int] = field(default_factory=dict)
    _free_at_rest: dict[str, int] = field(default_factory=dict)
    _held: dict[str, dict[int, int]] = field(default_factory=dict)

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus]

    @property
    def is_starting(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.EMPTY, Phase.OPENING) or (
            self.phase is Phase.OPEN and not self.has_catalog
        )

    @property
    def waits_for_solitude(self) -> bool:
        return self.next_lane is not None and self.next_lane.fit.alone

    @property
    def is_at_work(self) -> bool:
        """Whether it uses its GPU, or is about to."""
        has_more = self.phase is Phase.OPEN and self.next_lane is not None and not self.waits_for_solitude
        return self.is_starting or has_more or bool(self.workers)

    def foreign_mib(self, gpu: Gpu) -> int:
        """What was in use at the last look, and no worker's."""
        ours = sum(sum(peer._held.get(gpu.uuid, {}).values()) for peer in self.peers)
        return max(0, self._used_mib.get(gpu.uuid, 0) - ours)

    def serves(self, fit: Fit) -> bool:
        return self.phase is not Phase.STOPPING and len(self.gpus) == fit.count and fit.eligible.issuperset(self.uuids)

    def observe(self, uuid: str, usage: Usage, host_pid: int | None, at: float) -> None:
        """Charge each process on the GPU to the worker that it descends from."""
        by_pid = {worker.pid: worker for worker in self.workers.values()}
        held: dict[int, int] = {}
        for process in usage.processes:
            hosts = [host for host, _ in process.lineage]
            inside = process.lineage[: hosts.index(host_pid)] if host_pid in hosts else ()
            worker = next((by_pid[pid] for _, pid in inside if pid in by_pid), None)
            if worker is not None:
                worker.seen_on_gpu = True
                held[worker.number] = held.get(worker.number, 0) + process.memory_mib
        if usage.free_mib is not None:
            self._used_mib[uuid] = next(gpu.memory_mib for gpu in self.gpus if gpu.uuid == uuid) - usage.free_mib
            self._free_at_rest[uuid] = max(usage.free_mib, self._free_at_rest.get(uuid, 0))
            # Where gpumatrix itself runs in a container, NVML's process ids mean nothing. A lone worker is still known.
            is_lone = sum(len(peer.workers) for peer in self.peers) == 1
            if is_lone and not held and not any(process.lineage for process in usage.processes):
                held = dict.fromkeys(self.workers, self._free_at_rest[uuid] - usage.free_mib)
        self._held[uuid] = held
        for worker in self.workers.values():
            worker.memory_mib = max(on_gpu.get(worker.number, 0) for on_gpu in self._held.values())
            if not worker.rises or worker.memory_mib > worker.rises[-1][1]:
                worker.rises.append((at, worker.memory_mib))
