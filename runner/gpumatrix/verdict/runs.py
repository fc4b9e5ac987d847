"""Folds a log's events into one record for each run in it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from gpumatrix.events import types as events
from gpumatrix.events.types import EVERYTHING, Attempt, CellListing, PlannedTest, Scope

CellKey = tuple[str, str]  # target, group


class CellProblem(Struct, frozen=True):
    status: str  # failed or incomplete
    reason: str
    detail: str = ""
    lasting: bool = False  # resuming the run does not undo it
    by_cluster: bool = False


@dataclass(eq=False)
class RunPart:
    """What one run did in one cell."""

    run: Run
    listing: CellListing
    image: events.ImageEvent | None = None
    installed: events.PackagesEvent | None = None
    plan: events.PlanEvent | None = None
    tests: list[PlannedTest] = field(default_factory=list)  # the plan's, and the cases that were added to it
    gone: list[int] = field(default_factory=list)  # places of cases that the GPUs which they need do not have
    by_value: frozenset[str] = frozenset()  # as in the plan, but quick to search
    attempts: list[Attempt] = field(default_factory=list)
    leaked: list[str] = field(default_factory=list)  # the commands of processes that outlived a worker
    warnings: list[events.WarningEvent] = field(default_factory=list)
    problems: list[CellProblem] = field(default_factory=list)
    gpus: set[str] = field(default_factory=set)
    touched_gpu: bool = False  # a process that is no worker was seen to
    builds: dict[str, str | None] = field(default_factory=dict)  # the GPU libraries loaded, and why each is unfit
    cuda: dict[str, str] = field(default_factory=dict)  # the CUDA version of each library that was loaded
    last_peaks: dict[int, int] = field(default_factory=dict)  # by worker
    covered: list[str] = field(default_factory=list)  # packed pieces of coverage
    started: float | None = None
    last_event: float = 0.0
    finished: events.FinishedEvent | None = None

    @property
    def seconds(self) -> float:
        if self.finished:
            return self.finished.seconds
        return 0.0 if self.started is None else self.last_event - self.started

    @property
    def shard(self) -> tuple[int, int]:
        return self.listing.share or self.run.header.shard or (1, 1)


@dataclass
class Run:
    header: events.RunEvent
    folder: str
    parts: dict[CellKey, RunPart] = field(default_factory=dict)
    runtime: str | None = None
    advice: dict[str, events.AdviceEvent] = field(default_factory=dict)  # by cause
    baseline: events.BaselineEvent | None = None
    problems: list[str] = field(default_factory=list)
    test_files: dict[str, list[str]] = field(default_factory=dict)  # with the groups that name each
    ended: bool = False
    interrupted: bool = False
    resumed: bool = False  # a later run in the same log went on with it

    @property
    def name(self) -> str:
        """For messages."""
        return self.header.host if self.header.origin else self.folder

    @property
    def in_pod(self) -> bool:
        """So that only `submit` can repeat it."""
        return self.runtime == "kubernetes"

    @property
    def scope(self) -> Scope:
        return self.header.scope or Scope([] if self.header.filtered else [EVERYTHING])


def read_runs(log: Iterable[events.Event], folder: str = ".") -> list[Run]:
    runs: list[Run] = []
    latest: dict[int, Run] = {}  # by origin, like the parts
    parts: dict[int, dict[int, RunPart]] = {}
    for event in log:
        try:
            if type(event) is Attempt:
                _add_attempt(parts[event.origin][event.cell], event)
            elif isinstance(event, events.CellEvent):
                _apply_to_part(parts[event.origin][event.cell], event)
            elif isinstance(event, events.RunEvent):
                run = latest[event.origin] = Run(event, folder)
                parts[event.origin] = dict(enumerate(RunPart(run, listing) for listing in event.cells))
                run.parts = {(part.listing.target, part.listing.group): part for part in parts[event.origin].values()}
                for earlier in () if event.origin else runs:
                    earlier.resumed = True
                runs.append(run)
            elif runs:
                _apply_to_run(latest[event.origin], event)
        except LookupError:  # it names a run, a cell or a test that the log lacks
            if runs:
                _apply_to_run(latest.get(event.origin, runs[-1]), events.DamagedEvent())
    return runs


def _apply_to_run(run: Run, event: events.Event) -> None:
    match event:
        case events.RuntimeEvent():
            run.runtime = event.name
        case events.AdviceEvent():
            run.advice[event.cause] = event
        case events.BaselineEvent():
            run.baseline = event
        case events.RunProblemEvent():
            run.problems.append(event.reason)
        case events.SurveyEvent():
            run.test_files = event.files
        case events.DamagedEvent():
            run.problems.append(f"the event log in {run.folder} is cut off or damaged")
        case events.EndEvent():
            run.ended, run.interrupted = True, event.interrupted


def _apply_to_part(part: RunPart, event: events.CellEvent) -> None:
    part.last_event = event.time
    match event:
        case events.RemarkEvent():
            if latest := next((attempt for attempt in reversed(part.attempts) if attempt.test == event.test), None):
                latest.remark = event.text
        case events.ImageEvent():
            part.image = event
        case events.PackagesEvent():
            part.installed = event
        case events.GpuUseEvent():
            part.touched_gpu |= event.touched
            part.builds |= event.builds
            part.cuda |= event.cuda
        case events.StartedEvent():
            part.started = event.time
        case events.ProvenEvent():
            part.gpus.update(event.gpus)
        case events.PlanEvent():
            part.plan, part.tests, part.by_value = event, event.tests, frozenset(event.by_value)
        case events.CasesEvent():
            part.gone += [place for place in event.gone if place < len(part.tests)]
            part.tests = part.tests + event.tests  # a new list, since other shards share the plan's
        case events.CellProblemEvent():
            lasting = event.status == "failed" and bool(part.attempts)
            part.problems.append(CellProblem(event.status, event.reason, event.detail, lasting, event.by_cluster))
        case events.WarningEvent():
            part.warnings.append(event)
        case events.LeakedEvent():
            part.leaked += event.commands
        case events.CoveredEvent():
            part.covered.append(event.data)
        case events.FinishedEvent():
            part.finished = event


@functools.cache
def _one_copy(gpus: tuple[str, ...]) -> tuple[str, ...]:
    return gpus


def _add_attempt(part: RunPart, attempt: Attempt) -> None:
    if not 0 <= attempt.test < len(part.tests):
        raise IndexError(attempt.test)
    attempt.gpus = _one_copy(attempt.gpus)
    if peak := attempt.peak_memory_mib:
        attempt.inherited_peak = part.last_peaks.get(attempt.worker) == peak
        part.last_peaks[attempt.worker] = peak
    part.attempts.append(attempt)
    part.last_event = attempt.time
