"""The real scheduler on a simulated clock, with agents and GPUs that only keep the time and the memory."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import cast

import yaml

from gpumatrix.agent.protocol import (
    FINISH,
    PAUSE,
    CaseDetails,
    CollectedMessage,
    FromHost,
    ResultMessage,
    ToHost,
    ToWorker,
    TryResult,
)
from gpumatrix.causes.classify import Causes
from gpumatrix.events.types import Attempt, CellEvent, CellProblemEvent, FinishedEvent, TimeSpent
from gpumatrix.hardware.gpus import Gpu, GpuProcess, Inventory, Usage
from gpumatrix.history import Cost, SessionHistory
from gpumatrix.matrix.load import load_matrix
from gpumatrix.planning.collected import Test
from gpumatrix.planning.selection import CellKey, Selection, place_on, select
from gpumatrix.scheduling.ports import ContainerEnded, GpuSampled, ImageReady, Job, Received, World
from gpumatrix.scheduling.scheduler import Scheduler

CARD_MIB, CONTEXT_MIB = 81559, 600
IMPORT_SECONDS, FORK_SECONDS = 10.0, 0.3
_BEAT_SECONDS = 0.5
_OUT_OF_MEMORY: TryResult = {"outcome": "failed", "errors": ["RuntimeError: CUDA out of memory"]}
_FAULTS: dict[str | None, TryResult] = {
    None: {"outcome": "passed"},
    "failed": {"outcome": "failed", "errors": ["AssertionError"]},
    "crashed": {"outcome": "crashed", "retire": True},
    "timeout": {"outcome": "timeout", "retire": True},
    "port": {"outcome": "failed", "errors": ["OSError: [Errno 98] Address already in use"]},
}
_ONLY_ONCE = ("port", "container")
_COLLECTED: CollectedMessage = {
    "op": "collected",
    "tests": [],
    "files": [],
    "deselected": [],
    "visited": [],
    "patterns": [],
    "unsafe": None,
    "cleans_up": False,
    "has_context": False,
    "records": False,
    "spares": 0,
    "installed": {"python": "3.12", "packages": {}},
    "imported": [],
    "notices": [],
    "junit": None,
}


@dataclass(frozen=True)
class Case:
    id: str
    seconds: float
    gpu_mib: int = 0
    ram_mib: int = 100
    fixture: int = 0
    setup: float = 0.0
    needs: dict[str, object] | None = None
    keeps_memory: bool = False  # as an allocator does that gpumatrix cannot release
    fault: str | None = None  # one of _FAULTS; or "container", which ends that
    together: str | None = None
    compiles: float = 0.0  # further seconds, of which history knows nothing
    warm_up: float = 0.0  # further seconds, as a worker's first test
    core_share: float = 1.0  # how busy it keeps one core
    gpu_share: float = 0.0

    @property
    def details(self) -> CaseDetails:
        details: CaseDetails = {"needs": self.needs} if self.needs else {}
        return {**details, "together": self.together} if self.together else details

    @property
    def cost(self) -> Cost:
        gpu = self.gpu_mib + CONTEXT_MIB
        return Cost(self.seconds + self.setup, 0, self.ram_mib, gpu, CARD_MIB * (2 * gpu > CARD_MIB), self.setup)


@dataclass
class Try:
    case: Case
    group: str
    gpus: list[str]
    worker: tuple[int, int]  # with its container
    start: float
    end: float
    out_of_memory: bool
    set_up: bool


@dataclass
class _Container:
    number: int
    group: str
    gpus: list[str]
    retries_in_place: bool = False
    cpu_seconds: float = 0.0


@dataclass
class _Worker:
    container: _Container
    number: int
    records: deque[int] = field(default_factory=deque)
    fixtures: set[int] = field(default_factory=set)
    memory_mib: int = 0
    kept_mib: int = 0
    gpu_share: float = 0.0
    on_record: Callable[[int], None] | None = None  # while it waits for a lease
    on_answer: Callable[[bool], None] | None = None  # while it waits to be told of a retry


class Simulation:
    """Is both the scheduler's Machine and its Journal, and has run to the end once it is made."""

    def __init__(
        self,
        folder: Path,
        groups: Mapping[str, Sequence[Case]],
        *,
        gpus: int = 1,
        cores: int = 16,
        ram_mib: int | None = 128_000,
        known: bool = True,
        tick: float = 0.05,
        repeat: int = 1,
        in_ci: bool = False,
        session: Mapping[str, object] | None = None,
        **settings: object,
    ) -> None:
        """`groups` has each group's cases. `known` says whether history has them. `session` adds to "collected"."""
        self.now, self.cores, self._ram_mib, self._tick = 0.0, cores, ram_mib, tick
        self.tries: list[Try] = []
        self.results: dict[tuple[str, str], str] = {}  # by group and id
        self.finals: Counter[tuple[str, str]] = Counter()
        self.problems: list[str] = []
        self.spent: TimeSpent | None = None  # of the last cell to end
        self._groups, self._repeat = groups, repeat
        self._collected = cast(CollectedMessage, {**_COLLECTED, **(session or {})})
        self._faulted: set[tuple[str, str]] = set()
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._containers: dict[int, _Container] = {}
        self._workers: dict[tuple[int, int], _Worker] = {}
        self._gpus = [Gpu(f"GPU-{n}", "H100", (9, 0), CARD_MIB) for n in range(gpus)]
        matrix = {
            "version": 1,
            "targets": {"hopper": {"gpu": "hopper"}} if gpus else {"cpu": {"gpu": "none"}},
            "groups": {name: {"tests": ".", "workers": "auto", **settings} for name in groups},
        }
        (folder / "matrix.yaml").write_text(yaml.safe_dump(matrix, sort_keys=False))
        choices = place_on(Inventory(tuple(self._gpus)), select(load_matrix(folder / "matrix.yaml"), Selection()))
        jobs = []
        for choice in choices:
            record = SessionHistory({case.id: case.cost for case in groups[choice.group.name] if known})
            timings = [{name: cost.seconds for name, cost in record.tests.items()}]
            jobs.append(Job(choice, durations=[{}], timings=timings, records=[record], repeat=repeat, in_ci=in_ci))
        self._scheduler = Scheduler(jobs, World(self, self, Causes(), lambda: self.now))
        for job in jobs:
            self._scheduler.handle(ImageReady(job.choice.key))
        self._run(
            patience=100
            + 4
            * repeat
            * sum(case.seconds + case.setup + case.compiles + 20 for cases in groups.values() for case in cases)
        )

    def _run(self, patience: float) -> None:
        while not self._scheduler.done:
            assert self.now < patience, "the scheduler is stuck"
            if self._agenda and self._agenda[0][0] <= self.now + self._tick:
                self.now, _, step = heapq.heappop(self._agenda)
                step()
            else:
                self.now += self._tick
                for gpu in self._gpus:
                    self._scheduler.handle(GpuSampled(gpu.uuid, self.sample(gpu.uuid), self.now))
            self._scheduler.advance()

    def at_once(self, moment: float) -> list[Try]:
        return [attempt for attempt in self.tries if attempt.start <= moment < attempt.end]

    def _after(self, seconds: float, step: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), step))

    def _reply(self, container: _Container, message: ToHost, delay: float = 0.0) -> None:
        self._after(delay, lambda: self._scheduler.handle(Received(container.number, [message])))

    # The machine

    def start(self, container: int, cell: CellKey, gpus: Sequence[Gpu]) -> None:
        self._containers[container] = _Container(container, cell[1], [gpu.uuid for gpu in gpus])

    def stop(self, container: int) -> None:
        if self._containers.pop(container, None):
            self._workers = {key: worker for key, worker in self._workers.items() if key[0] != container}
            for attempt in self.tries:
                attempt.end = min(attempt.end, self.now) if attempt.worker[0] == container else attempt.end
            self._after(0, lambda: self._scheduler.handle(ContainerEnded(container, "stopped")))

    def send(self, container: int, message: FromHost) -> None:
        if (to := self._containers.get(container)) is None:
            return
        match message["op"]:
            case "hello":
                self._beat(to)
                self._reply(to, {"op": "ready"})
            case "open_pytest":
                to.retries_in_place = message["retries_in_place"]
                tests = [(case.id, case.id, case.details, case.fixture) for case in self._groups[to.group]]
                self._reply(to, {**self._collected, "tests": tests}, IMPORT_SECONDS)
            case "spawn":
                worker = self._workers[container, message["worker"]] = _Worker(to, message["worker"])
                self._reply(to, {"op": "working", "worker": worker.number, "pid": worker.number}, FORK_SECONDS)
                self._after(FORK_SECONDS, lambda: self._idle(worker))
            case "lease" | "reclaim" | "retry_answer" | "retry" if (container, message["worker"]) in self._workers:
                self._tell(self._workers[container, message["worker"]], message)
            case "close":
                self._reply(to, {"op": "closed"})

    def _beat(self, container: _Container) -> None:
        if container.number in self._containers:
            cases = [attempt.case for attempt in self.at_once(self.now) if attempt.worker[0] == container.number]
            container.cpu_seconds += _BEAT_SECONDS * min(self.cores, sum(case.core_share for case in cases))
            compiled = any(case.compiles for case in cases)
            self._reply(container, {"op": "heartbeat", "cpu_seconds": container.cpu_seconds, "compiled": compiled})
            self._after(_BEAT_SECONDS, lambda: self._beat(container))

    def host_pid(self, container: int) -> int:
        return -container

    def sample(self, uuid: str) -> Usage:
        here = [worker for worker in self._workers.values() if uuid in worker.container.gpus and worker.memory_mib]
        processes = tuple(GpuProcess(0, w.memory_mib, ((0, w.number), (-w.container.number, 0))) for w in here)
        busy = min(1.0, sum(worker.gpu_share for worker in here))
        return Usage(None, CARD_MIB - sum(worker.memory_mib for worker in here), processes, busy)

    def free_ram_mib(self) -> int | None:
        return self._ram_mib

    def lease(self, uuid: str, purpose: str) -> bool:
        return True

    def holder(self, uuid: str) -> str:
        raise AssertionError("no other run holds a GPU")

    # A worker

    def _tell(self, worker: _Worker, message: ToWorker) -> None:
        if message["op"] == "lease":
            worker.records.extend(message["records"])
            if on_record := worker.on_record:
                worker.on_record = None
                self._after(0, partial(on_record, worker.records.popleft()))
        elif message["op"] == "reclaim":
            tests = [record for record in worker.records if record >= 0]
            worker.records = deque(record for record in worker.records if record < 0)
            self._reply(worker.container, {"op": "returned", "worker": worker.number, "tests": tests})
        else:
            assert worker.on_answer is not None
            self._after(0, partial(worker.on_answer, message["op"] != "retry_answer" or message["granted"]))
            worker.on_answer = None

    def _next(self, worker: _Worker, on_record: Callable[[int], None], *, idle: bool = False) -> None:
        if worker.records:
            on_record(worker.records.popleft())
        else:
            worker.on_record = on_record
            self._reply(worker.container, {"op": "want_tests", "worker": worker.number, "idle": idle, "pooled": False})

    def _idle(self, worker: _Worker) -> None:
        self._next(worker, partial(self._begin, worker), idle=True)

    def _begin(self, worker: _Worker, record: int) -> None:
        if worker.container.number not in self._containers:
            return
        if record == PAUSE:
            worker.fixtures.clear()
            self._idle(worker)
        elif record == FINISH:
            del self._workers[worker.container.number, worker.number]
            self._reply(worker.container, {"op": "exited", "worker": worker.number})
        else:
            self._run_test(worker, record)

    def _run_test(self, worker: _Worker, record: int) -> None:
        container, number = worker.container, worker.number
        group, gpus = container.group, container.gpus
        case = self._groups[group][record]
        self._reply(container, {"op": "start", "worker": number, "test": record})
        setup = 0.0 if case.fixture in worker.fixtures else case.setup
        worker.fixtures.add(case.fixture)
        if setup:
            self._reply(container, {"op": "fixtures_ready", "worker": number, "seconds": setup}, setup)
        worker.memory_mib = CONTEXT_MIB + worker.kept_mib
        fits = not gpus or case.gpu_mib <= (self.sample(gpus[0]).free_mib or 0)
        worker.memory_mib += case.gpu_mib * fits
        worker.gpu_share = case.gpu_share
        seconds = setup + (case.seconds + case.compiles if fits else 0.01)
        who = container.number, number
        if case.warm_up and all(attempt.worker != who for attempt in self.tries):
            seconds += case.warm_up
        self.tries.append(Try(case, group, gpus, who, self.now, self.now + seconds, not fits, bool(setup)))
        fault = None if not fits or (group, case.id) in self._faulted else case.fault
        if fault in _ONLY_ONCE:
            self._faulted.add((group, case.id))
        if fault == "container":
            self._after(seconds, lambda: self.stop(container.number))
            return
        outcome = _FAULTS[fault] if fits else _OUT_OF_MEMORY
        result: ResultMessage = {"op": "result", "worker": number, "test": record, "duration": seconds, **outcome}

        def end(following: int) -> None:
            worker.kept_mib += case.gpu_mib * (fits and case.keeps_memory)
            worker.memory_mib = CONTEXT_MIB + worker.kept_mib
            if not case.keeps_memory:
                result["left_mib"] = worker.kept_mib
            self._reply(container, {**result, "setup": setup, "peak_ram_mib": case.ram_mib})
            self._after(0, lambda: self._begin(worker, following))

        def answered(granted: bool) -> None:
            if granted:
                worker.on_answer = lambda _: self._begin(worker, record)
                self._reply(container, {**result, "will_retry": True})
            else:
                self._next(worker, end)

        if result["outcome"] == "failed" and container.retries_in_place:
            worker.on_answer = answered
            self._reply(container, {"op": "ask_retry", "worker": number, "leftovers": False, **outcome}, seconds)
        else:
            self._after(seconds, lambda: end(FINISH) if "retire" in result else self._next(worker, end))

    # The journal

    def add(self, cell: CellKey, event: CellEvent) -> None:
        if isinstance(event, CellProblemEvent):
            self.problems.append(event.reason)
        elif isinstance(event, FinishedEvent):
            self.spent = event.spent

    def add_warnings(self, cell: CellKey, raised: object) -> tuple[str, ...]:
        return ()

    def add_cases(self, *args: object, **kwargs: object) -> None:
        raise AssertionError("every container collects the same cases")

    def add_attempt(self, cell: CellKey, test: Test, attempt: Attempt, final: bool, files: object) -> None:
        if final:
            self.finals[cell[1], test.id] += 1
            assert self.finals[cell[1], test.id] <= self._repeat, "a test has two results"
            self.results[cell[1], test.id] = attempt.outcome.value

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    release = say = add_coverage = add_plan = test_started = _ignore
