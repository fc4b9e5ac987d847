"""report.json, streamed with one record on each line. docs/report.schema.json describes it."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice

import msgspec

from gpumatrix.events.json_files import VERSION
from gpumatrix.events.types import Attempt, Outcome
from gpumatrix.reports.failures import has_tries
from gpumatrix.verdict.model import (
    CellVerdict,
    Change,
    Comparison,
    EarlierResult,
    Finding,
    Past,
    Result,
    SessionKey,
    Verdict,
)

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_BATCH = 100  # records that are encoded at a time
_encoder = msgspec.json.Encoder()


class _Result(msgspec.Struct, omit_defaults=True, gc=False):
    """A dictionary would take twice as long."""

    target: str
    group: str
    entry: str | None
    test: str
    outcome: Outcome
    cause: str | None
    message: str | None
    duration: float
    attempts: int
    gpus: tuple[str, ...]
    peak_memory_mib: int | None
    repro: str
    setup_seconds: float | None = None
    waiver: str | None = None
    past: object = None
    change: object = None
    tries: object = None


def json_pieces(verdict: Verdict) -> Iterator[str]:
    head = {
        "version": VERSION,
        "status": verdict.status,
        "exit_code": int(verdict.exit_code),
        "interrupted": verdict.interrupted,
        "problems": verdict.problems,
        "commit": verdict.commit,
        "repeat": verdict.repeat,
        "targets": verdict.targets,
        "groups": verdict.groups,
        "advice": dict(verdict.advice),
        **({"coverage": asdict(verdict.coverage)} if verdict.coverage else {}),
        "baseline": verdict.comparison and _baseline(verdict.comparison),
    }
    # events/json_files.py relies on this layout: the runs come first, and the cells before the results.
    lists: dict[str, Iterable[object]] = {
        "runs": map(asdict, verdict.runs),
        "cells": map(_cell, verdict.cells),
        "results": map(_result, verdict.results),
        "audit": map(_finding, verdict.audit),
        "waivers": verdict.waivers,
        "history": verdict.history,
        **(_since_the_baseline(verdict.comparison) if verdict.comparison else {}),
    }
    yield "{" + ",\n ".join(f'"{key}": {_lines([value])}' for key, value in head.items())
    for key, records in lists.items():
        yield f',\n "{key}": ['
        separator, remaining = "\n  ", iter(records)
        while batch := list(islice(remaining, _BATCH)):
            yield separator + _lines(batch).replace("\n", ",\n  ")
            separator = ",\n  "
        yield "]"
    yield "}\n"


def _lines(values: Sequence[object]) -> str:
    try:
        return _encoder.encode_lines(values)[:-1].decode()
    except UnicodeEncodeError:
        text = "\n".join(json.dumps(value, ensure_ascii=False) for value in msgspec.to_builtins(values))
        # Strict parsers refuse a lone surrogate even as a JSON escape, so it becomes six ordinary characters.
        return _SURROGATE.sub(lambda found: f"\\\\u{ord(found[0]):x}", text)


def _cell(cell: CellVerdict) -> dict[str, object]:
    return {
        "target": cell.target,
        "group": cell.group,
        "status": cell.status,
        "reason": cell.reason,
        "counts": {outcome.value: count for outcome, count in cell.counts.items()},
        "seconds": round(cell.seconds, 3),
        "gpus": [asdict(gpu) for gpu in cell.gpus],
        "driver": cell.driver,
        "cuda": cell.cuda,
        "runtime": cell.runtime,
        "image": cell.image,
        "image_digest": cell.image_digest,
        "detail": cell.detail,
        "python": cell.python,
        "packages": dict(cell.packages),
    }


def _result(result: Result) -> _Result:
    attempts = result.attempts
    return _Result(
        result.target,
        result.group,
        result.entry,
        result.test,
        result.outcome,
        result.cause,
        result.message,
        int(result.duration * 1e6 + 0.5) / 1e6,  # `round` takes several times as long
        len(attempts),
        result.gpus,
        result.peak_memory_mib,
        result.repro,
        result.setup_seconds or None,
        result.waiver,
        result.past and _past(result.past),
        result.change and _change(result.change),
        [_attempt(attempt) for attempt in attempts] if has_tries(result) else None,
    )


@functools.cache
def _past(past: Past) -> dict[str, object]:
    return past._asdict() | {"failing_since": past.failing_since and past.failing_since._asdict()}


def _change(change: Change) -> dict[str, object]:
    before = change.before and {
        "outcome": change.before.outcome,
        "duration": round(change.before.seconds, 6),
        "peak_memory_mib": change.before.peak_memory_mib,
        "gpu": change.before.gpu,
        "other_target": change.elsewhere,
    }
    return {"kinds": change.kinds, "before": before}


def _baseline(comparison: Comparison) -> dict[str, object]:
    return {
        **comparison.baseline._asdict(),
        "counts": {kind.value: count for kind, count in comparison.counts.items()},
        "underneath": [shift._asdict() for shift in comparison.shifts],
    }


def _since_the_baseline(comparison: Comparison) -> dict[str, Iterable[object]]:
    return {
        "no_longer_run": (
            _named(absence.session, absence.test) | {"reason": absence.reason} for absence in comparison.absences
        ),
        "carried_cells": (
            {"target": target, "group": group, "on": setting.parts, "packages": setting.packages}
            for (target, group), setting in comparison.carried_settings.items()
        ),
        "carried_results": (
            _named(session, test) | _carried(last)
            for session, tests in comparison.carried_tests.items()
            for test, last in tests.items()
        ),
    }


def _named(session: SessionKey, test: str) -> dict[str, object]:
    target, group, entry = session
    return {"target": target, "group": group, "entry": entry, "test": test}


def _carried(last: EarlierResult) -> dict[str, object]:
    return {
        "outcome": last.outcome,
        "duration": round(last.seconds, 6),
        "peak_memory_mib": last.peak_memory_mib,
        "gpu": last.gpu,
        "since": last.carried_since,
        "past": _past(last.past),
    }


def _attempt(attempt: Attempt) -> dict[str, object]:
    return {
        "outcome": attempt.outcome,
        "started": round(attempt.started, 3),
        "duration": round(attempt.duration, 6),
        "cause": attempt.cause,
        "message": attempt.message,
        "traceback": attempt.traceback,
        "output": attempt.output,
        "log": attempt.log,
        "gpus": attempt.gpus,
        "peak_memory_mib": attempt.peak_memory_mib,
        "crowded": attempt.crowded,
        "remark": attempt.remark,
        "files": attempt.files,
    }


def _finding(finding: Finding) -> dict[str, object]:
    return {
        "kind": finding.kind,
        "test": finding.test,
        "detail": finding.detail,
        "target": finding.target,
        "group": finding.group,
        "blocking": finding.blocking,
    }
