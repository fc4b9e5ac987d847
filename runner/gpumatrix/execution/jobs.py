"""The jobs that the scheduler is given for a request."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from datetime import datetime, timezone

from gpumatrix.checkout.git import commit_of
from gpumatrix.checkout.state import CheckoutState, read_state
from gpumatrix.hardware.gpus import Inventory
from gpumatrix.history import History
from gpumatrix.matrix.model import Group, Matrix
from gpumatrix.output.folder import is_report
from gpumatrix.output.history import today
from gpumatrix.planning.selection import Choice, Selection
from gpumatrix.reports.stream import has_keyboard, is_ci, terminal_size
from gpumatrix.request import Request
from gpumatrix.scheduling.ports import Job, UserTerminal
from gpumatrix.verdict.waivers import covering


def secrets_of(group: Group, say: Callable[[str], None]) -> dict[str, str]:
    for name in group.secrets:
        if name not in os.environ:
            say(f"[{group.name}] the secret {name} is not set here, so its tests run without it")
    return {name: os.environ[name] for name in group.secrets if name in os.environ}


def jobs_for(
    request: Request,
    matrix: Matrix,
    selection: Selection,
    choices: Sequence[Choice],
    history: History,
    inventory: Inventory,
    say: Callable[[str], None],
    source: CheckoutState | None = None,
) -> list[Job]:
    """`source` is for a caller that has read it already."""
    secrets = {group.name: secrets_of(group, say) for group in {c.group.name: c.group for c in choices}.values()}
    seed = int((commit_of(matrix.root) or "0")[:7], 16)
    day, run_id = datetime.now(timezone.utc).date(), os.urandom(16).hex()
    debugging = selection.narrowing.debugs
    terminal = terminal_for(selection)
    for choice in (choice for choice in choices if debugging and choice.group.commands):
        say(f"[{choice.label}] a debugger cannot reach `commands`; run them under `gpumatrix shell` for that")

    def job_for(choice: Choice) -> Job:
        keys = [(*choice.key, name) for name in entry_names(choice.group)]
        timings = [history.seconds(key) for key in keys]
        return Job(
            choice,
            selection.narrowing,
            request.shard or (1, 1),
            durations=timings if request.history else [{} for _ in keys],  # shards must not split by local state
            timings=timings,
            records=[history.record(key) for key in keys],
            today=today(),
            run_id=run_id,
            seed=seed,
            secrets=secrets[choice.group.name],
            other_targets=[matrix.targets[name] for name in choice.group.targets if name != choice.target.name],
            repeat=request.repeat,
            in_ci=is_ci(os.environ),
            carries_caches=request.cache is not None,
            stops_early=request.max_failures is not None,
            terminal=terminal,
            is_waived=lambda test: covering(matrix.waivers, day, test, *choice.key) is not None,
        )

    jobs = list(map(job_for, choices))
    if request.reuse is None or not jobs:
        return jobs
    from gpumatrix.reuse.jobs import with_reuse

    return with_reuse(jobs, request, matrix, source or source_of(request, matrix), inventory.driver, say)


def source_of(request: Request, matrix: Matrix) -> CheckoutState:
    # A pipeline's checkout is fresh, so all that git does not track is the job's own making.
    return read_state(matrix, is_report, untracked=not request.in_pipeline)


def terminal_for(selection: Selection) -> UserTerminal | None:
    # Some CI systems give a job a terminal, at which nobody would ever answer.
    is_attended = has_keyboard() and (selection.narrowing.debugs or not is_ci(os.environ))
    return UserTerminal(terminal_size(1), os.environ.get("TERM", "dumb")) if is_attended else None


def entry_names(group: Group) -> list[str | None]:
    return [entry.name for entry in group.entries] or [None]
