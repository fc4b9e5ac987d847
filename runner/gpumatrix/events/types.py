"""Every event of events.jsonl. This file is the reference for that format.

A line is one JSON object, whose `event` is the class's tag. A field that has its default is left out. Readers ignore
the fields and events that they do not know, so either may be added within a version: give a new field a default.
Secrets are masked in all text, except in an enum, a Literal, or a field that is marked Unmasked.
"""

from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, field

from gpumatrix.events.json_files import Count, Seconds, Time

_T = TypeVar("_T")
UNMASKED = "unmasked"
# For digests, versions and names from the matrix: they are compared, and a short secret would spoil them.
Unmasked = Annotated[_T, UNMASKED]
_Number = Annotated[float, Meta(gt=-1e150, lt=1e150)]
_ShardNumber = Annotated[int, Meta(ge=1, le=100_000)]
SessionKey = tuple[str, str, str | None]  # target, group, entry
EVERYTHING = "."  # the name that all tests lie within


class Outcome(str, Enum):
    PASSED = "passed"
    XFAILED = "xfailed"
    SKIPPED = "skipped"
    FLAKY = "flaky"
    WAIVED = "waived"
    UNFIT = "unfit"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    MISSING = "missing"


PASSES = frozenset({Outcome.PASSED, Outcome.FLAKY})
RED = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT})
NOT_RUN = frozenset({Outcome.SKIPPED, Outcome.UNFIT, Outcome.MISSING})


class Event(Struct, tag_field="event", kw_only=True, omit_defaults=True):
    time: Time = -1.0  # seconds since the epoch; the log sets it
    origin: Count = 0  # 0 for this machine. Each run on a host has its own number, and its own header


class CellEvent(Event, kw_only=True):
    cell: Count = -1  # a place in the run's `cells`; the journal sets it


# The parts of a run's first event


class GpuListing(Struct):
    uuid: str
    name: str
    capability: str
    memory_mib: Count


class RuleListing(Struct):
    """How a metric is judged."""

    worse: Literal["higher", "lower"]
    by: _Number
    is_share: bool  # of the earlier value
    fail: bool
    timing: bool


class CellListing(Struct, omit_defaults=True):
    target: Unmasked[str]
    group: Unmasked[str]
    row: int  # the group's place in the matrix
    state: Literal["selected", "unavailable", "deselected"]
    reason: str | None  # why it is not selected
    required: bool  # the run is incomplete unless this cell runs
    named: bool  # the run is incomplete unless its group runs somewhere
    allow_empty: bool
    commands: bool  # its group runs commands, not pytest
    optional: bool = False
    untouched: bool = False  # --changed-since left it out, so a merge does not ask for it
    elsewhere: bool = False  # it was left to the hosts, whose headers say what became of it
    share: tuple[_ShardNumber, _ShardNumber] | None = None  # this host's shard, where several share the cell
    if_run: bool = False  # a merge shows it only if it ran; never stored
    cuda: Unmasked[str | None] = None  # the major.minor that the matrix states
    tests_cuda: bool = False  # the cell is incomplete if its tests load another
    metrics: Unmasked[dict[str, RuleListing | None]] = {}  # by name or pattern
    tolerances: bool = False
    sanitized: bool = False


class WaiverListing(Struct):
    test: Unmasked[str]  # a mask would act as a wildcard
    reason: str
    until: date | None
    targets: Unmasked[tuple[str, ...]]
    groups: Unmasked[tuple[str, ...]]


class Scope(Struct, omit_defaults=True):
    """What the command line asked for in each cell."""

    within: list[str]  # the names whose tests were all collected
    entries: Unmasked[list[str]] = []  # none for all
    deselects: bool = False  # by -k and its like
    failed: bool = False  # --failed
    one_case: bool = False  # --case
    of_shard: tuple[int, int] | None = None  # under --failed, the shard whose failures it ran
    only_red: bool = False  # --lf: as --failed, without the tests that were missing


class RunSetting(Struct):
    """What two runs of one cell must have in common, beyond the source."""

    matrix: Unmasked[str]  # its digest
    arguments: list[str]  # those for pytest that may change a result
    python: str  # the interpreter's folder
    python_given: bool  # by --python
    variables: list[str] = []  # as --env gave them
    inherited: Unmasked[str] = ""  # a digest of the values that it took from the caller, apart from secrets


