"""Runs that build on the one in the output folder: --failed, --case and --resume."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.agent.node_ids import in_both
from gpumatrix.errors import GpumatrixError, UsageError
from gpumatrix.events import json_files
from gpumatrix.events import types as events
from gpumatrix.events.types import EVERYTHING, PASSES, RED, Attempt, Outcome, PlannedTest, RememberedTest
from gpumatrix.execution.images import prepare_images
from gpumatrix.execution.jobs import entry_names
from gpumatrix.execution.journal import FileJournal
from gpumatrix.images.image import identity
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.folder import LOGS
from gpumatrix.output.runs import runs_in
from gpumatrix.planning.collected import Test
from gpumatrix.planning.selection import CellKey, Choice, select
from gpumatrix.planning.shards import Plan
from gpumatrix.reports.progress import Progress
from gpumatrix.reports.stream import is_ci
from gpumatrix.request import Request
from gpumatrix.runtimes.interface import Runtime
from gpumatrix.scheduling.ports import Job
from gpumatrix.verdict.cells import decide
from gpumatrix.verdict.judge import Criteria, judge, judge_cells
from gpumatrix.verdict.last_failed import home_of, key_of, names_above, remembered_after
from gpumatrix.verdict.merge import MergedTest, merge, places_in
from gpumatrix.verdict.mergeable import package_difference, request_difference, source_difference
from gpumatrix.verdict.model import CoverageStatus, RunStatus
from gpumatrix.verdict.runs import Run, RunPart

Failures = Mapping[CellKey, Sequence[RememberedTest]]
_MOST_NAMES = 200  # the agent holds each test against each name


def remembered_failures(runs: Sequence[Run], matrix: Matrix) -> Failures:
    remembered = remembered_after(runs[0], judge_cells(runs, Criteria())) if runs else {}
    cells = {(target, group.name) for group in matrix.groups.values() for target in group.targets}
    return {cell: tests for cell, tests in remembered.items() if cell in cells}


def without_missing(failures: Failures) -> Failures:
    """For --lf: after -x, pytest runs the one failure again, and not all that it never reached."""
    return {cell: [test for test in tests if test.why != "missing"] for cell, tests in failures.items()}


def failures_within(request: Request, matrix: Matrix, failures: Failures) -> Failures:
    """The red ones in the cells, files and tests that the request names."""
    selection = request.selection_in(matrix)
    cells = {choice.key for choice in select(matrix, replace(selection, optional=True)) if choice.state == "selected"}
    named = in_both(selection.narrowing.tests or [EVERYTHING], selection.narrowing.paths or [EVERYTHING])
    red = without_missing(failures).items()
    return {cell: tests for cell, tests in red if cell in cells and in_both(named, [test.id for test in tests])}


def earlier_runs(folder: Path, request: Request) -> list[Run]:
    try:
        return runs_in(folder)
    except UsageError:  # of a newer format, which only a run that builds on it has to read
        if request.failed or request.resume:
            raise
        return []


def narrowed_to_failures(request: Request, folder: Path, runs: Sequence[Run], failures: Failures) -> Request:
    if not runs:
        raise UsageError(
            f"--failed: {folder} holds no earlier run. Run the tests first, or name its folder with --out."
        )
    if not failures and judge(runs, Criteria()).status is not RunStatus.PASSED:
        raise UsageError(f"--failed: nothing failed in the run in {folder}, but it is incomplete. Use --resume.")
    if not failures and (shortfall := _coverage_shortfall(folder)):
        raise UsageError(f"--failed: no test failed in the run in {folder}, but {shortfall}. Leave out --failed.")
    narrowing = replace(request.selection.narrowing, failed={cell: _names(tests) for cell, tests in failures.items()})
    request = replace(request, selection=replace(request.selection, narrowing=narrowing))
    # A shard's own failures are not split again.
    if request.shard == (runs[0].header.shard or runs[0].scope.of_shard or ()):
        return replace(request, shard=None, of_shard=request.shard)
    return request


def narrowed_jobs(jobs: Sequence[Job], request: Request, failures: Failures) -> list[Job]:
    """For --failed and --case."""
    if request.failed:
        failures = without_missing(failures) if request.last_failed else failures
        jobs = [with_only_failures(job, failures[job.choice.key]) for job in jobs]
    return [with_only_case(job, request.case) if request.case else job for job in jobs]


def with_only_failures(job: Job, remembered: Sequence[RememberedTest]) -> Job:
    """A case is known by its values, since its id may be masked, hold an address or go to other values next time."""
    entries = entry_names(job.choice.group)
    cases = set(map(key_of, remembered))
    above = {name for test in remembered for name in names_above(home_of(test))}

    def keep(tests: list[Test]) -> list[Test]:
        keys = [(entries[test.entry], test.function, test.case) for test in tests]
        run_whole = {test.function for test in tests if test.whole}
        found = {key for key in keys if key[1] not in run_whole}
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


def _names(tests: Sequence[RememberedTest]) -> tuple[str, ...] | None:
    """What to collect; None for the whole cell."""
    functions = dict.fromkeys(map(home_of, tests))
    for names in (functions, dict.fromkeys(name.partition("::")[0] for name in functions)):
        if len(names) <= _MOST_NAMES and EVERYTHING not in names:
            return tuple(names)
    return None


def _coverage_shortfall(folder: Path) -> str | None:
    """The log has only the lines that ran. The threshold was judged on the sources as they were then."""
    if not (folder / json_files.FILE_NAME).exists():
        return None
    with json_files.reading(folder, "--failed:", "is not a gpumatrix report", "Leave out --failed.") as file:
        coverage = json_files.read_report(file, {}, next)[1].get("coverage")
        return coverage["summary"] if coverage and CoverageStatus(coverage["status"]).is_red else None


def _cannot_resume(folder: Path, why: str) -> UsageError:
    fix = "Leave out --resume to start again" + ", or start a new pipeline" * is_ci(os.environ)
    return UsageError(f"Cannot resume the run in {folder}: {why}. {fix}.")


def check_same_request(folder: Path, runs: Sequence[Run], header: events.RunEvent) -> None:
    for before in (runs[0].header, runs[-1].header):
        if what := source_difference(before, header):
            raise _cannot_resume(folder, f"the source has changed, so this would run different {what}")
        if what := request_difference(before, header):
            raise _cannot_resume(folder, f"this would run different {what}")
        if (before.request, before.shard) != (header.request, header.shard):
            raise _cannot_resume(folder, "it selected other tests, or had other arguments")


def check_same_images(
    folder: Path, runs: Sequence[Run], runtime: Runtime, choices: Sequence[Choice], progress: Progress
) -> None:
    """Those of finished cells too, whose results would otherwise pass for the new image's."""
    before = {key: p.image for run in runs for key, p in run.parts.items() if p.plan and p.image and p.image.identity}
    for choice, image in prepare_images(runtime, [choice for choice in choices if choice.key in before], progress):
        if isinstance(image, GpumatrixError):
            raise image
        if identity(image, runtime.name) != before[choice.key].identity:
            was = before[choice.key].reference
            raise _cannot_resume(folder, f"the image or interpreter of {choice.label} is not what {was} was then")


