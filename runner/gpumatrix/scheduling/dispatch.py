"""Feeds and ends the workers of one open session."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from gpumatrix.agent.protocol import FINISH, PAUSE
from gpumatrix.matrix.model import Group
from gpumatrix.scheduling.container import Mood, Phase, Station, Worker
from gpumatrix.scheduling.estimates import Forecast
from gpumatrix.scheduling.order import Choosing
from gpumatrix.scheduling.packing import FIRST_RUN_WORKERS, Packing, workers_beside
from gpumatrix.scheduling.ports import World
from gpumatrix.scheduling.queue import Bundle, Lane, Unit

_SLOW_SECONDS = 0.2  # tests that wait this long behind another are offered to idle workers


class Dispatch:
    def __init__(
        self,
        world: World,
        group: Group,
        forecast: Forecast,
        choosing: Choosing,
        packing: Packing,
        catalogs: Mapping[int, Mapping[int, int]],
        stations: Sequence[Station],
    ) -> None:
        self._world, self._group, self._forecast, self._packing = world, group, forecast, packing
        self._choosing, self._queue, self._catalogs, self._stations = choosing, choosing.queue, catalogs, stations
        self.staffing = Staffing(world, group, forecast, packing, choosing)

    def feed(self, station: Station) -> bool:
        """False once the session has nothing left to do, and no worker."""
        if station.wound_down:
            return bool(station.workers)
        for worker in list(station.workers.values()):
            if worker.mood in (Mood.ASKING, Mood.IDLE):
                self._answer(station, worker)
            elif worker.is_pausing:
                self._try_again(station, worker)
        lane = station.next_lane = self._lane_for(station)
        station.seconds_left = 0.0 if lane is None else self._choosing.seconds_left(lane)
        if lane is not None:
            if not (station.workers_clean_up and self._is_a_wave_ending(station)):
                self.staffing.add_workers(station, lane)
            return True
        # Idle workers end only when all are idle, since one's clean-up may remove what another still uses.
        sharing = self._neighbours(station) if station.cleans_up else [station]
        if any(map(self._is_at_work, sharing)) or self._expects_more(station):
            self._reclaim_for(station)
            self._thin_out(station)
            return True
        if any(worker.mood is Mood.BUSY for worker in station.workers.values()):
            return True
        station.wound_down = True
        for worker in station.workers.values():
            self._finish(station, worker)
        return bool(station.workers)

    def take_back(self, worker: Worker, count: int) -> None:
        """Return the last `count` of a worker's tests to the head of the queue."""
        tests = [worker.leased.pop() for _ in range(min(count, len(worker.leased)))]
        if worker.divisible or self._group.commands:
            for place, lane in tests:
                self._queue.add(lane, Unit((place,)), first=True)
            return
        for lane in dict.fromkeys(lane for _, lane in tests):
            self._queue.add(lane, Unit(tuple(place for place, mine in reversed(tests) if mine == lane)), first=True)

    def _neighbours(self, station: Station) -> list[Station]:
        """Those with the same session open, itself included."""
        return [other for other in self._stations if other.phase is Phase.OPEN and other.entry == station.entry]

    def _is_a_wave_ending(self, station: Station) -> bool:
        return any(w.mood is Mood.FINISHING for home in self._neighbours(station) for w in home.workers.values())

    def _is_at_work(self, station: Station) -> bool:
        has_more = not station.wound_down and self._lane_for(station) is not None
        return has_more or any(worker.has_tests for worker in station.workers.values())

    def _lane_for(self, station: Station) -> Lane | None:
        if self._group.commands and self._queue.is_pausing:
            return None
        mine = (lane for lane in self._queue.lanes() if lane.entry == station.entry and station.serves(lane.fit))
        return next(mine, None)

    def _answer(self, station: Station, worker: Worker) -> None:
        lane = self._lane_for(station)
        beside = [other for other in workers_beside(station) if other is not worker]
        if lane is not None and not worker.spent and not any(other.is_alone for other in beside):
            others = [other for other in station.workers.values() if other is not worker]
            crowd = len([other for other in others if other.mood is not Mood.FINISHING and not other.spent])
            worker.spent = crowd >= self.staffing.limit(station, lane)
            if not worker.spent and not (lane.fit.alone and others):
                bundle = self._choosing.choose(station, worker, lane)
                if bundle is not None and self._suits(station, worker, bundle.units[0]):
                    self._lease(station, worker, lane, bundle)
                    return
                # With no test running, only the memory of idle workers can be in the way.
                if bundle is None and worker.mood is Mood.IDLE and worker.memory_mib:
                    worker.spent = not any(other.has_tests for other in beside)
        if lane is None and any(peer.waits_for_solitude for peer in station.peers if peer is not station):
            worker.spent = True
        if worker.spent:
            self._dismiss(station, worker)
        if worker.mood is Mood.ASKING:
            worker.mood = Mood.BUSY
            self._send(station, worker, [PAUSE])
        elif worker.mood is Mood.IDLE and self._packing.hoards(station, worker, None):
            worker.spent = True

    def _try_again(self, station: Station, worker: Worker) -> None:
        again = worker.again
        if again is None or self._world.clock() < again.at:
            return
        if again.alone and any(other.has_tests and not other.is_pausing for other in workers_beside(station)):
            return
        worker.again = None
        if again.alone:
            worker.leased[0] = worker.leased[0][0], worker.leased[0][1].alone
        order = {"op": "retry", "worker": worker.number, "free_gpu": again.needs_room}
        self._world.machine.send(station.number, order)

    def _suits(self, station: Station, worker: Worker, unit: Unit) -> bool:
        if unit.newer_than >= worker.number or (unit.fresh and (worker.results or worker.running)):
            worker.spent = True
            return False
        needs = self._choosing.memory(unit) if self._forecast.is_measured(unit.tests[0]) else None
        if not self._packing.hoards(station, worker, needs):
            return True
        # Within a test's teardown it is too early to tell: after a pause, its fixtures and caches have let go.
        worker.spent = worker.mood is Mood.IDLE
        return worker.mood is Mood.ASKING and self._choosing.has_costly_fixture(worker)

    def _dismiss(self, station: Station, worker: Worker) -> None:
        """Where each worker's end runs the suite's clean-up, they end together, once none is in a test."""
        if not station.workers_clean_up:
            self._finish(station, worker)
            return
        everyone = [(home, other) for home in self._neighbours(station) for other in home.workers.values()]
        if all(other.mood in (Mood.IDLE, Mood.FINISHING) for _, other in everyone):
            for home, other in everyone:
                self._finish(home, other)

    def _thin_out(self, station: Station) -> None:
        """Ending a CUDA context takes a while, and is best done beside the last tests."""
        if station.gpus and not station.cleans_up and not self._expects_more(station):
            for worker in station.workers.values():
                if worker.mood is Mood.IDLE and len(station.workers) > 1:
                    self._finish(station, worker)

    def _lease(self, station: Station, worker: Worker, lane: Lane, bundle: Bundle) -> None:
        isolated = self._group.isolate != "none"
        units = self._choosing.take(station, worker, lane, bundle, singly=isolated or bool(self._group.commands))
        tests = [place for unit in units for place in unit.tests]
        worker.leased.extend((place, lane) for place in tests)
        worker.divisible = len(units) > 1
        worker.spent = isolated
        ends_by_itself = isolated and not station.workers_clean_up
        worker.mood = Mood.FINISHING if ends_by_itself else Mood.BUSY
        # The rest of a unit stays with the worker until it exits, so that no two of its tests overlap.
        sent = tests[:1] if self._group.isolate == "test" else tests
        catalog = self._catalogs[station.entry]
        self._send(station, worker, [catalog[place] for place in sent] + [FINISH] * ends_by_itself)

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
        if sum(worker.has_tests for worker in station.workers.values()) >= self._packing.ceiling:
            return
        for holder, worker in self._holding_spare_tests():
            if (
                worker.running is not None
                and self._world.clock() - worker.since > _SLOW_SECONDS
                and not worker.asked_back
            ):
                worker.asked_back = True
                self._world.machine.send(holder.number, {"op": "reclaim", "worker": worker.number})

    def _finish(self, station: Station, worker: Worker) -> None:
        if worker.mood in (Mood.ASKING, Mood.IDLE):
            worker.mood = Mood.FINISHING
            self._send(station, worker, [FINISH])

    def _send(self, station: Station, worker: Worker, records: list[int]) -> None:
        self._world.machine.send(station.number, {"op": "lease", "worker": worker.number, "records": records})


