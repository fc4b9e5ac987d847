"""Reads the report.json that `--baseline` names."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from pathlib import Path

import msgspec

from gpumatrix.events.json_files import Count, Records, Seconds, Time, read_report, reading
from gpumatrix.events.types import PASSES, Metric, Outcome, SessionKey
from gpumatrix.verdict import model
from gpumatrix.verdict.compare import Baseline, environment_of, lasting_name, model_lookup
from gpumatrix.verdict.metrics import EarlierMetrics, key_of
from gpumatrix.verdict.model import EarlierResult, Past, RunStamp


class _BaselineResult(msgspec.Struct, gc=False):
    """Only what a comparison needs of a result, or of a carried one. The rest takes long to decode."""

    target: str
    group: str
    test: str
    outcome: Outcome
    entry: str | None = None
    duration: Seconds = 0.0
    setup_seconds: Seconds = 0.0
    peak_memory_mib: Count | None = None
    gpus: tuple[str, ...] = ()
    past: Past | None = None
    gpu: str = ""  # these two only for a carried result
    since: Time | None = None


_LISTS = {
    "runs": model.RunInfo,
    "cells": model.CellVerdict,
    "results": _BaselineResult,
    "metrics": Metric,
    "carried_metrics": Metric,
    "carried_cells": model.CellEnvironment,
    "carried_results": _BaselineResult,
}


def load_baseline(path: Path | None) -> Baseline | None:
    """Call it before the output folder is cleared, since the baseline may lie there."""
    if path is None:
        return None
    fix = "Give the report.json of an earlier run, or its folder."
    with reading(path, "--baseline", "is not a gpumatrix report", fix) as file:
        return read_report(file, _LISTS, functools.partial(_fold, str(path)))


def _fold(source: str, records: Records) -> Baseline:
    stamp = RunStamp(msgspec.convert(next(records)[1].get("commit"), str | None), 0.0)
    run_ids, environments, metrics = set(), {}, {}
    cells: list[model.CellVerdict] = []
    model_of = model_lookup(cells)
    tests: defaultdict[SessionKey, dict[str, EarlierResult]] = defaultdict(dict)
    for _, record in records:
        if isinstance(record, _BaselineResult):
            known = tests[record.target, record.group, record.entry]
            seconds = record.duration - record.setup_seconds
            known[lasting_name(record.test, known)] = EarlierResult(
                record.outcome,
                seconds if seconds > 0 else 0.0,
                record.peak_memory_mib,
                record.gpu or model_of(record.gpus),
                _shared_past(record.past, record.outcome, stamp, record.since is None),
                record.since,
            )
        elif isinstance(record, Metric):
            metrics[key_of(record)] = record
        elif isinstance(record, model.RunInfo):
            run_ids.add(record.id)
            stamp = RunStamp(stamp.commit, min(record.started, stamp.started or math.inf))
        elif isinstance(record, model.CellVerdict):
            cells.append(record)
            if record.counts:
                environments[record.key] = environment_of(record)
        else:
            environments[record.target, record.group] = record
    return Baseline(stamp, frozenset(run_ids), environments, dict(tests), EarlierMetrics(source, metrics))


@functools.cache
def _shared_past(past: Past | None, outcome: Outcome, stamp: RunStamp, is_of_this_run: bool) -> Past:
    past = past or model.NO_PAST.then(outcome, stamp)
    letters = "".join(letter for letter in past.outcomes[-model.KEPT_RUNS :] if letter in model.OUTCOMES)
    last_passed = stamp if is_of_this_run and outcome in PASSES else past.last_passed
    return msgspec.structs.replace(past, outcomes=letters, last_passed=last_passed)
