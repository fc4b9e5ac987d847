"""Folds a log's events into one record for each run in it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpumatrix.events.log import Event
from gpumatrix.events.types import Attempt, PlannedTest

CellKey = tuple[str, str]


@dataclass(frozen=True)
class Problem:
    status: str  # failed or incomplete
    reason: str
    detail: str = ""
    lasting: bool = False  # resuming the run does not undo it


@dataclass
class RunPart:
    """What one run did in one cell."""

    run: Run
    listing: Event  # the cell as the run's header has it
    image: Event = field(default_factory=dict)
    installed: Event = field(default_factory=dict)
    plan: Event | None = None
    tests: list[PlannedTest] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # the ids that pytest deselected under a filter
    gone: list[int] = field(default_factory=list)  # places of cases that the GPUs which they need do not have
    by_value: frozenset[str] = frozenset()  # the functions whose ids may go to other values next time
    attempts: list[Attempt] = field(default_factory=list)
    leaked: list[str] = field(default_factory=list)  # the commands of processes that outlived a worker
    problems: list[Problem] = field(default_factory=list)
    gpus: set[str] = field(default_factory=set)
    touched_gpu: bool = False  # a process that is no worker was seen to
    builds: dict[str, str | None] = field(default_factory=dict)  # the GPU libraries loaded, and why each is unfit
    last_peaks: dict[int, int] = field(default_factory=dict)  # by worker
    started: float | None = None
    last_heard: float = 0.0
    took: float | None = None  # once it has finished
    covered: list[str] = field(default_factory=list)  # packed pieces of coverage
    pieces: int = 0  # how many of them were logged, once it has finished

    @property
    def finished(self) -> bool:
        return self.took is not None

    @property
    def seconds(self) -> float:
        if self.took is not None:
            return self.took
        return 0.0 if self.started is None else self.last_heard - self.started

    @property
    def shard(self) -> tuple[int, int]:
        index, count = self.run.header["shard"] or (1, 1)
        return index, count


@dataclass
class Run:
    header: Event
    name: str  # of its folder, for messages
    parts: dict[CellKey, RunPart] = field(default_factory=dict)
    runtime: str | None = None
    advice: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    test_files: dict[str, list[str]] | None = None  # with the groups that name each
    ended: bool = False
    interrupted: bool = False
    resumed: bool = False  # a later run in the same log went on with it


def read_runs(events: Iterable[Event | Attempt], name: str = ".") -> list[Run]:
    runs: list[Run] = []
    parts: list[RunPart] = []
    for event in events:
        try:
            if isinstance(event, Attempt):
                _add_attempt(parts[event.cell], event)
            elif event["event"] == "run":
                run = Run(event, name)
                parts = [RunPart(run, cell) for cell in event["cells"]]
                run.parts = {(part.listing["target"], part.listing["group"]): part for part in parts}
                for earlier in runs:
                    earlier.resumed = True
                runs.append(run)
            elif runs and "cell" in event:
                _apply_to_part(parts[event["cell"]], event)
            elif runs:
                _apply_to_run(runs[-1], event)
        except IndexError:  # it names a cell or a test that the run lacks
            if runs:
                _apply_to_run(runs[-1], {"event": "damaged"})
    return runs


def _apply_to_run(run: Run, event: Event) -> None:
    match event["event"]:
        case "runtime":
            run.runtime = event["name"]
        case "advice":
            run.advice[event["cause"]] = event["text"]
        case "problem":
            run.problems.append(event["reason"])
        case "survey":
            run.test_files = event["files"]
        case "damaged":
            run.problems.append(f"the event log in {run.name} is cut off or damaged")
        case "end":
            run.ended, run.interrupted = True, event["interrupted"]


def _apply_to_part(part: RunPart, event: Event) -> None:
    part.last_heard = event["time"]
    match event["event"]:
        case "remark":
            latest = next((attempt for attempt in reversed(part.attempts) if attempt.test == event["test"]), None)
            if latest is not None:
                latest.remark = event["text"]
        case "image":
            part.image = event
        case "packages":
            part.installed = {"python": event["python"], "packages": dict(event["packages"])}
        case "gpu_use":
            part.touched_gpu |= event["touched"]
            part.builds |= event["builds"]
        case "started":
            part.started = event["time"]
        case "proven":
            part.gpus.update(event["gpus"])
        case "plan":
            part.plan, part.tests = event, event.pop("tests")
            part.by_value = frozenset(event.get("by_value", ()))
            if part.run.header["filtered"]:  # the group's own arguments may not be the reason
                part.left_out, event["deselected"] = event["deselected"], []
        case "cases":
            part.gone += [place for place in event["gone"] if place < len(part.tests)]
            part.tests = part.tests + event["tests"]
        case "problem":
            lasting = event["status"] == "failed" and bool(part.attempts)
            part.problems.append(Problem(event["status"], event["reason"], event["detail"], lasting))
        case "leaked":
            part.leaked += event["commands"]
        case "covered":
            part.covered.append(event["data"])
        case "finished":
            part.pieces = event.get("pieces", 0)
            part.took = event["seconds"]


@functools.cache
def _one_copy(gpus: tuple[str, ...]) -> tuple[str, ...]:
    return gpus


def _add_attempt(part: RunPart, attempt: Attempt) -> None:
    if attempt.cell < 0 or not 0 <= attempt.test < len(part.tests):
        raise IndexError(attempt.test)
    attempt.gpus = _one_copy(attempt.gpus)
    if peak := attempt.peak_memory_mib:
        attempt.inherited_peak = part.last_peaks.get(attempt.worker) == peak
        part.last_peaks[attempt.worker] = peak
    part.attempts.append(attempt)
    part.last_heard = attempt.ended
