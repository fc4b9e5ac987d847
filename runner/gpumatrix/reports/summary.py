"""The sections under the grid (failures, flaky tests, ...), as data that the terminal and Markdown lay out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from gpumatrix.events.types import RED, Outcome
from gpumatrix.reports.escaping import one_line
from gpumatrix.reports.failures import (
    excerpt,
    explanation,
    failed_attempts,
    failure_groups,
    first_lines,
    grouped,
    is_old,
    largest_first,
    shown_attempt,
    signature,
    where_they_fail,
)
from gpumatrix.reports.wording import (
    CHANGE_TITLES,
    STATUS_TONES,
    Tone,
    cell_names,
    describe_change,
    has_change,
    listing,
    place_of,
    plural,
    result_details,
)
from gpumatrix.verdict.model import (
    AbsentTest,
    CellStatus,
    CellVerdict,
    ChangeKind,
    Coverage,
    EarlierResult,
    Finding,
    Result,
    Verdict,
)

T = TypeVar("T")

_NOT_STARTED = (CellStatus.UNAVAILABLE, CellStatus.DESELECTED)
_CELL_ORDER = (CellStatus.FAILED, CellStatus.INCOMPLETE, CellStatus.PASSED, *_NOT_STARTED)
_NOTABLE = RED | {Outcome.FLAKY, Outcome.WAIVED, Outcome.MISSING}
_GAINS: dict[ChangeKind, Callable[[Result, EarlierResult], float]] = {
    ChangeKind.FIXED: lambda result, before: 0,
    ChangeKind.SLOWER: lambda result, before: result.duration - before.seconds,
    ChangeKind.HUNGRIER: lambda result, before: (result.peak_memory_mib or 0) - (before.peak_memory_mib or 0),
}


@dataclass(frozen=True)
class Limits:
    """How much a format has space for."""

    items: int  # in a section
    tests: int  # a section with no more tests than this names them all
    examples: int  # the tests that an item names otherwise
    tracebacks: int  # they are quoted if there are no more kinds of failure than this
    excerpt_lines: int


@dataclass(frozen=True)
class Mention:
    """A test that an item names."""

    test: str
    where: str = ""
    note: str = ""  # the report's own words
    log: str | None = None
    repro: str = ""
    details: str = ""


@dataclass(frozen=True)
class Item:
    """One entry of a section, such as all the tests that failed in one way."""

    label: str = ""  # the report's own words
    tone: Tone | None = None
    where: str = ""
    message: Sequence[str] = ()
    excerpt: Sequence[str] = ()
    advice: str | None = None
    tests: Sequence[Mention] = ()
    more_tests: int = 0


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[Item]
    more_items: int = 0


def summary_sections(verdict: Verdict, limits: Limits) -> list[Section]:
    notable = [result for result in verdict.results if result.outcome in _NOTABLE]
    red, flaky, waived, missing = (
        [result for result in notable if result.outcome in outcomes]
        for outcomes in (RED, {Outcome.FLAKY}, {Outcome.WAIVED}, {Outcome.MISSING})
    )
    groups = failure_groups(red)
    new, old = ([group for group in groups if is_old(group[0]) is wanted] for wanted in (False, True))
    advice = dict(verdict.advice)
    shorter = replace(limits, items=limits.items // 2, tests=limits.tests // 2, examples=1, tracebacks=0)
    title = CHANGE_TITLES[ChangeKind.NEW_FAILURE] if verdict.comparison else "Failures"
    sections = [
        _failures(title, new, verdict, advice, limits),
        _environment_changes(verdict, limits),
        _failures(CHANGE_TITLES[ChangeKind.STILL_FAILING], old, verdict, advice, shorter if new else limits),
        *_other_changes(verdict, limits),
        _repeats([*red, *flaky, *waived], verdict.repeat, limits),
        _flaky(flaky, limits),
        _waived(waived, limits),
        _missing(missing, limits),
        *_cells(verdict, limits),
        _audit(verdict.audit, limits),
        _coverage(verdict.coverage),
        _problems([p for p in verdict.problems if not verdict.coverage or p != verdict.coverage.summary], limits),
    ]
    return [section for section in sections if section.items]


def _failures(
    title: str, groups: Sequence[Sequence[Result]], verdict: Verdict, advice: dict[str, str], limits: Limits
) -> Section:
    """Removes from `advice` what it shows, so that each cause's advice appears once."""
    places = iter(where_they_fail(groups[: max(limits.items, limits.tests)], verdict))

    def mention(result: Result) -> Mention:
        failed = len(failed_attempts(result))
        note = f"failed {failed} times" if failed > 1 and verdict.repeat == 1 else ""
        return replace(_mention(result), note=note, repro=result.repro)

    def item(group: Sequence[Result], named: Sequence[Result]) -> Item:
        cause, message = explanation(group[0])
        attempt = shown_attempt(group[0])
        quoted = (attempt.traceback or attempt.output) if attempt and len(groups) <= limits.tracebacks else None
        return Item(
            _label(group, cause),
            Tone.BAD,
            next(places) or ("on " + listing(result.target for result in group) if len(named) < len(group) else ""),
            first_lines(message),
            excerpt(quoted, limits.excerpt_lines),
            advice.pop(cause, None) if cause else None,
            [mention(result) for result in named],
        )

    return _bounded(title, groups, item, limits)


