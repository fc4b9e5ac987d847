"""Calls Slurm's own commands: sbatch, squeue, scancel, sacct and scontrol."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpumatrix.errors import InfrastructureError, UsageError

JOB_PREFIX = "gpumatrix"

_USUAL_ARRAY_SIZE = 1001
_CALL_SECONDS = 300
# Any other state, one that a later Slurm adds too, counts as not ended.
_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED")
# Defaults from a user's profile that would hide jobs from squeue and scancel, or change what sbatch makes of them.
_INTERFERING = re.compile(r"SQUEUE_.*|SCANCEL_.*|SBATCH_(ARRAY_INX|ERROR|GPUS.*|WAIT)")
_QUEUE_FIELDS = ("JobArrayID", "State", "NodeList", "exit_code", "RestartCnt", "Name", "Reason")


@dataclass(frozen=True)
class JobStatus:
    state: str
    nodes: str = ""
    reason: str = ""  # why it waits
    exit_code: int = 0
    signal: int = 0
    restarts: int = 0

    @property
    def ended(self) -> bool:
        return self.state in (*_ENDED, "TIMEOUT")


def require_slurm() -> None:
    if shutil.which("sbatch") is None:
        raise InfrastructureError("`sbatch` is not on PATH. Run this on a cluster's login node, or use --dry-run.")
    if os.environ.get("SBATCH_CLUSTERS"):
        raise UsageError("SBATCH_CLUSTERS would hide the jobs from squeue. Name the cluster in SLURM_CLUSTERS instead.")


def largest_array(*, or_guess: bool) -> int:
    """0 where the cluster has no job arrays. `or_guess` does without a controller that answers."""
    settings = ""
    with suppress(*[InfrastructureError] * or_guess):
        settings = _call("scontrol", "show", "config") if shutil.which("scontrol") else ""
    limits = re.findall(r"\b(?:MaxArraySize\s*|max_array_tasks)=\s*(\d+)", settings)
    return min(map(int, limits), default=_USUAL_ARRAY_SIZE)


def queue_script(options: Sequence[str], script: str) -> str:
    answer = _call("sbatch", *options, stdin=script)
    # A site's filter may print first, and a federation adds the cluster's name.
    if ids := re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE):
        return str(ids[-1])
    raise InfrastructureError(f"sbatch gave no job id, but: {answer.strip()}")


def cancel(jobs: Collection[str]) -> None:
    if jobs:
        _call("scancel", "--quiet", *array_ids(jobs))


def cancel_unless_started(job: str) -> None:
    with suppress(InfrastructureError):  # which is its answer for one that has started
        _call("scancel", "--quiet", "--state=PENDING", job)


def statuses(jobs: Collection[str]) -> dict[str, JobStatus]:
    """By id, as in 12 or 12_0. Slurm forgets a job some minutes after its end."""
    if not jobs:
        return {}
    layout = ",".join(f"{field}:|" for field in _QUEUE_FIELDS)
    words = ["--noheader", "--all", "--array", "--states=all", f"--Format={layout}"]
    try:
        lines = _call("squeue", *words, f"--jobs={','.join(array_ids(jobs))}").splitlines()
    except InfrastructureError as error:
        if "Invalid job id" not in str(error):
            raise
        return {}
    found = {}
    for row in (row for line in lines if len(row := line.split("|")) >= len(_QUEUE_FIELDS)):
        job, state, nodes, ending, restarts, name, reason, *_ = map(str.strip, row)
        if job in jobs and name.startswith(JOB_PREFIX):  # ids come round again
            code, signal = _read_ending(ending)
            found[job] = JobStatus(state, nodes, reason, code, signal, int(restarts))
    return found


def accounted_status(job: str) -> JobStatus | None:
    """From the accounting database, where there is one."""
    words = ["--noheader", "--parsable2", "--allocations", "--format=JobID,State,NodeList,ExitCode", f"--jobs={job}"]
    try:
        rows = [line.split("|") for line in _call("sacct", *words).splitlines()]
    except InfrastructureError:
        return None
    for _, state, nodes, ending in (row for row in rows if row[0] == job and len(row) == 4):
        status = JobStatus(state.partition(" ")[0], nodes.replace("None assigned", ""), "", *_read_ending(ending))
        if status.ended:
            return status
    return None


def _read_ending(text: str) -> tuple[int, int]:
    """CODE:SIGNAL, or from older releases of squeue the status that wait() gave."""
    numbers = [int(number) for number in re.findall(r"\d+", text)] or [0]
    if len(numbers) > 1:
        return numbers[0], numbers[1]
    signal = numbers[0] & 0x7F
    return (0 if signal else numbers[0] >> 8), signal


def array_ids(jobs: Collection[str]) -> list[str]:
    """The ids of the arrays that these jobs belong to."""
    return list(dict.fromkeys(job.partition("_")[0] for job in jobs))


def _call(*command: str, stdin: str = "") -> str:
    try:
        # In a session of its own, or Ctrl-C could end sbatch between queueing a job and telling its id.
        done = subprocess.run(
            command,
            input=stdin,
            env={name: value for name, value in os.environ.items() if not _INTERFERING.fullmatch(name)},
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=_CALL_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InfrastructureError(f"{command[0]} does not answer: {error}") from error
    if done.returncode:
        lines = [re.sub(r"^\w+: (error: )?", "", line) for line in done.stderr.strip().splitlines()]
        raise InfrastructureError(f"{command[0]} says: {'; '.join(lines) or f'exit code {done.returncode}'}")
    return done.stdout
