"""Which tests a worker gets next, and how many more workers would find any."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.matrix.gpu_spec import Need
from gpumatrix.planning.fit import Fit, fit, might_fit
from gpumatrix.planning.shards import units
from gpumatrix.planning.tests import Test
from gpumatrix.scheduling.container import Mood, Station, Worker
from gpumatrix.scheduling.estimates import Forecast, Memory, greatest
from gpumatrix.scheduling.packing import Packing, workers_beside
from gpumatrix.scheduling.ports import Job
from gpumatrix.scheduling.queue import Bundle, Label, Lane, Tier, Unit, WorkQueue
from gpumatrix.scheduling.results import Results

_COSTLY_SECONDS = 0.2
_UNKNOWN_SETUP_SECONDS = 15.0
_BATCH_SECONDS = 0.1
_LARGEST_BATCH = 512


class _Sum(NamedTuple):
    """Of a unit's tests."""

    seconds: float
    memory: Memory | None
    has_unknowns: bool


class Choosing:
    def __init__(
        self,
        job: Job,
        tests: Sequence[Test],
        forecast: Forecast,
        packing: Packing,
        stations: Sequence[Station],
        clock: Callable[[], float],
    ) -> None:
        self._tests, self._forecast, self._packing = tests, forecast, packing
        self._stations, self._clock = stations, clock
        self._side_by_side, self._isolated = job.side_by_side, job.choice.group.isolate != "none"
        self._keeps_order = job.keeps_order
        self._sums: dict[tuple[int, int], _Sum] = {}
        self.queue = WorkQueue(self._label, self._seconds)

    def _label(self, unit: Unit) -> Label:
        if self._keeps_order:
            return Label(Tier())
        first = self._tests[unit.tests[0]]
        bulk = self._packing.bulk(self._own_memory(unit)) if self._packing.is_auto else 0
        # Cases of one function often share compiled kernels and other caches.
        return Label(Tier(unit.early, bulk), (not self._isolated and first.fixture) or first.function)

    def _seconds(self, unit: Unit) -> float:
        return self._forecast.seconds[unit.tests[0]] if len(unit.tests) == 1 else self._sum(unit).seconds

    def _own_memory(self, unit: Unit) -> Memory | None:
        return self._forecast.own_memory(unit.tests[0]) if len(unit.tests) == 1 else self._sum(unit).memory

    def _sum(self, unit: Unit) -> _Sum:
        """Worked out once, since a file that waits for room is looked at after every message."""
        key = unit.tests[0], len(unit.tests)
        if key not in self._sums:
            memories = set(map(self._forecast.own_memory, unit.tests))
            seconds = sum(map(self._forecast.seconds.__getitem__, unit.tests))
            self._sums[key] = _Sum(seconds, greatest(memories), None in memories)
        return self._sums[key]

    def memory(self, unit: Unit) -> Memory | None:
        """None while nothing at all is known."""
        if len(unit.tests) == 1:
            return self._own_memory(unit) or self._forecast.usual
        _, known, has_unknowns = self._sum(unit)
        return greatest((known, self._forecast.usual)) if has_unknowns else known

    def seconds_left(self, lane: Lane) -> float:
        return self.queue.seconds[lane] * self._forecast.pace

    def has_costly_fixture(self, worker: Worker) -> bool:
        return isinstance(worker.kin, int) and self._forecast.setups.get(worker.kin, 0.0) >= _COSTLY_SECONDS

    def choose(self, station: Station, worker: Worker, lane: Lane) -> Bundle | None:
        """Early and bulky tests first, and then wherever the most time is left for each worker."""
        members = self._members(besides=worker)
        offers = list(self._offers(station, lane, members, worker))
        own = next((bundle for bundle, _ in offers if bundle.label.kin == worker.kin), None)
        if own is not None and self.has_costly_fixture(worker):
            return own
        best = [bundle for bundle, _ in offers if bundle.label.tier == offers[0][0].label.tier]
        if own in best and not members[worker.kin]:
            return own

        def urgency(bundle: Bundle) -> float:
            kin = bundle.label.kin
            each = self.queue.seconds_by_kin[kin] / (members[kin] + 1)
            return max(each, self._seconds(bundle.units[0])) * (2 if bundle is own else 1)

        return max(best, key=urgency, default=None)

    def openings(self, station: Station, lane: Lane, most: int) -> int:
        """How many workers that have no test could be given one now."""
        members = self._members(besides=None)
        room = self._packing.room(station) - sum(self._packing.claims(station))
        count = 0
        for bundle, share in self._offers(station, lane, members, None):
            kin = bundle.label.kin
            for _ in range(min(len(bundle.units), most - count)):
                if count and (share > room or not self._pays_to_join(kin, members[kin])):
                    break
                count, room = count + 1, room - share
                members[kin] += 1
        return count

    def take(self, station: Station, worker: Worker, lane: Lane, bundle: Bundle, *, singly: bool) -> list[Unit]:
        """One unit, or a batch of lone tests that grows while they are fast."""
        units = [self.queue.take(lane, bundle)]
        worker.kin = bundle.label.kin
        if not singly and self._is_loose(units[0]) and not bundle.label.tier.bulk:
            most, seconds = self._batch(worker, lane)
            seconds -= self._seconds(units[0])
            while len(units) < most and (bundle := self._source(lane, bundle, worker)).units:
                head = bundle.units[0]
                seconds -= self._seconds(head)
                if not self._is_loose(head) or head.newer_than >= worker.number or head.fresh or seconds < 0:
                    break
                units.append(self.queue.take(lane, bundle))
                worker.kin = bundle.label.kin
        if self._packing.is_auto:
            worker.share = self._packing.share(greatest(map(self.memory, units)), station)
        return units

    def _is_loose(self, unit: Unit) -> bool:
        return len(unit.tests) == 1 and unit.tests[0] not in self.queue.bonds

    def _bonds_held(self, besides: Worker | None) -> set[int]:
        workers = (w for station in self._stations for w in station.workers.values() if w is not besides)
        held = (test for worker in workers for test in (worker.running, *itertools.islice(worker.leased, 1)) if test)
        return {self.queue.bonds[place] for place, _ in held if place in self.queue.bonds}

    def _source(self, lane: Lane, bundle: Bundle, worker: Worker) -> Bundle:
        """A batch runs on into the next function's tests, or suites of small functions would have no batches."""
        if bundle.units or not isinstance(bundle.label.kin, str):
            return bundle
        members = self._members(besides=worker)
        alike = (bundles for tier, bundles in self.queue.tiers(lane) if tier == bundle.label.tier)
        free = next((other for bundles in alike for kin, other in bundles.items() if not members[kin]), bundle)
        return free if isinstance(free.label.kin, str) else bundle

    def _batch(self, worker: Worker, lane: Lane) -> tuple[int, float]:
        """The most tests and expected seconds. Both shrink towards the end, so that workers finish together."""
        now = self._clock()
        if worker.leased_at is not None:
            speed = _BATCH_SECONDS / max(now - worker.leased_at, 1e-6)
            worker.batch = max(1, min(int(worker.batch * min(speed, 2)), _LARGEST_BATCH))
        worker.leased_at = now
        workers = sum(len(station.workers) for station in self._stations)
        if workers == 1 and not self._side_by_side:
            return worker.batch, math.inf
        most = min(worker.batch, math.ceil(self.queue.size(lane) / (2 * workers)))
        return most, 2 * _BATCH_SECONDS / self._forecast.pace

    def _members(self, besides: Worker | None) -> Counter[int | str | None]:
        workers = (worker for station in self._stations for worker in station.workers.values())
        return Counter(w.kin for w in workers if w is not besides and (w.has_tests or w.mood is Mood.ASKING))

    def _offers(
        self, station: Station, lane: Lane, members: Counter[int | str | None], worker: Worker | None
    ) -> Iterator[tuple[Bundle, float]]:
        """The bundles whose next test could start here now, tier by tier, each with its share."""
        claims = self._packing.claims(station, worker) if self._packing.is_auto else []
        is_first = not any(other.has_tests for other in workers_beside(station) if other is not worker)
        whole = self._packing.room(station)
        room = whole - sum(claims)
        bonds = self.queue.bonds
        held = self._bonds_held(besides=worker) if bonds else set()
        for bundles in self._shortlists(lane, members, worker):
            waiting = 0.0
            for bundle in bundles:
                if bonds.get(bundle.units[0].tests[0]) in held:
                    continue
                kin = bundle.label.kin
                share = self._packing.share(self.memory(bundle.units[0]), station) if self._packing.is_auto else 0.0
                if share > room and not (is_first and not any(claims)) and self._packing.is_auto:
                    waiting = max(waiting, share) if bundle.label.tier.bulk else waiting
                elif (worker is not None and worker.kin == kin) or self._pays_to_join(kin, members[kin]):
                    yield bundle, share
            if waiting:  # smaller tests must leave it room, or it would wait until they had all run
                room = min(room, whole - waiting - sum(claim for claim in claims if claim < waiting / 2))

    def _shortlists(self, lane: Lane, members: Counter[int | str | None], worker: Worker | None) -> list[list[Bundle]]:
        """Bundles were queued longest first, so the few at each tier's head, and the worker's own, are enough."""
        width = len(members) + (self._packing.ceiling if worker is None else 2)
        while True:
            lists = []
            for _, bundles in self.queue.tiers(lane):
                lists.append(list(itertools.islice(bundles.values(), width)))
                own = bundles.get(worker.kin) if worker is not None and worker.kin is not None else None
                if own is not None and own not in lists[-1]:
                    lists[-1].append(own)
            if not self._packing.is_auto or not sum(self.queue.relabel(lane, b) for each in lists for b in each):
                return lists

    def _pays_to_join(self, kin: int | str, members: int) -> bool:
        """Whether the tests that a newcomer would relieve the others of outlast its own setting up."""
        if not members or isinstance(kin, str) or not kin:
            return True
        setup = self._forecast.setups.get(kin, _UNKNOWN_SETUP_SECONDS)
        return setup < _COSTLY_SECONDS or self.queue.seconds_by_kin[kin] * self._forecast.pace / (members + 1) > setup


