"""How many runs tell a flaky test's good commits from its bad ones."""

from __future__ import annotations

import math
from typing import NamedTuple

MOST_RUNS = 100
LEAST_RUNS = 5  # fewer can never be unlike
_BY_CHANCE = 0.005  # that two tallies count as unlike, though their rates are the same
_WRONG_STEP = 0.01


class Tally(NamedTuple):
    failures: int
    runs: int

    @property
    def rate(self) -> float:
        """Never 0 or 1, which no number of runs can show."""
        return (self.failures + 0.5) / (self.runs + 1)


class Rule(NamedTuple):
    runs: int
    failures: int  # this many make it bad


def fails_more(bad: Tally, good: Tally) -> bool:
    """Fisher's exact test, one-sided."""
    failures = bad.failures + good.failures
    as_uneven = (math.comb(bad.runs, n) * math.comb(good.runs, failures - n) for n in range(bad.failures, failures + 1))
    return sum(as_uneven) / math.comb(bad.runs + good.runs, failures) <= _BY_CHANCE


def runs_to_outlast(known: Tally) -> int:
    """So many that a test with this past hardly ever fails in all of them by chance."""
    return min(max(LEAST_RUNS, math.ceil(math.log(0.001, known.rate))), MOST_RUNS) if known.failures else LEAST_RUNS


def rule_for(good: float, bad: float, most_runs: int) -> Rule:
    """The fewest runs that seldom mistake either rate of failure for the other."""
    for runs in range(1, most_runs + 1):
        # Each number of failures goes to the rate under which it is likelier.
        per_pass = math.log((1 - good) / (1 - bad))
        failures = min(math.floor(runs * per_pass / (per_pass + math.log(bad / good))) + 1, runs)
        if max(_at_least(failures, runs, good), 1 - _at_least(failures, runs, bad)) <= _WRONG_STEP:
            break
    return Rule(runs, failures)


def _at_least(failures: int, runs: int, rate: float) -> float:
    def chance_of(n: int) -> float:
        return math.exp(math.log(math.comb(runs, n)) + n * math.log(rate) + (runs - n) * math.log(1 - rate))

    return sum(map(chance_of, range(failures, runs + 1)))