class SourceFile(Struct, omit_defaults=True, gc=False):
    size: int = 0
    digest: Unmasked[str] = ""  # empty if it was not read
    stamp: int | None = None  # when it was modified, if it was not read whole
    written: bool = False  # while tests ran


class Checkout(Struct):
    id: Unmasked[str | None]  # alike for runs in one working tree
    files: dict[str, SourceFile]  # those that the commit does not account for


class RememberedTest(Struct, array_like=True, gc=False):
    """A test for `--failed`."""

    target: Unmasked[str]
    group: Unmasked[str]
    entry: Unmasked[str | None]
    id: str
    function: str
    case: Unmasked[str]
    why: Literal["red", "missing", "asked"]  # the last is for all within a name, in a cell that failed as a whole
    files: Unmasked[list[str]] = []  # its log, and those that it kept


# The events of a run as a whole


class RunEvent(Event, tag="run", kw_only=True):
    """The header: what was asked, of which code, on which machine. `--resume` and each host append another.

    Its line starts with `format` and `version`.
    """

    id: Unmasked[str]
    gpumatrix: Unmasked[str] = ""  # the version that wrote it
    host: str
    commit: Unmasked[str | None]
    source: Unmasked[str]  # a digest of the source
    request: Unmasked[str]  # a digest of what was selected
    shard: tuple[_ShardNumber, _ShardNumber] | None  # index and count
    repeat: Count
    filtered: bool  # the command line may have left out tests
    must_match: bool  # it is incomplete if the filter matches no test
    only: list[str]  # the tests and paths that were named
    driver: Unmasked[str | None]
    cuda: Unmasked[str | None]  # the newest that the driver supports
    gpus: Unmasked[list[GpuListing]]
    cells: list[CellListing]  # all of the matrix
    waivers: list[WaiverListing]
    repro: tuple[str, str]  # what a repro command repeats of gpumatrix's flags, and of pytest's
    scope: Scope | None = None  # the first release wrote none of these four
    setting: RunSetting | None = None
    checkout: Checkout | None = None
    remembered: list[RememberedTest] = []  # carried on from the log that this one replaces


class RuntimeEvent(Event, tag="runtime"):
    """The runtime has been chosen."""

    name: Unmasked[str]


class AdviceEvent(Event, tag="advice"):
    """What to do about a cause; before the first attempt that has it."""

    cause: Unmasked[str]
    text: str
    command: Unmasked[str] = ""  # causes/patterns.yaml has its form


class Metric(Struct, omit_defaults=True, gc=False):
    """One number of one test, on one model of GPU. report.json has it too."""

    target: Unmasked[str]
    group: Unmasked[str]
    entry: Unmasked[str | None]
    test: str
    name: str  # a property's; or benchmark, in seconds; or tolerance, as a share of what was allowed
    gpu: Unmasked[str]  # the model
    run: Unmasked[str]  # the id of the run that measured it
    time: Time  # when that run started
    value: _Number  # the median of its samples, or for tolerance the worst
    samples: Annotated[int, Meta(ge=1)]
    spread: _Number = 0.0  # of the samples, as a standard deviation
    error: _Number | None = None  # for tolerance, the difference in the worst element
    place: str | None = None  # and the file and line of that comparison
    past: tuple[_Number, ...] = ()  # the earlier values that it is judged against, the oldest first
    pending: tuple[_Number, ...] = ()  # the values since, which all differed from those in one direction
    reference: _Number | None = None  # the median of `past`
    noise: _Number | None = None  # a standard deviation; null until there are several values
    allowed: _Number | None = None  # by how much it may differ: what its rule says, or three times the noise
    change: Unmasked[Literal["worse", "better", "moved"] | None] = None  # moved is for one that has no rule
    fails: bool = False  # it made its test red
    waived: bool = False  # and a waiver excused that, so that its past starts anew
    unjudged: Unmasked[str | None] = None  # why it was not judged
    reused: bool = False  # it is from an earlier run


class BaselineEvent(Event, tag="baseline"):
    """The baseline's metrics that can fail a test, so that the log alone gives the verdict."""

    source: str  # as --baseline named it
    metrics: list[Metric]


class RunProblemEvent(Event, tag="problem"):
    """Something that makes the whole run incomplete. It has no `cell`."""

    reason: str


