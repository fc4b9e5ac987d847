"""Splits a cell's tests between shards that never talk: the same tests and timings give the same plan anywhere."""

from __future__ import annotations

import hashlib
import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpumatrix.matrix.model import Split
from gpumatrix.planning.tests import Test
from gpumatrix.planning.units import units

# Every test costs something, or all those recorded as 0 s would land in one shard.
_LEAST_SECONDS = 0.001


@dataclass(frozen=True)
class Plan:
    tests: Sequence[Test]
    seconds: Sequence[float]
    shards: Sequence[int]  # each test's, from 1

    def places_in(self, shard: int) -> list[int]:
        return [place for place, mine in enumerate(self.shards) if mine == shard]

    @property
    def collection_digest(self) -> str:
        return _digest(str(test.key) for test in self.tests)

    @property
    def digest(self) -> str:
        return _digest(f"{test.key}{shard}" for test, shard in zip(self.tests, self.shards, strict=True))


def plan_shards(tests: Sequence[Test], seconds: Sequence[float], split: Split, count: int) -> Plan:
    """The longest piece first, each to the shard with the least so far."""
    shards = [1] * len(tests)
    if count > 1:
        pieces = [
            (-math.fsum(max(seconds[p], _LEAST_SECONDS) for p in unit), min(tests[p].key for p in unit), unit)
            for unit in units(tests, range(len(tests)), split)
        ]
        pieces.sort()
        loads = [(0.0, shard) for shard in range(1, min(count, len(pieces)) + 1)]
        for negative_seconds, _, unit in pieces:
            load, shard = loads[0]
            heapq.heapreplace(loads, (load - negative_seconds, shard))
            for place in unit:
                shards[place] = shard
    return Plan(tests, seconds, shards)


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(lines)).encode("utf-8", "backslashreplace")).hexdigest()[:16]
