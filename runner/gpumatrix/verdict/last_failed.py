"""What `--failed` has to run: the tests that were red or missing in any run of a folder, and have not passed since.

Each run's first event carries them on from the log that it replaces, so a killed run loses none.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from gpumatrix.events.secrets import MASK
from gpumatrix.events.types import EVERYTHING, PASSES, RED, Outcome, PlannedTest, RememberedTest
from gpumatrix.verdict.cells import JudgedCell, gpu_problems
from gpumatrix.verdict.merge import MergedCell, collects
from gpumatrix.verdict.runs import CellKey, Run

_BOUNDARY = re.compile(r"/|::|\[")
_Key = tuple[str | None, str, str]  # entry, function, case: unlike an id, alike from run to run


def carried_by(run: Run) -> dict[CellKey, list[RememberedTest]]:
    """What the run's header carries on from earlier logs."""
    by_cell = defaultdict(list)
    for test in run.header.remembered:
        by_cell[test.target, test.group].append(test)
    return dict(by_cell)


def key_of(test: RememberedTest | PlannedTest) -> _Key:
    return test.entry, test.function, test.case


def home_of(test: RememberedTest) -> str:
    """The name to collect for it: its function or, if a secret was masked in that, the nearest name above."""
    if MASK not in test.function:
        return test.function
    return names_above(test.function.partition(MASK)[0])[-2]


def names_above(name: str) -> list[str]:
    """From everything, down to the name itself."""
    return [EVERYTHING, *(name[: found.start()] for found in _BOUNDARY.finditer(name)), name]


def remembered_after(first: Run, cells: Sequence[JudgedCell]) -> dict[CellKey, list[RememberedTest]]:
    """`cells` are those of one log, which begins with `first`."""
    remembered = carried_by(first)
    for judged in cells:
        if judged.merged is not None:
            before = remembered.get(judged.cell.key, [])
            remembered[judged.cell.key] = _CellUpdate(first, judged, judged.merged, before).what_stays()
    return {cell: tests for cell, tests in remembered.items() if tests}


def no_longer_collected(run: Run, cells: Sequence[JudgedCell]) -> Iterator[str]:
    """The problems of a `--failed` run that did not find a test: it may be red under another name."""
    carried = carried_by(run) if run.scope.failed else {}
    for judged in cells:
        cell, merged = judged.cell.key, judged.merged
        if cell in carried and merged is not None and merged.has_plan and not merged.problems:
            update = _CellUpdate(run, judged, merged, carried[cell])
            if tests := [test.id for test in carried[cell] if update.is_lost(test)]:
                more = f" (like {len(tests) - 1:,} more)" * (len(tests) > 1)
                yield (
                    f"{tests[0]}{more} has not passed in {'/'.join(cell)}, and is no longer collected: "
                    "run its file or its group, and --failed forgets it"
                )


class _CellUpdate:
    """How one log changes what is remembered of one cell."""

    def __init__(self, run: Run, judged: JudgedCell, merged: MergedCell, before: Sequence[RememberedTest]) -> None:
        self._judged, self._merged, self._before = judged, merged, before
        self._cell, self._scope = judged.cell.key, run.scope
        self._ran_whole = any(home_of(test) == EVERYTHING for test in before)
        results = zip(merged.tests, judged.results, strict=True) if before else ()
        self._outcomes = {key_of(test.planned): result.outcome for test, result in results}
        self._planned = {key_of(test): test for part in merged.parts for test in part.tests} if before else {}
        for key in {key_of(part.tests[place]) for part in merged.parts for place in part.gone} - self._outcomes.keys():
            self._planned.pop(key, None)
        self._ids = {test.id for test in self._planned.values()}
        # For each name whose remembered test is not in the plan as such: the planned tests within it.
        self._within: dict[str, list[PlannedTest]] = {home_of(t): [] for t in before if key_of(t) not in self._planned}
        for test in self._planned.values() if self._within else ():
            for name in self._within.keys() & names_above(test.id):
                self._within[name].append(test)

    def what_stays(self) -> list[RememberedTest]:
        if self._failed_as_a_whole():
            asked = [] if self._scope.failed else self._scope.within or [EVERYTHING]
            older = [*self._before, *(RememberedTest(*self._cell, None, name, name, "", "asked") for name in asked)]
        else:
            older = [left for test in self._before for left in self._what_is_left_of(test)]
        staying = {key_of(test): test for test in older}
        for test in self._red_or_missing():
            if test.why == "red" or key_of(test) not in staying:
                staying[key_of(test)] = test
        return list(staying.values())

    def is_lost(self, test: RememberedTest) -> bool:
        """It is no longer collected, and must not be forgotten yet."""
        return not self._was_left_out(test) and self._is_gone(test) and not self._may_forget(test)

    def _failed_as_a_whole(self) -> bool:
        """Whether something went wrong that no test's result accounts for."""
        own = [p for p in self._merged.problems if any(p in part.problems for part in self._merged.parts)]
        has_missing = Outcome.MISSING in self._judged.cell.counts
        is_unexplained = any(problem.status == "failed" or not has_missing for problem in own)
        return not self._merged.has_plan or is_unexplained or bool(gpu_problems(self._merged))

    def _red_or_missing(self) -> Iterator[RememberedTest]:
        for test, result in zip(self._merged.tests, self._judged.results, strict=True):
            if result.outcome in RED:
                files = [file for each in result.attempts for file in (each.log, *each.files) if file]
                yield msgspec.structs.replace(self._missing(test.planned), why="red", files=files)
            elif result.outcome is Outcome.MISSING:
                yield self._missing(test.planned)

    def _missing(self, test: PlannedTest) -> RememberedTest:
        # Commands build on each other, so they start over.
        function, case = (EVERYTHING, test.id) if self._judged.listing.commands else (test.function, test.case)
        return RememberedTest(*self._cell, test.entry, test.id, function, case, "missing")

    def _what_is_left_of(self, test: RememberedTest) -> list[RememberedTest]:
        """Itself; or nothing; or, where it stood for several, those that another shard was to run."""
        if key_of(test) in self._planned:
            outcome = self._outcomes.get(key_of(test))
            is_cleared = outcome in PASSES if test.why == "red" else outcome not in (None, Outcome.MISSING)
            return [] if is_cleared else [test]
        if self._was_left_out(test) or not self._was_asked_for(test.entry, home_of(test)):
            return [test]
        within = self._within[home_of(test)]
        if not within:
            return [] if test.why == "asked" or (self._is_gone(test) and self._may_forget(test)) else [test]
        outcomes = {self._outcomes.get(key_of(each)) for each in within}
        if test.why == "red" and outcomes.isdisjoint(PASSES | RED):
            return [test]
        return [self._missing(each) for each in within if key_of(each) not in self._outcomes]

    def _was_left_out(self, test: RememberedTest) -> bool:
        return self._scope.only_red and test.why == "missing"

    def _was_asked_for(self, entry: str | None, name: str) -> bool:
        return not self._scope.deselects and collects(self._scope, entry, name)

    def _is_gone(self, test: RememberedTest) -> bool:
        home = home_of(test)
        if key_of(test) in self._planned or self._within[home] or not self._was_asked_for(test.entry, home):
            return False
        return self._ids.isdisjoint(names_above(home))  # or else its file failed or skipped on import

    def _may_forget(self, test: RememberedTest) -> bool:
        """Once its whole file has run, since it may have been renamed."""
        ran_file = self._was_asked_for(test.entry, home_of(test).partition("::")[0])
        return test.why == "asked" or (ran_file and (self._ran_whole or not self._scope.failed))
