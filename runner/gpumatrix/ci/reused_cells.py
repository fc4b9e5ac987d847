"""Under ci.reuse, the first job finds the GPU cells that have nothing to run, and writes their event log."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from gpumatrix.checkout.pytest_settings import settings_of_run
from gpumatrix.checkout.state import read_state
from gpumatrix.ci import records
from gpumatrix.ci.jobs import CiEvent
from gpumatrix.ci.pipelines import note
from gpumatrix.ci.plan import PipelinePlan, ReusePlan
from gpumatrix.events import types as events
from gpumatrix.events.log import FILE_NAME, EventLog
from gpumatrix.events.secrets import masker_for
from gpumatrix.execution.header import run_header
from gpumatrix.execution.jobs import entry_names
from gpumatrix.hardware.gpus import Inventory
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.folder import is_report, refuse_foreign
from gpumatrix.planning.group_files import Survey
from gpumatrix.planning.selection import Choice, Selection, select
from gpumatrix.request import Request
from gpumatrix.reuse.forecast import Forecast, forecast
from gpumatrix.reuse.passes import Situation
from gpumatrix.reuse.settings import settings_of
from gpumatrix.reuse.snapshot import Snapshot
from gpumatrix.reuse.store import Store


def with_reuse(
    plan: PipelinePlan, matrix: Matrix, system: str, event: CiEvent, folder: Path, *, runs_all: bool
) -> PipelinePlan:
    """Leaves the records, and the log of the cells that need no job, in the plan's folder."""
    in_full = matrix.ci.reuse == "check" or event.base is None or event.in_queue or runs_all
    refuse_foreign([folder / FILE_NAME], "folder for --start")
    (folder / FILE_NAME).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as name:
        records.fetch(system, folder, Path(name))
        # As the test jobs will see the matrix.
        request = Request(matrix.path, Selection(optional=True), reuse=Path(name), own_registry=plan.registry)
        cells = [] if in_full else _log_reused(plan, replace(request, in_pipeline=True), folder)
    plan = replace(plan, reuse=ReusePlan(in_full, event.on_default_branch, records.limit_on(system), cells))
    groups = [name for name in plan.groups if any(plan.is_due(t, name) for t in matrix.groups[name].targets)]
    return replace(plan, groups=groups)


def _log_reused(plan: PipelinePlan, request: Request, folder: Path) -> list[str]:
    assert request.reuse is not None
    matrix, store = request.load_matrix(), Store(request.reuse, note)
    source = read_state(matrix, is_report, untracked=False)
    snapshot = Snapshot(matrix, source)
    found: list[tuple[Choice, Forecast]] = []
    for choice in select(matrix, request.selection):
        # A job that takes no GPU may as well look at its own packages.
        if plan.is_due(*choice.key) and choice.target.gpu and choice.group.is_traced:
            now = Situation(matrix, choice, snapshot, settings_of(matrix, choice, (), snapshot.top), None)
            if isinstance(told := forecast(store, now), str):
                note(f"reuse: {choice.label} needs its jobs: {told}")
            else:
                note(f"reuse: {choice.label} needs no job, since all of its passes still hold")
                found.append((choice, told))
    if not found:
        return []
    choices, patterns = [choice for choice, _ in found], {each for _, told in found for each in told.pack.patterns}
    with contextlib.closing(EventLog(folder, masker_for(matrix))) as log:
        log.begin(run_header(request, matrix, request.selection, choices, Inventory(), source))
        for number, (choice, told) in enumerate(found):
            for event in _events(entry_names(choice.group), told):
                log.add(structs.replace(event, cell=number))
        survey = Survey(matrix, source.listing.beside_matrix, settings_of_run(matrix, patterns))
        log.add(events.SurveyEvent(survey.groups_by_file()))
        log.add(events.EndEvent(interrupted=False))
        log.flush()
    return [choice.label for choice in choices]


def _events(entries: Sequence[str | None], told: Forecast) -> Iterator[events.CellEvent]:
    yield from told.facts
    yield events.PlanEvent(
        entries=list(entries),
        collection="",  # these two only tell whether shards agree
        digest="",
        tests=[test for test, _ in told.results],
        visited=told.pack.visited,
        deselected=told.pack.deselected,
    )
    yield from (structs.replace(attempt, test=place) for place, (_, attempt) in enumerate(told.results))
    yield events.FinishedEvent(0.0)