_LONG_SECONDS = 0.5  # shorter tests keep pytest's order, which spares fixtures and caches


def fill(
    queue: WorkQueue, results: Results, job: Job, tests: Sequence[Test], places: Sequence[int], forecast: Forecast
) -> None:
    group = job.choice.group
    fits = _fits(results, job, tests, places)
    if group.workers == 1:  # every test is alone, so an exclusive one need not wait for the others
        fits = {place: replace(found, alone=False) if found.alone else found for place, found in fits.items()}
    else:
        fits |= {place: replace(fits[place], alone=True) for place in fits if forecast.wants_solitude(place)}
    early = set() if job.keeps_order else _early(forecast, list(fits))
    one_by_one = not job.side_by_side and group.isolate != "file"
    if one_by_one:  # as one piece, an entry's tests share one lane
        pieces = [list(piece) for _, piece in itertools.groupby(fits, lambda place: tests[place].entry)]
    else:
        pieces = units(tests, fits, group.worker_split)
    work = [
        (Lane(tests[piece[0]].entry, common), Unit(part, early=not early.isdisjoint(part)))
        for piece in pieces
        for common, together in _by_fit(piece, fits)
        for part in ([(place,) for place in together] if one_by_one else [tuple(together)])
    ]
    if not job.keeps_order:
        work = _longest_first(work, queue, tests)
    if job.side_by_side:
        queue.bonds |= {
            place: piece[0] for piece in pieces if len(piece) > 1 or tests[piece[0]].together for place in piece
        }
    for _ in range(job.repeat):
        for lane, unit in work:
            queue.add(lane, unit)


