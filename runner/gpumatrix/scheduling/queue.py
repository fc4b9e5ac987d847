"""A cell's one queue, in lanes by what the tests need, from which all its workers are fed."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from gpumatrix.planning.fit import Fit


@dataclass(frozen=True)
class Lane:
    entry: int
    fit: Fit


@dataclass(frozen=True, slots=True)
class Unit:
    """Tests that one worker runs in a row."""

    tests: tuple[int, ...]
    # A worker that was there when a test failed may hold a cached fixture error or a broken process group.
    newer_than: int = 0


class WorkQueue:
    def __init__(self) -> None:
        self._lanes: dict[Lane, deque[Unit]] = {}
        self._paused: list[tuple[float, int, Lane, Unit, bool]] = []
        self._order = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._lanes or self._paused)

    def add(self, lane: Lane, unit: Unit, *, first: bool = False) -> None:
        units = self._lanes.setdefault(lane, deque())
        if first:
            units.appendleft(unit)
        else:
            units.append(unit)

    def add_later(self, when: float, lane: Lane, unit: Unit, *, first: bool = False) -> None:
        heapq.heappush(self._paused, (when, next(self._order), lane, unit, first))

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
        return len(self._lanes.get(lane, ()))

    def suits(self, lane: Lane, worker: int) -> bool:
        return self._lanes[lane][0].newer_than < worker

    def take(self, lane: Lane, worker: int, most: int) -> list[Unit]:
        """Up to `most` lone tests, or else one larger unit."""
        units = self._lanes[lane]
        taken = [units.popleft()]
        while (
            len(taken) < most and units and len(taken[0].tests) == len(units[0].tests) == 1 and self.suits(lane, worker)
        ):
            taken.append(units.popleft())
        if not units:
            del self._lanes[lane]
        return taken

    def drop(self, lane: Lane) -> None:
        del self._lanes[lane]

    def clear(self) -> None:
        self._lanes.clear()
        self._paused.clear()
