"""How long each test will take, from what it or its nearest relatives took."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpumatrix.planning.tests import Test

UNKNOWN_SECONDS = 1.0


def estimate(tests: Sequence[Test], known: Sequence[Mapping[str, float]]) -> list[float]:
    """`known` has each entry's durations by id. The answer does not depend on the order of `tests`."""
    recorded = [known[test.entry].get(test.id) for test in tests]
    if all(seconds is None for seconds in recorded):
        return [0.0 if test.settled else UNKNOWN_SECONDS for test in tests]
    relatives: dict[str, list[float]] = defaultdict(list)
    for test, seconds in zip(tests, recorded, strict=True):
        if seconds is not None:
            for circle in _circles(test):
                relatives[circle].append(seconds)
    mean = {circle: math.fsum(times) / len(times) for circle, times in relatives.items()}

    def best_guess(test: Test, seconds: float | None) -> float:
        if test.settled:
            return 0.0
        # An id such as test[obj0] goes to another value on another machine, so all its like count as one.
        if seconds is not None and test.family is None:
            return seconds
        return next(mean[circle] for circle in _circles(test) if circle in mean)

    return [best_guess(test, seconds) for test, seconds in zip(tests, recorded, strict=True)]


def _circles(test: Test) -> Iterable[str]:
    wider = (test.function, test.file, "")
    return wider if test.family is None else (f"family {test.family}", *wider)
