"""Every message between the host, the supervisor and the supervisor's children. Each is one line of JSON.

mypy narrows the unions on `message["op"]`. JSON delivers each tuple as a list.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, Union

if TYPE_CHECKING:
    from typing_extensions import NotRequired, TypedDict
else:

    class TypedDict(dict):  # the real one compiles every annotation, which would slow the start of three processes
        def __init_subclass__(cls, total=True): ...


# A worker's queue is a pipe of these records: a test's place in the catalog, or one of the words below.
RECORD = struct.Struct("<i")
PAUSE = -1  # nothing for now
FINISH = -2
RECLAIMED = -3  # what was queued has been taken back

# The variables that set one worker apart from the others.
WORKER_ID, ARTIFACTS_VARIABLE = "PYTEST_XDIST_WORKER", "GPUMATRIX_ARTIFACTS"
WORKER_VARIABLES = (WORKER_ID, "MASTER_PORT", "GPUMATRIX_PORT", ARTIFACTS_VARIABLE)
# Those that may differ between the rounds of a watch, and that no library reads on import.
ROUND_VARIABLES = ("PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID")

CHECKPOINT_SECONDS = 1.0  # of imports, after which a fork server is kept as it is
QUIT = "the debugger was quit"  # a test's failure

# Parts of messages

TryOutcome = Literal["passed", "failed", "skipped", "xfailed", "crashed", "timeout", "missing", "unfit"]
Stage = Literal["proof", "setup", "turn", "sanitizer"]
Role = Literal["forkserver", "collector", "worker", "controller"]
TerminalSize = Sequence[int]  # columns and lines
RaisedWarning = tuple[str, str, str]  # its category, its message, and the file and line
Hit = Union[int, Sequence[int]]  # a line's number or, where branches are measured, the two numbers of a jump


class DeathEvidence(TypedDict, total=False):  # what a dead process left to explain itself
    traceback: str
    output: str
    host_oom: bool  # whether it died for want of RAM


class ToleranceUse(TypedDict):  # events/types.py explains this and the next
    share: float
    error: float
    place: str


class Timing(TypedDict):
    median: float
    spread: float
    rounds: int


class TryDetails(DeathEvidence, total=False):  # what does not apply is left out; any failure has a traceback
    duration: float
    message: str
    errors: list[str]  # the chain of exceptions, outermost first
    remark: str
    cause: str  # only where the text could not show it
    fault: str  # the driver's name for what spoiled the CUDA context
    code: int | None  # how its process exited, if it crashed
    earlier: list[TryResult]  # a rerun plugin's failed tries
    retire: bool  # its worker takes no further test
    will_retry: bool  # its worker waits for `retry`
    by_marker: bool  # a marker skipped it
    xpassed: bool  # it passed, though a marker expects it to fail
    hidden_skip: bool  # it skipped in a child process
    ran_nothing: bool  # it is a command whose pytest ran no test
    unchecked: bool  # the sanitizer checked no kernel
    debugged: bool  # it waited for the user, as in a debugger
    used_gpu: bool
    leaked: list[str]  # the command lines of the processes that it left
    properties: list[tuple[str, str]]
    tolerance: ToleranceUse
    timing: Timing
    files: dict[str, str]  # its artifacts in base64, by name
    warnings: int  # only under `--max-warnings`
    raised: list[RaisedWarning]
    phases: dict[str, float]  # the seconds of setup, call and teardown; only under `--durations`
    recorded: str  # pytest's reports, packed for a controller
    setup: float  # the seconds that went to shared fixtures
    renewal: float  # the seconds that a new worker would need to collect, and to set up this one's session fixtures
    logs: int  # how many of its worker's traces it depends on
    ended: float  # by the container's monotonic clock
    peak_ram_mib: int
    pool_mib: int  # the peak of torch's and CuPy's allocators
    left_mib: int  # what they hold after a release
    artifacts: str  # for the supervisor: the folder to make `files` of
    imported: list[str]  # for the supervisor: the paths of the GPU libraries


class TryResult(TryDetails):  # how one try of a test went
    outcome: TryOutcome


class FileResult(TryResult):  # a file that failed or was skipped as it was collected
    id: str


class CaseDetails(TypedDict, total=False):  # only what is out of the ordinary, since there may be 100,000 tests
    function: str  # where the id does not show it
    family: str  # the id without the parts that may go to other values in another process
    ambiguous: bool  # another case of its function looks just the same
    chain: str  # alike for files whose markers ask for one order
    together: str  # its xdist_group
    needs: dict[str, object]  # the arguments of `needs_gpu`; like the next two, not checked yet
    num_gpus: object
    timeout: object
    func_only: bool
    no_reuse: str  # why its pass is never reused
    measures: list[str]  # the fixtures by which it may record a timing


class CoveragePiece(TypedDict):  # what was covered since the last piece
    files: dict[str, tuple[str, str]]  # digest and coverage plugin, by name
    hits: dict[str, dict[str, list[Hit]]]  # by context and name


class CoverageOptions(TypedDict):  # what pytest-cov was asked for
    workdir: str
    python: tuple[int, int]
    branch: bool
    fail_under: float
    reports: list[str]
    places: dict[str, str]  # by kind of report, and "data"
    append: bool
    not_on_fail: bool
    options: dict[str, object]  # coverage's own


class InstalledPackages(TypedDict):
    python: str
    packages: dict[str, str]  # versions by name


class WarningBudget(TypedDict):  # `--max-warnings`
    limit: int
    on_import: int


class DisplayOptions(TypedDict):  # events/types.py explains them, in Display
    verbosity: int
    report_chars: str
    fold_skipped: bool
    summary: bool
    warnings: bool
    traceback: str
    full_trace: bool
    show_capture: str
    durations: int | None
    durations_min: float | None
    colour: str


class TranscriptEntry(TypedDict):  # a test's last try, for a controller
    id: str
    is_red: bool
    message: str
    recorded: str | None


class TracingOptions(TypedDict):
    top: str  # the folder that holds the whole project, from the matrix's
    stamp: list[str]  # the paths to give `surroundings` for


class Trace(TypedDict):  # reuse/records.py explains it
    ran: dict[str, list[int]]
    read: dict[str, list[int]]
    loaded: list[str]
    opened: list[str]
    listed: list[str]
    modules: dict[str, str]
    plugins: list[str]
    asked: list[str]
    sought: list[str]
    names: list[str]
    caches: list[str]
    stamps: dict[str, str]
    blind: bool
    unseen: list[str]
    never: list[str]


class ExitReport(DeathEvidence, total=False):  # empty unless a process died outside any test
    trouble: str
    status: Literal["failed", "incomplete"]  # "failed" if absent


# From the host to the supervisor


class StayMessage(TypedDict):  # under --watch, before each round's `hello`
    op: Literal["stay"]
    edited: list[str]  # the Python files that were saved since the watch began


class RestMessage(TypedDict):  # the round is over; answered by `resting`, or else the agent ends
    op: Literal["rest"]


class RestingMessage(TypedDict):  # it holds nothing of a GPU, and says no more until the next round
    op: Literal["resting"]
    setup: str  # the commands that it has run, and will not run again


class HelloMessage(TypedDict):  # the first; answered by `proven` and `ready`, in either order, or by `unusable`
    op: Literal["hello"]
    gpus: list[str]  # UUIDs
    one_process: bool  # a GPU admits one process at a time
    env: dict[str, str]
    workdir: str
    setup: Sequence[str]
    setup_timeout: float
    sanitizer: str | None
    sanitizer_args: Sequence[str]


class SessionOptions(TypedDict):  # what both kinds of session are opened with
    workdir: str
    env: dict[str, str]
    default_env: dict[str, str]  # gives way to any other value
    has_gpu: bool
    collect_timeout: float
    shutdown_timeout: float
    spread: bool  # several processes share its tests
    side_by_side: bool  # and they run at the same time
    first_worker_id: int  # the N of xdist's gwN
    terminal: TerminalSize | None  # the user's, if a debugger may have it
    lockstep: bool  # no test runs until the host has been sent its `start`
    sanitizer: str | None
    sanitizer_args: Sequence[str]


class OpenCommandsMessage(SessionOptions):  # answered by `opened`
    op: Literal["open_commands"]
    commands: Sequence[str]
    live: bool  # their output is shown as it comes


class OpenPytestMessage(SessionOptions):  # answered by `collected` or `broken`
    op: Literal["open_pytest"]
    entry: int
    seed: int
    run_id: str
    tests: Sequence[str]
    args: list[str]
    keyword: str
    markexpr: str
    only: list[str] | None  # narrows `tests`
    unsafe_files: list[str]  # importing them ends the process
    expected_workers: int
    preload_at_once: bool
    sole_worker: bool
    serial: bool  # its workers stand for one process, and may share what its imports made
    retries_in_place: bool
    tolerances: bool
    debugging: bool  # under --pdb or --trace
    tracing: TracingOptions | None  # under --reuse


class CatalogMessage(TypedDict):  # the planned tests; from now on a test is its place in these lists
    op: Literal["catalog"]
    tests: list[tuple[str, str, str]]  # function, case, id
    timeouts: list[float | None]
    same_gpus: bool  # as many as the plan was made on


class SpawnMessage(TypedDict):  # answered by `working`, and at last by `exited`
    op: Literal["spawn"]
    worker: int


class SparesMessage(TypedDict):  # keep so many workers ready
    op: Literal["spares"]
    count: int


class LeaseMessage(TypedDict):  # add to a worker's queue
    op: Literal["lease"]
    worker: int
    records: list[int]


class ReclaimMessage(TypedDict):  # empty a worker's queue; answered by `returned`
    op: Literal["reclaim"]
    worker: int


class RetryAnswerMessage(TypedDict):  # the answer to `ask_retry`
    op: Literal["retry_answer"]
    worker: int
    granted: bool


class RetryMessage(TypedDict):  # start the try that was granted
    op: Literal["retry"]
    worker: int
    free_gpu: bool  # first end the processes that earlier tests left on the GPU


class ExpireMessage(TypedDict):  # end a worker, and give its test a timeout
    op: Literal["expire"]
    worker: int
    reason: str


class BreakInMessage(TypedDict):  # Ctrl-C, for a worker's running test
    op: Literal["break_in"]
    worker: int


class KeysMessage(TypedDict):  # what was typed at a prompt, if anything
    op: Literal["keys"]
    prompt: int
    keys: str
    size: TerminalSize


class CloseMessage(TypedDict):  # answered by `closed`
    op: Literal["close"]
    transcript: list[TranscriptEntry]


ToWorker = Union[LeaseMessage, ReclaimMessage, RetryAnswerMessage, RetryMessage, ExpireMessage, BreakInMessage]
ToSession = Union[CatalogMessage, SpawnMessage, SparesMessage, CloseMessage, ToWorker]
FromHost = Union[StayMessage, RestMessage, HelloMessage, OpenCommandsMessage, OpenPytestMessage, KeysMessage, ToSession]

# From the supervisor to the host: of the container and its session


class ProgressMessage(TypedDict):  # a session may open; the GPUs work; commands may run
    op: Literal["ready", "proven", "opened"]


class HeartbeatMessage(TypedDict):  # twice a second
    op: Literal["heartbeat"]
    cpu_seconds: float  # of all the container's processes so far
    compiled: bool  # a compiler's cache has grown since the last


class UnusableMessage(TypedDict):  # no test can run in this container
    op: Literal["unusable"]
    stage: Stage
    reason: str
    detail: str


class NoticeMessage(TypedDict):  # a line for the user
    op: Literal["notice"]
    text: str


class GpuUseMessage(TypedDict):  # a process has touched the GPU, or loaded a GPU library
    op: Literal["gpu_use"]
    touched: bool
    builds: dict[str, str | None]  # by name, why it cannot use the GPU
    cuda: dict[str, str]  # by name, its CUDA version


class CollectedMessage(TypedDict):
    op: Literal["collected"]
    tests: list[tuple[str, str, CaseDetails, int]]  # id, case, details, and a number for its main fixture
    files: list[FileResult]
    deselected: list[str]
    visited: list[str]
    patterns: list[str]  # pytest's `python_files`
    unsafe: str | None  # why workers cannot be forked from the collector
    cleans_up: bool  # the suite's own code runs as a session ends
    has_context: bool  # of CUDA, in the collector
    records: bool  # results will have `recorded`
    spares: int
    installed: InstalledPackages
    imported: list[str]  # for the supervisor: the paths of the GPU libraries
    notices: list[str]
    junit: str | None  # where pytest was told to write its own report
    surroundings: NotRequired[dict[str, str]]  # with `tracing`: digests by path, and under "" that of the packages
    coverage: NotRequired[CoverageOptions]
    covered: NotRequired[CoveragePiece | None]
    warnings: NotRequired[WarningBudget]
    display: NotRequired[DisplayOptions]
    raised: NotRequired[list[RaisedWarning]]  # as pytest started and collected


class BrokenMessage(TypedDict):  # pytest cannot start, or its controller died
    op: Literal["broken"]
    reason: str
    detail: str


class LostMessage(TypedDict):  # the collector died after it had collected
    op: Literal["lost"]
    reason: str


class CoveredMessage(TypedDict):  # comes before the result of the test that covered it
    op: Literal["covered"]
    piece: CoveragePiece


class TracedMessage(TypedDict):  # with `tracing`, before `closed`
    op: Literal["traced"]
    shared: Trace  # of all that came before the tests
    workers: dict[str, list[Trace]]  # by number, for those whose logs are whole: what each file added, in turn


class ClosedMessage(ExitReport):
    op: Literal["closed"]


# From the supervisor to the host: for the user's terminal


class OutputMessage(TypedDict):  # whole lines, under `-s` or live logging
    op: Literal["output"]
    subject: str  # the test or file that wrote them
    text: str


class PromptMessage(TypedDict):  # a debugger has stopped, and takes `keys` until `prompt_closed`
    op: Literal["prompt"]
    prompt: int
    worker: int  # 0 for a process that runs no test
    subject: str


class ScreenMessage(TypedDict):  # what it wrote
    op: Literal["screen"]
    prompt: int
    text: str


class PromptClosedMessage(TypedDict):
    op: Literal["prompt_closed"]
    prompt: int
    quit: bool


# From the supervisor to the host: of one worker


class WorkingMessage(TypedDict):  # it is ready for tests
    op: Literal["working"]
    worker: int
    pid: int


class WantTestsMessage(TypedDict):  # its queue is empty; answered by `lease`
    op: Literal["want_tests"]
    worker: int
    idle: bool  # or else it is in a test's teardown, and must be answered at once
    pooled: bool  # it has an allocator that gives an account of its GPU memory


class StartMessage(TypedDict):
    op: Literal["start"]
    worker: int
    test: int


class FixturesReadyMessage(TypedDict):  # the running test has set up shared fixtures
    op: Literal["fixtures_ready"]
    worker: int
    seconds: float


class AskRetryMessage(TryResult):  # a test is about to fail or skip, and its fixtures are still there
    op: Literal["ask_retry"]
    worker: int
    leftovers: bool  # earlier tests have left processes on the GPU


class ResultMessage(TryResult):
    op: Literal["result"]
    worker: int
    test: int


class ReturnedMessage(TypedDict):  # the tests that it had not read from its queue
    op: Literal["returned"]
    worker: int
    tests: list[int]


class ExitedMessage(ExitReport):
    op: Literal["exited"]
    worker: int
    leaked: NotRequired[list[str]]


AboutContainer = Union[ProgressMessage, HeartbeatMessage, UnusableMessage, NoticeMessage, GpuUseMessage]
AboutSession = Union[CollectedMessage, BrokenMessage, LostMessage, CoveredMessage, TracedMessage, ClosedMessage]
FromWorker = Union[WorkingMessage, WantTestsMessage, StartMessage, FixturesReadyMessage, AskRetryMessage, ResultMessage]
AboutWorker = Union[FromWorker, ReturnedMessage, ExitedMessage]
ForUser = Union[OutputMessage, PromptMessage, ScreenMessage, PromptClosedMessage]
ToHost = Union[AboutContainer, AboutSession, AboutWorker, ForUser]

# From the supervisor to a child


class CommandsSpec(OpenCommandsMessage):  # the message that opened the session, as it is saved for the children
    root: str  # the project's folder
    scratch: str  # holds the channels


class PytestSpec(OpenPytestMessage):  # likewise
    root: str
    scratch: str
    controlled: bool  # it has a controller
    in_watch: bool
    kept: bool  # its fork servers may be those of an earlier round


Spec = Union[CommandsSpec, PytestSpec]
# A module, its environment if that has changed, its library's file, and whether the warning filters that it adds last.
ImportStep = tuple[str, Union[dict[str, str], None], str, bool]


class PreloadMessage(TypedDict):  # to a fork server; answered by `preloaded`
    op: Literal["preload"]
    imports: list[ImportStep]


class ForkMessage(TypedDict):  # to a fork server
    op: Literal["fork"]
    role: Role
    folder: str  # the new child's channel
    env: dict[str, str]


class ForkWorkerMessage(TypedDict):  # to a collector
    op: Literal["fork_worker"]
    worker: int
    folder: str
    env: dict[str, str]


class WorkMessage(TypedDict):  # to a collector or a spare: become this worker
    op: Literal["work"]
    worker: int


class ConfigureNodeMessage(TypedDict):  # to a controller: write this worker's `workerinput`
    op: Literal["configure_node"]
    folder: str
    name: str


class ProceedMessage(TypedDict):  # to a worker in lockstep: run the test; to a collector or controller: end the session
    op: Literal["go", "end"]


ToPytest = Union[ForkWorkerMessage, WorkMessage, ConfigureNodeMessage, ProceedMessage, RetryAnswerMessage, RetryMessage]
ToChild = Union[PreloadMessage, ForkMessage, ToPytest]

# From a child to the supervisor, beside those that it passes on to the host


class PidMessage(TypedDict):  # the first of a child's reaper, and the first of the child
    op: Literal["reaper", "born"]
    pid: int


class ExitMessage(TypedDict):  # the last, from its reaper
    op: Literal["exit"]
    code: int | None
    leaked: list[str]


class SetupCommandMessage(TypedDict):  # `setup` is at this command
    op: Literal["setup_command"]
    text: str


class StepDoneMessage(TypedDict):  # a `Stage` is over
    op: Literal["step_done"]
    failure: str | None
    environment: dict[str, str]


class CannotStartMessage(TypedDict):  # from a fork server
    op: Literal["cannot_start"]
    reason: str


class PreloadedMessage(TypedDict):
    op: Literal["preloaded"]
    safe: int  # how many of the imports left it fit to fork
    spoiled: bool


class ImportingMessage(TypedDict):  # the collector is importing a heavy library
    op: Literal["importing"]
    step: ImportStep


class StaleMessage(TypedDict):  # the collector's fork server imported what the suite would no longer get
    op: Literal["stale"]
    reason: str


class CollectingMessage(TypedDict):
    op: Literal["collecting"]
    file: str | None  # None after the last


class FailingMessage(TypedDict):  # sent before the test's teardown, which may hang or crash
    op: Literal["failing"]
    message: str
    errors: list[str]
    traceback: str


class SessionFailedMessage(TypedDict):  # a hook or a plugin has failed the session
    op: Literal["session_failed"]
    status: int


class StateMessage(
    TypedDict
):  # it is the controller; it cannot be forked; a plugin reruns its test; its tests are over
    op: Literal["controlling", "unforkable", "rerun", "finishing"]


class LiveMessage(TypedDict):  # show its live log from now on
    op: Literal["live"]
    prints: bool  # and all its other output


class ForgetOutputMessage(TypedDict):  # from one that is live: show the rest of its output, and empty the files
    op: Literal["forget_output"]
    subject: str  # of what follows


class StoppedMessage(TypedDict):  # a debugger wants a terminal, in this process or a fork of it; answered by a link
    op: Literal["stopped"]
    pid: int
    worker: int
    subject: str


class ResumedMessage(TypedDict):
    op: Literal["resumed"]
    pid: int
    quit: bool


ToConsole = Union[LiveMessage, ForgetOutputMessage, StoppedMessage, ResumedMessage]
FromStep = Union[SetupCommandMessage, StepDoneMessage]
FromForkServer = Union[CannotStartMessage, PreloadedMessage]
FromCollector = Union[StaleMessage, ImportingMessage, CollectingMessage, CollectedMessage]
FromPytest = Union[FromCollector, FromWorker, CoveredMessage, FailingMessage, SessionFailedMessage, StateMessage]
FromChild = Union[PidMessage, ExitMessage, FromStep, FromForkServer, FromPytest, ToConsole]

# Framing

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode  # bound now, since tests patch json
M = TypeVar("M")


def encode(message: Mapping[str, object]) -> bytes:
    return _encode(message).encode() + b"\n"


class MessageReader(Generic[M]):
    """Cuts a stream into messages. Whatever is not one, such as the half line of a killed process, is dropped."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []

    def feed(self, data: bytes) -> list[M]:
        self._partial.append(data)
        if b"\n" not in data:
            return []
        *lines, rest = b"".join(self._partial).split(b"\n")
        self._partial = [rest]
        messages: list[Any] = []
        for line in lines:
            try:
                message = json.loads(line)
            except ValueError:
                continue
            if isinstance(message, dict) and "op" in message:
                messages.append(message)
        return messages
