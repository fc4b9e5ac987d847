"""`gpumatrix run`, from the matrix to the reports."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading

from gpumatrix.causes.classify import Causes
from gpumatrix.checkout.pytest_settings import settings_of_run
from gpumatrix.checkout.state import read_state, record_activity, state_folder
from gpumatrix.errors import ExitCode, InfrastructureError
from gpumatrix.events.log import EventLog
from gpumatrix.events.secrets import masker_for
from gpumatrix.events.types import EndEvent, RunProblemEvent, RuntimeEvent, SurveyEvent
from gpumatrix.execution import rerun
from gpumatrix.execution.header import run_header
from gpumatrix.execution.jobs import jobs_for
from gpumatrix.execution.loop import run_jobs, stop_signals
from gpumatrix.execution.rerun import SequelJournal
from gpumatrix.hardware.inventory import read_inventory
from gpumatrix.output import folder
from gpumatrix.output.coverage import with_coverage
from gpumatrix.output.history import history_for, keep_locally, with_history
from gpumatrix.output.ownership import is_report
from gpumatrix.output.pytest_files import junit_files, on_this_machine
from gpumatrix.planning.selection import place_on, select
from gpumatrix.planning.survey import Survey
from gpumatrix.reports.baseline import load_baseline
from gpumatrix.reports.progress import open_progress
from gpumatrix.request import Request, matrix_for, runtime_for, selection_for
from gpumatrix.verdict.judge import Criteria, judge
from gpumatrix.verdict.last_failed import carried_by

_IDLE_AFTER = 0.05  # seconds; by then the first agent is starting


def run(request: Request) -> ExitCode:
    with contextlib.ExitStack() as stack:
        progress = open_progress(sys.stdout, os.environ)
        with progress:
            # What is to run, and where.
            matrix = matrix_for(request)
            out = request.out or state_folder(matrix, "run")
            baseline, history = load_baseline(request.baseline), history_for(request, matrix, progress.say)
            stack.enter_context(folder.claim(out, progress.say))
            stack.enter_context(record_activity(matrix))
            runs = rerun.earlier_runs(out, request)
            resumed, memory = (runs, {}) if request.resume else ([], rerun.memory_of(runs, matrix))
            if request.failed:
                request = rerun.narrowed_to_failures(request, out, runs, memory)
            del runs
            selection = selection_for(request, matrix)
            inventory = read_inventory(os.environ)
            choices = place_on(inventory, select(matrix, selection))
            selected = [choice for choice in choices if choice.state == "selected"]
            jobs = jobs_for(request, matrix, selection, selected, history, progress.say)
            if request.failed:
                jobs = [rerun.with_only_failures(job, memory[job.choice.key]) for job in jobs]
            if request.case:
                jobs = [rerun.with_only_case(job, request.case) for job in jobs]
            masker = masker_for(matrix)
            # A pipeline's checkout is fresh, so all that git does not track is the job's own making.
            source = read_state(matrix, is_report, untracked=not request.in_pipeline)
            remembered = [test for tests in memory.values() for test in tests]
            header = run_header(request, matrix, selection, choices, inventory, source, masker, remembered)

            # Whatever can refuse the run does so before the folder is cleared.
            if resumed:
                rerun.check_request(out, resumed, header)
                jobs = rerun.what_remains(out, resumed, jobs)
            runtime, trouble = None, None
            try:
                runtime = runtime_for(request, matrix, progress.say) if selected else None
            except InfrastructureError as error:
                trouble = error
            if resumed and runtime is not None:
                rerun.check_images(out, resumed, runtime, selected, progress.build_line)

            # Build, collect and test. All that happens goes into the log.
            stop = stack.enter_context(stop_signals())
            if resumed:
                folder.discard_reports(out)
            else:
                folder.clear(out, keep=[file for test in remembered for file in test.files])
            log = stack.enter_context(contextlib.closing(EventLog(out, masker)))
            log.begin(header)
            causes = Causes(matrix.causes)
            journal = SequelJournal(out, log, choices, progress, causes, masker)
            journal.follow(resumed, carried_by(resumed[0]) if resumed else memory)
            try:
                if runtime is not None:
                    log.add(RuntimeEvent(runtime.name))
                    threading.Timer(_IDLE_AFTER, _import_ahead).start()
                    run_jobs(jobs, runtime, journal, causes, progress, stop, log.flush, request.max_failures)
            except InfrastructureError as error:
                trouble = error
            if trouble is not None:
                log.add(RunProblemEvent(str(trouble)))
            junit = junit_files(journal.junit, matrix, runtime, progress.say)
            survey = Survey(matrix, source.beside_matrix, settings_of_run(matrix, journal.patterns))
            log.add(SurveyEvent(survey.groups_by_file()))
            log.add(EndEvent(stop.is_set()))
            log.flush()

        # The verdict is drawn from the log alone, as in a merge.
        from gpumatrix.output.publish import publish, without_garbage_collection

        with without_garbage_collection():
            runs = rerun.runs_in(out)
            verdict = judge(runs, Criteria(strict=request.strict, baseline=baseline))
            locate = functools.partial(on_this_machine, matrix, runtime)
            verdict = with_coverage(verdict, runs, out, matrix.root, masker.text, locate, later=request.awaits_merge)
            del runs  # the reports need the room
            verdict = with_history(verdict, history)
            publish(verdict, out, junit, matrix.root)
            keep_locally(matrix, verdict)
        return verdict.exit_code


def _import_ahead() -> None:
    """What is slow to import, and needed only once the tests are over."""
    for module in ("gpumatrix.output.publish", "tabulate"):
        importlib.import_module(module)
