"""Checks what can be checked on the login node, and then queues the jobs."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpumatrix.caches.store import check_cache_settings
from gpumatrix.checkout.state import state_folder
from gpumatrix.errors import GpumatrixError, InfrastructureError, UsageError
from gpumatrix.events.log import writing
from gpumatrix.execution.images import prepare_images
from gpumatrix.images.store import STORE_VARIABLE, sif_store
from gpumatrix.matrix.ci import SlurmRunner, smallest
from gpumatrix.matrix.model import Matrix
from gpumatrix.output import folder
from gpumatrix.output.folder import JOBS_FOLDER, remove_matching
from gpumatrix.output.history import given_history
from gpumatrix.planning.selection import Choice, select
from gpumatrix.remote.slurm import client
from gpumatrix.remote.slurm.sbatch import Batch, JobSettings, batches_for, report_batch
from gpumatrix.remote.slurm.submission import BASELINE_FILE, HISTORY_FILE, OWN_FILES, Submission, read_submission
from gpumatrix.reports.baseline import load_baseline
from gpumatrix.reports.files import JSON
from gpumatrix.reports.progress import Progress
from gpumatrix.reports.wording import plural
from gpumatrix.request import Request
from gpumatrix.runtimes.interface import Runtime, has_apptainer
from gpumatrix.signals import interrupted_by


@dataclass(frozen=True)
class PreparedJobs:
    """All that is needed to queue the jobs. Nothing has been changed yet."""

    request: Request
    matrix: Matrix
    choices: Sequence[Choice]
    runtime: Runtime
    settings: JobSettings
    batches: Sequence[Batch]
    submission: Submission

    def as_shell(self) -> str:
        report = report_batch(["JOBS"], self.settings)
        return "\n".join(batch.as_shell() for batch in (*self.batches, report) if self.batches)


def prepare(
    request: Request, pytest_args: Sequence[str], sbatch: Sequence[str], say: Callable[[str], None], *, dry_run: bool
) -> PreparedJobs:
    matrix = request.load_matrix()
    selection = replace(request.selection_in(matrix), all=True)
    choices = [choice for choice in select(matrix, selection) if choice.state == "selected"]
    out = (request.out or matrix.state_dir / "submit").absolute()
    runtime = _runtime(request, matrix, say)
    env = {STORE_VARIABLE: str(sif_store())} if runtime.name == "apptainer" else {}
    cpu = smallest(matrix.ci.runners.slurm, 0) or SlurmRunner()
    settings = JobSettings(out, Path.cwd(), _run_flags(request, matrix, runtime, out), pytest_args, env, sbatch, cpu)
    batches = list(batches_for(choices, settings, client.largest_array(or_guess=dry_run)))
    # What would fail later, in a job, is refused now.
    report_batch(["JOBS"], settings)
    check_cache_settings(request.cache)
    given_history(request.history)
    load_baseline(request.baseline)
    submission = Submission(out, matrix.path, selection, request.strict)
    return PreparedJobs(request, matrix, choices, runtime, settings, batches, submission)


def queue_jobs(prepared: PreparedJobs, progress: Progress, stop: threading.Event) -> Submission:
    request, submission, out = prepared.request, prepared.submission, prepared.submission.out
    state_folder(prepared.matrix, "submit")
    with folder.claim(out, progress.say):
        _refuse_if_under_way(out)
        _get_images(prepared.runtime, prepared.choices, progress)
        _reset_jobs_folder(out, {HISTORY_FILE: request.history, BASELINE_FILE: request.baseline})
        _queue_tests(submission, prepared.batches, stop, progress.say)
        folder.clear(out)
        if submission.jobs and not stop.is_set():
            _queue_report(submission, prepared.settings, progress.say)
    return submission


def _runtime(request: Request, matrix: Matrix, say: Callable[[str], None]) -> Runtime:
    """An engine that answers on the login node says nothing of the other nodes."""
    if (request.runtime or matrix.runtime) == "auto" and not request.python and has_apptainer():
        say("runtime: apptainer, since it is installed here")
        request = replace(request, runtime="apptainer")
    return request.choose_runtime(matrix, say)


def _run_flags(request: Request, matrix: Matrix, runtime: Runtime, out: Path) -> list[str]:
    named = {
        "matrix": matrix.path,
        "runtime": runtime.name,
        "python": request.python,
        "cache": (request.cache or matrix.state_dir / "cache").absolute(),
        "history": request.history and out / JOBS_FOLDER / HISTORY_FILE,
    }
    return [
        *(f"--{flag}={value}" for flag, value in named.items() if value),
        *(f"--image={f'{target}=' if target else ''}{name}" for target, name in request.images.items()),
        *(f"--env={word}" for word in request.variables.words),
        *(f"--test={test}" for test in request.selection.narrowing.tests),
    ]


def _refuse_if_under_way(out: Path) -> None:
    earlier = read_submission(out)
    unfinished = [job for job, status in client.statuses(earlier.ids if earlier else ()).items() if not status.ended]
    if unfinished:
        raise UsageError(
            f"Slurm still has jobs that write to {out}, such as {unfinished[0]}. "
            "Wait for them with --attach, where Ctrl-C cancels them, or choose another --out."
        )


def _reset_jobs_folder(out: Path, inputs: dict[str, Path | None]) -> None:
    """The inputs are copied, so that every job reads the same. They may be among the files that are removed."""
    jobs = out / JOBS_FOLDER
    with writing(out):
        copies = {name: (path / JSON if path.is_dir() else path).read_bytes() for name, path in inputs.items() if path}
        for job in filter(Path.is_dir, list(jobs.glob("*/*/*"))):
            folder.clear(job)
        remove_matching(jobs, OWN_FILES)
        jobs.mkdir(exist_ok=True)
        for name, content in copies.items():
            (jobs / name).write_bytes(content)


def _get_images(runtime: Runtime, choices: Sequence[Choice], progress: Progress) -> None:
    """Here, so that no job holds a GPU while it waits for one, or waits in the queue for one that cannot be had."""
    with interrupted_by(signal.SIGINT, signal.SIGTERM):
        try:
            for choice, image in prepare_images(runtime, choices, progress):
                if isinstance(image, GpumatrixError):
                    raise type(image)(f"Nothing was queued. {choice.label}: {image}")
        finally:
            runtime.cancel()


def _queue_tests(
    submission: Submission, batches: Sequence[Batch], stop: threading.Event, say: Callable[[str], None]
) -> None:
    """All of them, or none."""
    try:
        for batch in batches:
            target = batch.jobs[0].target
            if stop.is_set():
                break
            try:
                given = client.queue_script(batch.options, batch.script)
            except InfrastructureError as error:
                raise InfrastructureError(
                    f'Slurm refuses the jobs of target "{target}", so none is left queued. {error}\n'
                    "Correct the target's `runners`; --dry-run shows what is asked for."
                ) from error
            submission.jobs |= batch.ids(given)
            say(f"[{target}] queued {plural(len(batch.jobs), 'job')} as {given}")
        submission.write()
    except BaseException:
        client.cancel(submission.jobs)
        raise


def _queue_report(submission: Submission, settings: JobSettings, say: Callable[[str], None]) -> None:
    batch = report_batch(client.array_ids(submission.jobs), settings)
    try:
        submission.report_job = client.queue_script(batch.options, batch.script)
    except InfrastructureError as error:
        say(f"There is no report job, so only a command that waits writes the report; see ci.runners. {error}")
        return
    submission.write()
    say(f"[report] queued as {submission.report_job}, to follow them")
