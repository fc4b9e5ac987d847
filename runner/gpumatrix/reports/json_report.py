"""Writes report.json, with one record on each line.

docs/report.schema.json is derived from ReportHead and ReportLists, with each field's comment as its description.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import msgspec
from msgspec import Struct

from gpumatrix.errors import ExitCode
from gpumatrix.events.json_files import VERSION, StoredSession
from gpumatrix.events.types import Attempt, Metric, Outcome, Reused, SessionKey, TimeSpent
from gpumatrix.reports.failures import has_notable_attempts
from gpumatrix.verdict import model

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_BATCH = 100  # records that are encoded at a time
_NEXT_RECORD = ",\n  "
_encoder = msgspec.json.Encoder()


class CellRecord(Struct, omit_defaults=True):
    target: str
    group: str
    status: model.CellStatus
    reason: str | None
    counts: Mapping[Outcome, int]
    seconds: float  # wall time, summed over shards
    gpus: tuple[model.GpuInfo, ...]
    driver: str | None  # its GPUs' driver versions, joined by commas
    cuda: str | None  # the newest CUDA that those drivers support
    runtime: str | None
    image: str | None
    image_digest: str | None
    detail: str | None  # what backs the reason: a traceback, or a build's last lines
    python: str | None
    packages: Mapping[str, str]
    reused: Mapping[Outcome, int] = {}  # of `counts`, the results that --reuse took from earlier runs
    reusable: int = 0  # under --full, the tests that --reuse would have left out
    stated_cuda: str | None = None  # the major.minor of image.cuda
    loaded_cuda: str | None = None  # what its tests loaded: major.minor, or major if no more is known; joined by commas
    cuda_libraries: Mapping[str, str] = {}  # that version for each of torch, JAX, CuPy, libcudart and libnvrtc
    time_spent: TimeSpent | None = None  # of the shard that took longest


class TryRecord(Struct, gc=False):
    outcome: Outcome
    started: float  # seconds since the epoch
    duration: float
    cause: str | None  # such as cuda-oom or network; null for an ordinary failure
    message: str | None
    traceback: str | None
    output: str | None  # head and tail
    log: str | None  # relative to the report's folder
    gpus: tuple[str, ...]
    peak_memory_mib: int | None
    crowded: bool  # it failed, or was timed, while it shared the GPU; so it does not count
    remark: str | None  # such as that the test passes alone
    files: tuple[str, ...]  # what the test kept; relative like log


class EarlierRecord(Struct, gc=False):
    outcome: Outcome
    duration: float  # without setup_seconds
    peak_memory_mib: int | None
    gpu: str  # the model
    other_target: str | None  # where it ran, if never on this target


class ChangeRecord(Struct, gc=False):
    kinds: tuple[model.ChangeKind, ...]
    before: EarlierRecord | None  # its latest earlier result; null for a new test


class ResultRecord(Struct, omit_defaults=True, gc=False):
    target: str
    group: str
    entry: str | None  # the name of its entry in the group's tests; part of its identity
    test: str  # pytest's node id, or a command's text
    outcome: Outcome
    cause: str | None  # such as cuda-oom or network; null for an ordinary failure
    message: str | None
    duration: float
    attempts: int  # 0 if it never started
    gpus: tuple[str, ...]  # UUIDs
    peak_memory_mib: int | None
    repro: str
    setup_seconds: float | None = None  # of its duration, what went into fixtures that tests share
    waiver: str | None = None  # the waiver's reason
    advice_command: str | None = None  # what its cause's advice says to run
    past: model.Past | None = None  # present with a baseline
    change: ChangeRecord | None = None
    tries: list[TryRecord] | None = None  # present if one was red or has a log, files or a remark, or there are several
    reused: Reused | None = None  # present if it did not run now: the commit and time at which it did
    bisect: str | None = None  # for a new failure that has passed before, the command that finds its commit


class FindingRecord(Struct, gc=False):
    kind: model.FindingKind
    test: str | None  # a node id, a file or a waiver's pattern; null for a whole cell
    detail: str
    target: str | None
    group: str | None
    blocking: bool  # it makes a strict run incomplete


class CarriedRecord(Struct, gc=False):
    """The latest result of a test that this report does not cover, kept for the next comparison."""

    target: str
    group: str
    entry: str | None
    test: str
    outcome: Outcome
    duration: float
    peak_memory_mib: int | None
    gpu: str
    since: float  # when its run started
    past: model.Past


class BaselineRecord(Struct):
    commit: str | None
    started: float
    counts: Mapping[model.ChangeKind, int]
    underneath: Sequence[model.EnvironmentChange]


class ReportHead(Struct, kw_only=True, omit_defaults=True):
    """Fields may be added within a version. None is renamed or removed."""

    # output/ knows our own reports by the first fields, in this order.
    version: int
    status: model.RunStatus
    exit_code: ExitCode
    interrupted: bool
    problems: tuple[str, ...]  # why the run is not green, beyond its cells
    commit: str | None
    repeat: int  # how many times each test was to run
    targets: tuple[str, ...]
    groups: tuple[str, ...]
    advice: Mapping[str, str]  # by cause, for those that occur
    coverage: model.Coverage | None = None  # only where a cell ran with --cov
    baseline: BaselineRecord | None


class ReportLists(Struct, omit_defaults=True):
    # Readers go line by line, and rely on this order: the runs come first, and the cells before the results.
    runs: Iterable[model.RunInfo]
    cells: Iterable[CellRecord]
    results: Iterable[ResultRecord]
    audit: Iterable[FindingRecord]
    waivers: Iterable[model.WaiverUse]
    history: Iterable[StoredSession]  # what `--history` plans by
    warnings: Iterable[model.WarningKind] | None = None  # present if there were any
    metrics: Iterable[Metric] | None = None  # likewise; the distances to the tolerances are among them
    carried_metrics: Iterable[Metric] | None = None  # the baseline's that were not measured now
    no_longer_run: Iterable[model.AbsentTest] | None = None
    carried_cells: Iterable[model.CellEnvironment] | None = None  # what a cell that did not run here last ran on
    carried_results: Iterable[CarriedRecord] | None = None


def json_pieces(verdict: model.Verdict) -> Iterator[str]:
    head = msgspec.to_builtins(_head(verdict))
    yield "{" + ",\n ".join(f'"{key}": {_lines([value])}' for key, value in head.items())
    for key, records in msgspec.structs.asdict(_lists(verdict)).items():
        if records is not None:
            yield f',\n "{key}": ['
            separator, remaining = "\n  ", iter(records)
            while batch := list(islice(remaining, _BATCH)):
                yield separator
                yield _lines(batch)
                separator = _NEXT_RECORD
            yield "]"
    yield "}\n"


def _lines(values: Sequence[object]) -> str:
    try:
        return _NEXT_RECORD.encode().join(map(_encoder.encode, values)).decode()
    except UnicodeEncodeError:
        text = _NEXT_RECORD.join(json.dumps(value, ensure_ascii=False) for value in msgspec.to_builtins(values))
        # Strict parsers refuse a lone surrogate even as a JSON escape, so it becomes six ordinary characters.
        return _SURROGATE.sub(lambda found: f"\\\\u{ord(found[0]):x}", text)


def _head(verdict: model.Verdict) -> ReportHead:
    baseline = None
    if comparison := verdict.comparison:
        then = comparison.baseline
        baseline = BaselineRecord(then.commit, then.started, comparison.counts, comparison.environment_changes)
    return msgspec.convert(vars(verdict) | {"version": VERSION, "baseline": baseline}, ReportHead)


def _lists(verdict: model.Verdict) -> ReportLists:
    """The long ones are lazy, so that only one batch of records is in memory."""
    cells = [replace(cell, seconds=round(cell.seconds, 3)) for cell in verdict.cells]
    lists = ReportLists(
        verdict.runs,
        msgspec.convert(cells, list[CellRecord], from_attributes=True),
        map(_result, verdict.results),
        (msgspec.convert(finding, FindingRecord, from_attributes=True) for finding in verdict.audit),
        verdict.waivers,
        verdict.history,
        verdict.warnings or None,
        verdict.metrics or None,
        verdict.carried_metrics or None,
    )
    if comparison := verdict.comparison:
        lists.no_longer_run, lists.carried_cells = comparison.absences, comparison.carried_cells
        lists.carried_results = (
            _carried(key, *each) for key, tests in comparison.carried_tests.items() for each in tests.items()
        )
    return lists


def _result(result: model.Result) -> ResultRecord:
    return ResultRecord(
        result.target,
        result.group,
        result.entry,
        result.test,
        result.outcome,
        result.cause,
        result.message,
        int(result.duration * 1e6 + 0.5) / 1e6,  # `round` takes several times as long
        len(result.attempts),
        result.gpus,
        result.peak_memory_mib,
        result.repro,
        result.setup_seconds or None,
        result.waiver,
        result.advice_command,
        result.past,
        result.change and _change(result.change),
        [_try(attempt) for attempt in result.attempts] if has_notable_attempts(result) else None,
        result.reused,
        result.bisect,
    )


def _try(attempt: Attempt) -> TryRecord:
    record = msgspec.convert(attempt, TryRecord, from_attributes=True)
    record.started, record.duration = round(attempt.started, 3), round(attempt.duration, 6)
    return record


def _change(change: model.Change) -> ChangeRecord:
    if (last := change.before) is None:
        return ChangeRecord(change.kinds, None)
    before = EarlierRecord(last.outcome, round(last.seconds, 6), last.peak_memory_mib, last.gpu, change.elsewhere)
    return ChangeRecord(change.kinds, before)


def _carried(key: SessionKey, test: str, last: model.EarlierResult) -> CarriedRecord:
    seconds, since = round(last.seconds, 6), last.carried_since or 0.0
    return CarriedRecord(*key, test, last.outcome, seconds, last.peak_memory_mib, last.gpu, since, last.past)
