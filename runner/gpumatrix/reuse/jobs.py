"""Gives each job of a run its part in --reuse."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpumatrix.checkout.state import CheckoutState
from gpumatrix.matrix.model import Matrix
from gpumatrix.request import Request
from gpumatrix.reuse.cell import CellReuse
from gpumatrix.reuse.passes import Situation
from gpumatrix.reuse.settings import machine_of, settings_of
from gpumatrix.reuse.snapshot import Snapshot
from gpumatrix.reuse.store import Store
from gpumatrix.scheduling.ports import Job
from gpumatrix.scheduling.sessions import named_tests


def with_reuse(
    jobs: Sequence[Job],
    request: Request,
    matrix: Matrix,
    source: CheckoutState,
    driver: str | None,
    say: Callable[[str], None],
) -> list[Job]:
    assert request.reuse is not None
    store, snapshot = Store(request.reuse, say), Snapshot(matrix, source)
    # A test that has just failed must run, whatever the records say.
    in_full = request.full or request.failed

    def with_records(job: Job) -> Job:
        choice, narrowing = job.choice, job.narrowing
        settings = settings_of(matrix, choice, narrowing.args, snapshot.top)
        now = Situation(matrix, choice, snapshot, settings, named_tests(job), (narrowing.keyword, narrowing.markers))
        machine = functools.partial(machine_of, matrix, choice, driver) if choice.state == "selected" else None
        cell = CellReuse(store, now, machine, in_full=in_full)
        return replace(job, reuse=cell, timings=[{**a, **b} for a, b in zip(cell.seconds(), job.timings, strict=True)])

    return [with_records(job) if job.choice.group.is_traced else job for job in jobs]
