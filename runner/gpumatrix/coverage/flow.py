"""From the runs' pieces to the data file, the reports and the judged total."""

from __future__ import annotations

import contextlib
import gc
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from coverage import CoverageException

from gpumatrix.coverage import writing
from gpumatrix.coverage.combining import Combining
from gpumatrix.coverage.settings import Settings, joined
from gpumatrix.coverage.sources import Sources
from gpumatrix.coverage.threshold import charged, judge_total, why_partial
from gpumatrix.events.json_files import WRONG_SHAPE
from gpumatrix.verdict.model import Coverage, CoverageStatus, RunStatus, Verdict
from gpumatrix.verdict.runs import Run, RunPart

_NOTHING = "no file was measured: check that --cov names a folder, or a package that the tests import"


@dataclass(frozen=True)
class Site:
    root: Path  # the matrix's folder
    folder: Path  # among the reports
    sources: Sources
    locate: Callable[[str], Path | None]  # where on this machine to write what the tests would have written there
    mask: Callable[[str], str]


def cover(verdict: Verdict, runs: Sequence[Run], parts: Sequence[RunPart], site: Site) -> tuple[Verdict, str]:
    """The verdict with its coverage, and the table for the terminal."""
    try:
        settings = joined(parts)
        if settings.not_on_fail and verdict.status is RunStatus.FAILED:
            settings = replace(settings, reports=())
        coverage, table = _combine(parts, settings, site, why_partial(verdict, runs))
    # The tests' results must be reported whatever the settings in a log hold, and whatever the disk does.
    except Exception as error:
        why = f"its settings in the event log are damaged: {error}" if isinstance(error, WRONG_SHAPE) else error
        coverage, table = Coverage(CoverageStatus.UNKNOWN, f"coverage could not be combined: {why}"), ""
    return charged(verdict, coverage), table


def put_off(verdict: Verdict, parts: Sequence[RunPart]) -> Verdict:
    summary = "coverage is in the event log, for `gpumatrix report` to combine and judge"
    return charged(verdict, Coverage(CoverageStatus.DEFERRED, summary, fail_under=joined(parts).fail_under or None))


def _combine(parts: Sequence[RunPart], settings: Settings, site: Site, partial: str | None) -> tuple[Coverage, str]:
    site.folder.mkdir(exist_ok=True)
    workdir = site.root / settings.workdir
    with _working_in(workdir if workdir.is_dir() else site.root):
        combining = Combining(site.folder / writing.NAMES["data"], settings, site.root, site.sources)
        combining.pour(parts)
        gaps = list(combining.gaps())
        cov = writing.open_data(site.folder, settings)
        written = writing.write_reports(cov, combining.reportable, settings.reports, site.folder)
    writing.mask_sources(site.folder, site.mask)
    total = judge_total(
        written.percent or 0.0, settings.options["report:precision"], settings.fail_under, partial, gaps
    )
    notes = (gaps or [_NOTHING]) if written.percent is None else [*gaps, *_deliver(written.kinds, settings, site)]
    files = {kind: f"{site.folder.name}/{writing.NAMES[kind]}" for kind in written.kinds}
    return replace(total, notes=tuple(notes), files=files), written.table


def _deliver(kinds: Sequence[str], settings: Settings, site: Site) -> Iterator[str]:
    """Yields what could not be copied."""
    for kind, asked in settings.places:
        if kind in kinds:
            instead = f"use {site.folder.name}/{writing.NAMES[kind]} among the reports"
            try:
                if place := site.locate(asked):
                    writing.deliver(kind, site.folder, place, settings.append)
                else:
                    yield f"{asked} was not written, as it is outside the project or tracked by git: {instead}"
            except (CoverageException, OSError) as error:
                yield f"{asked} could not be written ({getattr(error, 'strerror', None) or error}): {instead}"


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """As coverage expects: in the tests' folder, and with its parsed files collected as garbage."""
    before, collects = os.getcwd(), gc.isenabled()
    os.chdir(folder)
    gc.enable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        os.chdir(before)
        if not collects:
            gc.disable()