def _environment_changes(verdict: Verdict, limits: Limits) -> Section:
    changes = verdict.comparison.environment_changes if verdict.comparison else ()
    items = [
        Item(message=[one_line(f"{describe_change(change)}  ({cell_names(change.cells, verdict.cells)})", 500)])
        for change in changes[: limits.items + limits.items // 2]
    ]
    return Section("Changed underneath", items, len(changes) - len(items))


def _other_changes(verdict: Verdict, limits: Limits) -> list[Section]:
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
    named = [Mention(result.test, place_of(result), details=result_details(result)) for result in results[:count]]
    return Section(CHANGE_TITLES[kind], [Item(tests=named, more_tests=len(results) - len(named))] if named else [])


def _absences(absences: Sequence[AbsentTest], limits: Limits) -> Section:
    def item(group: Sequence[AbsentTest], named: Sequence[AbsentTest]) -> Item:
        tests = [Mention(absence.test, place_of(absence)) for absence in named]
        return Item(plural(len(group), "test"), Tone.WARNING, message=[one_line(group[0].reason)], tests=tests)

    groups = largest_first(absences, lambda absence: absence.reason)
    fewer = replace(limits, items=limits.items // 2, tests=limits.tests // 2)
    return _bounded(CHANGE_TITLES[ChangeKind.NO_LONGER_RUNS], groups, item, fewer)


def _repeats(results: Sequence[Result], repeat: int, limits: Limits) -> Section:
    failed = [result for result in results if failed_attempts(result)] if repeat > 1 else []
    failed.sort(key=lambda result: -len(failed_attempts(result)))
    named = [Mention(each.test, place_of(each), _share_that_failed(each)) for each in failed[: 2 * limits.tests]]
    items = [Item(tests=named, more_tests=len(failed) - len(named))] if failed else []
    return Section(f"Repeated {repeat:,} times", items)


def _share_that_failed(result: Result) -> str:
    runs = sum(not attempt.crowded for attempt in result.attempts)
    return f"{len(failed_attempts(result)):,} of {plural(runs, 'run')} failed"


def _flaky(results: Sequence[Result], limits: Limits) -> Section:
    def item(group: Sequence[Result], named: Sequence[Result]) -> Item:
        cause, message = explanation(group[0])
        tests = [_mention(result) for result in named]
        return Item(_label(group, cause), Tone.WARNING, message=first_lines(message), tests=tests)

    return _bounded("Flaky", largest_first(results, signature), item, limits)


def _waived(results: Sequence[Result], limits: Limits) -> Section:
    def item(group: Sequence[Result], named: Sequence[Result]) -> Item:
        tests = [Mention(result.test, place_of(result), details=result_details(result)) for result in named]
        return Item(_label(group), Tone.WARNING, message=first_lines(group[0].waiver), tests=tests)

    return _bounded("Waived", largest_first(results, lambda result: result.waiver), item, limits)


def _missing(results: Sequence[Result], limits: Limits) -> Section:
    def item(group: Sequence[Result], named: Sequence[Result]) -> Item:
        tests = [Mention(result.test, place_of(result)) for result in named]
        return Item(_label(group), Tone.WARNING, message=first_lines(group[0].message), tests=tests)

    groups = largest_first(results, lambda result: result.message)
    return _bounded("Missing", groups, item, replace(limits, tests=limits.tests // 2))


def _cells(verdict: Verdict, limits: Limits) -> list[Section]:
    noted = [
        cell
        for cell in verdict.cells
        if cell.reason or cell.detail or not (cell.counts or cell.status is CellStatus.PASSED)
    ]
    noted.sort(key=lambda cell: _CELL_ORDER.index(cell.status))
    groups = grouped(noted, lambda cell: (cell.status, cell.reason, cell.detail))

    def section(title: str, alike: Sequence[Sequence[CellVerdict]]) -> Section:
        items = [
            Item(
                cells[0].status.value,
                STATUS_TONES[cells[0].status],
                cell_names([cell.key for cell in cells], verdict.cells),
                first_lines(cells[0].reason),
                excerpt(cells[0].detail, 2 * limits.excerpt_lines if index < limits.tracebacks else 3),
            )
            for index, cells in enumerate(alike[: 3 * limits.items])
        ]
        return Section(title, items, len(alike) - len(items))

    return [
        section("Cell details", [cells for cells in groups if cells[0].status not in _NOT_STARTED]),
        section("Not run", [cells for cells in groups if cells[0].status in _NOT_STARTED]),
    ]


def _audit(findings: Sequence[Finding], limits: Limits) -> Section:
    def item(group: Sequence[Finding], named: Sequence[Finding]) -> Item:
        first = group[0]
        label = first.kind.value + (f" ({len(group):,})" if len(group) > 1 else "")
        tests = [
            Mention(finding.test or cell, cell if finding.test else "")
            for finding in named
            if (cell := "/".join(filter(None, (finding.target, finding.group)))) or finding.test
        ]
        return Item(label, Tone.WARNING, message=first_lines(first.detail), tests=tests)

    def reason(finding: Finding) -> Hashable:
        return finding.kind, finding.detail, finding.blocking

    # Most machines lack some target, and what follows from that must not push the table off the screen.
    expected = [finding for finding in findings if finding.expected]
    folded = len(expected) > limits.tests // 2
    groups = largest_first((finding for finding in findings if not (folded and finding.expected)), reason)
    groups.sort(key=lambda group: not group[0].blocking)
    section = _bounded("Audit", groups, item, replace(limits, tests=limits.tests // 2))
    rest = largest_first(expected, reason) if folded else []
    counted = [item(group, ()) for group in rest[: limits.items // 2]]
    return Section("Audit", [*section.items, *counted], section.more_items + len(rest) - len(counted))


def _coverage(coverage: Coverage | None) -> Section:
    if coverage is None:
        return Section("Coverage", [])
    notes = [Item(message=first_lines(note)) for note in coverage.notes]
    return Section("Coverage", [Item(coverage.status.value, message=first_lines(coverage.summary)), *notes])


def _problems(problems: Sequence[str], limits: Limits) -> Section:
    items = [Item(message=first_lines(problem)) for problem in problems[: 3 * limits.items]]
    return Section("Problems with the run", items, len(problems) - len(items))


def _label(group: Sequence[Result], cause: str | None = None) -> str:
    return f"{len(group):,} {group[0].outcome.value}" + (f" ({one_line(cause, 40)})" if cause else "")


def _mention(result: Result) -> Mention:
    attempt = shown_attempt(result)
    return Mention(result.test, place_of(result), log=attempt.log if attempt else None, details=result_details(result))


def _bounded(
    title: str, groups: Sequence[Sequence[T]], item: Callable[[Sequence[T], Sequence[T]], Item], limits: Limits
) -> Section:
    """One item for each group, within the limits. `item` gets a group, and the members that it is to name."""
    few = sum(map(len, groups)) <= limits.tests
    items = []
    for group in groups if few else groups[: limits.items]:
        named = group if few else group[: limits.examples]
        items.append(replace(item(group, named), more_tests=len(group) - len(named)))
    return Section(title, items, len(groups) - len(items))
