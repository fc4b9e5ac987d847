"""Decides whether the test is good or bad at a point, by running it there as often as that takes."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Protocol, TypeVar

from gpumatrix.bisection import odds
from gpumatrix.bisection.odds import Rule, Tally
from gpumatrix.bisection.repository import short
from gpumatrix.bisection.runs import Point, Runs
from gpumatrix.bisection.samples import Failure, Sample, read_sample
from gpumatrix.bisection.worktree import Unusable
from gpumatrix.causes.classify import Causes
from gpumatrix.errors import GpumatrixError, InfrastructureError
from gpumatrix.reports.escaping import one_line
from gpumatrix.reports.wording import duration, listing, plural
from gpumatrix.verdict.compare import changes_between, lasting_name
from gpumatrix.verdict.metrics import CAUSE as BY_METRIC
from gpumatrix.verdict.model import CellEnvironment, EnvironmentChange

_SLOW_SECONDS, _SLOW_RUNS = 30.0, 2  # a steady test that takes this long is confirmed with fewer runs
_PAUSE_SECONDS = 2.0


class NoAnswer(GpumatrixError):
    """The search cannot say what is to blame."""


class Mark(Enum):
    """Their values are git's words."""

    GOOD = "good"
    BAD = "bad"
    SKIP = "skip"


class Boundary(Protocol):
    @property
    def before(self) -> Point: ...
    @property
    def after(self) -> Point: ...


Found = TypeVar("Found", bound=Boundary)


