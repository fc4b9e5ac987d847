"""The stages of `gpumatrix run`, in the order in which commands/run.py calls them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from gpumatrix.caches.cells import Carrying
from gpumatrix.caches.store import check_cache_settings
from gpumatrix.causes.classify import Causes
from gpumatrix.checkout.files import Listing
from gpumatrix.checkout.pytest_settings import settings_of_run
from gpumatrix.checkout.state import record_activity, state_folder
from gpumatrix.errors import InfrastructureError
from gpumatrix.events.log import EventLog
from gpumatrix.events.secrets import Masker, masker_for
from gpumatrix.events.types import (
    BaselineEvent,
    EndEvent,
    RememberedTest,
    RunEvent,
    RunProblemEvent,
    RuntimeEvent,
    SurveyEvent,
)
from gpumatrix.execution import rerun
from gpumatrix.execution.elsewhere import OtherMachines, divide
from gpumatrix.execution.header import run_header
from gpumatrix.execution.jobs import jobs_for, source_of
from gpumatrix.execution.loop import run_jobs
from gpumatrix.hardware.gpus import Inventory
from gpumatrix.hardware.inventory import read_inventory
from gpumatrix.history import History
from gpumatrix.matrix.model import Matrix
from gpumatrix.output import folder
from gpumatrix.output.history import history_for, save_local_history
from gpumatrix.output.runs import runs_in
from gpumatrix.planning.group_files import Survey
from gpumatrix.planning.selection import CellKey, Choice, Selection, select
from gpumatrix.reports.baseline import load_baseline
from gpumatrix.reports.progress import Progress
from gpumatrix.request import Request
from gpumatrix.runtimes.interface import Runtime
from gpumatrix.scheduling.ports import Job
from gpumatrix.verdict.compare import Baseline
from gpumatrix.verdict.judge import Criteria
from gpumatrix.verdict.last_failed import carried_by
from gpumatrix.verdict.metrics import baseline_event
from gpumatrix.verdict.model import Verdict
from gpumatrix.verdict.runs import Run

if TYPE_CHECKING:
    from gpumatrix.runtimes.standby import Standby

# None if no cell runs here. An error is passed on, since it belongs in the report.
RuntimeOrProblem = Runtime | InfrastructureError | None
_IDLE_AFTER = 0.12  # seconds; by then the first agent is starting pytest, and awaits no answer


class RunInputs(Struct, frozen=True):
    request: Request
    matrix: Matrix
    out: Path
    baseline: Baseline | None
    history: History
    masker: Masker
    progress: Progress


class EarlierRun(Struct, frozen=True):
    """What this run takes from the one in its folder."""

    request: Request  # under --failed, narrowed to the failures
    resumed: Sequence[Run]  # only under --resume
    failures: rerun.Failures  # those that the folder remembers; none under --resume
    baseline: BaselineEvent | None = None  # under --failed, what they were judged against

    @property
    def failed_tests(self) -> list[RememberedTest]:
        return [test for tests in self.failures.values() for test in tests]


class Work(Struct, frozen=True):
    choices: Sequence[Choice]  # every cell of the matrix
    selected: Sequence[Choice]  # those that run here
    jobs: Sequence[Job]
    header: RunEvent  # the log's first event
    listing: Listing  # the project's files, before any test has written one
    selection: Selection


class PytestFiles(Struct, frozen=True):
    """Where the files go that pytest was told to write. The host writes them, from all the workers' results."""

    matrix: Matrix
    runtime: Runtime | None
    junit: Mapping[str, Collection[CellKey]]  # the paths of --junitxml as the tests see them, with their cells
    others: OtherMachines

    def locate(self, path: str) -> Path | None:
        """From a path as the tests see it to this machine's. None for one that only their container has."""
        if not self.others.may_write(path):
            return None
        around = [mount for mount in self.matrix.mounts if Path(path).is_relative_to(mount.destination)]
        if not os.path.isabs(path) or (self.runtime.name == "process" if self.runtime else not around):
            return self.matrix.root / path
        mount = max(around, key=lambda mount: len(mount.destination), default=None)
        return None if mount is None else mount.source / Path(path).relative_to(mount.destination)


def read_inputs(request: Request, progress: Progress) -> RunInputs:
    matrix = request.load_matrix()
    check_cache_settings(request.cache)
    out = request.out or state_folder(matrix, "run")
    baseline, history = load_baseline(request.baseline), history_for(request.history, matrix, progress.say)
    return RunInputs(request, matrix, out, baseline, history, masker_for(matrix), progress)


@contextlib.contextmanager
def claim_folder(inputs: RunInputs) -> Iterator[None]:
    with folder.claim(inputs.out, inputs.progress.say), record_activity(inputs.matrix):
        yield


def read_earlier_run(inputs: RunInputs) -> EarlierRun:
    request = inputs.request
    runs = rerun.earlier_runs(inputs.out, request)
    if request.resume:
        return EarlierRun(request, runs, {})
    failures = rerun.remembered_failures(runs, inputs.matrix)
    if request.failed:
        request = rerun.narrowed_to_failures(replace(request, last_failed=False), inputs.out, runs, failures)
    elif request.last_failed and (wanted := rerun.failures_within(request, inputs.matrix, failures)):
        request = rerun.narrowed_to_failures(replace(request, failed=True), inputs.out, runs, wanted)
    return EarlierRun(request, [], failures, runs[0].baseline if runs and request.failed else None)


