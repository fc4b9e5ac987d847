"""From an earlier report.json to what a comparison needs."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from gpumatrix.events.json_files import Count, Records, Seconds, Time, read_report, reading
from gpumatrix.events.types import Outcome
from gpumatrix.verdict.model import (
    KEPT_RUNS,
    OUTCOMES,
    Baseline,
    CellEnvironment,
    EarlierResult,
    Past,
    RunStamp,
    SessionKey,
    lasting_name,
    model_names,
    setting,
)

_FIX = "Give the report.json of an earlier run, or its folder."


class _Since(msgspec.Struct, frozen=True):
    commit: str | None
    started: Time


class _Past(msgspec.Struct, frozen=True, gc=False):
    outcomes: str
    failing_since: _Since | None
    ever_passed: bool


class _Result(msgspec.Struct, gc=False):
    target: str
    group: str
    test: str
    outcome: Outcome
    entry: str | None = None
    duration: Seconds = 0.0
    setup_seconds: Seconds = 0.0
    peak_memory_mib: Count | None = None
    gpus: tuple[str, ...] = ()
    past: _Past | None = None
    gpu: str = ""  # these two only for a carried result
    since: Time | None = None


_LISTS = {"runs": dict, "cells": dict, "results": _Result, "carried_cells": dict, "carried_results": _Result}


def load_baseline(path: Path | None) -> Baseline | None:
    """Call it before the output folder is cleared, since the baseline may lie there."""
    if path is None:
        return None
    with reading(path, "--baseline", "is not a gpumatrix report", _FIX) as file:
        return read_report(file, _LISTS, _fold)


def _fold(records: Records) -> Baseline:
    moment = RunStamp(msgspec.convert(next(records)[1].get("commit"), str | None), 0.0)
    run_ids = set()
    models: dict[str, str] = {}
    settings: dict[tuple[str, str], CellEnvironment] = {}
    tests: defaultdict[SessionKey, dict[str, EarlierResult]] = defaultdict(dict)

    @functools.cache
    def gpu(uuids: tuple[str, ...]) -> str:
        return model_names([models[uuid] for uuid in uuids if uuid in models])

    for key, record in records:
        if isinstance(record, _Result):
            known = tests[record.target, record.group, record.entry]
            seconds = record.duration - record.setup_seconds
            known[lasting_name(record.test, known)] = EarlierResult(
                record.outcome,
                seconds if seconds > 0 else 0.0,
                record.peak_memory_mib,
                record.gpu or gpu(record.gpus),
                _past(record.past) if record.past else _first_past(record.outcome, moment),
                record.since,
            )
        elif key == "runs":
            run_ids.add(record["id"])
            moment = RunStamp(moment.commit, min(msgspec.convert(record["started"], Time), moment.started or math.inf))
        elif key == "carried_cells":
            settings[record["target"], record["group"]] = CellEnvironment(
                _words(record["on"]), _words(record["packages"])
            )
        else:
            names = {each["uuid"]: each["name"] for each in record.get("gpus", ())}
            models |= names
            if record["counts"]:
                settings[record["target"], record["group"]] = _setting(record, [*names.values()])
    return Baseline(moment, frozenset(run_ids), settings, dict(tests))


def _setting(cell: dict[str, Any], gpus: list[str]) -> CellEnvironment:
    driver, cuda, runtime, image, digest, python = map(
        cell.get, ("driver", "cuda", "runtime", "image", "image_digest", "python")
    )
    return setting(gpus, driver, cuda, runtime, image, digest, python, _words(cell.get("packages", {})))


def _words(stored: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in stored.items()}


@functools.cache
def _past(stored: _Past) -> Past:
    letters = "".join(letter for letter in stored.outcomes[-KEPT_RUNS:] if letter in OUTCOMES)
    since = stored.failing_since
    return Past(letters, RunStamp(since.commit, since.started) if since else None, stored.ever_passed)


@functools.cache
def _first_past(outcome: Outcome, moment: RunStamp) -> Past:
    return Past().then(outcome, moment)
