"""`gpumatrix submit`: checks what can be checked here, and then queues the jobs."""

from __future__ import annotations

import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpumatrix.checkout.state import state_folder
from gpumatrix.errors import ExitCode, GpumatrixError, InfrastructureError, UsageError
from gpumatrix.events.log import cannot_write
from gpumatrix.execution.images import prepare_images
from gpumatrix.history import load_history
from gpumatrix.images.store import STORE_VARIABLE, sif_store
from gpumatrix.matrix.ci import SlurmRunner, smallest
from gpumatrix.matrix.model import Matrix
from gpumatrix.output import folder
from gpumatrix.output.folder import JOBS_FOLDER
from gpumatrix.output.ownership import remove_matching
from gpumatrix.planning.selection import Choice, select
from gpumatrix.remote.slurm import client
from gpumatrix.remote.slurm.scripts import Batch, Order, batches_for, report_batch
from gpumatrix.remote.slurm.submission import BASELINE_FILE, HISTORY_FILE, OWN_FILES, Submission, read_submission
from gpumatrix.remote.slurm.wait import cancel_signals, follow, speaker
from gpumatrix.reports.baseline import load_baseline
from gpumatrix.reports.escaping import plain
from gpumatrix.reports.progress import Progress
from gpumatrix.reports.wording import plural
from gpumatrix.request import Request, matrix_for, runtime_for, selection_for
from gpumatrix.runtimes.interface import Runtime, has_apptainer


@dataclass(frozen=True)
class Manner:
    sbatch: Sequence[str] = ()
    dry_run: bool = False
    wait: bool = True


def submit(request: Request, for_pytest: Sequence[str], manner: Manner) -> ExitCode:
    if not manner.dry_run:
        client.require_slurm()
    matrix = matrix_for(request)
    selection = replace(selection_for(request, matrix), all=True)
    choices = [choice for choice in select(matrix, selection) if choice.state == "selected"]
    out = (request.out or matrix.state_dir / "submit").absolute()
    progress = speaker(sys.stderr if manner.dry_run else sys.stdout)
    runtime = _runtime(request, matrix, progress.say)
    env = {STORE_VARIABLE: str(sif_store())} if runtime.name == "apptainer" else {}
    cpu = smallest(matrix.ci.runners.slurm, 0) or SlurmRunner()
    order = Order(out, Path.cwd(), _run_flags(request, matrix, runtime, out), for_pytest, env, manner.sbatch, cpu)
    batches = list(batches_for(choices, order, client.largest_array(or_guess=manner.dry_run)))
    report = report_batch(["JOBS"], order)
    if request.history:
        load_history(request.history)
    load_baseline(request.baseline)
    if manner.dry_run:
        print(plain("\n".join(batch.as_shell() for batch in (*batches, report) if batches)), end="")
        return ExitCode.GREEN

    state_folder(matrix, "submit")
    submission = Submission(out, matrix.path, selection, request.strict)
    with cancel_signals() as stop:
        with folder.claim(out, progress.say):
            _refuse_if_under_way(out)
            _get_images(runtime, choices, progress)
            _start_afresh(out, {HISTORY_FILE: request.history, BASELINE_FILE: request.baseline})
            _queue(submission, batches, stop, progress.say)
            folder.clear(out)
            if submission.jobs and not stop.is_set():
                _queue_report(submission, order, progress.say)
        if manner.wait or stop.is_set() or not submission.jobs:
            return follow(submission, stop, progress.say)
    progress.say(f"The report will be in {out}. To wait for it: gpumatrix submit --attach --out {out}")
    return ExitCode.GREEN


def _runtime(request: Request, matrix: Matrix, say: Callable[[str], None]) -> Runtime:
    """An engine that answers on the login node says nothing of the other nodes."""
    if (request.runtime or matrix.runtime) == "auto" and not request.python and has_apptainer():
        say("runtime: apptainer, since it is installed here")
        request = replace(request, runtime="apptainer")
    return runtime_for(request, matrix, say)


def _run_flags(request: Request, matrix: Matrix, runtime: Runtime, out: Path) -> list[str]:
    named = {
        "matrix": matrix.path,
        "runtime": runtime.name,
        "python": request.python,
        "history": request.history and out / JOBS_FOLDER / HISTORY_FILE,
    }
    return [
        *(f"--{flag}={value}" for flag, value in named.items() if value),
        *(f"--image={f'{target}=' if target else ''}{name}" for target, name in request.images.items()),
        *(f"--test={test}" for test in request.selection.narrowing.tests),
    ]


def _refuse_if_under_way(out: Path) -> None:
    earlier = read_submission(out)
    living = [job for job, status in client.statuses(earlier.ids if earlier else ()).items() if not status.ended]
    if living:
        raise UsageError(
            f"Slurm still has jobs that write to {out}, such as {living[0]}. "
            "Wait for them with --attach, where Ctrl-C cancels them, or choose another --out."
        )


def _start_afresh(out: Path, inputs: dict[str, Path | None]) -> None:
    """The inputs are copied, so that every job reads the same. They may be the very report that is replaced."""
    try:
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            for name, source in inputs.items():
                if source:
                    shutil.copyfile(source / "report.json" if source.is_dir() else source, Path(scratch, name))
            jobs = out / JOBS_FOLDER
            for job in filter(Path.is_dir, list(jobs.glob("*/*/*"))):
                folder.clear(job)
            remove_matching(jobs, OWN_FILES)
            jobs.mkdir(exist_ok=True)
            for copy in Path(scratch).iterdir():
                copy.rename(jobs / copy.name)
    except OSError as error:
        raise cannot_write(out, error) from None


def _get_images(runtime: Runtime, choices: Sequence[Choice], progress: Progress) -> None:
    """Here, so that no job holds a GPU while it waits for one, or waits in the queue for one that cannot be had."""
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for choice, image in prepare_images(runtime, choices, progress.build_line):
            if isinstance(image, GpumatrixError):
                raise type(image)(f"Nothing was queued. {choice.label}: {image}")
    finally:
        runtime.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)


def _queue(submission: Submission, batches: Sequence[Batch], stop: threading.Event, say: Callable[[str], None]) -> None:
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


def _queue_report(submission: Submission, order: Order, say: Callable[[str], None]) -> None:
    batch = report_batch(client.whole(submission.jobs), order)
    try:
        submission.report_job = client.queue_script(batch.options, batch.script)
    except InfrastructureError as error:
        say(f"There is no report job, so only a command that waits writes the report; see ci.runners. {error}")
        return
    submission.write()
    say(f"[report] queued as {submission.report_job}, to follow them")