class SurveyEvent(Event, tag="survey"):
    """The project's test files, with the groups that name each."""

    files: Unmasked[dict[str, list[str]]]


class EndEvent(Event, tag="end"):
    """The run is over. A run that was killed has none."""

    interrupted: bool


class DamagedEvent(Event, tag="damaged"):
    """What a reader gets for a line that is torn or ill-shaped. It makes the run incomplete."""


# The events of one cell


class ImageEvent(CellEvent, tag="image"):
    """Its image, or the process runtime's interpreter, is ready."""

    reference: str
    digest: Unmasked[str | None]
    identity: Unmasked[str | None] = None  # what merges compare: alike wherever the same image is


class StartedEvent(CellEvent, tag="started"):
    """Its first container is starting."""


class ProvenEvent(CellEvent, tag="proven"):
    """A container's GPUs have passed the proof of hardware."""

    gpus: Unmasked[tuple[str, ...]]  # UUIDs


class SetUpEvent(CellEvent, tag="set-up"):
    """A container has finished the group's `setup`."""


class PlannedTest(Struct, gc=False):
    """Stored as [its entry's place in `entries`, id, case, shard], and then the function unless the id shows it."""

    entry: Unmasked[str | None]
    id: str
    function: str  # its id without parameters
    case: Unmasked[str]  # a digest of its parameters
    shard: int


class WarningLimit(Struct):
    entry: Unmasked[str | None]
    limit: int
    on_import: Count  # the warnings that collection gave


class Display(Struct, frozen=True, omit_defaults=True):
    """pytest's options for its terminal, which the summary obeys."""

    verbosity: int = 0
    report_chars: Unmasked[str] = ""  # -r, with a and A spelled out; empty unless it was given
    fold_skipped: bool = True
    summary: bool = True
    warnings: bool = True
    traceback: Unmasked[str] = "auto"  # --tb
    full_trace: bool = False
    show_capture: Unmasked[str] = "all"
    durations: int | None = None
    durations_min: float | None = None
    colour: Unmasked[str] = "auto"


class PlanEvent(CellEvent, tag="plan", kw_only=True):
    """All of its tests, those of other shards too. Later events name a test by its place here."""

    entries: Unmasked[list[str | None]]  # None for the group's plain paths
    collection: Unmasked[str]  # a digest of the tests
    digest: Unmasked[str]  # and of their shards
    tests: list[PlannedTest]
    visited: Unmasked[list[str]]  # the files that collection looked into, to compare with the survey
    deselected: list[str]
    by_value: list[str] = []  # the functions whose ids may go to other values next time
    max_warnings: list[WarningLimit] = []
    display: Display = Display()
    coverage: Unmasked[Any] = None  # a list of options; coverage/ checks them, so that damage here loses no result


class CasesEvent(CellEvent, tag="cases"):
    """What a collection on more GPUs changed in the plan."""

    entries: Unmasked[list[str | None]]
    tests: list[PlannedTest]  # to append
    gone: list[Count]  # places


class PackagesEvent(CellEvent, tag="packages"):
    """What its tests can import."""

    python: Unmasked[str]  # the version
    packages: Unmasked[dict[str, str]]  # versions, by name


class GpuUseEvent(CellEvent, tag="gpu_use"):
    """A process touched the GPU, or loaded a library such as torch."""

    touched: bool
    builds: dict[str, str | None]  # by library and version: why it cannot use the GPU, or None
    cuda: Unmasked[dict[str, str]] = {}  # likewise, and for libcudart and libnvrtc: its CUDA's major.minor, or major


class WarningEvent(CellEvent, tag="warning"):
    """A kind of warning; before the first attempt that raised it."""

    key: Unmasked[str]
    category: str
    message: str
    place: str  # the file and line
    on_import: bool = False  # pytest's start or its collection raised it


class Reused(Struct, frozen=True, gc=False):
    """The run in which a reused test did run."""

    commit: Unmasked[str | None]
    time: Time  # seconds since the epoch


class ToleranceUse(Struct, frozen=True, gc=False):
    """A test's worst comparison."""

    share: _Number  # of what was allowed
    error: _Number  # the difference in that element
    place: str  # the file and line


class Timing(Struct, frozen=True, gc=False):
    """pytest-benchmark's, in seconds."""

    median: _Number
    spread: _Number  # as a standard deviation
    rounds: Annotated[int, Meta(ge=1)]


