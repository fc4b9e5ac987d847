"""Starts, feeds and ends the workers of one open session."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from gpumatrix.agent.wire import FINISH, LAST, PAUSE
from gpumatrix.matrix.model import Group
from gpumatrix.scheduling.briefs import has_sole_worker
from gpumatrix.scheduling.packing import Packing
from gpumatrix.scheduling.ports import World
from gpumatrix.scheduling.queue import Lane, Unit, WorkQueue
from gpumatrix.scheduling.station import Mood, Phase, Station, Worker

_BATCH_SECONDS = 0.1
_LARGEST_BATCH = 512
_SLOW_SECONDS = 0.2  # tests that wait this long behind another are offered to idle workers


class Dispatch:
    def __init__(
        self,
        world: World,
        group: Group,
        queue: WorkQueue,
        packing: Packing,
        offsets: dict[int, int],
        stations: Sequence[Station],
        new_number: Callable[[], int],
    ) -> None:
        self._world, self._group, self._queue, self._packing = world, group, queue, packing
        self._offsets, self._stations, self._new_number = offsets, stations, new_number

    def feed(self, station: Station) -> bool:
        """False once the session has nothing left to do, and no worker."""
        if station.wound_down:
            return bool(station.workers)
        for worker in list(station.workers.values()):
            if worker.mood in (Mood.ASKING, Mood.IDLE):
                self._answer(station, worker)
        lane = self._lane_for(station)
        if lane is not None:
            self._add_workers(station, lane)
            return True
        # Idle workers end only when all are idle, since one's clean-up may remove what another still uses.
        sharing = self._neighbours(station) if station.cleans_up else [station]
        if any(map(self._is_at_work, sharing)) or self._expects_more(station):
            self._reclaim_for(station)
            return True
        if any(worker.mood is Mood.BUSY for worker in station.workers.values()):
            return True
        station.wound_down = True
        for worker in station.workers.values():
            self._finish(station, worker, LAST if has_sole_worker(self._group) else FINISH)
        return bool(station.workers)

    def _neighbours(self, station: Station) -> list[Station]:
        """Those with the same session open, itself included."""
        return [other for other in self._stations if other.phase is Phase.OPEN and other.entry == station.entry]

    def _is_at_work(self, station: Station) -> bool:
        has_more = not station.wound_down and self._lane_for(station) is not None
        return has_more or any(worker.has_tests for worker in station.workers.values())

    def take_back(self, worker: Worker, count: int) -> None:
        """Return the last `count` of a worker's tests to the head of the queue."""
        tests = [worker.leased.pop() for _ in range(min(count, len(worker.leased)))]
        if worker.divisible or self._group.commands:
            for place, lane in tests:
                self._queue.add(lane, Unit((place,)), first=True)
            return
        for lane in dict.fromkeys(lane for _, lane in tests):
            self._queue.add(lane, Unit(tuple(place for place, mine in reversed(tests) if mine == lane)), first=True)

    def _lane_for(self, station: Station) -> Lane | None:
        if self._group.commands and self._queue.is_pausing:
            return None
        mine = (lane for lane in self._queue.lanes() if lane.entry == station.entry and station.serves(lane.fit))
        return next(mine, None)

    def _answer(self, station: Station, worker: Worker) -> None:
        lane = self._lane_for(station)
        others = [other for other in station.workers.values() if other is not worker]
        if lane is not None and not worker.spent and not any(_is_alone(other) for other in others):
            crowd = len([other for other in others if other.mood is not Mood.FINISHING and not other.spent])
            worker.spent = not self._queue.suits(lane, worker.number) or crowd >= self._limit(station, lane)
            if not worker.spent and not (lane.fit.alone and others):
                self._lease(station, worker, lane)
                return
        if worker.spent:
            self._dismiss(station, worker)
        if worker.mood is Mood.ASKING:
            worker.mood = Mood.BUSY
            self._send(station, worker, [PAUSE])

    def _dismiss(self, station: Station, worker: Worker) -> None:
        """Where each worker's end runs the suite's clean-up, they end together, once none is in a test."""
        if not station.workers_clean_up:
            self._finish(station, worker)
            return
        everyone = [(home, other) for home in self._neighbours(station) for other in home.workers.values()]
        if all(other.mood in (Mood.IDLE, Mood.FINISHING) for _, other in everyone):
            for home, other in everyone:
                self._finish(home, other)

    def _limit(self, station: Station, lane: Lane) -> int:
        return 1 if lane.fit.alone else self._packing.limit(station)

    def _lease(self, station: Station, worker: Worker, lane: Lane) -> None:
        isolated = self._group.isolate != "none"
        most = 1 if isolated or self._group.commands else self._batch(worker, lane)
        units = self._queue.take(lane, worker.number, most)
        tests = [place for unit in units for place in unit.tests]
        worker.leased.extend((place, lane) for place in tests)
        worker.divisible = len(units) > 1
        worker.spent = isolated
        ends_by_itself = isolated and not station.workers_clean_up
        worker.mood = Mood.FINISHING if ends_by_itself else Mood.BUSY
        # The rest of a unit stays with the worker until it exits, so that no two of its tests overlap.
        sent = tests[:1] if self._group.isolate == "test" else tests
        offset = self._offsets[station.entry]
        self._send(station, worker, [place - offset for place in sent] + [FINISH] * ends_by_itself)

    def _batch(self, worker: Worker, lane: Lane) -> int:
        """Batches grow while tests are fast, and shrink towards the end so that workers finish together."""
        now = self._world.clock()
        if worker.leased_at is not None:
            pace = _BATCH_SECONDS / max(now - worker.leased_at, 1e-6)
            worker.batch = max(1, min(int(worker.batch * min(pace, 2)), _LARGEST_BATCH))
        worker.leased_at = now
        workers = sum(len(station.workers) for station in self._stations)
        return min(worker.batch, math.ceil(self._queue.size(lane) / (2 * workers)) if workers > 1 else _LARGEST_BATCH)

    def _add_workers(self, station: Station, lane: Lane) -> None:
        if any(_is_alone(worker) for worker in station.workers.values()):
            return
        if station.workers_clean_up and any(
            worker.mood is Mood.FINISHING for home in self._neighbours(station) for worker in home.workers.values()
        ):
            return
        coming = sum(worker.mood is Mood.BUSY and not worker.has_tests for worker in station.workers.values())
        for _ in range(min(self._limit(station, lane) - len(station.workers), self._queue.size(lane) - coming)):
            worker = Worker(self._new_number())
            station.workers[worker.number] = worker
            for present in station.workers.values():
                present.shared = len(station.workers) > 1
            self._world.machine.send(station.number, {"op": "spawn", "worker": worker.number})

    def _expects_more(self, station: Station) -> bool:
        def is_mine(lane: Lane) -> bool:
            return lane.entry == station.entry and station.serves(lane.fit)

        held_elsewhere = (worker.leased[-1][1] for _, worker in self._holding_spare_tests())
        return any(map(is_mine, self._queue.paused_lanes())) or any(map(is_mine, held_elsewhere))

    def _holding_spare_tests(self) -> Iterable[tuple[Station, Worker]]:
        for station in self._stations:
            for worker in station.workers.values():
                if worker.divisible and worker.leased and worker.mood is Mood.BUSY:
                    yield station, worker

    def _reclaim_for(self, station: Station) -> None:
        working = sum(worker.has_tests for worker in station.workers.values())
        if working >= self._packing.limit(station):
            return
        for holder, worker in self._holding_spare_tests():
            if (
                worker.running is not None
                and self._world.clock() - worker.since > _SLOW_SECONDS
                and not worker.asked_back
            ):
                worker.asked_back = True
                self._world.machine.send(holder.number, {"op": "reclaim", "worker": worker.number})

    def _finish(self, station: Station, worker: Worker, word: int = FINISH) -> None:
        if worker.mood in (Mood.ASKING, Mood.IDLE):
            worker.mood = Mood.FINISHING
            self._send(station, worker, [word])

    def _send(self, station: Station, worker: Worker, records: list[int]) -> None:
        self._world.machine.send(station.number, {"op": "lease", "worker": worker.number, "records": records})


def _is_alone(worker: Worker) -> bool:
    """Whether it holds a test that must have the GPU to itself."""
    held = [*([worker.running] if worker.running else []), *([worker.leased[-1]] if worker.leased else [])]
    return any(lane.fit.alone for _, lane in held)
