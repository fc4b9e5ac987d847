"""Test order: how tests enter the queue, and which of them a worker gets next."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpumatrix.planning.collected import Test
from gpumatrix.planning.fit import Fit
from gpumatrix.planning.shards import units
from gpumatrix.scheduling.container import ContainerState, TestBatch, WorkerState, WorkerStatus, workers_in
from gpumatrix.scheduling.estimates import Estimates, MemoryUse, greatest
from gpumatrix.scheduling.packing import Packing
from gpumatrix.scheduling.parameters import ParameterTimes
from gpumatrix.scheduling.queue import Affinity, Bundle, Lane, Priority, Unit, WorkQueue
from gpumatrix.scheduling.sessions import Sessions
from gpumatrix.scheduling.timed import may_be_timed

_LONG_SECONDS = 0.5  # shorter tests keep pytest's order, which spares fixtures and caches
_COSTLY_SETUP_SECONDS = 0.2
_UNKNOWN_SETUP_SECONDS = 15.0
_FREE_RENEWAL_SECONDS, _RENEWAL_SHARE = 0.25, 0.1
_CUDA_SECONDS = 1.0
_RENEWAL_ALLOWANCE = 10.0  # seconds in all, which a small suite gladly pays for each file to stand alone
_BATCH_SECONDS = 0.1
_SOLE_BATCH_SECONDS = 0.5  # a worker waits a few milliseconds for each batch, and this one holds up no other
_LARGEST_BATCH = 512
_LAST_CASES = 256  # of a function; the order of those before them cannot leave a worker on its own at the end

_Occupancy = Counter[Affinity | None]  # how many workers are at each


class _UnitTotal(NamedTuple):
    seconds: float
    memory: MemoryUse | None
    has_unknowns: bool


class TestOrder:
    def __init__(
        self,
        sessions: Sessions,
        tests: Sequence[Test],
        estimates: Estimates,
        packing: Packing,
        containers: Sequence[ContainerState],
        clock: Callable[[], float],
    ) -> None:
        self._sessions, self._group, self._tests = sessions, sessions.job.choice.group, tests
        self._estimates, self._packing, self._containers, self._clock = estimates, packing, containers, clock
        self._totals: dict[tuple[int, int], _UnitTotal] = {}
        # Alike for tests that belong together. Even a retry or a repeat of one must not run beside another.
        self._locks: dict[int, int] = {}
        self._parameters = ParameterTimes()
        self._affinities: dict[str, dict[Affinity, None]] = defaultdict(dict)  # by file, under --reuse
        self._allowance = 0.0 if sessions.side_by_side else _RENEWAL_ALLOWANCE
        self.queue = WorkQueue(self._key, self._seconds)

    # Filling the queue

    def enqueue(self, fits: dict[int, Fit]) -> None:
        """`fits` has the GPUs that each test may run on, by its place."""
        group, tests, keeps_order = self._group, self._tests, self._sessions.keeps_order
        if group.workers == 1:  # every test is alone, so an exclusive one need not wait for the others
            fits = {place: replace(fit, alone=False) if fit.alone else fit for place, fit in fits.items()}
        else:
            timed = (at for at in fits if may_be_timed(group, tests[at], is_new=self._estimates.is_new(at)))
            alone = itertools.chain(filter(self._estimates.must_be_alone, fits), timed)
            fits |= {place: replace(fits[place], alone=True) for place in alone}
        early = set() if keeps_order else self._early(list(fits))
        one_by_one = not self._sessions.side_by_side and group.isolate != "file"
        if one_by_one:  # as one piece, an entry's tests share one lane
            pieces = [list(piece) for _, piece in itertools.groupby(fits, lambda place: tests[place].entry)]
        else:
            pieces = units(tests, fits, group.worker_split)
        work = [
            (Lane(tests[piece[0]].entry, common), Unit(part, early=not early.isdisjoint(part)))
            for piece in pieces
            for common, together in _split_by_fit(piece, fits)
            for part in ([(place,) for place in together] if one_by_one else [tuple(together)])
        ]
        for piece in pieces if self._sessions.side_by_side else ():
            if len(piece) > 1 or tests[piece[0]].together:
                self._locks |= dict.fromkeys(piece, piece[0])
        for lane, unit in (work if keeps_order else self._longest_first(work)) * self._sessions.job.repeat:
            self.queue.add(lane, unit)
            if group.is_traced:
                self._affinities[self._file(unit)][self._key(unit)[1]] = None

    def _early(self, places: list[int]) -> set[int]:
        """The last run's failures, and new tests where those are the exception."""
        new = list(filter(self._estimates.is_new, places))
        return {*filter(self._estimates.has_failed, places), *(new if 2 * len(new) <= len(places) else ())}

    def _longest_first(self, work: list[tuple[Lane, Unit]]) -> list[tuple[Lane, Unit]]:
        def affinity(unit: Unit) -> Affinity:
            first = self._tests[unit.tests[0]]
            return first.fixture or first.function

        totals: dict[Affinity, float] = defaultdict(float)
        for _, unit in work:
            totals[affinity(unit)] += self._seconds(unit)

        def rank(pair: tuple[Lane, Unit]) -> tuple[float, float]:
            total, own = totals[affinity(pair[1])], self._seconds(pair[1])
            return -total * (total >= _LONG_SECONDS), -own * (own >= _LONG_SECONDS)

        return sorted(work, key=rank)

    def learn(self, place: int, seconds: float) -> None:
        """Without history, a function's long cases come to go first as their siblings show which those are."""
        test = self._tests[place]
        if self._sessions.keeps_order or self._sessions.job.repeat > 1 or not self._estimates.is_new(place):
            return
        self._parameters.learn(test, seconds)
        for bundle in self.queue.bundles_of(test.function) if seconds >= _LONG_SECONDS else ():
            if len(bundle.units) <= _LAST_CASES and all(self._estimates.is_new(u.tests[0]) for u in bundle.units):
                rank = self._parameters.ranking(test.function)
                bundle.units = deque(sorted(bundle.units, key=lambda unit: -rank(self._tests[unit.tests[0]])))

    def _key(self, unit: Unit) -> tuple[Priority, Affinity]:
        if self._sessions.keeps_order:
            return Priority(), 0
        first = self._tests[unit.tests[0]]
        size = self._packing.size_class(self._own_memory(unit)) if self._packing.is_auto else 0
        # Cases of one function often share compiled kernels and other caches.
        affinity = (self._group.isolate == "none" and first.fixture) or first.function
        return Priority(unit.early, size), affinity

    # What a unit takes

    def _seconds(self, unit: Unit) -> float:
        return self._estimates.seconds[unit.tests[0]] if len(unit.tests) == 1 else self._total(unit).seconds

    def _own_memory(self, unit: Unit) -> MemoryUse | None:
        return self._estimates.own_memory(unit.tests[0]) if len(unit.tests) == 1 else self._total(unit).memory

    def _total(self, unit: Unit) -> _UnitTotal:
        """Worked out once, since a file that waits for memory is looked at after every message."""
        key = unit.tests[0], len(unit.tests)
        if key not in self._totals:
            memories = set(map(self._estimates.own_memory, unit.tests))
            seconds = sum(map(self._estimates.seconds.__getitem__, unit.tests))
            self._totals[key] = _UnitTotal(seconds, greatest(memories), None in memories)
        return self._totals[key]

    def _memory(self, unit: Unit) -> MemoryUse | None:
        """None while nothing at all is known."""
        if len(unit.tests) == 1:
            return self._own_memory(unit) or self._estimates.usual_memory
        _, known, has_unknowns = self._total(unit)
        return greatest((known, self._estimates.usual_memory)) if has_unknowns else known

    def measured_memory(self, unit: Unit) -> MemoryUse | None:
        return self._memory(unit) if self._estimates.is_measured(unit.tests[0]) else None

    def seconds_left(self, lane: Lane) -> float:
        return self.queue.seconds[lane] * self._estimates.pace

    def has_costly_fixture(self, worker: WorkerState) -> bool:
        fixture = worker.batch.affinity
        return isinstance(fixture, int) and self._estimates.setups.get(fixture, 0.0) >= _COSTLY_SETUP_SECONDS

    # Under --reuse, where a file depends on all that its workers have run

    def takes_no_other_file(self, worker: WorkerState, lane: Lane) -> bool:
        """True once its own is done, if replacing it costs little. The caller must then retire it."""
        if not (self._group.is_traced and worker.batch.units) or self._of_own_file(worker, lane):
            return False
        cost = worker.renewal_seconds + max(self._estimates.longest_warm_up, _CUDA_SECONDS * worker.memory.seen_on_gpu)
        if cost <= max(_FREE_RENEWAL_SECONDS, _RENEWAL_SHARE * worker.seconds):
            return True
        can_pay = cost <= min(self._allowance, _RENEWAL_ALLOWANCE / 5)
        self._allowance -= cost * can_pay
        return can_pay

    def _of_own_file(self, worker: WorkerState, lane: Lane) -> list[list[Bundle]]:
        file = self._file(worker.batch.units[-1]) if worker.batch.units else ""
        own = ([each[key] for key in self._affinities[file] if key in each] for _, each in self.queue.by_priority(lane))
        return [found for bundles in own if (found := [b for b in bundles if self._file(b.units[0]) == file])]

    def _of_free_files(self, lane: Lane) -> list[list[Bundle]]:
        """Those that no worker has begun, so that each file meets few."""
        begun = {self._file(w.batch.units[-1]) for w in workers_in(self._containers) if w.batch.units}
        every = (each.values() for _, each in self.queue.by_priority(lane))
        return [found for bundles in every if (found := [b for b in bundles if self._file(b.units[0]) not in begun])]

    def _file(self, unit: Unit) -> str:
        return self._tests[unit.tests[0]].file

    # Choosing a bundle

    def choose(self, worker: WorkerState, lane: Lane) -> Bundle | None:
        """Early and large tests first, and then wherever the most time is left for each worker."""
        occupancy = self._occupancy(besides=worker)
        candidates = [bundle for bundle, _ in self._candidates(worker.container, lane, occupancy, worker)]
        own = next((bundle for bundle in candidates if bundle.affinity == worker.batch.affinity), None)
        if own is not None and self.has_costly_fixture(worker):
            return own
        best = [bundle for bundle in candidates if bundle.priority == candidates[0].priority]
        if own in best and not occupancy[worker.batch.affinity]:
            return own

        def urgency(bundle: Bundle) -> float:
            each = self.queue.seconds_by_affinity[bundle.affinity] / (occupancy[bundle.affinity] + 1)
            return max(each, self._seconds(bundle.units[0])) * (2 if bundle is own else 1)

        return max(best, key=urgency, default=None)

    def startable(self, container: ContainerState, lane: Lane, most: int) -> int:
        """How many workers that have no test could be given one now."""
        occupancy = self._occupancy(besides=None)
        free = self._packing.available_share(container) - sum(self._packing.shares_taken(container))
        count = 0
        for bundle, share in self._candidates(container, lane, occupancy, None):
            for _ in range(min(len(bundle.units), most - count)):
                if count and (share > free or not self._pays_to_join(bundle.affinity, occupancy)):
                    break
                count, free = count + 1, free - share
                occupancy[bundle.affinity] += 1
        return count

    def _occupancy(self, besides: WorkerState | None) -> _Occupancy:
        others = (worker for worker in workers_in(self._containers) if worker is not besides)
        return Counter(w.batch.affinity for w in others if w.has_tests or w.status is WorkerStatus.ASKING)

    def _candidates(
        self, container: ContainerState, lane: Lane, occupancy: _Occupancy, worker: WorkerState | None
    ) -> Iterator[tuple[Bundle, float]]:
        """The bundles whose next test could start here now, by priority, each with its share of the memory."""
        packing = self._packing
        taken = packing.shares_taken(container, worker) if packing.is_auto else []
        is_first = not any(other.has_tests for other in workers_in(container.peers) if other is not worker)
        always_fits = not packing.is_auto or (is_first and not any(taken))
        available = packing.available_share(container)
        free = available - sum(taken)
        locked = self._locks_held(besides=worker) if self._locks else set()
        for bundles in self._shortlists(lane, occupancy, worker):
            waiting = 0.0
            for bundle in bundles:
                if self._locks.get(bundle.units[0].tests[0]) in locked:
                    continue
                share = packing.share(self._memory(bundle.units[0]), container) if packing.is_auto else 0.0
                is_own = worker is not None and worker.batch.affinity == bundle.affinity
                if share > free and not always_fits:
                    waiting = max(waiting, share) if bundle.priority.size else waiting
                elif is_own or self._pays_to_join(bundle.affinity, occupancy):
                    yield bundle, share
            if waiting:  # smaller tests must leave it its share, or it would wait until they had all run
                free = min(free, available - waiting - sum(share for share in taken if share < waiting / 2))

    def _shortlists(self, lane: Lane, occupancy: _Occupancy, worker: WorkerState | None) -> list[list[Bundle]]:
        """Bundles were queued longest first, so the first few of each priority, and the worker's own, are enough."""
        if self._group.is_traced and worker and (lists := self._of_own_file(worker, lane) or self._of_free_files(lane)):
            return lists
        width = len(occupancy) + (self._packing.max_workers if worker is None else 2)
        affinity = None if worker is None else worker.batch.affinity
        while True:
            lists = []
            for _, bundles in self.queue.by_priority(lane):
                lists.append(list(itertools.islice(bundles.values(), width)))
                if affinity is not None and affinity in bundles and bundles[affinity] not in lists[-1]:
                    lists[-1].append(bundles[affinity])
            if not self._packing.is_auto or not sum(self.queue.promote(lane, b) for each in lists for b in each):
                return lists

    def _locks_held(self, besides: WorkerState | None) -> set[int]:
        others = (worker for worker in workers_in(self._containers) if worker is not besides)
        held = (test for worker in others for test in (worker.running, *itertools.islice(worker.leased, 1)) if test)
        return {self._locks[test.place] for test in held if test.place in self._locks}

    def _pays_to_join(self, affinity: Affinity, occupancy: _Occupancy) -> bool:
        """Whether the tests that one more worker would take over outlast its setting up of their fixture."""
        if not occupancy[affinity] or isinstance(affinity, str) or not affinity:
            return True
        setup = self._estimates.setups.get(affinity, _UNKNOWN_SETUP_SECONDS)
        seconds = self.queue.seconds_by_affinity[affinity] * self._estimates.pace
        return setup < _COSTLY_SETUP_SECONDS or seconds / (occupancy[affinity] + 1) > setup

    # Taking a batch

    def take(self, worker: WorkerState, lane: Lane, bundle: Bundle, *, singly: bool) -> TestBatch:
        """One unit, or a batch of lone tests that grows while they are fast."""
        taken, affinity = [self.queue.take(lane, bundle)], bundle.affinity
        limit, limit_set_at = worker.batch.limit, worker.batch.limit_set_at
        if not singly and self._is_lone(taken[0]) and not bundle.priority.size:
            now = self._clock()
            if limit_set_at is not None:
                aim = _SOLE_BATCH_SECONDS if self._has_sole_worker() else _BATCH_SECONDS
                speed = aim / max(now - limit_set_at, 1e-6)
                limit = max(1, min(int(limit * min(speed, 2)), _LARGEST_BATCH))
            limit_set_at = now
            most, seconds = self._batch_bounds(lane, limit)
            seconds -= self._seconds(taken[0])
            while len(taken) < most and (bundle := self._continuation(lane, bundle, worker)).units:
                head = bundle.units[0]
                seconds -= self._seconds(head)
                if not self._is_lone(head) or head.newer_than >= worker.number or head.fresh or seconds < 0:
                    break
                if self._group.is_traced and self._file(head) != self._file(taken[0]):
                    break
                taken.append(self.queue.take(lane, bundle))
                affinity = bundle.affinity
        memory = greatest(map(self._memory, taken)) if self._packing.is_auto else None
        return TestBatch(taken, affinity, memory, limit, limit_set_at)

    def is_tied(self, place: int) -> bool:
        """Whether it runs together with other tests."""
        return place in self._locks

    def _is_lone(self, unit: Unit) -> bool:
        return len(unit.tests) == 1 and not self.is_tied(unit.tests[0])

    def _has_sole_worker(self) -> bool:
        return not self._sessions.side_by_side and sum(len(container.workers) for container in self._containers) == 1

    def _batch_bounds(self, lane: Lane, limit: int) -> tuple[int, float]:
        """The most tests and expected seconds. Both shrink towards the end, so that workers finish together."""
        if self._has_sole_worker():
            return limit, math.inf
        workers = sum(len(container.workers) for container in self._containers)
        return min(limit, math.ceil(self.queue.size(lane) / (2 * workers))), 2 * _BATCH_SECONDS / self._estimates.pace

    def _continuation(self, lane: Lane, bundle: Bundle, worker: WorkerState) -> Bundle:
        """A batch runs on into the next function's tests, or suites of small functions would have no batches."""
        if bundle.units or not isinstance(bundle.affinity, str):
            return bundle
        occupancy = self._occupancy(besides=worker)
        alike = (bundles for priority, bundles in self.queue.by_priority(lane) if priority == bundle.priority)
        free = next((other for bundles in alike for other in bundles.values() if not occupancy[other.affinity]), bundle)
        return free if isinstance(free.affinity, str) else bundle


def _split_by_fit(piece: list[int], fits: dict[int, Fit]) -> list[tuple[Fit, list[int]]]:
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