def _fits(results: Results, job: Job, tests: Sequence[Test], places: Sequence[int]) -> dict[int, Fit]:
    @functools.cache
    def fit_of(need: Need | None) -> Fit | str:
        return fit(need, job.choice.group.gpus, job.choice.gpus)

    @functools.cache
    def elsewhere(need: Need) -> list[str]:
        return [target.name for target in job.other_targets if might_fit(need, target)]

    fits: dict[int, Fit] = {}
    for place in places:
        test = tests[place]
        found = fit_of(test.need)
        if test.settled is not None:
            results.settle(place, dict(test.settled))
        elif isinstance(found, Fit):
            fits[place] = found
        elif test.need is not None:
            results.settle(place, {"outcome": "unfit", "message": found, "might": elsewhere(test.need)})
    return fits


def _early(forecast: Forecast, places: list[int]) -> set[int]:
    """The last run's failures, and new tests where those are the exception."""
    new = list(filter(forecast.is_new, places))
    return {*filter(forecast.has_failed, places), *(new if 2 * len(new) <= len(places) else ())}


def _longest_first(work: list[tuple[Lane, Unit]], queue: WorkQueue, tests: Sequence[Test]) -> list[tuple[Lane, Unit]]:
    def kin(unit: Unit) -> int | str:
        return tests[unit.tests[0]].fixture or tests[unit.tests[0]].function

    totals: dict[int | str, float] = defaultdict(float)
    for _, unit in work:
        totals[kin(unit)] += queue.seconds_of(unit)

    def rank(pair: tuple[Lane, Unit]) -> tuple[float, float]:
        total, own = totals[kin(pair[1])], queue.seconds_of(pair[1])
        return -total * (total >= _LONG_SECONDS), -own * (own >= _LONG_SECONDS)

    return sorted(work, key=rank)


def _by_fit(piece: list[int], fits: dict[int, Fit]) -> list[tuple[Fit, list[int]]]:
    """A unit is parted only where no one container could serve all of it."""
    parts: list[tuple[Fit, list[int]]] = []
    for place in piece:
        mine = fits[place]
        for at, (common, together) in enumerate(parts):
            both = common.eligible & mine.eligible
            if common.count == mine.count <= len(both):
                together.append(place)
                parts[at] = replace(common, eligible=both, alone=common.alone or mine.alone), together
                break
        else:
            parts.append((mine, [place]))
    return parts
