"""report.html: the files in html_assets around the verdict as JSON, from which the browser draws the page."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import TypeVar

import msgspec

from gpumatrix import __version__
from gpumatrix.events.types import Attempt
from gpumatrix.reports import failures, wording
from gpumatrix.reports.escaping import pasteable, readable, shorten, visible
from gpumatrix.reports.grid import legend
from gpumatrix.reports.html_metrics import metric_views
from gpumatrix.reports.terminal import render_summary
from gpumatrix.reports.time_spent import describe_time
from gpumatrix.reports.wholes import wholes_around
from gpumatrix.verdict.amounts import TestKey
from gpumatrix.verdict.model import LETTERS, OUTCOMES, CellVerdict, Result, Verdict

K = TypeVar("K", bound=Hashable)

_ASSETS = Path(__file__).with_name("html_assets")
_STYLES = ("base", "views", "metrics")
# One module, in this order: each file uses what those before it define, and the tabs follow it. See steps.js.
_SCRIPTS = ("data", "steps", "parts", "overview", "tests", "detail", "metrics", "timeline", "usage", "records", "main")
_ALL_QUOTES = 10_000_000  # characters; the logs have the rest
_SHORT_MESSAGE = 200
_LEFT_OUT = "(left out to keep the page small: see the log)"
_MOST_EXCERPTS = 200
_NEVER_PASSED = "never-passed"  # the page filters by it as by a change
_BATCH = 500  # results that are encoded at a time
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def page_pieces(verdict: Verdict) -> Iterator[str]:
    style, script = _joined(_STYLES, "css"), _joined(_SCRIPTS, "js")
    # Whatever a test prints, the page can load nothing, and run nothing but its own script.
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; img-src data:; base-uri 'none'"
    yield (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<link rel="icon" href="data:,">\n'
        f"<title>{escape(wording.verdict_sentence(verdict))}</title>\n<style>{style}</style>\n</head>\n<body>\n"
        # Jenkins and some previews of artifacts allow no script.
        f'<pre id="plain">{escape(render_summary(verdict, width=120, colour=False))}\n\n'
        "The full report needs JavaScript. If it does not appear, download this file and open it.</pre>\n"
        '<script type="application/json" id="data">'
    )
    for piece in data_pieces(verdict):
        yield piece.replace("<", "\\u003c")
    yield f'</script>\n<script type="module">{script}</script>\n</body>\n</html>\n'


def _joined(names: tuple[str, ...], suffix: str) -> str:
    return "\n".join((_ASSETS / f"{name}.{suffix}").read_text(encoding="utf-8") for name in names)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def data_pieces(verdict: Verdict) -> Iterator[str]:
    """The verdict as one JSON object, which html_assets/data.js reads."""
    origin = min((run.started for run in verdict.runs), default=0.0)
    groups = failures.failure_groups(verdict.results)
    yield _encode(_readable(msgspec.to_builtins(_head(verdict, origin, groups))))[:-1]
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
        "status": verdict.status,
        "sentence": wording.verdict_sentence(verdict),
        "caveat": wording.NO_GPU,
        "commit": verdict.commit,
        "started": origin,
        "letters": OUTCOMES,
        "problems": verdict.problems,
        "advice": verdict.advice,
        "targets": verdict.targets,
        "groups": verdict.groups,
        "runs": verdict.runs,
        "cells": [_cell(cell, package_sets[tuple(cell.packages.items())]) for cell in verdict.cells],
        "packageSets": list(package_sets),
        "signatures": list(_signatures(groups, verdict)),
        "audit": verdict.audit,
        "waivers": verdict.waivers,
        "warnings": verdict.warnings,
        "legend": legend(verdict),
        "baseline": _baseline(verdict),
        "coverage": verdict.coverage,
        "metrics": metric_views(verdict),
    }


def _cell(cell: CellVerdict, package_set: int) -> dict[str, object]:
    summary, spent = ", ".join(wording.cell_phrases(cell)), cell.time_spent
    shown = {outcome.value: count for outcome, count in cell.fresh.items()} | {"reused": sum(cell.reused.values())}
    words = {"summary": summary, "time_words": spent and describe_time(spent)}
    return vars(cell) | {"packages": package_set, "shown": shown} | words


def _signatures(groups: Sequence[Sequence[Result]], verdict: Verdict) -> Iterator[dict[str, object]]:
    for number, (group, pattern) in enumerate(zip(groups, failures.where_they_fail(groups, verdict), strict=True)):
        attempt = failures.shown_attempt(group[0]) if number < _MOST_EXCERPTS else None
        lines = failures.excerpt(failures.indented(attempt.traceback or "") or attempt.output, 12) if attempt else []
        yield {"pattern": pattern, "old": failures.is_old(group[0]), "excerpt": "\n".join(lines)}


def _baseline(verdict: Verdict) -> dict[str, object] | None:
    comparison, titles = verdict.comparison, wording.CHANGE_TITLES
    if comparison is None:
        return None
    kinds = {kind.value: {"title": title, "count": comparison.counts.get(kind, 0)} for kind, title in titles.items()}
    if never := sum(map(_never_passed, verdict.results)):
        kinds[_NEVER_PASSED] = {"title": "Never passed on their target", "count": never}
    return {
        "name": wording.describe_run(comparison.baseline),
        "kinds": kinds,
        "shifts": [
            [wording.describe_change(change), wording.cell_names(change.cells, verdict.cells)]
            for change in comparison.environment_changes
        ],
        "absences": [[absence.test, wording.place_of(absence), absence.reason] for absence in comparison.absences],
    }


def _never_passed(result: Result) -> bool:
    return result.past is not None and not result.past.ever_passed and wording.never_passed(result.past)


def _readable(value: object) -> object:
    if isinstance(value, str):
        return value if value.isprintable() else readable(value)
    if isinstance(value, Mapping):
        return {_readable(key): _readable(each) for key, each in value.items()}
    return [_readable(each) for each in value] if isinstance(value, Iterable) else value


class Numbered(dict[K, int]):
    """Gives each distinct value the next number."""

    def __missing__(self, key: K) -> int:
        self[key] = len(self)
        return len(self) - 1


class Columns:
    """The results as columns of numbers, so that a huge run opens at once. A shared value stands once in a table."""

    def __init__(self, verdict: Verdict, origin: float, groups: Sequence[Sequence[Result]]) -> None:
        self._origin = origin
        self._cells = {cell.key: number for number, cell in enumerate(verdict.cells)}
        self._signatures = {id(result): number for number, group in enumerate(groups) for result in group}
        self._own = {id(r): own for group in groups for r, own in zip(group, failures.own_words(group), strict=True)}
        self._around = wholes_around(verdict.results)
        self._tests = Numbered[TestKey]()
        self._gpu_sets = Numbered[tuple[str, ...]]()
        self._commands = Numbered[str]()
        self._texts = Numbered[str | None]({None: 0})
        self._past = functools.cache(
            lambda past: (self._texts[past.outcomes], self._texts[wording.describe_past(past)])
        )
        self._space = _ALL_QUOTES
        # One of each kind comes first.
        for attempt in filter(None, (failures.shown_attempt(group[0]) for group in groups)):
            self._attempt(attempt)

    def of(self, results: Sequence[Result]) -> dict[str, Sequence[object]]:
        lasts = [result.attempts[-1] if result.attempts and not result.reused else None for result in results]
        pasts = [self._past(result.past) if result.past else (0, 0) for result in results]
        return {
            "cell": [self._cells[result.target, result.group] for result in results],
            "test": [self._tests[result.group, result.entry, result.test] for result in results],
            "outcome": [LETTERS[result.outcome] for result in results],
            "ms": [int(result.duration * 1000 + 0.5) for result in results],
            "peak": [result.peak_memory_mib or 0 for result in results],
            "gpuSet": [self._gpu_sets[result.gpus] for result in results],
            "repro": self._command_numbers(results),
            "start": [int((last.started - self._origin) * 1000) if last else None for last in lasts],
            "worker": [last.worker if last else 0 for last in lasts],
            "ram": [last.peak_ram_mib or 0 if last else 0 for last in lasts],
            "inherited": [1 if result.inherited_peak else 0 for result in results],
            "past": [letters for letters, _ in pasts],
            "pastWords": [words for _, words in pasts],
        }

    def _command_numbers(self, results: Sequence[Result]) -> list[int]:
        """With NUL for the test's id, a command is mostly the same as the one before."""
        numbers: list[int] = []
        pieces: list[str] = []
        for result in results:
            if numbers and result.test.join(pieces) == result.repro and result.test.isprintable():
                numbers.append(numbers[-1])
            else:
                repro = result.repro
                command = repro.replace(result.test, "\0") if repro.isprintable() else pasteable(repro)
                numbers.append(self._commands[command])
                pieces = command.split("\0")
        return numbers

    def more(self, results: Sequence[Result], first: int) -> dict[int, dict[str, object]]:
        """What only few results have, by their numbers."""
        notable = (
            (at, r)
            for at, r in enumerate(results, first)
            if r.message or r.change or r.reused or r.waiver or failures.has_notable_attempts(r)
        )
        return {at: fields for at, result in notable if (fields := self._more(result))}

    def _more(self, result: Result) -> dict[str, object]:
        cause, message = failures.explanation(result)
        fields = {
            "cause": cause and readable(cause),
            "message": self._quote(message, _SHORT_MESSAGE),
            "own": self._quote(self._own.get(id(result)) or None, _SHORT_MESSAGE),
            "story": self._texts[wording.result_details(result) or None],
            "reused": bool(result.reused),
            "waiver": self._texts[result.waiver],
            "bisect": self._texts[result.bisect and pasteable(result.bisect)],
            "advised": self._texts[result.advice_command and pasteable(result.advice_command)],
            "changes": [*(result.change.kinds if result.change else ()), *[_NEVER_PASSED] * _never_passed(result)],
            "tries": failures.has_notable_attempts(result) and [self._attempt(attempt) for attempt in result.attempts],
        }
        kept: dict[str, object] = {name: value for name, value in fields.items() if value}
        if id(result) in self._signatures:
            kept["signature"] = self._signatures[id(result)]
        return kept

    def tables(self) -> dict[str, Sequence[object]]:
        """The shared values. Call this last, since the other methods fill the tables."""
        around, tests = self._around, self._tests
        inside = [(at, tests[whole]) for key, at in tests.items() for whole in around(key)] if around else []
        return {
            "inside": inside,  # pairs of a test, and a file around it that is a result on some target
            "ids": [visible(test) for _, _, test in self._tests],
            "entries": [self._texts[entry] for _, entry, _ in self._tests],
            "gpuSets": [[readable(uuid) for uuid in uuids] for uuids in self._gpu_sets],
            "commands": list(self._commands),
            "texts": [readable(text or "") for text in self._texts],
        }

    def _attempt(self, attempt: Attempt) -> dict[str, object]:
        fields = {
            "outcome": attempt.outcome,
            "start": int((attempt.started - self._origin) * 1000),
            "ms": round(attempt.duration * 1000),
            "gpus": self._gpu_sets[attempt.gpus],
            "worker": attempt.worker,
            "peak": attempt.peak_memory_mib,
            "message": self._quote(attempt.message, _SHORT_MESSAGE),
            "traceback": self._quote(attempt.traceback),
            "output": self._quote(attempt.output),
            "remark": self._texts[attempt.remark],
            "crowded": attempt.crowded,
            "log": attempt.log and visible(attempt.log),
            "files": [visible(file) for file in attempt.files],
        }
        return {name: value for name, value in fields.items() if value}

    def _quote(self, text: str | None, at_least: int = 0) -> int:
        """All of it while the page has room, and then only this many characters."""
        if text and text not in self._texts:
            if self._space <= 0:
                return self._texts[shorten(text, at_least) if at_least else _LEFT_OUT]
            self._space -= len(text)
        return self._texts[text]
