"""`gpumatrix submit`: queues the matrix on Slurm, waits for the jobs, and merges their results."""

from __future__ import annotations

import argparse
import sys
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from gpumatrix.cli import flags
from gpumatrix.commands.report import merge
from gpumatrix.errors import ExitCode, UsageError

if TYPE_CHECKING:
    from gpumatrix.remote.slurm.submission import Submission
    from gpumatrix.reports.progress import Progress
    from gpumatrix.request import Request

SUMMARY = "run the matrix on Slurm"
EXAMPLES = {
    "submit": "queue every cell, wait, and report",
    "submit --target hopper --no-wait": "queue one target's jobs, and leave",
    "submit --attach": "wait for those, and report",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_selection(parser)
    flags.add_runtime(parser)
    flags.add_env(parser)
    flags.add_reporting(parser)
    flags.add_history(parser)
    flags.add_cache(parser, "the jobs' folder of compiled kernels (default: .gpumatrix/cache)")
    flags.add_repeatable(parser, "--sbatch", "OPTION", "an option for every job, as in --sbatch=--account=ml")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="print the calls of sbatch, and queue nothing")
    mode.add_argument("--no-wait", action="store_true", help="leave once the jobs are queued")
    mode.add_argument("--attach", action="store_true", help="wait for the jobs already queued for --out")
    flags.allow_pytest_args(parser)


def main(options: argparse.Namespace) -> ExitCode:
    from gpumatrix.cli.to_request import to_request
    from gpumatrix.remote.slurm import client
    from gpumatrix.remote.slurm.queue import prepare, queue_jobs
    from gpumatrix.reports.escaping import plain
    from gpumatrix.reports.progress import LineDisplay, Progress
    from gpumatrix.reports.stream import SafeStream
    from gpumatrix.request import Request
    from gpumatrix.signals import stop_signals

    request = to_request(options)
    for word in options.sbatch:
        if not word.startswith("-"):
            raise UsageError(f'--sbatch: expected one option with its value, such as --account=ml, not "{word}".')
    if options.attach and (options.sbatch or replace(request, matrix=None, out=None) != Request()):
        raise UsageError("--attach follows jobs that are queued already, so it takes only --out and --matrix.")
    if not options.dry_run:
        client.require_slurm()
    progress = Progress(LineDisplay(SafeStream(sys.stderr if options.dry_run else sys.stdout)))
    if options.attach:  # the report job does this too, with nothing left to wait for
        submission = _earlier_submission(request)
        with stop_signals(hang_up=False) as stop:
            return _wait_and_report(submission, progress, stop)

    prepared = prepare(request, options.pytest_args, options.sbatch, progress.say, dry_run=options.dry_run)
    if options.dry_run:
        print(plain(prepared.as_shell()), end="")
        return ExitCode.GREEN
    with stop_signals(hang_up=False) as stop:  # a dropped connection to the login node must not cancel the jobs
        submission = queue_jobs(prepared, progress, stop)
        if not options.no_wait or stop.is_set() or not submission.jobs:
            return _wait_and_report(submission, progress, stop)
    out = submission.out
    progress.say(f"The report will be in {out}. To wait for it: gpumatrix submit --attach --out {out}")
    return ExitCode.GREEN


def _earlier_submission(request: Request) -> Submission:
    from gpumatrix.remote.slurm.submission import read_submission

    out = (request.out or request.load_matrix().state_dir / "submit").absolute()
    submission = read_submission(out)
    if submission is None:
        raise UsageError(f"--attach: nothing was submitted with --out {out}. Name the folder that was given then.")
    return submission


def _wait_and_report(submission: Submission, progress: Progress, stop: threading.Event) -> ExitCode:
    from gpumatrix.remote.slurm.wait import wait_for_jobs

    cancelled = wait_for_jobs(submission, stop, progress.say)
    if stop.is_set():
        return ExitCode.INTERRUPTED
    code = merge(submission.report_request(), [job.folder(submission.out) for job in submission.jobs.values()])
    return ExitCode.INTERRUPTED if cancelled else code
