"""History as it is stored: in report.json, in the local history file, or as pytest-split's durations."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gpumatrix.events.outcome import Outcome
from gpumatrix.events.report_file import Records, is_as_written, read_report, reading, records_of
from gpumatrix.history.model import Cost, History, Record

_FORMS = 'Give a report.json of an earlier run, or a pytest-split file such as {"tests/test_a.py::test_x": 1.5}.'
_FIELDS = len(Cost.__struct_fields__)
_GREATEST_AMOUNT = 10**9  # sums of greater ones could overflow
_Amount = Annotated[float, msgspec.Meta(ge=0, lt=_GREATEST_AMOUNT)]


class _Session(msgspec.Struct):
    target: str
    group: str
    entry: str | None
    overlap: _Amount
    startup: _Amount
    tests: dict[str, list[int | float]]


class _Result(msgspec.Struct):
    target: str
    group: str
    test: str
    outcome: Outcome
    duration: _Amount = 0.0
    entry: str | None = None


def load_history(path: Path) -> History:
    with reading(path, "--history", "does not hold durations", _FORMS) as file:
        # A report's results would take several times its size in memory, and are needed only where it has no history.
        if is_as_written(file) and (history := read_report(file, {"history": _Session}, _gather)).sessions:
            return history
        content = json.loads(file.read_bytes())
        if isinstance(content, dict) and any(isinstance(content.get(key), list) for key in ("history", "results")):
            lists = {"history": _Session} if content.get("history") else {"results": _Result}
            return _gather(records_of(content, lists))
        # Old pytest-split wrote a list of pairs.
        return History(durations={str(test): _seconds(value, test) for test, value in dict(content).items()})


def stored(history: History) -> list[dict[str, object]]:
    return [
        {
            "target": target,
            "group": group,
            "entry": entry,
            "overlap": record.overlap,
            "startup": record.startup,
            "tests": {test: _trimmed(cost) for test, cost in record.tests.items()},
        }
        for (target, group, entry), record in history.sessions.items()
    ]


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
        if isinstance(record, _Session):
            tests = {test: _cost(row, test) for test, row in record.tests.items()}
            key = record.target, record.group, record.entry
            history.sessions[key] = Record(tests, max(record.overlap, 1), record.startup)
        elif isinstance(record, _Result) and record.outcome not in (Outcome.UNFIT, Outcome.MISSING):
            known = history.sessions.setdefault((record.target, record.group, record.entry), Record())
            known.tests[record.test] = Cost(record.duration)
    return history


def _cost(row: list[Any], test: str) -> Cost:
    known = row[:_FIELDS]
    if min(known) < 0 or not sum(known) < _GREATEST_AMOUNT:
        raise ValueError(f"{test!r} has {row!r}, which is not a list of amounts")
    return Cost(*known)


def _seconds(value: object, test: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < _GREATEST_AMOUNT:
        raise ValueError(f"{test!r} has {value!r}, which is not a number of seconds")
    return float(value)
