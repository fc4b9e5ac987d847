"""The sections of an outline that come from the baseline, failures aside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpumatrix.reports.changes import TITLES, has_change, shift_words, story
from gpumatrix.reports.failures import largest_first
from gpumatrix.reports.sections import Item, Limits, Mention, Section, bounded, cell_names, where
from gpumatrix.reports.text import one_line
from gpumatrix.reports.wording import Tone, plural
from gpumatrix.verdict.model import Result, Verdict
from gpumatrix.verdict.past import Absence, ChangeKind, Earlier

_GAINS: dict[ChangeKind, Callable[[Result, Earlier], float]] = {
    ChangeKind.FIXED: lambda result, before: 0,
    ChangeKind.SLOWER: lambda result, before: result.duration - before.seconds,
    ChangeKind.HUNGRIER: lambda result, before: (result.peak_memory_mib or 0) - (before.peak_memory_mib or 0),
}


def underneath(verdict: Verdict, limits: Limits) -> Section:
    shifts = verdict.comparison.shifts if verdict.comparison else ()
    items = [
        Item(message=[one_line(f"{shift_words(shift)}  ({cell_names(shift.cells, verdict.cells)})", 500)])
        for shift in shifts[: limits.items + limits.items // 2]
    ]
    return Section("Changed underneath", items, len(shifts) - len(items))


def other_changes(verdict: Verdict, limits: Limits) -> list[Section]:
    if verdict.comparison is None:
        return []
    changed = [result for result in verdict.results if result.change]
    fixed, slower, hungrier = (_largest(kind, changed, limits.tests // 4) for kind in _GAINS)
    return [fixed, _absences(verdict.comparison.absences, limits), slower, hungrier]


def _largest(kind: ChangeKind, changed: Sequence[Result], count: int) -> Section:
    def gain(result: Result) -> float:
        assert result.change and result.change.before
        return _GAINS[kind](result, result.change.before)

    results = sorted((result for result in changed if has_change(result, kind)), key=gain, reverse=True)
    named = [Mention(result.test, where(result), story=story(result)) for result in results[:count]]
    return Section(TITLES[kind], [Item(tests=named, more_tests=len(results) - len(named))] if named else [])


def _absences(absences: Sequence[Absence], limits: Limits) -> Section:
    def item(group: Sequence[Absence], named: Sequence[Absence]) -> Item:
        tests = [Mention(absence.test, absence.where) for absence in named]
        return Item(plural(len(group), "test"), Tone.WARNING, message=[one_line(group[0].reason)], tests=tests)

    groups = largest_first(absences, lambda absence: absence.reason)
    fewer = replace(limits, items=limits.items // 2, tests=limits.tests // 2)
    return bounded(TITLES[ChangeKind.NO_LONGER_RUNS], groups, item, fewer)
