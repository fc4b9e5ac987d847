"""What each test took and needed before: how a run adds to that, and how it is stored."""

from __future__ import annotations

import functools
import json
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpumatrix.events import json_files
from gpumatrix.events.json_files import GREATEST_AMOUNT, Records, StoredSession, is_as_written, read_report
from gpumatrix.events.types import Outcome, SessionKey

KEPT_DAYS = 90
_ALONE_DAYS = 30  # then it is given another chance to share
_USUAL_MIB = 2048
_FORMS = 'Give a report.json of an earlier run, or a pytest-split file such as {"tests/test_a.py::test_x": 1.5}.'


class Cost(msgspec.Struct, frozen=True, gc=False):
    """Stored as a list in this order, so a new field goes last."""

    seconds: float
    day: int = 0  # when it last ran, counted from 1970
    ram_mib: int = 0  # 0 if its memory was never measured
    gpu_mib: int = 0
    card_mib: int = 0  # the card's size, where it took so much that it may take a fixed share
    setup: float = 0.0  # of its seconds, those for fixtures that later tests share
    failure: int = 0  # not 0 if it failed in the last run
    alone_until: int = 0  # the day until which it is not to share a GPU


_COST_FIELDS = len(Cost.__struct_fields__)


@dataclass
class SessionHistory:
    """One pytest session's past, on one target."""

    tests: dict[str, Cost] = field(default_factory=dict)
    overlap: float = 1.0  # how many of its tests ran at a time on each GPU
    startup: float = 0.0  # the seconds of a shard in which no test ran


@dataclass
class History:
    sessions: dict[SessionKey, SessionHistory] = field(default_factory=dict)
    durations: dict[str, float] = field(default_factory=dict)  # of no target in particular

    def record(self, key: SessionKey) -> SessionHistory:
        return self.sessions.get(key) or SessionHistory()

    def seconds(self, key: SessionKey) -> Mapping[str, float]:
        """A test's time on this target, or else its longest anywhere."""
        own = {test: cost.seconds for test, cost in self.record(key).tests.items()}
        return own if self.sessions.keys() == {key} and not self.durations else ChainMap(own, self._anywhere)

    @functools.cached_property
    def _anywhere(self) -> dict[str, float]:
        longest = dict(self.durations)
        for record in self.sessions.values():
            for test, cost in record.tests.items():
                longest[test] = max(cost.seconds, longest.get(test, 0.0))
        return longest


# What a run adds, and what is forgotten


def learn(before: Cost | None, seen: Cost, crowded_by: str | None) -> Cost:
    """`seen` is one run's measure. `crowded_by` is what the test ran out of while sharing: a cause, or "time"."""
    if before is not None and seen.failure:  # it may have stopped short
        most = {name: max(getattr(before, name), getattr(seen, name)) for name in ("seconds", "ram_mib", "gpu_mib")}
        seen = replace(seen, **most, card_mib=seen.card_mib or before.card_mib)
    if crowded_by and not seen.failure and not _outgrew(before, seen, crowded_by):
        return replace(seen, alone_until=seen.day + _ALONE_DAYS)
    if before is not None and before.alone_until > seen.day:
        return replace(seen, alone_until=before.alone_until)
    return seen


def _outgrew(before: Cost | None, seen: Cost, crowded_by: str) -> bool:
    """Whether its new peak explains the trouble, so that packing by that peak will avoid it."""
    gpu, ram = (before.gpu_mib, before.ram_mib) if before is not None and before.ram_mib else (_USUAL_MIB, _USUAL_MIB)
    return {"cuda-oom": seen.gpu_mib > 1.25 * gpu, "host-oom": seen.ram_mib > 1.25 * ram}.get(crowded_by, False)


def without_old(history: History, today: int) -> History:
    """A copy, which the caller may add to."""
    sessions = {}
    for key, record in history.sessions.items():
        if tests := {test: cost for test, cost in record.tests.items() if today - cost.day <= KEPT_DAYS}:
            sessions[key] = SessionHistory(tests, record.overlap, record.startup)
    return History(sessions)


# Reading and writing


class _TimedResult(msgspec.Struct):
    """What a report that has no history knows of a test."""

    target: str
    group: str
    test: str
    outcome: Outcome
    duration: json_files.Amount = 0.0
    entry: str | None = None


def load_history(path: Path) -> History:
    """From a report.json, a history.json, or pytest-split's durations."""
    with json_files.reading(path, "--history", "does not hold durations", _FORMS) as file:
        # A report's results would take several times its size in memory, and are needed only where it has no history.
        if is_as_written(file) and (history := read_report(file, {"history": StoredSession}, _gather)).sessions:
            return history
        content = json.loads(file.read_bytes())
        if isinstance(content, dict) and any(isinstance(content.get(key), list) for key in ("history", "results")):
            lists = {"history": StoredSession} if content.get("history") else {"results": _TimedResult}
            return _gather(json_files.records_of(content, lists))
        # Old pytest-split wrote a list of pairs.
        return History(durations={str(test): _seconds(value, test) for test, value in dict(content).items()})


def stored(history: History) -> list[StoredSession]:
    return [
        StoredSession(*key, past.overlap, past.startup, {test: _trimmed(cost) for test, cost in past.tests.items()})
        for key, past in history.sessions.items()
    ]


def history_json(sessions: Sequence[StoredSession]) -> str:
    content = {"version": json_files.VERSION, "history": sessions}
    return json.dumps(content, separators=(",", ":"), default=msgspec.structs.asdict)


def _trimmed(cost: Cost) -> tuple[float, ...]:
    if cost.gpu_mib and not (cost.card_mib or cost.setup or cost.failure or cost.alone_until):  # the usual case
        return cost.seconds, cost.day, cost.ram_mib, cost.gpu_mib
    row = msgspec.structs.astuple(cost)
    while len(row) > 1 and not row[-1]:
        row = row[:-1]
    return row


def _gather(records: Records) -> History:
    history = History()
    for _, record in records:
        if isinstance(record, StoredSession):
            tests = {test: _cost(row, test) for test, row in record.tests.items()}
            key = record.target, record.group, record.entry
            history.sessions[key] = SessionHistory(tests, max(record.overlap, 1), record.startup)
        elif isinstance(record, _TimedResult) and record.outcome not in (Outcome.UNFIT, Outcome.MISSING):
            known = history.sessions.setdefault((record.target, record.group, record.entry), SessionHistory())
            known.tests[record.test] = Cost(record.duration)
    return history


def _cost(row: Sequence[Any], test: str) -> Cost:
    known = row[:_COST_FIELDS]
    if min(known) < 0 or not sum(known) < GREATEST_AMOUNT:
        raise ValueError(f"{test!r} has {row!r}, which is not a list of amounts")
    return Cost(*known)


def _seconds(value: object, test: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < GREATEST_AMOUNT:
        raise ValueError(f"{test!r} has {value!r}, which is not a number of seconds")
    return float(value)
