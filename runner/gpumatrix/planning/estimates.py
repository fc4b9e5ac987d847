"""Estimates from history: how long each test and each shard will take, and how many shards a deadline needs."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from gpumatrix.matrix.model import Split
from gpumatrix.planning.collected import Test
from gpumatrix.planning.shards import Plan, plan_shards, units

UNKNOWN_SECONDS = 1.0
_LEAST_KNOWN = 0.1  # of the tests, for a history file to be of use


def estimate(tests: Sequence[Test], known: Sequence[Mapping[str, float]]) -> list[float]:
    """`known` has each entry's durations by id. The answer does not depend on the order of `tests`."""
    recorded = [known[test.entry].get(test.id) for test in tests]
    if all(seconds is None for seconds in recorded):
        return [0.0 if test.settled else UNKNOWN_SECONDS for test in tests]
    relatives: dict[str, list[float]] = defaultdict(list)
    for test, seconds in zip(tests, recorded, strict=True):
        if seconds is not None:
            for scope in _scopes(test):
                relatives[scope].append(seconds)
    mean = {scope: math.fsum(times) / len(times) for scope, times in relatives.items()}

    def best_guess(test: Test, seconds: float | None) -> float:
        if test.settled:
            return 0.0
        # An id such as test[obj0] goes to another value on another machine, so all its like count as one.
        if seconds is not None and test.family is None:
            return seconds
        return next(mean[scope] for scope in _scopes(test) if scope in mean)

    return [best_guess(test, seconds) for test, seconds in zip(tests, recorded, strict=True)]


def _scopes(test: Test) -> Iterable[str]:
    """The sets of tests that it belongs to, narrowest first."""
    wider = (test.function, test.file, "")
    return wider if test.family is None else (f"family {test.family}", *wider)


def history_mismatch(tests: Sequence[Test], given: Sequence[Mapping[str, float]]) -> str | None:
    """What to say of a history file that is of another project, or names its tests from another folder."""
    tests = [test for test in tests if not test.settled]
    known = sum(test.id in given[test.entry] for test in tests)
    theirs = next((name for durations in given for name in durations), None)
    if theirs is None or known >= _LEAST_KNOWN * len(tests):
        return None
    return (
        f"--history matches {known:,} of these {len(tests):,} tests, so it is of little use. It has ids such as "
        f"{theirs!r}, and this group has {tests[0].id!r}; ids are relative to the matrix file"
    )


class ShardEstimates(Struct, frozen=True):
    """How long a cell's shards take on the clock."""

    plan: Plan
    split: Split
    seconds: Sequence[float]  # each test's
    overlap: float  # tests at a time
    startup: float

    def wall_seconds(self, plan: Plan, count: int) -> list[float]:
        """Each shard's, on one GPU or set of GPUs."""
        totals, longest = [0.0] * count, [0.0] * count
        for unit in units(plan.tests, range(len(plan.tests)), self.split):
            shard, seconds = plan.shards[unit[0]] - 1, math.fsum(self.seconds[place] for place in unit)
            totals[shard] += seconds
            longest[shard] = max(longest[shard], seconds)
        return [self.startup + max(total / self.overlap, most) for total, most in zip(totals, longest, strict=True)]

    def slowest(self, count: int) -> float:
        return max(self.wall_seconds(plan_shards(self.plan.tests, self.seconds, self.split, count), count))

    def shards_for(self, deadline: float, most: int) -> int | None:
        """The fewest that finish in time; None if even `most` do not."""
        if self.slowest(most) > deadline:
            return None
        fewest = 1
        while fewest < most and self.slowest(fewest) > deadline:
            fewest *= 2
        counts = range(fewest // 2 + 1, min(fewest, most) + 1)
        return counts[bisect.bisect_left(counts, True, key=lambda count: self.slowest(count) <= deadline)]