_HELD_UP_SECONDS = 5.0  # past a worker's warm-up, so its test is a long one


class Staffing:
    def __init__(self, world: World, group: Group, forecast: Forecast, packing: Packing, choosing: Choosing) -> None:
        self._world, self._group, self._packing, self._choosing = world, group, packing, choosing
        self._forecast = forecast
        self._numbers = itertools.count(1)
        self.newest = 0

    def limit(self, station: Station, lane: Lane) -> int:
        """Past this, a worker gets no more tests."""
        if not lane.fit.alone:
            return self._packing.ceiling
        return int(not any(peer.is_at_work for peer in station.peers if peer is not station))

    def add_workers(self, station: Station, lane: Lane) -> None:
        if any(worker.is_alone for worker in workers_beside(station)):
            return
        present = station.workers.values()
        most = self.limit(station, lane)
        if most > len(present):
            most = min(most, self._wanted(station))
        if most > len(present) and (not present or self._packing.has_ram_for_a_worker()):
            free = sum(not w.has_tests and not w.spent and w.mood is not Mood.FINISHING for w in present)
            for _ in range(self._choosing.openings(station, lane, most - len(present) + free) - free):
                self._spawn(station)
        self._keep_spares(station, lane)

    def _wanted(self, station: Station) -> int:
        """Cells that share a GPU divide its workers by the work that they have left."""
        packing = self._packing
        if not packing.is_auto:
            return packing.ceiling
        others = [peer for peer in station.peers if peer is not station and peer.phase is not Phase.STOPPING]
        mine = station.seconds_left
        everyones = mine + sum(mine if peer.is_starting else peer.seconds_left for peer in others)
        in_all = min(packing.ceiling, packing.worthwhile(station, everyones, self._forecast.longest_warm_up))
        if self._forecast.is_blind:
            in_all = min(in_all, FIRST_RUN_WORKERS)
        wanted = math.ceil(in_all * mine / (everyones or 1))
        now, workers = self._world.clock(), station.workers.values()
        if all(worker.running and now - worker.since > _HELD_UP_SECONDS for worker in workers):
            wanted = max(wanted, 2 * len(workers))
        taken = sum(worker.mood is not Mood.IDLE for peer in others for worker in peer.workers.values())
        return max(1, min(wanted, packing.ceiling - taken))

    def _spawn(self, station: Station) -> None:
        self.newest = next(self._numbers)
        station.workers[self.newest] = Worker(self.newest)
        everyone = list(workers_beside(station))
        for worker in everyone:
            worker.shared = len(everyone) > 1
        station.spares = max(0, station.spares - 1)
        self._world.machine.send(station.number, {"op": "spawn", "worker": self.newest})

    def _keep_spares(self, station: Station, lane: Lane) -> None:
        """Where each worker must collect, the next does so while the last still runs its tests."""
        if not station.may_keep_spares and not lane.fit.alone:
            return
        wanted = max(1, len(station.workers)) if self._group.isolate != "none" else int(self._packing.ceiling > 1)
        free = sum(not worker.has_tests and not worker.spent for worker in station.workers.values())
        wanted = 0 if lane.fit.alone else max(0, min(wanted, self._choosing.queue.size(lane) - free))
        if station.spares < wanted or (station.spares and lane.fit.alone):
            station.spares = wanted
            self._world.machine.send(station.number, {"op": "spares", "count": wanted})
