"""The verdict as JSON for the page's script."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict

import msgspec

from gpumatrix import __version__
from gpumatrix.reports.changes import TITLES, moment_words, shift_words
from gpumatrix.reports.excerpts import excerpt
from gpumatrix.reports.failures import failure_groups, is_old, patterns, telling_attempt
from gpumatrix.reports.page.columns import Columns, Numbered
from gpumatrix.reports.sections import cell_names
from gpumatrix.reports.text import readable
from gpumatrix.reports.wording import count_phrases, verdict_sentence
from gpumatrix.verdict.model import Cell, Result, Verdict
from gpumatrix.verdict.past import OUTCOMES
from gpumatrix.verdict.waivers import to_event

_MOST_EXCERPTS = 200
_BATCH = 500  # results that are encoded at a time
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def data_pieces(verdict: Verdict) -> Iterator[str]:
    origin = min((run.started for run in verdict.runs), default=0.0)
    groups = failure_groups(verdict.results)
    yield _encode(_readable(_head(verdict, origin, groups)))[:-1]
    columns = Columns(verdict, origin, groups)
    encoded: dict[str, list[str]] = {name: [] for name in columns.of(())}
    notable = []
    for start in range(0, len(verdict.results), _BATCH):
        batch = verdict.results[start : start + _BATCH]
        for name, values in columns.of(batch).items():
            encoded[name].append(msgspec.json.encode(values)[1:-1].decode())
        if more := columns.more(batch, start):
            notable.append(_encode(more)[1:-1])
    for name, pieces in encoded.items():
        yield f',"{name}":[{",".join(pieces)}]'
    yield f',"more":{{{",".join(notable)}}}'
    for name, table in columns.tables().items():
        yield f',"{name}":['
        for start in range(0, len(table), _BATCH):
            yield "," * bool(start) + _encode(table[start : start + _BATCH])[1:-1]
        yield "]"
    yield "}"


def _head(verdict: Verdict, origin: float, groups: Sequence[Sequence[Result]]) -> dict[str, object]:
    package_sets = Numbered[tuple[tuple[str, str], ...]]()
    return {
        "gpumatrix": __version__,
        "status": verdict.status.value,
        "sentence": verdict_sentence(verdict),
        "commit": verdict.commit,
        "started": origin,
        "letters": {letter: outcome.value for letter, outcome in OUTCOMES.items()},
        "problems": verdict.problems,
        "advice": verdict.advice,
        "targets": verdict.targets,
        "groups": verdict.groups,
        "runs": [asdict(run) for run in verdict.runs],
        "cells": [_cell(cell) | {"packages": package_sets[tuple(cell.packages.items())]} for cell in verdict.cells],
        "packageSets": list(package_sets),
        "signatures": list(_signatures(groups, verdict)),
        "audit": [vars(finding) | {"kind": finding.kind.value} for finding in verdict.audit],
        "waivers": [to_event(use.waiver) | {"waived": use.waived, "expired": use.expired} for use in verdict.waivers],
        "baseline": _baseline(verdict),
        "coverage": verdict.coverage and asdict(verdict.coverage) | {"status": verdict.coverage.status.value},
    }


def _cell(cell: Cell) -> dict[str, object]:
    return vars(cell) | {
        "status": cell.status.value,
        "counts": {outcome.value: count for outcome, count in cell.counts.items()},
        "summary": ", ".join(count_phrases(cell.counts)),
        "gpus": [asdict(gpu) for gpu in cell.gpus],
    }


def _signatures(groups: Sequence[Sequence[Result]], verdict: Verdict) -> Iterator[dict[str, object]]:
    for number, (group, pattern) in enumerate(zip(groups, patterns(groups, verdict), strict=True)):
        attempt = telling_attempt(group[0]) if number < _MOST_EXCERPTS else None
        lines = excerpt(attempt.traceback or attempt.output, 12) if attempt else []
        yield {"pattern": pattern, "old": is_old(group[0]), "excerpt": "\n".join(lines)}


def _baseline(verdict: Verdict) -> dict[str, object] | None:
    comparison = verdict.comparison
    if comparison is None:
        return None
    return {
        "name": moment_words(comparison.baseline),
        "kinds": {
            kind.value: {"title": title, "count": comparison.counts.get(kind, 0)} for kind, title in TITLES.items()
        },
        "shifts": [[shift_words(shift), cell_names(shift.cells, verdict.cells)] for shift in comparison.shifts],
        "absences": [[absence.test, absence.where, absence.reason] for absence in comparison.absences],
    }


def _readable(value: object) -> object:
    if isinstance(value, str):
        return value if value.isprintable() else readable(value)
    if isinstance(value, Mapping):
        return {_readable(key): _readable(each) for key, each in value.items()}
    return [_readable(each) for each in value] if isinstance(value, Iterable) else value
