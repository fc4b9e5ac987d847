"""What is known after a run. Every report is written from these records alone.

Some go into report.json as they are, so that their fields are a stored format: see reports/json_report.py.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from gpumatrix.errors import ExitCode
from gpumatrix.events.json_files import StoredSession, Time
from gpumatrix.events.types import (
    NOT_RUN,
    PASSES,
    RED,
    Attempt,
    Display,
    Metric,
    Outcome,
    Reused,
    SessionKey,
    TimeSpent,
    WaiverListing,
)
from gpumatrix.verdict.amounts import Amount, amount_of

KEPT_RUNS = 20  # of a test's past
CARRIED_SECONDS = 30 * 24 * 3600  # how long a past outlasts the runs that leave its test out
LETTERS = {outcome: "k" if outcome is Outcome.FLAKY else outcome.value[0] for outcome in Outcome}
OUTCOMES = {letter: outcome for outcome, letter in LETTERS.items()}
_NOT_RUN_LETTERS = "".join(LETTERS[outcome] for outcome in NOT_RUN)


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
    OTHER_CUDA = "other-cuda"
    HIDDEN_SKIP = "hidden-skip"
    STALE_WAIVER = "stale-waiver"
    LEAK = "leak"
    REUSE_MISS = "reuse-miss"
    NOT_JUDGED = "not-judged"


class CoverageStatus(str, Enum):
    MEASURED = "measured"  # there is no threshold
    REACHED = "reached"
    MISSED = "missed"
    DEFERRED = "deferred"  # this is not the whole matrix
    UNKNOWN = "unknown"  # it is the whole, but data or sources are lacking

    @property
    def is_red(self) -> bool:
        return self in (CoverageStatus.MISSED, CoverageStatus.UNKNOWN)


class ChangeKind(str, Enum):
    NEW_FAILURE = "new-failure"
    STILL_FAILING = "still-failing"
    FIXED = "fixed"
    NO_LONGER_RUNS = "no-longer-runs"
    SLOWER = "slower"
    HUNGRIER = "hungrier"  # for GPU memory


# What a comparison with a baseline adds


class RunStamp(Struct, frozen=True, gc=False):
    commit: str | None
    started: Time  # seconds since the epoch


class Past(Struct, frozen=True, gc=False, omit_defaults=True):
    """One test in one cell, up to and including this result."""

    outcomes: str  # the first letter of each outcome (k for flaky), the oldest first
    failing_since: RunStamp | None  # this and ever_passed outlast the letters
    ever_passed: bool
    last_passed: RunStamp | None = None  # absent where that is this report's own run

    def then(self, outcome: Outcome, now: RunStamp) -> "Past":
        if outcome in NOT_RUN:
            since = self.failing_since
        else:
            since = (self.failing_since or now) if outcome in RED or outcome is Outcome.WAIVED else None
        letters, passes = (self.outcomes + LETTERS[outcome])[-KEPT_RUNS:], outcome in PASSES
        return Past(letters, since, self.ever_passed or passes, None if passes else self.last_passed)

    @property
    def last_ran(self) -> Outcome | None:
        return OUTCOMES.get(self.outcomes.rstrip(_NOT_RUN_LETTERS)[-1:])


NO_PAST = Past("", None, False)


class EarlierResult(Struct, frozen=True, gc=False):
    """A test's latest result in or before the baseline."""

    outcome: Outcome
    seconds: float  # without fixtures that other tests share
    peak_memory_mib: int | None
    gpu: str  # the model
    past: Past
    carried_since: float | None = None  # when it last had a result, if that was before the baseline


class Change(NamedTuple):
    kinds: tuple[ChangeKind, ...]  # several only for a test that is both slower and hungrier
    before: EarlierResult | None  # None for a test that is new
    gpu: str  # the model that it ran on now
    elsewhere: str | None = None  # the target that `before` is from, if the baseline lacks the test on this one


class AbsentTest(Struct, gc=False):
    """A test that ran in the baseline, and no longer does."""

    target: str
    group: str
    entry: str | None
    test: str
    reason: str


class CellEnvironment(Struct):
    """What a cell's tests ran on."""

    target: str
    group: str
    on: Mapping[str, str]  # by words such as GPU and driver; only those that are known
    packages: Mapping[str, str]


class EnvironmentChange(Struct):
    """One thing that changed underneath some cells."""

    what: str  # GPU, driver, CUDA (the driver's), loaded CUDA, runtime, image, image digest, Python, or a package
    before: str | None
    now: str | None
    is_package: bool
    cells: tuple[tuple[str, str], ...]  # target and group


class Comparison(Struct, frozen=True):
    baseline: RunStamp
    counts: Mapping[ChangeKind, int]  # no zeros
    environment_changes: Sequence[EnvironmentChange]
    absences: Sequence[AbsentTest]
    # Of cells that this report does not cover whole. A nightly group's past must outlast the day's reports.
    carried_cells: Sequence[CellEnvironment]
    carried_tests: Mapping[SessionKey, Mapping[str, EarlierResult]]


