"""A cell's one queue of tests, from which all its workers are fed: lanes hold bundles, and bundles hold units."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpumatrix.planning.fit import Fit

Affinity = int | str  # the number of the fixture that some tests share, or else their function


class Lane(NamedTuple):
    """The tests of one entry that need the same GPUs."""

    entry: int
    fit: Fit

    @property
    def alone(self) -> Lane:
        return Lane(self.entry, replace(self.fit, alone=True))


class Unit(NamedTuple):
    """Tests that one worker runs in a row."""

    tests: tuple[int, ...]  # places in the plan
    # A worker that was there when a test failed may hold a cached fixture error or a broken process group.
    newer_than: int = 0
    early: bool = False
    fresh: bool = False  # it must be its worker's first


class Priority(NamedTuple):
    """The greatest goes first."""

    early: bool = False
    size: int = 0  # 0 for tests whose memory does not limit how many run at once


@dataclass(eq=False)
class Bundle:
    """Tests that gain by running in one worker."""

    priority: Priority
    affinity: Affinity
    units: deque[Unit] = field(default_factory=deque)


class WorkQueue:
    def __init__(self, key: Callable[[Unit], tuple[Priority, Affinity]], seconds: Callable[[Unit], float]) -> None:
        self._key_of, self._seconds_of = key, seconds
        self._lanes: dict[Lane, dict[Priority, OrderedDict[Affinity, Bundle]]] = {}
        self._sizes: dict[Lane, int] = defaultdict(int)
        self._paused: list[tuple[float, int, Lane, Unit, bool]] = []
        self._tiebreak = itertools.count()
        self.seconds: dict[Lane, float] = defaultdict(float)
        self.seconds_by_affinity: dict[Affinity, float] = defaultdict(float)

    def __bool__(self) -> bool:
        return bool(self._lanes or self._paused)

    def add(self, lane: Lane, unit: Unit, *, first: bool = False) -> None:
        priority, affinity = self._key_of(unit)
        bundles = self._lanes.setdefault(lane, defaultdict(OrderedDict))[priority]
        if affinity not in bundles:
            bundles[affinity] = Bundle(priority, affinity)
        if first:
            bundles[affinity].units.appendleft(unit)
            bundles.move_to_end(affinity, last=False)
        else:
            bundles[affinity].units.append(unit)
        self._count(lane, affinity, unit, 1)

    def add_later(self, when: float, lane: Lane, unit: Unit, *, first: bool = False) -> None:
        heapq.heappush(self._paused, (when, next(self._tiebreak), lane, unit, first))

    def wake(self, now: float) -> None:
        while self._paused and self._paused[0][0] <= now:
            _, _, lane, unit, first = heapq.heappop(self._paused)
            self.add(lane, unit, first=first)

    def lanes(self) -> list[Lane]:
        """Those with work: the fewest GPUs first, and tests that can share before those that cannot."""
        return sorted(
            self._lanes, key=lambda lane: (lane.fit.count, lane.entry, lane.fit.alone, len(lane.fit.eligible))
        )

    @property
    def is_pausing(self) -> bool:
        return bool(self._paused)

    def paused_lanes(self) -> Iterator[Lane]:
        return (lane for _, _, lane, _, _ in self._paused)

    def size(self, lane: Lane) -> int:
        return self._sizes.get(lane, 0)

    def by_priority(self, lane: Lane) -> list[tuple[Priority, OrderedDict[Affinity, Bundle]]]:
        return sorted(self._lanes.get(lane, {}).items(), key=lambda pair: pair[0], reverse=True)

    def bundles_of(self, affinity: Affinity) -> list[Bundle]:
        return [each[affinity] for lane in self._lanes.values() for each in lane.values() if affinity in each]

    def take(self, lane: Lane, bundle: Bundle) -> Unit:
        unit = bundle.units.popleft()
        self._count(lane, bundle.affinity, unit, -1)
        if not bundle.units:
            del self._lanes[lane][bundle.priority][bundle.affinity]
            if not self._lanes[lane][bundle.priority]:
                del self._lanes[lane][bundle.priority]
            if not self._lanes[lane]:
                self.drop(lane)
        return unit

    def promote(self, lane: Lane, bundle: Bundle) -> bool:
        """Moves the units at its head whose siblings have shown them to be larger. True if there were any.

        None moves back, or a function whose cases vary would have its whole bundle moved after every few tests.
        """
        moved = False
        while bundle.units and self._key_of(bundle.units[0])[0] > bundle.priority:
            self.add(lane, self.take(lane, bundle))
            moved = True
        return moved

    def take_all(self, lane: Lane) -> list[int]:
        bundles = [bundle for _, bundles in self.by_priority(lane) for bundle in bundles.values()]
        return [
            place for bundle in bundles for _ in range(len(bundle.units)) for place in self.take(lane, bundle).tests
        ]

    def drop(self, lane: Lane) -> None:
        for by_lane in (self._lanes, self._sizes, self.seconds):
            del by_lane[lane]

    def clear(self) -> None:
        for lane in list(self._lanes):
            self.drop(lane)
        self._paused.clear()

    def _count(self, lane: Lane, affinity: Affinity, unit: Unit, sign: int) -> None:
        seconds = sign * self._seconds_of(unit)
        self._sizes[lane] += sign
        self.seconds[lane] += seconds
        self.seconds_by_affinity[affinity] += seconds