class Attempt(CellEvent, tag="attempt", gc=False):
    """One try of one test. Its `time` is when it ended."""

    outcome: Outcome  # never flaky or waived: those are judgements over all attempts
    test: Count = -1  # its place in the cell's plan
    duration: Seconds = 0.0
    setup_seconds: Seconds = field(default=0.0, name="setup")  # of those, for fixtures that later tests share
    cause: Unmasked[str | None] = None
    message: str | None = None
    traceback: str | None = None
    output: str | None = None  # head and tail, kept only for red attempts, and under -rP
    remark: str | None = None  # such as that it passes alone
    log: Unmasked[str | None] = None  # the per-test log, relative to the report's folder; named for the masked id
    files: Unmasked[tuple[str, ...]] = ()  # what the test wrote for keeping, likewise
    properties: tuple[tuple[str, str], ...] = ()  # from pytest's record_property, and a benchmark's extra_info
    tolerance: ToleranceUse | None = None
    timing: Timing | None = None
    worker: Count = 0
    gpus: Unmasked[tuple[str, ...]] = ()
    shared: bool = False  # other tests ran on its GPU meanwhile
    crowded: bool = False  # it ran out of memory or time, or was timed, while sharing; so it does not count
    timed: bool = False  # it recorded a timing that is judged
    peak_memory_mib: Count | None = None
    inherited_peak: bool = False  # its worker's previous test had the same, and may have left it behind; never stored
    peak_ram_mib: Count | None = None
    warnings: Count = 0  # counted only under --max-warnings
    warned: Unmasked[tuple[str, ...]] = ()  # the keys of the warnings that it raised
    phases: Unmasked[dict[str, Seconds] | None] = None  # setup, call and teardown; only under --durations
    used_gpu: bool = False
    xpassed: bool = False  # it passed, though a marker expects it to fail
    hidden_skip: bool = False  # a forked child skipped, and pytest saw a pass
    ran_nothing: bool = False  # a command that ran pytest, which found no test
    unchecked: bool = False  # it ran under a sanitizer, which checked no kernel of it
    leaked: tuple[str, ...] = ()  # the commands of the processes that it left running
    might: Unmasked[tuple[str, ...]] = ()  # for an unfit test, the targets that it may fit
    reused: Reused | None = None  # it did not run now: this is an earlier attempt that still holds
    reusable: bool = False  # it ran only because of --full

    @property
    def started(self) -> float:
        return self.time - self.duration


class RemarkEvent(CellEvent, tag="remark"):
    """A note on a test's latest attempt."""

    test: int
    text: str


class CoveredEvent(CellEvent, tag="covered"):
    """A piece of coverage that no earlier one holds. coverage/pieces.py packs it, and masks its contexts."""

    data: Unmasked[str]  # base64 of zlib of JSON


class LeakedEvent(CellEvent, tag="leaked"):
    """Processes outlived a worker."""

    commands: list[str]


class CellProblemEvent(CellEvent, tag="problem"):
    """Something went wrong beyond a test."""

    status: Literal["failed", "incomplete"]
    reason: str  # one line
    detail: str  # a traceback, or a build's last lines
    by_cluster: bool = False  # added afterwards: the cluster's word on why the job ended


class TimeSpent(Struct):
    """Where a cell's time went, in seconds, and how busy the machine was while its tests ran."""

    image: Seconds = 0.0  # until it was built or found
    waiting: Seconds = 0.0  # for a free GPU, or on a CPU target for other cells to end
    startup: Seconds = 0.0  # the container, the proof of hardware and `setup`
    collection: Seconds = 0.0
    tests: Seconds = 0.0  # to the end of the last container
    workers: Count = 0  # the most at a time
    cores: Count = 0  # that it could use
    cores_busy: Seconds | None = None  # on average; like the next two, null if its tests took under a second
    gpu_busy: Seconds | None = None  # the share of the time in which a kernel ran, whoever's; null on a MIG slice
    compiling: Seconds | None = None  # the share of the time in which a compiler's cache grew
    advice: str | None = None  # the change that would save the most, if any would save much


class FinishedEvent(CellEvent, tag="finished"):
    """Its last container has ended."""

    seconds: Seconds
    pieces: int = 0  # how many `covered` events it had; the journal counts them
    spent: TimeSpent | None = None