def unfinished_jobs(folder: Path, runs: Sequence[Run], jobs: Sequence[Job], *, red_too: bool = False) -> list[Job]:
    """The jobs that the folder's run did not finish, each told which of its tests have a result."""
    remaining = []
    cells = judge_cells(runs, Criteria()) if red_too else []
    red = {each.cell.key: {(r.entry, r.test) for r in each.results if r.outcome in RED} for each in cells}
    for job in jobs:
        again = red.get(job.choice.key, set())
        planned = planned_parts(runs, job.choice.key)
        parts = [part for part in planned if part.shard == job.shard]
        logged = merge(parts, all_shards=False).tests
        if is_finished(parts) and not again:
            continue
        if planned and planned[0].listing.share and planned[0].plan:
            if job.shard[1] == 1:
                raise _cannot_resume(folder, f"hosts shared {job.choice.label}, and no --on names one now")
            job = replace(job, replan=functools.partial(_as_planned, job, planned[0].plan.tests))
        # Commands build on each other, so they start over.
        if parts and parts[0].plan and not job.choice.group.commands:
            job = replace(job, finished=_finished(job, logged, parts[0].plan.digest, folder, again, red_too))
        remaining.append(job)
    return remaining


def planned_parts(runs: Sequence[Run], key: CellKey) -> list[RunPart]:
    return [run.parts[key] for run in runs if key in run.parts and run.parts[key].plan is not None]


