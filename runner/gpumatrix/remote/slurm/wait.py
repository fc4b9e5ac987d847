"""Waits for a submission's jobs, and merges what they leave. The report job does the same, with nothing to wait for."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from gpumatrix.checkout.state import read_state
from gpumatrix.commands.report import report
from gpumatrix.errors import ExitCode, InfrastructureError, UsageError
from gpumatrix.events.log import EventLog
from gpumatrix.events.secrets import Masker, masker_for
from gpumatrix.events.types import CellProblemEvent, RunEvent
from gpumatrix.execution.header import run_header
from gpumatrix.execution.loop import stop_signals
from gpumatrix.execution.rerun import runs_in
from gpumatrix.hardware.gpus import Inventory
from gpumatrix.output.ownership import is_report
from gpumatrix.planning.selection import select
from gpumatrix.remote.slurm import client
from gpumatrix.remote.slurm.client import Status
from gpumatrix.remote.slurm.submission import (
    BASELINE_FILE,
    HISTORY_FILE,
    Job,
    Submission,
    kept,
    read_submission,
    slurm_log,
)
from gpumatrix.reports.escaping import one_line, readable
from gpumatrix.reports.progress import LineDisplay, Progress
from gpumatrix.reports.stream import SafeStream
from gpumatrix.reports.wording import count_phrases
from gpumatrix.request import Request, matrix_for
from gpumatrix.verdict.judge import Criteria, judge

_PAUSES = (0.25, 15.0)  # they grow from the one to the other, since all of a cluster's users share its controller
_SILENT_POLLS = 20


def speaker(stream: TextIO) -> Progress:
    return Progress(LineDisplay(SafeStream(stream)))


@contextlib.contextmanager
def cancel_signals() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM cancel the jobs. A dropped connection to the login node does not."""
    hang_up = signal.getsignal(signal.SIGHUP)
    with stop_signals() as stop:
        signal.signal(signal.SIGHUP, hang_up)
        yield stop


def attach(request: Request) -> ExitCode:
    client.require_slurm()
    out = (request.out or matrix_for(request).state_dir / "submit").absolute()
    submission = read_submission(out)
    if submission is None:
        raise UsageError(f"--attach: nothing was submitted with --out {out}. Name the folder that was given then.")
    with cancel_signals() as stop:
        return follow(submission, stop, speaker(sys.stdout).say)


def follow(submission: Submission, stop: threading.Event, say: Callable[[str], None]) -> ExitCode:
    watch = _Watch(submission, say)
    watch.until(watch.all_jobs_ended, stop)
    interrupted = stop.is_set()
    if interrupted:
        say("interrupted: cancelling the jobs. Ctrl-C again leaves without a report")
        stop.clear()
        # The report job first, or the end of the others would start it.
        client.cancel(submission.ids[::-1])
        watch.until(watch.all_jobs_ended, stop)
    last = submission.report_job
    if last and last != os.environ.get("SLURM_JOB_ID") and not stop.is_set():
        # Merging takes seconds here, and the report job may queue for hours.
        client.cancel_unless_started(last)
        watch.until(lambda: all(status.ended for status in client.statuses([last]).values()), stop)
    if stop.is_set():
        return ExitCode.INTERRUPTED
    out = submission.out
    request = Request(
        submission.matrix,
        submission.selection,
        history=kept(out, HISTORY_FILE),
        baseline=kept(out, BASELINE_FILE),
        out=out,
        strict=submission.strict,
    )
    code = report(request, [job.folder(out) for job in submission.jobs.values()])
    return ExitCode.INTERRUPTED if interrupted else code


class _Watch:
    def __init__(self, submission: Submission, say: Callable[[str], None]) -> None:
        self._submission, self._say = submission, say
        self._open = dict(submission.jobs)
        self._started: set[tuple[str, int]] = set()
        self._waiting = ""
        self._silent = 0

    def until(self, done: Callable[[], bool], stop: threading.Event) -> None:
        pause, trouble = _PAUSES[0], None
        while not stop.is_set():
            try:
                if done():
                    return
                trouble = None
            except InfrastructureError as error:  # a controller that restarts loses no job
                if str(error) != trouble:
                    self._say(f"{error}; trying again")
                trouble = str(error)
            stop.wait(pause)
            pause = min(pause * 1.1, _PAUSES[1])

    def all_jobs_ended(self) -> bool:
        known = client.statuses(self._open)
        total = len(self._submission.jobs)
        for job_id, job in list(self._open.items()):
            status = known.get(job_id)
            if status is None or status.ended:
                summary = account_for(self._submission, job_id, status)
                del self._open[job_id]
                self._say(f"[{job.label}] {summary} ({total - len(self._open)} of {total} jobs ended)")
            elif status.state == "RUNNING" and (job_id, status.restarts) not in self._started:
                self._started.add((job_id, status.restarts))
                again = ", resumed after Slurm requeued it" * bool(status.restarts)
                self._say(f"[{job.label}] running on {status.nodes} as {job_id}{again}")
        self._tell_of_the_queue({job_id: known[job_id] for job_id in self._open})
        return not self._open

    def _tell_of_the_queue(self, living: Mapping[str, Status]) -> None:
        """When the reasons for waiting change, and now and then, so that a quiet CI job is not killed."""
        reasons = {status.reason for status in living.values() if status.state == "PENDING"} - {"None"}
        waiting = ", ".join(sorted(reasons))
        self._silent += 1
        if living and (waiting not in ("", self._waiting) or self._silent >= _SILENT_POLLS):
            counts = Counter(status.state.lower() for status in living.values())
            line = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
            self._say(f"jobs: {line}" + (f"; Slurm's reason for waiting: {waiting}" if waiting else ""))
            self._waiting, self._silent = waiting, 0


