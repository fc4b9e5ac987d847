"""Runs failures again: those that the output folder remembers, or the one of a repro command."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.events import report_file
from gpumatrix.events.shapes import Remembered
from gpumatrix.execution.jobs import entry_names
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.earlier import runs_in
from gpumatrix.planning.selection import CellKey
from gpumatrix.planning.tests import Test
from gpumatrix.run.request import Request
from gpumatrix.scheduling.ports import Job
from gpumatrix.verdict.coverage import CoverageStatus
from gpumatrix.verdict.judge import Terms, judge, judge_cells
from gpumatrix.verdict.model import RunStatus
from gpumatrix.verdict.remembered import home_of, key_of, names_above, remembered_after
from gpumatrix.verdict.runs import Run
from gpumatrix.verdict.scope import EVERYTHING, scope_of

Memory = Mapping[CellKey, Sequence[Remembered]]
_MOST_NAMES = 200  # the agent holds each test against each name


def memory_of(runs: Sequence[Run], matrix: Matrix) -> Memory:
    remembered = remembered_after(runs[0], judge_cells(runs, Terms())) if runs else {}
    cells = {(target, group.name) for group in matrix.groups.values() for target in group.targets}
    return {cell: tests for cell, tests in remembered.items() if cell in cells}


def earlier_runs(folder: Path, request: Request) -> list[Run]:
    try:
        return runs_in(folder)
    except UsageError:  # of a newer format, which only a run that builds on it has to read
        if request.failed or request.resume:
            raise
        return []


def narrowed_to_failures(request: Request, folder: Path, runs: Sequence[Run], memory: Memory) -> Request:
    if not runs:
        raise UsageError(
            f"--failed: {folder} holds no earlier run. Run the tests first, or name its folder with --out."
        )
    if not memory and judge(runs, Terms()).status is not RunStatus.PASSED:
        raise UsageError(f"--failed: nothing failed in the run in {folder}, but it is incomplete. Use --resume.")
    if not memory and (shortfall := _coverage_shortfall(folder)):
        raise UsageError(f"--failed: no test failed in the run in {folder}, but {shortfall}. Leave out --failed.")
    narrowing = replace(request.selection.narrowing, failed={cell: _names(tests) for cell, tests in memory.items()})
    request = replace(request, selection=replace(request.selection, narrowing=narrowing))
    # A shard's own failures are not split again.
    if request.shard == tuple(runs[0].header["shard"] or scope_of(runs[0]).of_shard or ()):
        return replace(request, shard=None, of_shard=request.shard)
    return request


def with_only_failures(job: Job, remembered: Sequence[Remembered]) -> Job:
    """A case is known by its values, since its id may be masked, hold an address or go to other values next time."""
    entries = entry_names(job.choice.group)
    cases = set(map(key_of, remembered))
    above = {name for test in remembered for name in names_above(home_of(test))}

    def keep(tests: list[Test]) -> list[Test]:
        keys = [(entries[test.entry], test.function, test.case) for test in tests]
        blurred = {test.function for test in tests if test.whole}
        found = {key for key in keys if key[1] not in blurred}
        widened = {home_of(test) for test in remembered if key_of(test) not in found}
        return [
            test
            for test, key in zip(tests, keys, strict=True)
            if key in cases
            or test.chain  # the failed ones may depend on it
            or not widened.isdisjoint(names_above(test.id))
            or (test.settled and not test.case and test.id in above)
        ]

    return replace(job, keep=keep)


def with_only_case(job: Job, case: str) -> Job:
    """For a repro command. If no case has those values any longer, the whole function runs."""

    def keep(tests: list[Test]) -> list[Test]:
        if all(test.case != case for test in tests) or any(test.whole for test in tests):
            return tests
        return [test for test in tests if test.case == case or test.chain or (test.settled and not test.case)]

    return replace(job, keep=keep)


def _names(tests: Sequence[Remembered]) -> tuple[str, ...] | None:
    """What to collect; None for the whole cell."""
    functions = dict.fromkeys(map(home_of, tests))
    for names in (functions, dict.fromkeys(name.partition("::")[0] for name in functions)):
        if len(names) <= _MOST_NAMES and EVERYTHING not in names:
            return tuple(names)
    return None


def _coverage_shortfall(folder: Path) -> str | None:
    """The log has only the lines that ran. The threshold was judged on the sources as they were then."""
    if not (folder / report_file.FILE_NAME).exists():
        return None
    with report_file.reading(folder, "--failed:", "is not a gpumatrix report", "Leave out --failed.") as file:
        coverage = report_file.read_report(file, {}, next)[1].get("coverage")
        return coverage["summary"] if coverage and CoverageStatus(coverage["status"]).is_red else None