class Judge:
    def __init__(self, runs: Runs, causes: Causes, known: Tally, say: Callable[[str], None]) -> None:
        """`known` counts the test's flakes in earlier reports."""
        self.runs, self._causes, self._known, self._say = runs, causes, known, say
        self.is_flaky = bool(known.failures) or runs.request.repeat > 1
        self._first_runs = max(odds.runs_to_outlast(known), runs.request.repeat)
        self._most_runs = max(odds.MOST_RUNS, 4 * runs.request.repeat)
        self._rule = Rule(1, 1)
        self._test = lasting_name(runs.request.selection.narrowing.tests[0], ())
        self._kinds: set[str] = set()  # of the failure that is sought
        self._samples: defaultdict[Point, list[Sample]] = defaultdict(list)
        self._control: Point | None = None
        self._repeats_itself = True  # within one process

    # What is known

    def last(self, point: Point) -> Sample:
        return self._samples[point][-1]

    def failures(self, point: Point) -> list[Failure]:
        return [each for sample in self._samples[point] for each in sample.tries if each]

    def tally(self, point: Point, since: int = 0) -> Tally:
        """A failure of another kind says nothing about the one that is sought."""
        tries = [each for sample in self._samples[point][since:] for each in sample.tries]
        failures = sum(each.kind in self._kinds for each in tries if each)
        return Tally(failures, failures + tries.count(None))

    def changes_since(self, before: CellEnvironment | None, point: Point) -> list[EnvironmentChange]:
        """The project's own version is none of them."""
        now = self.last(point).environment
        changes = changes_between(before, now) if before and now else []
        return [change for change in changes if change.what not in self.runs.worktree.distributions]

    def why_skipped(self, point: Point) -> str:
        others = self.failures(point)
        return f"fails in another way: {others[0].message}" if others else self.last(point).why

    # The ends

    def follow(self, point: Point) -> bool:
        """Takes the failure at this point for the one to seek. False if it has none."""
        if not self._samples[point]:
            self._run(point, self._first_runs if self.is_flaky else 1)
        if not self.is_flaky and self.last(point).tries == [None]:
            self._run(point, self._steady_runs(point))
        if not (failures := self.failures(point)):
            return False
        self._kinds = {Counter(each.kind for each in failures).most_common(1)[0][0]}
        self._repeats_itself &= BY_METRIC not in self._kinds  # that is judged once, over all the repeats of a run
        sample = next(sample for sample in self._samples[point] if any(sample.tries))
        if self._control is None and sample.place:
            self.runs.keep_to(*sample.place)
            if sample.test not in (None, self._test) and self.runs.request.case is None:
                self._test = str(sample.test)
                self._say(f"The search follows {self._test}, which fails there.")
        self._control = point
        if self.tally(point).runs > self.tally(point).failures:
            self._distrust()
        return True

    def tells_apart(self, good: Point, bad: Point) -> bool:
        """Whether the test fails more at one than at the other. For a flaky test, this measures how much more."""
        if not self.is_flaky:
            if self.mark(good) is Mark.BAD:
                self._top_up(good, 1 + self._steady_runs(good))
            failures, runs = self.tally(good)
            if failures in (0, runs):
                return runs > failures
            self._distrust()
        if not self._become_unlike(good, bad, 0, 0):
            return False
        at_good, at_bad = self.tally(good).rate, self.tally(bad).rate
        if self._known.failures and at_good < self._known.rate < at_bad:
            at_good = self._known.rate
        self._rule = rule = odds.rule_for(at_good, at_bad, self._most_runs)
        self._say(f"Each step runs the test {rule.runs} times, and is bad if it fails in {rule.failures} or more.")
        return True

    # The steps

    def mark(self, point: Point) -> Mark:
        self._top_up(point, self._rule.runs)
        failures, runs = self.tally(point)
        if not runs:
            return Mark.SKIP
        return Mark.BAD if failures * self._rule.runs >= self._rule.failures * runs else Mark.GOOD

    def settle(self, good: Point, bad: Point, search: Callable[[], Found]) -> Found:
        """One wrong step misleads a whole search. So its answer counts only if new runs on both sides bear it out."""
        while True:
            found = search()
            self._say("Checking both sides again.")
            if self._confirms(found.before, found.after):
                return found
            was_flaky = self.is_flaky
            self._distrust()
            if was_flaky or not self.tells_apart(good, bad):
                raise NoAnswer(
                    f"The search led to {name_of(found.after)}, but further runs did not bear that out: the test is "
                    "too flaky to blame anything. More runs may help, with --repeat."
                )

    def _confirms(self, before: Point, after: Point) -> bool:
        since = len(self._samples[before]), len(self._samples[after])
        if self.is_flaky:
            return self._become_unlike(before, after, *since)
        for point, start in zip((before, after), since, strict=True):
            self._top_up(point, self._steady_runs(point), start)
        at_before, at_after = self.tally(before, since[0]), self.tally(after, since[1])
        return at_before.failures == 0 < at_before.runs and at_after.failures == at_after.runs > 0

    def _become_unlike(self, good: Point, bad: Point, good_since: int, bad_since: int) -> bool:
        runs = max(self._first_runs, self._rule.runs)
        while True:
            self._top_up(good, runs, good_since)
            self._top_up(bad, runs, bad_since)
            at_good = self.tally(good, good_since)
            if odds.fails_more(self.tally(bad, bad_since), at_good):
                return True
            if runs >= self._most_runs or at_good.failures == at_good.runs:
                return False
            runs = min(2 * runs, self._most_runs)

    def _distrust(self) -> None:
        if not self.is_flaky:
            self.is_flaky, self._repeats_itself = True, BY_METRIC not in self._kinds
            self._say("The test is flaky: it has both passed and failed with the same code, so it is repeated.")

    def _steady_runs(self, point: Point) -> int:
        return _SLOW_RUNS if self.last(point).seconds > _SLOW_SECONDS else odds.LEAST_RUNS

    # Running

    def _top_up(self, point: Point, runs: int, since: int = 0) -> None:
        while (lacking := runs - sum(len(sample.tries) for sample in self._samples[point][since:])) > 0:
            if self._samples[point][since:] and not self.last(point).tries:
                return
            self._run(point, lacking)

    def _run(self, point: Point, repeat: int) -> None:
        started = time.monotonic()
        samples = [self._in_spite_of_the_machine(point, repeat if self._repeats_itself else 1)]
        first, *later = [each is None for each in samples[0].tries] or [False]
        # As when it leaves something behind, or needs a cold cache. In a flaky test, that is chance.
        if later and first not in later and not self.is_flaky:
            self._repeats_itself, samples[0].tries = False, samples[0].tries[:1]
            self._say("Its first run in a process differs from the later ones, so each run now gets its own.")
        while not self._repeats_itself and len(samples) < repeat and samples[-1].tries:
            samples.append(self._in_spite_of_the_machine(point, 1))
        self._samples[point] += samples
        self._show(point, samples, time.monotonic() - started)

    def _in_spite_of_the_machine(self, point: Point, repeat: int) -> Sample:
        """If it fails again and the bad commit runs as ever, the trouble comes with this point, which is skipped."""
        sample = self._sample(point, repeat)
        if sample.is_the_machines:
            self._say(f"  this may be the machine's fault, so it is tried again: {sample.why}")
            time.sleep(_PAUSE_SECONDS)
            sample = self._sample(point, repeat)
        control = self._control
        if sample.is_the_machines and (control is None or control == point or not self._sample(control, 1).tries):
            raise InfrastructureError(f"The machine has failed, so the search stops and blames nothing: {sample.why}")
        return replace(sample, why=f"cannot be tried here: {sample.why}") if sample.is_the_machines else sample

    def _sample(self, point: Point, repeat: int) -> Sample:
        try:
            self.runs.check_out(point.commit)
        except Unusable as error:
            return Sample(why=one_line(str(error)))
        out, output = self.runs.test(point, repeat)
        return read_sample(out, output, self._test, self.runs.request.case, repeat, self._causes)

    def _show(self, point: Point, samples: list[Sample], seconds: float) -> None:
        tries = [each for sample in samples for each in sample.tries]
        failures = [each for each in tries if each and (each.kind in self._kinds or not self._kinds)]
        runs, why = len(failures) + tries.count(None), ""
        if not runs:
            others = [each.message for each in tries if each]
            outcome, why = "skipped", f"fails in another way: {others[0]}" if others else samples[-1].why
        elif runs == 1:
            outcome = "fails" if failures else "passes"
        else:
            outcome = f"fails {len(failures)} of {runs}" if failures else f"passes {runs} of {runs}"
        git = self.runs.worktree.users
        what = f"with {listing(point.releases, 4)}" if point.releases else git.describe(point.commit)
        self._say(f"  {short(point.commit)}  {outcome:<15} {duration(seconds):>6}  {one_line(what, 72)}")
        if why:
            self._say(f"{'':14}{one_line(why, 200)}")


def name_of(point: Point) -> str:
    return point.releases[-1] if point.releases else short(point.commit)


def in_runs(tally: Tally) -> str:
    return f"{tally.failures} of {plural(tally.runs, 'run')}"
