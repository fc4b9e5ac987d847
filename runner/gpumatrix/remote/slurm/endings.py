"""Puts Slurm's reason into the event log of a job that did not finish, where every later merge finds it."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from gpumatrix.checkout.source import read_source
from gpumatrix.events.log import Event, EventLog
from gpumatrix.execution.header import run_header
from gpumatrix.execution.secrets import masker_for
from gpumatrix.hardware.model import Inventory
from gpumatrix.output.earlier import runs_in
from gpumatrix.planning.selection import select
from gpumatrix.remote.slurm import client
from gpumatrix.remote.slurm.client import Status
from gpumatrix.remote.slurm.submission import Job, Submission, slurm_log
from gpumatrix.reports.escaping import one_line, readable
from gpumatrix.reports.wording import count_phrases
from gpumatrix.run.request import Request, matrix_for
from gpumatrix.verdict.judge import Terms, judge

_MARK = "Slurm job "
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
        if problem.reason.startswith(_MARK):
            return problem.reason
    if runs and runs[-1].ended and not runs[-1].interrupted:
        cell = next(cell for cell in judge(runs, Terms()).cells if (cell.target, cell.group) == key)
        return one_line("; ".join(filter(None, [", ".join(count_phrases(cell.counts)), cell.reason])) or "no tests")
    reason, detail = _explain(job_id, status, slurm_log(submission.out, job_id), began=bool(runs))
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(EventLog(folder)) as log:
        header = runs[-1].header if runs else _stand_in(submission, job)
        if not runs:
            log.begin(header)
        cell_index = [(cell["target"], cell["group"]) for cell in header["cells"]].index(key)
        log.add("problem", {"cell": cell_index, "status": "incomplete", "reason": reason, "detail": detail})
        log.flush()
    return reason


def _explain(job_id: str, status: Status | None, log: Path, *, began: bool) -> tuple[str, str]:
    tail = _tail(log)
    status = status or client.remembered(job_id) or _from_last_words(tail)
    if status is None:
        reason, advice = f"{_MARK}{job_id} is gone{'' if tail else ' and left no log'}, and Slurm does not say why", ""
    else:
        death = f"was killed by signal {status.signal}" if status.signal else f"exited with code {status.exit_code}"
        what, advice = _MEANINGS.get(status.state, (death, "" if began else _UNSHARED))
        if status.state == "FAILED" and not log.exists():
            what = "could not write its log"
        reason = f"{_MARK}{job_id} {what} ({status.state}{f' on {status.nodes}' if status.nodes else ''})"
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


def _stand_in(submission: Submission, job: Job) -> Event:
    """The first event of a run that never began."""
    selection = replace(submission.selection, targets=(job.target,), groups=(job.group,), tags=())
    request = Request(submission.matrix, selection, shard=job.shard)
    matrix = matrix_for(request)
    choices = select(matrix, selection)
    return run_header(request, matrix, selection, choices, Inventory(), read_source(matrix), masker_for(matrix))
