"""A planned cell at work: follows its workers' messages, and deals with what a lost container held."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpumatrix.agent.wire import Message
from gpumatrix.planning.tests import Test
from gpumatrix.scheduling import briefs
from gpumatrix.scheduling.dispatch import Dispatch
from gpumatrix.scheduling.filling import fill
from gpumatrix.scheduling.packing import Packing
from gpumatrix.scheduling.ports import Job, World
from gpumatrix.scheduling.queue import Lane, Unit, WorkQueue
from gpumatrix.scheduling.results import Results
from gpumatrix.scheduling.retries import Budget, Next
from gpumatrix.scheduling.station import Mood, Station, Worker


class Running:
    def __init__(
        self,
        job: Job,
        world: World,
        tests: Sequence[Test],
        stations: Sequence[Station],
        packing: Packing,
        budget: Budget,
    ) -> None:
        self._job, self._world, self._tests, self._packing = job, world, tests, packing
        self._offsets = {test.entry: place for place, test in reversed(list(enumerate(tests)))}
        self._numbers = itertools.count(1)
        self._newest = 0
        self._lost_with_a_container: set[int] = set()
        self.queue = WorkQueue()
        self.results = Results(job, world, tests, self.queue, budget, lambda: self._newest)
        self._dispatch = Dispatch(
            world, job.choice.group, self.queue, packing, self._offsets, stations, self._new_number
        )

    def _new_number(self) -> int:
        self._newest = next(self._numbers)
        return self._newest

    def begin(self, places: Sequence[int]) -> None:
        fill(self.queue, self.results, self._job, self._tests, places)

    def has_tests_in(self, entry: int) -> bool:
        return entry in self._offsets

    def feed(self, station: Station) -> bool:
        if not station.has_catalog:
            station.has_catalog = True
            own = [test for test in self._tests if test.entry == station.entry]
            self._world.machine.send(station.number, briefs.catalog(self._job, own, len(station.gpus)))
        return self._dispatch.feed(station)

    def hear(self, station: Station, worker: Worker, message: Message) -> str | None:
        """Returns the cause of a red result."""
        op = message["op"]
        if op == "start":
            self._started(station, worker)
        elif op == "result":
            return self.finished(station, worker, message)
        elif op == "need" and worker.mood is not Mood.FINISHING:
            worker.mood = Mood.IDLE if message["idle"] else Mood.ASKING
        elif op == "working":
            worker.pid = message["pid"]
        elif op == "returned":
            self._dispatch.take_back(worker, len(message["tests"]))
        elif op == "exited":
            self._dispatch.take_back(worker, len(worker.leased))
            del station.workers[worker.number]
        return None

    def _started(self, station: Station, worker: Worker) -> None:
        worker.running = worker.leased.popleft()
        worker.since = self._world.clock()
        worker.shared = len(station.workers) > 1
        worker.peak_mib = worker.memory_mib
        worker.asked_back = False
        self._world.journal.test_started(self._job.choice.key, worker.number, self._tests[worker.running[0]])

    def finished(self, station: Station, worker: Worker, result: Message) -> str | None:
        place, lane = worker.running or worker.leased.popleft()
        worker.running = None
        worker.results += 1
        if result.get("retire"):
            worker.mood = Mood.FINISHING
        cause, step = self.results.take(station, worker, place, lane, result)
        self._packing.learn(worker.peak_mib, step is Next.ALONE, len(station.workers))
        return cause

    def vacate(self, station: Station, blame: Callable[[bool], Message | None]) -> None:
        """Empty a container that is gone. `blame`, told if a test was in such a one before, may give it a result."""
        for worker in station.workers.values():
            self._dispatch.take_back(worker, len(worker.leased))
            if worker.running is None:
                continue
            place, lane = worker.running
            result = blame(place in self._lost_with_a_container)
            self._lost_with_a_container.add(place)
            if result is not None:
                self.finished(station, worker, {**result, "duration": self._world.clock() - worker.since})
            else:
                # Alone, so that if it happens again it is known whose doing it was.
                self.queue.add(Lane(lane.entry, replace(lane.fit, alone=True)), Unit((place,)), first=True)
        station.workers.clear()