def is_finished(parts: Sequence[RunPart]) -> bool:
    """`parts` are the tries of one shard that got as far as a plan."""
    has_ended = bool(parts and parts[-1].finished and not parts[-1].problems)
    return has_ended and all(map(_is_done, merge(parts, all_shards=False).tests))


def _as_planned(job: Job, logged: Sequence[PlannedTest], plan: Plan) -> Plan:
    """Hosts split a cell by the local history, which the first try has changed."""
    places = places_in(_named(job, plan), logged)
    shards = [new if place is None else logged[place].shard for new, place in zip(plan.shards, places, strict=True)]
    return Plan(plan.tests, plan.seconds, shards)


def _named(job: Job, plan: Plan) -> list[PlannedTest]:
    entries = entry_names(job.choice.group)
    return [PlannedTest(entries[test.entry], test.id, test.function, test.case, 0) for test in plan.tests]


def _is_done(test: MergedTest) -> bool:
    return decide(test.attempts)[0] is not Outcome.MISSING


def _finished(
    job: Job,
    logged: Sequence[MergedTest],
    digest: str,
    folder: Path,
    again: Container[tuple[str | None, str]],
    red_too: bool,
) -> Callable[[Plan], set[int]]:
    def is_done(test: MergedTest) -> bool:
        return _is_done(test) and (test.planned.entry, test.planned.id) not in again

    def places(plan: Plan) -> set[int]:
        if job.shard[1] > 1 and plan.digest != digest:
            raise UsageError(
                f"Cannot resume the run in {folder}: the plan of {job.choice.label} has changed. "
                "Give the same --history, or leave out --resume to start again."
            )
        pairs = list(zip(places_in([earlier.planned for earlier in logged], _named(job, plan)), logged, strict=True))
        # A case that exists only on several GPUs is found again by way of its siblings.
        lacking = {earlier.planned.function for place, earlier in pairs if place is None and not is_done(earlier)}
        found = {
            place: earlier for place, earlier in pairs if is_done(earlier) and earlier.planned.function not in lacking
        }
        # A test may build on those before it in its chain, and pytest-dependency skips it unless they pass anew.
        chains = [(test.entry, test.chain) if test.chain else None for test in plan.tests]
        unfinished = {chains[place] for place in plan.places_in(job.shard[0]) if place not in found} - {None}
        return {
            place
            for place, earlier in found.items()
            if place is not None
            and not (chains[place] in unfinished and (red_too or decide(earlier.attempts)[0] in PASSES))
        }

    return places


class RerunJournal(FileJournal):
    """Checks that a resumed cell has the packages that it had, and replaces the kept log of a test that runs again."""

    def follow(self, resumed: Sequence[Run], failures: Failures) -> None:
        """`failures` has the logs that were kept from earlier runs."""
        self._installed = {key: part.installed for run in resumed for key, part in run.parts.items() if part.installed}
        self._kept = {(cell, t.entry, t.id): t.files for cell, tests in failures.items() for t in tests if t.files}

    def add(self, cell: CellKey, event: events.CellEvent) -> None:
        before = self._installed.get(cell)
        if before and isinstance(event, events.PackagesEvent) and (what := package_difference(before, event)):
            raise _cannot_resume(self._folder, f"{'/'.join(cell)} would run different {what}")
        super().add(cell, event)

    def add_attempt(self, cell: CellKey, test: Test, attempt: Attempt, final: bool, files: Mapping[str, str]) -> None:
        if self._kept:
            entry = entry_names(self._cells[cell][1].group)[test.entry]
            self._remove(self._kept.pop((cell, entry, self._masker.text(test.id)), []))
        super().add_attempt(cell, test, attempt, final, files)

    def _remove(self, names: Sequence[str]) -> None:
        for path in (self._folder / name for name in names):
            with contextlib.suppress(OSError):
                if path.resolve().is_relative_to((self._folder / LOGS).resolve()):
                    path.unlink()
                    path.parent.rmdir()