def choose_work(inputs: RunInputs, earlier: EarlierRun) -> Work:
    request, matrix = earlier.request, inputs.matrix
    selection = request.selection_in(matrix)
    inventory = read_inventory(os.environ) if request.may_run_here else Inventory()
    choices = divide(request, matrix, inventory, select(matrix, selection))
    selected = [choice for choice in choices if choice.state == "selected"]
    source = source_of(request, matrix)
    jobs = jobs_for(request, matrix, selection, selected, inputs.history, inventory, inputs.progress.say, source)
    jobs = rerun.narrowed_jobs(jobs, request, earlier.failures)
    header = run_header(request, matrix, selection, choices, inventory, source, earlier.failed_tests)
    if earlier.resumed:
        rerun.check_same_request(inputs.out, earlier.resumed, header)
        jobs = rerun.unfinished_jobs(inputs.out, earlier.resumed, jobs, red_too=request.resumes_red)
    return Work(choices, selected, jobs, header, source.listing, selection)


def choose_runtime(inputs: RunInputs, earlier: EarlierRun, work: Work, standby: Standby | None) -> RuntimeOrProblem:
    if not work.selected:
        return None
    choose = functools.partial(inputs.request.choose_runtime, inputs.matrix, inputs.progress.say)
    try:
        runtime = standby.runtime_for(inputs.matrix, choose) if standby else choose()
    except InfrastructureError as error:
        return error
    if earlier.resumed:
        rerun.check_same_images(inputs.out, earlier.resumed, runtime, work.selected, inputs.progress)
    return runtime


def clear_folder(inputs: RunInputs, earlier: EarlierRun) -> None:
    if earlier.resumed:
        folder.discard_reports(inputs.out)
    else:
        folder.clear(inputs.out, keep=[file for test in earlier.failed_tests for file in test.files])


def run_tests(
    inputs: RunInputs,
    earlier: EarlierRun,
    work: Work,
    runtime: RuntimeOrProblem,
    stop: threading.Event,
    others: OtherMachines,
) -> PytestFiles:
    """Builds, collects and tests. All that happens goes into the event log."""
    runtime, problem = (None, runtime) if isinstance(runtime, InfrastructureError) else (runtime, None)
    with contextlib.closing(EventLog(inputs.out, inputs.masker)) as log:
        log.begin(work.header)
        if baseline := baseline_event(inputs.baseline.metrics, work.header) if inputs.baseline else earlier.baseline:
            log.add(baseline)
        causes, progress = Causes(inputs.matrix.causes), inputs.progress
        journal = rerun.RerunJournal(inputs.out, log, work.choices, progress, causes, inputs.masker)
        journal.follow(earlier.resumed, carried_by(earlier.resumed[0]) if earlier.resumed else earlier.failures)
        threading.Timer(_IDLE_AFTER, _import_ahead).start()
        with others.running(log, journal, stop):
            try:
                if runtime is not None:
                    log.add(RuntimeEvent(runtime.name))
                    limit, cache, trade = inputs.request.max_failures, carrying(inputs.request), others.trade_failures
                    run_jobs(
                        work.jobs,
                        runtime,
                        journal,
                        causes,
                        progress,
                        stop,
                        log.flush,
                        limit,
                        cache,
                        trade_failures=trade,
                    )
            except InfrastructureError as error:
                problem = error
        if problem is not None:
            log.add(RunProblemEvent(str(problem)))
        files = PytestFiles(inputs.matrix, runtime, journal.junit, others)
        for path in (path for path in files.junit if not files.locate(path)):
            progress.say(
                f"--junitxml names {path}, which is out of this machine's reach; use junit.xml among the reports"
            )
        survey = Survey(inputs.matrix, work.listing.beside_matrix, settings_of_run(inputs.matrix, journal.patterns))
        log.add(SurveyEvent(survey.groups_by_file()))
        log.add(EndEvent(stop.is_set()))
        log.flush()
    return files


def report(inputs: RunInputs, earlier: EarlierRun, files: PytestFiles) -> Verdict:
    """The verdict is drawn from the log alone, as in a merge."""
    from gpumatrix.output.earlier import keep
    from gpumatrix.output.publish import judge_and_publish, without_garbage_collection

    with without_garbage_collection():
        verdict = judge_and_publish(
            lambda: runs_in(inputs.out),
            Criteria(strict=inputs.request.strict, baseline=inputs.baseline),
            inputs.history,
            inputs.out,
            inputs.matrix,
            junit={here: cells for path, cells in files.junit.items() if (here := files.locate(path))},
            locate=files.locate,
            merge_follows=earlier.request.awaits_merge,
        )
        save_local_history(inputs.matrix, verdict)
        if not earlier.request.awaits_merge:
            keep(inputs.matrix, inputs.out, verdict, is_round=inputs.request.watch)
    return verdict


def carrying(request: Request) -> Carrying | None:
    destination = (request.cache_additions or request.cache) if request.renews_cache else None
    return Carrying(request.cache, destination) if request.cache else None


def _import_ahead() -> None:
    """What is slow to import, and needed only once the tests are collected, or over."""
    for module in ("gpumatrix.scheduling.running", "gpumatrix.output.publish", "gpumatrix.output.earlier", "tabulate"):
        importlib.import_module(module)
