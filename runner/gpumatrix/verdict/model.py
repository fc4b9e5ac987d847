"""What is known after a run. Every report is written from these records alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

import msgspec

from gpumatrix.errors import ExitCode
from gpumatrix.events.attempt import Attempt
from gpumatrix.events.outcome import Outcome
from gpumatrix.matrix.model import Waiver
from gpumatrix.verdict.coverage import Coverage
from gpumatrix.verdict.past import Change, Comparison, Past


class CellStatus(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"
    UNAVAILABLE = "unavailable"
    DESELECTED = "deselected"


class RunStatus(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"


class FindingKind(str, Enum):
    NEVER_RAN = "never-ran"
    NO_GROUP = "no-group"
    NO_GPU_USE = "no-gpu-use"
    HIDDEN_SKIP = "hidden-skip"
    STALE_WAIVER = "stale-waiver"
    LEAK = "leak"


# There is one for each test, and a dataclass would take several times as long to create.
class Result(msgspec.Struct, gc=False):
    target: str
    group: str
    entry: str | None
    test: str
    outcome: Outcome
    cause: str | None = None
    message: str | None = None
    duration: float = 0.0
    gpus: tuple[str, ...] = ()
    peak_memory_mib: int | None = None
    repro: str = ""
    attempts: tuple[Attempt, ...] = ()  # empty if it never started
    waiver: str | None = None  # the reason, for a waived result
    past: Past | None = None  # these two only with a baseline
    change: Change | None = None

    @property
    def setup_seconds(self) -> float:
        return self.attempts[-1].setup_seconds if self.attempts else 0.0

    @property
    def inherited_peak(self) -> bool:
        attempts = self.attempts
        if len(attempts) == 1:
            return attempts[0].inherited_peak
        return all(each.inherited_peak for each in attempts if each.peak_memory_mib == self.peak_memory_mib)


@dataclass(frozen=True)
class GpuInfo:
    uuid: str
    name: str
    capability: str
    memory_mib: int
    driver: str | None
    host: str
    cuda: str | None = None  # the newest that the driver supports


@dataclass(frozen=True)
class Cell:
    target: str
    group: str
    status: CellStatus
    reason: str | None = None  # one line; None where the results say it all
    detail: str | None = None  # what backs the reason: a traceback, or a build's last lines
    counts: Mapping[Outcome, int] = field(default_factory=dict)  # no zeros
    seconds: float = 0.0  # wall time, summed over shards
    gpus: tuple[GpuInfo, ...] = ()
    runtime: str | None = None
    image: str | None = None
    image_digest: str | None = None
    python: str | None = None
    packages: Mapping[str, str] = field(default_factory=dict)  # versions, by name
    whole: bool = False  # all of its tests were collected, and all have a result
    jobs: int = 0  # the runs whose seconds those are

    @property
    def driver(self) -> str | None:
        return ", ".join(sorted({gpu.driver for gpu in self.gpus if gpu.driver})) or None

    @property
    def cuda(self) -> str | None:
        return ", ".join(sorted({gpu.cuda for gpu in self.gpus if gpu.cuda})) or None


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    test: str | None  # a node id, a file or a waiver's pattern; None if it is about a whole cell
    detail: str  # alike for findings with one reason, so that they can be grouped
    target: str | None = None
    group: str | None = None
    blocking: bool = False  # it makes a --strict run incomplete
    expected: bool = False  # a waiver covers it, or a target that the report lacks may settle it


@dataclass(frozen=True)
class WaiverUse:
    waiver: Waiver
    waived: int  # results
    expired: bool


@dataclass(frozen=True)
class RunInfo:
    id: str
    host: str
    started: float
    commit: str | None
    shard: tuple[int, int] | None
    runtime: str


@dataclass(frozen=True)
class Verdict:
    status: RunStatus
    exit_code: ExitCode
    targets: tuple[str, ...]  # in the matrix's order; a group that does not list a target has no cell there
    groups: tuple[str, ...]
    cells: tuple[Cell, ...]
    results: tuple[Result, ...]
    audit: tuple[Finding, ...] = ()
    problems: tuple[str, ...] = ()  # why the run as a whole is not green, beyond its cells
    advice: Mapping[str, str] = field(default_factory=dict)  # by cause, for those that occur
    runs: tuple[RunInfo, ...] = ()
    commit: str | None = None
    interrupted: bool = False
    repeat: int = 1  # under --repeat, each test's attempts are its repeats
    history: tuple[Mapping[str, object], ...] = ()  # what later runs plan by, as `history` stores it
    waivers: tuple[WaiverUse, ...] = ()
    comparison: Comparison | None = None
    coverage: Coverage | None = None