_TAIL_BYTES = 4000
_MEANINGS = {
    "TIMEOUT": ("hit its time limit", "Ask for more --time, or give the group more `shards`."),
    "DEADLINE": ("missed its deadline", ""),
    "OUT_OF_MEMORY": ("ran out of memory", "Ask for more --mem, or give the group fewer `workers`."),
    "NODE_FAIL": ("lost its node", ""),
    "BOOT_FAIL": ("got a node that did not start", ""),
    "PREEMPTED": ("was preempted", ""),
    "CANCELLED": ("was cancelled", ""),
}
_UNSHARED = "The checkout, --out and gpumatrix itself must be at the same paths on every node."
# What slurmstepd writes to a job's own log, which outlasts the controller's memory.
_LAST_WORDS = re.compile(r"\*\*\* JOB \d+ ON (\S+) CANCELLED AT \S+(?: DUE TO ([A-Z ]+?)(?:,| \*\*\*))?")
_STATES = {"TIME LIMIT": "TIMEOUT", "NODE FAILURE": "NODE_FAIL", "PREEMPTION": "PREEMPTED"}


def account_for(submission: Submission, job_id: str, status: Status | None) -> str:
    """Returns how the job went, in a few words. Safe to repeat."""
    job = submission.jobs[job_id]
    folder, key = job.folder(submission.out), (job.target, job.group)
    runs = runs_in(folder)
    for problem in runs[-1].parts[key].problems if runs else ():
        if problem.by_cluster:
            return problem.reason
    if runs and runs[-1].ended and not runs[-1].interrupted:
        cell = next(cell for cell in judge(runs, Criteria()).cells if (cell.target, cell.group) == key)
        return one_line("; ".join(filter(None, [", ".join(count_phrases(cell.counts)), cell.reason])) or "no tests")
    reason, detail = _explain(job_id, status, slurm_log(submission.out, job_id), began=bool(runs))
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(EventLog(folder, _masker(submission))) as log:
        header = runs[-1].header if runs else _stand_in(submission, job)
        if not runs:
            log.begin(header)
        cell_index = [(cell.target, cell.group) for cell in header.cells].index(key)
        log.add(CellProblemEvent("incomplete", reason, detail, by_cluster=True, cell=cell_index))
        log.flush()
    return reason


def _masker(submission: Submission) -> Masker:
    try:
        return masker_for(matrix_for(Request(submission.matrix)))
    except UsageError:  # the checkout has moved on, and Slurm's reason must not be lost for that
        return Masker(())


def _explain(job_id: str, status: Status | None, log: Path, *, began: bool) -> tuple[str, str]:
    tail = _tail(log)
    status = status or client.remembered(job_id) or _from_last_words(tail)
    if status is None:
        reason, advice = (
            f"Slurm job {job_id} is gone{'' if tail else ' and left no log'}, and Slurm does not say why",
            "",
        )
    else:
        death = f"was killed by signal {status.signal}" if status.signal else f"exited with code {status.exit_code}"
        what, advice = _MEANINGS.get(status.state, (death, "" if began else _UNSHARED))
        if status.state == "FAILED" and not log.exists():
            what = "could not write its log"
        reason = f"Slurm job {job_id} {what} ({status.state}{f' on {status.nodes}' if status.nodes else ''})"
    return reason, "\n".join(filter(None, [advice, tail and f"The end of {log}:\n{tail}"]))


def _from_last_words(tail: str) -> Status | None:
    if not (found := _LAST_WORDS.findall(tail)) or found[-1][1] == "JOB REQUEUE":
        return None
    node, cause = found[-1]
    return Status(_STATES.get(cause, "CANCELLED"), node)


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return readable(file.read().decode(errors="replace")).strip()
    except OSError:
        return ""


def _stand_in(submission: Submission, job: Job) -> RunEvent:
    """The first event of a run that never began."""
    selection = replace(submission.selection, targets=(job.target,), groups=(job.group,), tags=())
    request = Request(submission.matrix, selection, shard=job.shard)
    matrix = matrix_for(request)
    choices = select(matrix, selection)
    return run_header(
        request, matrix, selection, choices, Inventory(), read_state(matrix, is_report), masker_for(matrix)
    )
