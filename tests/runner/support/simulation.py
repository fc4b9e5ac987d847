"""The real scheduler on a simulated clock, with agents and GPUs that only keep the time and the memory."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

import yaml

from gpumatrix.agent.protocol import FINISH, PAUSE
from gpumatrix.causes.classify import Causes
from gpumatrix.hardware.gpus import Gpu, GpuProcess, Inventory, Usage
from gpumatrix.history import Cost, SessionHistory
from gpumatrix.matrix.load import load_matrix
from gpumatrix.planning.selection import Selection, place_on, select
from gpumatrix.scheduling.ports import Ended, ImageReady, Job, Said, Sampled, World
from gpumatrix.scheduling.scheduler import Scheduler

CARD_MIB, CONTEXT_MIB = 81559, 600
IMPORT_SECONDS, FORK_SECONDS = 10.0, 0.3
_OUT_OF_MEMORY = {"outcome": "failed", "errors": ["RuntimeError: CUDA out of memory"]}
_FAULTS = {
    None: {"outcome": "passed"},
    "failed": {"outcome": "failed", "errors": ["AssertionError"]},
    "crashed": {"outcome": "crashed", "retire": True},
    "timeout": {"outcome": "timeout", "retire": True},
    "port": {"outcome": "failed", "errors": ["OSError: [Errno 98] Address already in use"]},
}
_ONLY_ONCE = ("port", "container")


@dataclass(frozen=True)
class Case:
    id: str
    seconds: float
    gpu_mib: int = 0
    ram_mib: int = 100
    fixture: int = 0
    setup: float = 0.0
    needs: dict | None = None
    keeps_memory: bool = False  # as an allocator does that gpumatrix cannot release
    fault: str | None = None  # one of _FAULTS; or "container", which ends that
    together: str | None = None

    @property
    def particulars(self):
        return {key: value for key in ("needs", "together") if (value := getattr(self, key))}

    @property
    def cost(self):
        gpu = self.gpu_mib + CONTEXT_MIB
        return Cost(self.seconds + self.setup, 0, self.ram_mib, gpu, CARD_MIB * (2 * gpu > CARD_MIB), self.setup)


@dataclass
class Try:
    case: Case
    group: str
    gpus: list
    worker: tuple
    start: float
    end: float
    out_of_memory: bool
    set_up: bool


@dataclass
class _Worker:
    station: int
    number: int
    records: deque = field(default_factory=deque)
    fixtures: set = field(default_factory=set)
    memory_mib: int = 0
    kept_mib: int = 0
    waiting: object = None
    told: object = None


class Simulation:
    def __init__(
        self,
        folder,
        groups,
        *,
        gpus=1,
        cores=16,
        ram_mib=128_000,
        known=True,
        tick=0.05,
        repeat=1,
        session=None,
        **settings,
    ):
        """`groups` has each group's cases. `known` says whether history has them. `session` adds to "collected"."""
        self.now, self.cores, self._ram_mib, self._tick = 0.0, cores, ram_mib, tick
        self.tries, self.results, self.problems = [], {}, []
        self._groups, self._repeat, self._session = groups, repeat, session or {}
        self.finals, self._faulted = Counter(), set()
        self._agenda, self._order = [], itertools.count()
        self._stations, self._workers = {}, {}
        self._gpus = [Gpu(f"GPU-{n}", "H100", (9, 0), CARD_MIB) for n in range(gpus)]
        matrix = {
            "version": 1,
            "targets": {"hopper": {"gpu": "hopper"}},
            "groups": {name: {"tests": ".", "workers": "auto", **settings} for name in groups},
        }
        (folder / "matrix.yaml").write_text(yaml.safe_dump(matrix, sort_keys=False))
        choices = place_on(Inventory(tuple(self._gpus)), select(load_matrix(folder / "matrix.yaml"), Selection()))
        jobs = []
        for choice in choices:
            record = SessionHistory({case.id: case.cost for case in groups[choice.group.name] if known})
            timings = [{name: cost.seconds for name, cost in record.tests.items()}]
            jobs.append(Job(choice, durations=[{}], timings=timings, records=[record], repeat=repeat))
        self._scheduler = Scheduler(jobs, World(self, self, Causes(), lambda: self.now))
        for job in jobs:
            self._scheduler.hear(ImageReady(job.choice.key))
        self._run(
            patience=100
            + 4 * repeat * sum(case.seconds + case.setup + 20 for cases in groups.values() for case in cases)
        )

    def _run(self, patience):
        while not self._scheduler.done:
            assert self.now < patience, "the scheduler is stuck"
            if self._agenda and self._agenda[0][0] <= self.now + self._tick:
                self.now, _, step = heapq.heappop(self._agenda)
                step()
            else:
                self.now += self._tick
                for gpu in self._gpus:
                    self._scheduler.hear(Sampled(gpu.uuid, self.look_at(gpu.uuid), self.now))
            self._scheduler.advance()

    def at_once(self, moment):
        return [attempt for attempt in self.tries if attempt.start <= moment < attempt.end]

    def _after(self, seconds, step):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), step))

    def _say(self, station, delay=0.0, **message):
        self._after(delay, lambda: self._scheduler.hear(Said(station, [message])))

    # The machine

    def start(self, station, cell, gpus):
        self._stations[station] = [cell[1], [gpu.uuid for gpu in gpus], False]

    def stop(self, station):
        if self._stations.pop(station, None):
            self._workers = {key: worker for key, worker in self._workers.items() if worker.station != station}
            for attempt in self.tries:
                attempt.end = min(attempt.end, self.now) if attempt.worker[0] == station else attempt.end
            self._after(0, lambda: self._scheduler.hear(Ended(station, "stopped")))

    def send(self, station, message):
        op, worker = message["op"], self._workers.get((station, message.get("worker")))
        if station not in self._stations or (op in ("lease", "reclaim", "retry_answer", "retry") and worker is None):
            return
        if op == "hello":
            self._say(station, op="ready")
        elif op == "open_pytest":
            self._stations[station][2] = message["retries_in_place"]
            cases = self._groups[self._stations[station][0]]
            tests = [[c.id, c.id, c.particulars, c.fixture] for c in cases]
            lists = {key: [] for key in ("files", "deselected", "visited", "patterns")}
            facts = {"junit": None, "installed": {}, "has_context": False, **lists, **self._session}
            self._say(station, IMPORT_SECONDS, op="collected", tests=tests, **facts)
        elif op == "spawn":
            worker = self._workers[station, message["worker"]] = _Worker(station, message["worker"])
            self._say(station, FORK_SECONDS, op="working", worker=worker.number, pid=worker.number)
            self._after(FORK_SECONDS, lambda: self._next(worker, True, lambda record: self._begin(worker, record)))
        elif op == "lease":
            worker.records.extend(message["records"])
            go_on, worker.waiting = worker.waiting, None
            if go_on:
                record = worker.records.popleft()
                self._after(0, lambda: go_on(record))
        elif op == "reclaim":
            tests = [record for record in worker.records if record >= 0]
            worker.records = deque(record for record in worker.records if record < 0)
            self._say(station, op="returned", worker=worker.number, tests=tests)
        elif op in ("retry_answer", "retry"):
            go_on, worker.told = worker.told, None
            self._after(0, lambda: go_on(message))
        elif op == "close":
            self._say(station, op="closed")

    def host_pid(self, station):
        return -station

    def look_at(self, uuid):
        here = [worker for worker in self._workers.values() if uuid in self._stations[worker.station][1]]
        processes = tuple(GpuProcess(0, w.memory_mib, ((0, w.number), (-w.station, 0))) for w in here if w.memory_mib)
        return Usage(None, CARD_MIB - sum(worker.memory_mib for worker in here), processes)

    def free_ram_mib(self):
        return self._ram_mib

    def lease(self, uuid, purpose):
        return True

    def release(self, uuid):
        pass

    # A worker

    def _next(self, worker, idle, go_on):
        if worker.records:
            go_on(worker.records.popleft())
        else:
            worker.waiting = go_on
            self._say(worker.station, op="want_tests", worker=worker.number, idle=idle)

    def _begin(self, worker, record):
        if worker.station not in self._stations:
            return
        if record == PAUSE:
            worker.fixtures.clear()
            self._next(worker, True, lambda record: self._begin(worker, record))
        elif record == FINISH:
            del self._workers[worker.station, worker.number]
            self._say(worker.station, op="exited", worker=worker.number)
        else:
            self._run_test(worker, record)

    def _run_test(self, worker, record):
        group, gpus, _ = self._stations[worker.station]
        case = self._groups[group][record]
        self._say(worker.station, op="start", worker=worker.number)
        setup = 0.0 if case.fixture in worker.fixtures else case.setup
        worker.fixtures.add(case.fixture)
        if setup:
            self._say(worker.station, setup, op="fixtures_ready", worker=worker.number, seconds=setup)
        worker.memory_mib = CONTEXT_MIB + worker.kept_mib
        fits = case.gpu_mib <= self.look_at(gpus[0]).free_mib
        worker.memory_mib += case.gpu_mib * fits
        seconds = setup + (case.seconds if fits else 0.01)
        who = worker.station, worker.number
        self.tries.append(Try(case, group, gpus, who, self.now, self.now + seconds, not fits, bool(setup)))
        fault = None if not fits or (group, case.id) in self._faulted else case.fault
        if fault in _ONLY_ONCE:
            self._faulted.add((group, case.id))
        if fault == "container":
            self._after(seconds, lambda: self.stop(worker.station))
            return
        result = _FAULTS[fault] if fits else _OUT_OF_MEMORY

        def end(following):
            worker.kept_mib += case.gpu_mib * (fits and case.keeps_memory)
            worker.memory_mib = CONTEXT_MIB + worker.kept_mib
            facts = {"duration": seconds, "setup": setup, "peak_ram_mib": case.ram_mib}
            facts |= {} if case.keeps_memory else {"left_mib": worker.kept_mib}
            self._say(worker.station, op="result", worker=worker.number, **result, **facts)
            self._after(0, lambda: self._begin(worker, following))

        def answered(answer):
            if answer["granted"]:
                worker.told = lambda _: self._begin(worker, record)
                self._say(
                    worker.station, op="result", worker=worker.number, **result, duration=seconds, will_retry=True
                )
            else:
                self._next(worker, False, end)

        if result["outcome"] == "failed" and self._stations[worker.station][2]:
            worker.told = answered
            self._say(worker.station, seconds, op="ask_retry", worker=worker.number, **result, leftovers=False)
        else:
            self._after(seconds, lambda: end(FINISH) if "retire" in result else self._next(worker, False, end))

    # The journal

    def say(self, text):
        pass

    def record(self, cell, kind, fields):
        if kind == "problem":
            self.problems.append(fields["reason"])

    def planned(self, cell, plan, to_run, fields):
        pass

    def revised(self, cell, new, shard, gone, growth):
        raise AssertionError("every container collects the same cases")

    def test_started(self, cell, worker, test):
        pass

    def test_finished(self, cell, worker, test, outcome, final, fields):
        if final:
            self.finals[cell[1], test.id] += 1
            assert self.finals[cell[1], test.id] <= self._repeat, "a test has two results"
            self.results[cell[1], test.id] = outcome.value
