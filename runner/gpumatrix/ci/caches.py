"""Carries each target's compiled kernels from one pipeline to the next.

A test job reads the default branch's cache. On that branch it hands on what it has added, and a last job joins that.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpumatrix.caches.carried import CarriedFolder
from gpumatrix.ci.download import NoReport
from gpumatrix.ci.jobs import COMPILED, KEPT_CACHE
from gpumatrix.ci.pipelines import SYSTEMS, note
from gpumatrix.ci.plan import CachePlan
from gpumatrix.errors import ExitCode, InfrastructureError, UsageError, did_you_mean
from gpumatrix.matrix.model import Matrix
from gpumatrix.request import Request

_MOST_RUNS = 4  # few enough that no test job spends its time on joining packs


@contextlib.contextmanager
def carried_in_job(plan: CachePlan, request: Request) -> Iterator[Request]:
    """For a test job, whose --cache is named after its target."""
    assert request.cache is not None
    target = request.cache.name
    _fetch(plan, target, request.cache)
    additions = Path(COMPILED, target)
    CarriedFolder(additions, _quietly).clear()
    try:
        yield replace(request, cache_additions=additions, renews_cache=plan.is_kept)
    finally:
        CarriedFolder(additions, note).tidy(plan.limit)


def keep(plan: CachePlan | None, matrix: Matrix, target: str) -> ExitCode:
    if target not in matrix.targets:
        raise UsageError(f'--keep-cache: there is no target "{target}".{did_you_mean(target, list(matrix.targets))}')
    folder = Path(KEPT_CACHE, target)
    if plan is None or not plan.is_kept:
        CarriedFolder(folder, _quietly).clear()
        note("only the default branch keeps a cache")
        return ExitCode.GREEN
    _fetch(plan, target, folder)
    kept = CarriedFolder(folder, note)
    count = kept.take_in(CarriedFolder(Path(COMPILED, target), _quietly))
    kept.tidy(plan.limit, most_runs=_MOST_RUNS, keys_kept=1)
    note(f"cache: joined {count} new packs with those of {target}")
    return ExitCode.GREEN


def _fetch(plan: CachePlan, target: str, folder: Path) -> None:
    fetch = SYSTEMS[plan.system].fetch_cache
    if fetch or plan.is_cold:  # whatever lies there was left by another job
        CarriedFolder(folder, _quietly).clear()
    if plan.is_cold:
        note("cache: a scheduled pipeline starts cold")
    elif fetch:
        why = "the default branch has none yet"
        for source in plan.sources.get(target, ()):
            try:
                fetch(source, os.fspath(folder))
                return
            except (NoReport, InfrastructureError, OSError) as error:
                why = str(error)
        note(f"cache: {target} starts cold: {why}")


def _quietly(_: str) -> None:
    pass
