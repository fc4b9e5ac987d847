"""Guesses which cases of a function are the long ones, from the parameters of those that have run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

from gpumatrix.planning.collected import Test

_LEAST_SECONDS = 0.01


class ParameterTimes:
    """Each part of an id, such as `fp16` in `test[64-fp16]`, is taken to multiply the time by a factor of its own."""

    def __init__(self) -> None:
        self._logarithms: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def learn(self, test: Test, seconds: float) -> None:
        for part in _parts(test):
            self._logarithms[test.function][part].append(math.log(max(seconds, _LEAST_SECONDS)))

    def ranking(self, function: str) -> Callable[[Test], float]:
        """Greater for longer cases. A value that has not run yet may be the worst, so it counts as that."""
        means = {part: sum(times) / len(times) for part, times in self._logarithms[function].items()}
        worst = max(means.values(), default=0.0)
        return lambda test: sum(means.get(part, worst) for part in _parts(test)) / len(_parts(test))


def _parts(test: Test) -> list[str]:
    return test.id.partition("[")[2].removesuffix("]").split("-")