# The verdict


# There is one for each test, and a dataclass would take several times as long to create.
class Result(Struct, gc=False):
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
    advice_command: str | None = None  # what its cause's advice says to run
    reused: Reused | None = None
    bisect: str | None = None  # for a new failure, the command that finds its commit

    @property
    def setup_seconds(self) -> float:
        return self.attempts[-1].setup_seconds if self.attempts else 0.0

    @property
    def inherited_peak(self) -> bool:
        for attempt in self.attempts:  # `all` would take five times as long
            if not attempt.inherited_peak and attempt.peak_memory_mib == self.peak_memory_mib:
                return False
        return True


@dataclass(frozen=True)
class GpuInfo:
    uuid: str
    name: str
    capability: str
    memory_mib: int
    driver: str | None
    host: str
    cuda: str | None = None  # the newest that the driver supports


def models(names: Iterable[str]) -> list[str]:
    """Of GPUs, without the maker's name."""
    return sorted({name.removeprefix("NVIDIA ") for name in names})


@dataclass(frozen=True)
class CellVerdict:
    target: str
    group: str
    status: CellStatus
    reason: str | None = None  # one line; None where the results say it all
    detail: str | None = None  # what backs the reason: a traceback, or a build's last lines
    counts: Mapping[Outcome, int] = field(default_factory=dict)  # no zeros
    reused: Mapping[Outcome, int] = field(default_factory=dict)  # of those, the results of earlier runs
    reusable: int = 0  # the tests that ran only because of --full
    seconds: float = 0.0  # wall time, summed over shards
    time_spent: TimeSpent | None = None  # of the job that took longest
    gpus: tuple[GpuInfo, ...] = ()
    runtime: str | None = None
    image: str | None = None
    image_digest: str | None = None
    python: str | None = None
    packages: Mapping[str, str] = field(default_factory=dict)  # versions, by name
    whole: bool = False  # all of its tests were collected, and all have a result
    jobs: int = 0  # the runs whose seconds those are
    stated_cuda: str | None = None
    loaded_cuda: str | None = None  # several are joined by commas
    cuda_libraries: Mapping[str, str] = field(default_factory=dict)  # the CUDA version of each that was loaded
    display: Display | None = None  # None unless pytest collected its tests

    @property
    def key(self) -> tuple[str, str]:
        return self.target, self.group

    @property
    def fresh(self) -> Counter[Outcome]:
        """Its counts without what was reused."""
        return Counter(self.counts) - Counter(self.reused)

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


class WarningKind(Struct):
    """The warnings from one line that differ only in their numbers."""

    category: str  # empty for the entry that stands for those beyond the limit
    message: str  # of the first one
    place: str  # the file and line
    targets: tuple[str, ...]
    cells: tuple[tuple[str, str], ...]  # target and group
    tests: int  # how many raised it; 0 if only pytest's start or its collection did
    examples: tuple[str, ...]  # the first of those


class WaiverUse(WaiverListing):
    waived: int  # how many results it waived
    expired: bool


@dataclass(frozen=True)
class RunInfo:
    id: str
    host: str
    started: Time  # seconds since the epoch
    commit: str | None
    shard: tuple[int, int] | None  # index (from 1) and count
    runtime: str


@dataclass(frozen=True)
class Coverage:
    status: CoverageStatus
    summary: str  # in one sentence
    percent: float | None = None  # not rounded; null where nothing was combined
    fail_under: float | None = None
    notes: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # data and reports by kind, relative to the report's folder


@dataclass(frozen=True)
class Verdict:
    status: RunStatus
    exit_code: ExitCode
    targets: tuple[str, ...]  # in the matrix's order; a group that does not list a target has no cell there
    groups: tuple[str, ...]
    cells: tuple[CellVerdict, ...]
    results: tuple[Result, ...]
    audit: tuple[Finding, ...] = ()
    problems: tuple[str, ...] = ()  # why the run as a whole is not green, beyond its cells
    advice: Mapping[str, str] = field(default_factory=dict)  # by cause, for those that occur
    runs: tuple[RunInfo, ...] = ()
    commit: str | None = None
    interrupted: bool = False
    repeat: int = 1  # under --repeat, each test's attempts are its repeats
    history: tuple[StoredSession, ...] = ()  # what later runs plan by
    waivers: tuple[WaiverUse, ...] = ()
    comparison: Comparison | None = None
    coverage: Coverage | None = None
    warnings: tuple[WarningKind, ...] = ()
    metrics: Sequence[Metric] = ()
    carried_metrics: Sequence[Metric] = ()  # the baseline's that were not measured now
    only_failed: bool = False  # --failed or --lf left out the rest of the selection

    @cached_property
    def ran(self) -> Amount:
        """Without what was reused."""
        return amount_of([result for result in self.results if result.outcome not in NOT_RUN and not result.reused])

    @property
    def displays(self) -> dict[tuple[str, str], Display]:
        return {cell.key: cell.display for cell in self.cells if cell.display}
