"""What `--failed` has to run: the tests that were red or missing in any run of a folder, and have not passed since.

Each run's first event carries them on from the log that it replaces, so a killed run loses none.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from gpumatrix.events.secrets import MASK
from gpumatrix.events.types import EVERYTHING, RED, Outcome, PlannedTest, RememberedTest
from gpumatrix.verdict.cells import JudgedCell, gpu_problems
from gpumatrix.verdict.merge import MergedCell, collects
from gpumatrix.verdict.runs import CellKey, Run

_BOUNDARY = re.compile(r"/|::|\[")
_PASSES = frozenset({Outcome.PASSED, Outcome.FLAKY})
_Key = tuple[str | None, str, str]  # entry, function, case: unlike an id, alike from run to run


def carried_by(run: Run) -> dict[CellKey, list[RememberedTest]]:
    by_cell = defaultdict(list)
    for test in run.header.remembered:
        by_cell[test.target, test.group].append(test)
    return dict(by_cell)


def key_of(test: RememberedTest | PlannedTest) -> _Key:
    return test.entry, test.function, test.case


def home_of(test: RememberedTest) -> str:
    """Its function; or, if a secret was masked in that, the nearest name above."""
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
            cell = judged.cell.target, judged.cell.group
            remembered[cell] = _Evidence(first, judged, judged.merged, remembered.get(cell, [])).what_stays()
    return {cell: tests for cell, tests in remembered.items() if tests}


def vanished(run: Run, cells: Sequence[JudgedCell]) -> Iterator[str]:
    """The problems of a `--failed` run that did not find a test: it may be red under another name."""
    carried = carried_by(run) if run.scope.failed else {}
    for judged in cells:
        cell, merged = (judged.cell.target, judged.cell.group), judged.merged
        if cell in carried and merged is not None and merged.planned and not merged.problems:
            evidence = _Evidence(run, judged, merged, carried[cell])
            if tests := [test.id for test in carried[cell] if evidence.has_lost(test)]:
                more = f" (like {len(tests) - 1:,} more)" * (len(tests) > 1)
                yield (
                    f"{tests[0]}{more} has not passed in {'/'.join(cell)}, and is no longer collected: "
                    "run its file or its group, and --failed forgets it"
                )


class _Evidence:
    """What one log says of one cell."""

    def __init__(self, run: Run, judged: JudgedCell, merged: MergedCell, before: Sequence[RememberedTest]) -> None:
        self._judged, self._merged, self._before = judged, merged, before
        self._cell = judged.cell.target, judged.cell.group
        self._scope = run.scope
        self._ran_whole = any(home_of(test) == EVERYTHING for test in before)
        results = zip(merged.slots, judged.results, strict=True) if before else ()
        self._outcomes = {key_of(slot.test): result.outcome for slot, result in results}
        self._planned = {key_of(test): test for part in merged.parts for test in part.tests} if before else {}
        for key in {key_of(part.tests[place]) for part in merged.parts for place in part.gone} - self._outcomes.keys():
            self._planned.pop(key, None)
        self._ids = {test.id for test in self._planned.values()}
        self._within: dict[str, list[PlannedTest]] = {home_of(t): [] for t in before if key_of(t) not in self._planned}
        for test in self._planned.values() if self._within else ():
            for name in self._within.keys() & names_above(test.id):
                self._within[name].append(test)

    def what_stays(self) -> list[RememberedTest]:
        if self._is_void():
            asked = [] if self._scope.failed else self._scope.within or [EVERYTHING]
            older = [*self._before, *(RememberedTest(*self._cell, None, name, name, "", "asked") for name in asked)]
        else:
            older = [successor for test in self._before for successor in self._successors(test)]
        staying = {key_of(test): test for test in older}
        for test in self._red_or_missing():
            if test.why == "red" or key_of(test) not in staying:
                staying[key_of(test)] = test
        return list(staying.values())

    def has_lost(self, test: RememberedTest) -> bool:
        return self._is_gone(test) and not self._may_forget(test)

    def _is_void(self) -> bool:
        """Whether something went wrong that no test's result accounts for."""
        own = [p for p in self._merged.problems if any(p in part.problems for part in self._merged.parts)]
        has_missing = Outcome.MISSING in self._judged.cell.counts
        is_unexplained = any(problem.status == "failed" or not has_missing for problem in own)
        return not self._merged.planned or is_unexplained or bool(gpu_problems(self._merged))

    def _red_or_missing(self) -> Iterator[RememberedTest]:
        for slot, result in zip(self._merged.slots, self._judged.results, strict=True):
            if result.outcome in RED:
                files = [file for each in result.attempts for file in (each.log, *(each.files or ())) if file]
                yield msgspec.structs.replace(self._missing(slot.test), why="red", files=files)
            elif result.outcome is Outcome.MISSING:
                yield self._missing(slot.test)

    def _missing(self, test: PlannedTest) -> RememberedTest:
        # Commands build on each other, so they start over.
        function, case = (EVERYTHING, test.id) if self._judged.listing.commands else (test.function, test.case)
        return RememberedTest(*self._cell, test.entry, test.id, function, case, "missing")

    def _successors(self, test: RememberedTest) -> list[RememberedTest]:
        """Itself; or nothing; or, where it stood for several, those that another shard was to run."""
        if key_of(test) in self._planned:
            outcome = self._outcomes.get(key_of(test))
            is_cleared = outcome in _PASSES if test.why == "red" else outcome not in (None, Outcome.MISSING)
            return [] if is_cleared else [test]
        if not self._was_asked_for(test.entry, home_of(test)):
            return [test]
        within = self._within[home_of(test)]
        if not within:
            return [] if test.why == "asked" or (self._is_gone(test) and self._may_forget(test)) else [test]
        outcomes = {self._outcomes.get(key_of(each)) for each in within}
        if test.why == "red" and outcomes.isdisjoint(_PASSES | RED):
            return [test]
        return [self._missing(each) for each in within if key_of(each) not in self._outcomes]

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
