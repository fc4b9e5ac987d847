"""The time and memory that each test is expected to take: by its history, and by its siblings' in this run."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpumatrix.history import Cost
from gpumatrix.planning.collected import Test
from gpumatrix.planning.estimates import estimate
from gpumatrix.scheduling.ports import Job

_LEAST_SECONDS = 0.0005
_RECENT_SIBLINGS = 4
_RECENT_TESTS = 16
_TIMED_TESTS, _ENOUGH_TIMED = 64, 8
_WARM_UP_SECONDS, _WARM_UP_TESTS = 8.0, 3
_NOTABLE_SECONDS = 0.01  # working out the pace after each faster test would cost more than the test
_SPIKE = 3  # times the median


class MemoryUse(NamedTuple):
    gpu_mib: int
    ram_mib: int
    share: float = 0.0  # of whichever card it runs on, where it may take a fixed one


def greatest(memories: Iterable[MemoryUse | None]) -> MemoryUse | None:
    """Of each kind, since the test that takes the most of the GPU need not take the most RAM."""
    known = set(filter(None, memories))
    return MemoryUse(*map(max, *known)) if len(known) > 1 else next(iter(known), None)


class Estimates:
    def __init__(self, job: Job, tests: Sequence[Test], *, side_by_side: bool) -> None:
        self._tests, self._today = tests, job.today
        self._costs: list[Cost | None] = [job.records[test.entry].tests.get(test.id) for test in tests]
        self._known = job.timings
        self.seconds = [  # without the fixtures that it happened to be the first to use
            max(seconds - (cost.setup if cost else 0.0), _LEAST_SECONDS)
            for seconds, cost in zip(estimate(tests, job.timings), self._costs, strict=True)
        ]
        self._warm_up = _WARM_UP_SECONDS if job.choice.gpus and side_by_side else 0.0
        self._drop_warm_ups()
        self._timed: deque[tuple[float, float]] = deque(maxlen=_TIMED_TESTS)  # actual and expected seconds
        self._firsts = deque([0.0], maxlen=_TIMED_TESTS)  # the seconds of each worker's first test
        self._count = 0
        self.longest_warm_up = 0.0
        self._pace: float | None = 1.0
        self._has_history = 2 * sum(not self.is_new(place) for place in range(len(tests))) > len(tests)
        self._siblings: dict[str, deque[MemoryUse]] = defaultdict(lambda: deque(maxlen=_RECENT_SIBLINGS))
        self._recent: deque[MemoryUse] = deque(maxlen=_RECENT_TESTS)
        self._by_function: dict[str, MemoryUse | None] = {}  # its recent cases' greatest, or else its recorded ones'
        self.usual_memory: MemoryUse | None = None  # for a test of which nothing is known
        self.setups: dict[int, float] = {}  # by fixture, where known
        for test, cost in zip(tests, self._costs, strict=True):
            if cost is not None and cost.ram_mib:
                self._by_function[test.function] = greatest((_memory_of(cost), self._by_function.get(test.function)))
                self.setups[test.fixture] = max(cost.setup, self.setups.get(test.fixture, 0.0))

    @property
    def pace(self) -> float:
        """How much longer recent tests have taken than expected. The first few count for little."""
        if self._pace is None:
            ratios = sorted(actual / expected for actual, expected in self._timed)
            most = _SPIKE * ratios[len(ratios) // 2]
            actual = sum(min(a, most * e) if a < self._warm_up else a for a, e in self._timed)
            self._pace = (actual + 0.5) / (sum(expected for _, expected in self._timed) + 0.5)
        return self._pace

    @property
    def is_too_early(self) -> bool:
        """Whether it is too early to say how long the tests take."""
        return not self._has_history and len(self._timed) < _ENOUGH_TIMED

    def outlasts_a_warm_up(self, seconds: float) -> bool:
        """Whether work that is expected to take this long would still be there for a new worker."""
        if len(self._timed) < _ENOUGH_TIMED:
            return True
        return seconds > _median(self._firsts) - _median(actual for actual, _ in self._timed)

    def _drop_warm_ups(self) -> None:
        """Each worker's first tests also load CUDA and its kernels, and so look far slower than their siblings."""
        cases: dict[str, list[int]] = defaultdict(list)
        for place, test in enumerate(self._tests if self._warm_up else ()):
            cases[test.function].append(place)
        for places in cases.values():
            most = _SPIKE * _median(self.seconds[place] for place in places)
            for place in places:
                if most < self.seconds[place] < self._warm_up:
                    self.seconds[place] = most

    def add_new_tests(self) -> None:
        """Those that have been appended to the plan."""
        self._costs += [None] * (len(self._tests) - len(self._costs))
        self.seconds += [
            max(seconds, _LEAST_SECONDS) for seconds in estimate(self._tests, self._known)[len(self.seconds) :]
        ]

    def is_new(self, place: int) -> bool:
        test = self._tests[place]
        return test.id not in self._known[test.entry]

    def has_failed(self, place: int) -> bool:
        cost = self._costs[place]
        return cost is not None and bool(cost.failure)

    def must_be_alone(self, place: int) -> bool:
        cost = self._costs[place]
        return cost is not None and (cost.alone_until > self._today or 0 < 0.8 * cost.card_mib < cost.gpu_mib)

    def is_measured(self, place: int) -> bool:
        cost = self._costs[place]
        return cost is not None and cost.ram_mib > 0

    def own_memory(self, place: int) -> MemoryUse | None:
        """By what it or its function's other cases took."""
        cost = self._costs[place]
        if cost is not None and cost.ram_mib:
            return _memory_of(cost)
        return self._by_function.get(self._tests[place].function)

    def learn(self, place: int, seconds: float, memory: MemoryUse | None, *, nth_in_worker: int) -> None:
        test = self._tests[place]
        if nth_in_worker == 1:
            self._firsts.append(seconds)
        if nth_in_worker <= _WARM_UP_TESTS and seconds < self._warm_up:
            self.longest_warm_up = max(self.longest_warm_up, seconds)
        else:
            self._timed.append((seconds, self.seconds[place]))
            self._count += 1
            if seconds > _NOTABLE_SECONDS or self._count < _TIMED_TESTS or not self._count % _TIMED_TESTS:
                self._pace = None
        self.setups.setdefault(test.fixture, 0.0)
        if memory is not None:
            self._siblings[test.function].append(memory)
            self._by_function[test.function] = greatest(self._siblings[test.function])
            self._recent.append(memory)
            self.usual_memory = sorted(self._recent)[len(self._recent) // 2]

    def learn_setup(self, place: int, seconds: float) -> None:
        fixture = self._tests[place].fixture
        self.setups[fixture] = max(seconds, self.setups.get(fixture, 0.0))


def _median(values: Iterable[float]) -> float:
    """`statistics` is slow to import."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


def _memory_of(cost: Cost) -> MemoryUse:
    return MemoryUse(cost.gpu_mib, cost.ram_mib, cost.gpu_mib / cost.card_mib if cost.card_mib else 0.0)
