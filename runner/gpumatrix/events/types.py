"""What can become of a test."""

import sys
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from gpumatrix.events.json_files import Count, Seconds, Time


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


RED = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT})
NOT_RUN = frozenset({Outcome.SKIPPED, Outcome.UNFIT, Outcome.MISSING})


class Attempt(msgspec.Struct, gc=False):
    outcome: Outcome  # never flaky or waived: those are judgements over all attempts
    ended: Time = msgspec.field(name="time")
    cell: int = -1
    test: int = -1  # its place in the cell's plan
    duration: Seconds = 0.0
    setup_seconds: Seconds = msgspec.field(default=0.0, name="setup")  # of those, for fixtures that later tests share
    cause: str | None = None
    message: str | None = None
    traceback: str | None = None
    output: str | None = None  # head and tail, kept for red attempts only
    remark: str | None = None  # such as that it passes alone
    log: str | None = None  # the per-test log, relative to the report's folder
    files: tuple[str, ...] = ()  # what the test wrote for keeping, likewise
    properties: tuple[tuple[str, str], ...] = ()  # from pytest's record_property
    worker: Count = 0
    gpus: tuple[str, ...] = ()
    shared: bool = False  # other tests ran on its GPU meanwhile
    crowded: bool = False  # it ran out of memory or time while sharing, which is not held against it
    peak_memory_mib: Count | None = None
    inherited_peak: bool = False  # its worker's previous test had the same, and may have left it behind; not stored
    peak_ram_mib: Count | None = None
    warnings: Count = 0  # counted only under --max-warnings
    used_gpu: bool = False
    hidden_skip: bool = False  # a forked child skipped, and pytest saw a pass
    ran_nothing: bool = False  # a command that ran pytest, which found no test
    unchecked: bool = False  # it ran under a sanitizer, which checked no kernel of it
    leaked: tuple[str, ...] = ()  # the commands of the processes that it left running
    might: tuple[str, ...] = ()  # for an unfit test, the targets that it may fit

    @property
    def started(self) -> float:
        return self.ended - self.duration


class PlannedTest(msgspec.Struct, gc=False):
    entry: str | None
    id: str
    function: str
    case: str
    shard: int


class Scope(msgspec.Struct, omit_defaults=True):
    """What the command line asked for in each cell."""

    within: list[str]  # the names whose tests were all collected
    entries: list[str] = []  # none for all
    deselects: bool = False  # by -k and its like
    failed: bool = False
    one_case: bool = False
    of_shard: tuple[int, int] | None = None  # under --failed, the shard whose failures it ran


class RememberedTest(msgspec.Struct, array_like=True, gc=False):
    """A test for `--failed`."""

    target: str
    group: str
    entry: str | None
    id: str
    function: str
    case: str
    why: Literal["red", "missing", "asked"]  # the last is for all within a name, in a cell that failed as a whole
    files: list[str] = []  # its log, and those that it kept


class SourceFile(msgspec.Struct, omit_defaults=True, gc=False):
    size: int = 0
    digest: str = ""  # empty if it was not read
    stamp: int | None = None  # when it was modified, if it was not read whole
    written: bool = False  # while tests ran


class Checkout(msgspec.Struct):
    id: str | None
    files: dict[str, SourceFile]  # those that the commit does not account for


class _Setting(TypedDict):
    matrix: str
    arguments: list[str]
    python: str
    python_given: bool


class _Row(msgspec.Struct, array_like=True, gc=False):
    entry: Count
    id: str
    case: str
    shard: int
    function: str = ""  # where the id does not show it


class _Gpu(TypedDict):
    uuid: str
    name: str
    capability: str
    memory_mib: Count


class _Listing(TypedDict):
    target: str
    group: str
    row: int
    state: Literal["selected", "unavailable", "deselected"]
    reason: str | None
    required: bool
    named: bool
    allow_empty: bool
    commands: bool


class _Waiver(TypedDict):
    test: str
    reason: str
    until: date | None
    targets: list[str]
    groups: list[str]


class _WarningLimit(TypedDict):
    entry: str | None
    limit: int
    on_import: Count


_ShardNumber = Annotated[int, msgspec.Meta(ge=1, le=100_000)]
_FIELDS: dict[str, dict[str, Any]] = {
    "run": {
        **dict.fromkeys(("id", "host", "source", "request"), str),
        **dict.fromkeys(("commit", "driver", "cuda"), str | None),
        **dict.fromkeys(("filtered", "must_match"), bool),
        "shard": tuple[_ShardNumber, _ShardNumber] | None,
        "repeat": Count,
        "only": list[str],
        "gpus": list[_Gpu],
        "cells": list[_Listing],
        "waivers": list[_Waiver],
        "repro": tuple[str, str],
    },
    "runtime": {"name": str},
    "image": {"reference": str, "digest": str | None},
    "proven": {"gpus": list[str]},
    "plan": {
        **dict.fromkeys(("collection", "digest"), str),
        **dict.fromkeys(("visited", "deselected"), list[str]),
        "entries": list[str | None],
    },
    "cases": {"entries": list[str | None], "gone": list[Count]},
    "packages": {"python": str, "packages": dict[str, str]},
    "gpu_use": {"touched": bool, "builds": dict[str, str | None]},
    "remark": {"test": int, "text": str},
    "leaked": {"commands": list[str]},
    "covered": {"data": str},
    "problem": {"reason": str},
    "advice": {"cause": str, "text": str},
    "finished": {"seconds": Seconds},
    "survey": {"files": dict[str, list[str]]},
    "end": {"interrupted": bool},
}
_IF_PRESENT: dict[str, dict[str, Any]] = {
    "run": {"scope": Scope, "remembered": list[RememberedTest], "checkout": Checkout, "setting": _Setting},
    "image": {"identity": str},
    "plan": {"by_value": list[str], "max_warnings": list[_WarningLimit]},
}
_OF_A_CELL: dict[str, Any] = {"cell": Count}
_OF_A_CELLS_PROBLEM: dict[str, Any] = {"status": Literal["failed", "incomplete"], "detail": str}


def check(event: dict[str, Any]) -> None:
    """Raises KeyError for a field that is absent, and WRONG_SHAPE for one of another type."""
    kind = msgspec.convert(event["event"], str)
    fields = {"time": Time, **_FIELDS.get(kind, {})}
    fields |= {name: shape for name, shape in _IF_PRESENT.get(kind, {}).items() if name in event}
    if "cell" in event:
        fields |= _OF_A_CELL | (_OF_A_CELLS_PROBLEM if kind == "problem" else {})
    for name, shape in fields.items():
        msgspec.convert(event[name], shape)


def planned_tests(plan: dict[str, Any]) -> list[PlannedTest]:
    entries = plan["entries"]
    return [
        PlannedTest(
            entries[row.entry], row.id, sys.intern(row.function or row.id.partition("[")[0]), row.case, row.shard
        )
        for row in msgspec.convert(plan["tests"], list[_Row])
    ]
