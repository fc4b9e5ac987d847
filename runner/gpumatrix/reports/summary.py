"""The sections under the grid (failures, flaky tests, ...), as data that the terminal and Markdown lay out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from gpumatrix.events.types import RED, Display, Outcome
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
    own_words,
    quotation,
    shown_attempt,
    signature,
    targets_in_turn,
    where_they_fail,
)
from gpumatrix.reports.metrics import Listing, Row, describe_row, metric_listings, tolerance_listings
from gpumatrix.reports.time_spent import describe_time
from gpumatrix.reports.wording import (
    CHANGE_TITLES,
    STATUS_TONES,
    Tone,
    cell_names,
    describe_amount,
    describe_change,
    has_change,
    listing,
    place_of,
    plural,
    result_details,
)
from gpumatrix.verdict.amounts import amount_of
from gpumatrix.verdict.model import (
    AbsentTest,
    CellStatus,
    CellVerdict,
    ChangeKind,
    Coverage,
    EarlierResult,
    Finding,
    FindingKind,
    Result,
    Verdict,
    WarningKind,
)

T = TypeVar("T")

_NOT_STARTED = (CellStatus.UNAVAILABLE, CellStatus.DESELECTED)
_CELL_ORDER = (CellStatus.FAILED, CellStatus.INCOMPLETE, CellStatus.PASSED, *_NOT_STARTED)
_MEANINGS = {
    FindingKind.NEVER_RAN: "ran on no target",
    FindingKind.NO_GROUP: "no group runs all of these",
    FindingKind.NO_GPU_USE: "no test touched the GPU",
    FindingKind.OTHER_CUDA: "loaded another CUDA version than is stated",
    FindingKind.HIDDEN_SKIP: "skipped, and pytest saw a pass",
    FindingKind.STALE_WAIVER: "expired, or no longer needed",
    FindingKind.LEAK: "left a process running",
    FindingKind.REUSE_MISS: "failed, and --reuse would have left it out",
    FindingKind.NOT_JUDGED: "a rule of `metrics` had nothing to judge",
}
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
    tracebacks: int  # the kinds of failure that are quoted, where `quoted_lines` is too little for all
    excerpt_lines: int  # the least for each
    quoted_lines: int  # shared by all kinds of failure for their tracebacks, and again for their output
    heeds_quiet: bool = True  # pytest's -q leaves out the cells that did not run


@dataclass(frozen=True)
class Mention:
    """A test that an item names."""

    test: str
    where: str = ""
    note: str = ""  # the report's own words
    log: str | None = None
    repro: str = ""
    details: str = ""
    bisect: str | None = None


@dataclass(frozen=True)
class Item:
    """One entry of a section, such as all the tests that failed in one way."""

    label: str = ""  # the report's own words
    tone: Tone | None = None
    where: str = ""
    message: Sequence[str] = ()
    excerpt: Sequence[str] = ()
    advice: str | None = None
    command: str | None = None  # what the advice says to run
    tests: Sequence[Mention] = ()
    more_tests: int = 0


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[Item]
    more_items: int = 0


def summary_sections(verdict: Verdict, limits: Limits) -> list[Section]:
    displays = verdict.displays
    hidden = {cell for cell, display in displays.items() if not display.summary}
    notable = [r for r in verdict.results if r.outcome in _NOTABLE and (r.target, r.group) not in hidden]
    hidden |= {cell for cell, display in displays.items() if not display.warnings}
    red, flaky, waived, missing = (
        [result for result in notable if result.outcome in outcomes]
        for outcomes in (RED, {Outcome.FLAKY}, {Outcome.WAIVED}, {Outcome.MISSING})
    )
    groups = failure_groups(red)
    new, old = ([group for group in groups if is_old(group[0]) is wanted] for wanted in (False, True))
    advice = dict(verdict.advice)
    shorter = replace(
        limits, items=limits.items // 2, tests=limits.tests // 2, examples=1, tracebacks=0, quoted_lines=0
    )
    title = CHANGE_TITLES[ChangeKind.NEW_FAILURE] if verdict.comparison else "Failures"
    sections = [
        _failures(title, new, verdict, advice, limits),
        _environment_changes(verdict, limits),
        _failures(CHANGE_TITLES[ChangeKind.STILL_FAILING], old, verdict, advice, shorter if new else limits),
        *_other_changes(verdict, limits),
        _measurements("Metrics", metric_listings(verdict), limits),
        _measurements("Tolerances", tolerance_listings(verdict), limits, closest_only=True),
        _repeats([*red, *flaky, *waived], verdict.repeat, limits),
        _flaky(flaky, limits),
        _waived(waived, limits),
        _missing(missing, limits),
        *_cells(verdict, limits),
        _warnings([kind for kind in verdict.warnings if not hidden.issuperset(kind.cells)], limits),
        _audit(verdict.audit, limits, in_full=verbosity(verdict) > 0),
        _reuse_check(verdict),
        _time(verdict, limits),
        _coverage(verdict.coverage),
        _problems([p for p in verdict.problems if not verdict.coverage or p != verdict.coverage.summary], limits),
    ]
    return [section for section in sections if section.items]


def verbosity(verdict: Verdict) -> int:
    """Negative only if every cell is quiet."""
    return max((display.verbosity for display in verdict.displays.values()), default=0)


def _failures(
    title: str, groups: Sequence[Sequence[Result]], verdict: Verdict, advice: dict[str, str], limits: Limits
) -> Section:
    """Removes from `advice` what it shows, so that each cause's advice appears once."""
    places = iter(where_they_fail(groups[: max(limits.items, limits.tests)], verdict))
    displays = verdict.displays
    if 0 < len(groups) * limits.excerpt_lines <= limits.quoted_lines:
        lengths = itertools.repeat(limits.quoted_lines // len(groups), len(groups))
    else:
        lengths = itertools.repeat(limits.excerpt_lines, limits.tracebacks)

    def mention(result: Result, own: str, is_first: bool) -> Mention:
        """Failures of one kind mostly have one commit to find."""
        failed = len(failed_attempts(result))
        note = f"failed {failed} times" if failed > 1 and verdict.repeat == 1 else ""
        return replace(_mention(result, own), note=note, repro=result.repro, bisect=result.bisect if is_first else None)

    def item(group: Sequence[Result], named: Sequence[Result]) -> Item:
        cause, message = explanation(group[0])
        attempt, length = shown_attempt(group[0]), next(lengths, 0)
        display = displays.get((group[0].target, group[0].group), Display())
        quoted = quotation(attempt, display, length) if attempt and length else []
        said = first_lines(message)
        if said[1:] and any(said[1].removesuffix(" ...").strip() in line for line in quoted):
            del said[1:]
        own = own_words(group)
        advised = advice.pop(cause, None) if cause else None
        return Item(
            _label(group, cause),
            Tone.BAD,
            next(places) or ("on " + listing(result.target for result in group) if len(named) < len(group) else ""),
            _as_example(said, group[0], own),
            quoted,
            advised,
            group[0].advice_command if advised else None,
            [mention(result, own[at], at == 0) for at, result in enumerate(named)],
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
        return Item(describe_amount(amount_of(group)), Tone.WARNING, message=[one_line(group[0].reason)], tests=tests)

    groups = largest_first(absences, lambda absence: absence.reason)
    fewer = replace(limits, items=limits.items // 2, tests=limits.tests // 2)
    return _bounded(CHANGE_TITLES[ChangeKind.NO_LONGER_RUNS], groups, item, fewer)


def _measurements(title: str, listings: Sequence[Listing], limits: Limits, *, closest_only: bool = False) -> Section:
    """The rows that stand out. Where none does, the first of all."""

    described: set[int] = set()

    def mention(row: Row) -> Mention:
        details = "" if id(row) in described else describe_row(row)
        described.add(id(row))
        where = "/".join(filter(None, (row[0].group, row[0].entry)))
        return Mention(row[0].test, where, "" if details else "as above", details=details)

    *kinds, every = listings
    notable = [each for each in kinds if each.rows]
    if closest_only and every.rows and not notable:
        return Section(title, [Item(f"{len(every.rows):,} measured; the closest is", tests=[mention(every.rows[0])])])
    most = limits.items
    items = [
        Item(f"{len(rows):,} {words}", tone, tests=[*map(mention, rows[:most])], more_tests=len(rows[most:]))
        for _, words, tone, rows in notable or [every]
        if rows
    ]
    return Section(title, items)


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
        own = own_words(group)
        said = _as_example(first_lines(message), group[0], own)
        return Item(_label(group, cause), Tone.WARNING, message=said, tests=list(map(_mention, named, own)))

    return _bounded("Flaky", list(map(targets_in_turn, largest_first(results, signature))), item, limits)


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

    is_quiet = limits.heeds_quiet and verbosity(verdict) < 0
    return [
        section("Details", [cells for cells in groups if cells[0].status not in _NOT_STARTED]),
        section("Not run", [cells for cells in groups if cells[0].status in _NOT_STARTED and not is_quiet]),
    ]


def _warnings(kinds: Sequence[WarningKind], limits: Limits) -> Section:
    def item(kind: WarningKind) -> Item:
        when = f"in {plural(kind.tests, 'test')}" if kind.tests else "while collecting"
        text = ": ".join(filter(None, (kind.place, kind.category, kind.message.strip().partition("\n")[0])))
        named = [Mention(test) for test in kind.examples[:1] if test.partition("::")[0] not in kind.place]
        return Item(when, Tone.WARNING, f"on {listing(kind.targets)}", [one_line(text)], tests=named)

    return Section("Warnings", [item(kind) for kind in kinds[: limits.items]], max(0, len(kinds) - limits.items))


def _reuse_check(verdict: Verdict) -> Section:
    reusable = sum(cell.reusable for cell in verdict.cells)
    if not reusable:
        return Section("", [])
    tried = [result for result in verdict.results if result.attempts]
    ran = [(result.duration, result.attempts[-1].reusable) for result in tried]
    noun = "test" if amount_of(tried).tests == len(tried) else "result"
    share = sum(seconds for seconds, spared in ran if spared) / (sum(seconds for seconds, _ in ran) or 1)
    misses = sum(finding.kind is FindingKind.REUSE_MISS for finding in verdict.audit)
    text = f"--reuse would have left out {reusable:,} of {plural(len(ran), noun)}, with {share:.0%} of their time."
    label = f"{misses:,} missed" if misses else "no miss"
    return Section("Reuse", [Item(label, Tone.BAD if misses else Tone.GOOD, message=[text])])


def _audit(findings: Sequence[Finding], limits: Limits, *, in_full: bool) -> Section:
    """What does not decide the run takes one line for each kind, so that the table stays on the screen."""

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

    def count(alike: Sequence[Finding]) -> Item:
        first = min(alike, key=lambda finding: finding.expected)
        example = first.test or f"{first.target}/{first.group}"
        text = f"{_MEANINGS[first.kind]} ({one_line(example, 100)}, ...)"
        if expected := sum(finding.expected for finding in alike):
            text += f"; {expected:,} waived, or left to other targets"
        return Item(f"{alike[0].kind.value} ({len(alike):,})", Tone.WARNING, message=[text])

    kinds = grouped((finding for finding in findings if not finding.blocking), lambda finding: finding.kind)
    counted = [alike for alike in kinds if len(alike) > limits.examples and not in_full]
    folded = {alike[0].kind for alike in counted}
    groups = largest_first((finding for finding in findings if finding.blocking or finding.kind not in folded), reason)
    groups.sort(key=lambda group: not group[0].blocking)
    section = _bounded("Audit", groups, item, replace(limits, tests=limits.tests // 2))
    return replace(section, items=[*section.items, *map(count, counted)])


def _time(verdict: Verdict, limits: Limits) -> Section:
    """Unless --durations asks, only the slowest cell for each change that would save much."""
    asked = any(display.durations is not None for display in verdict.displays.values())
    items: list[Item] = []
    for cell in sorted(verdict.cells, key=lambda cell: -cell.seconds):
        if spent := cell.time_spent:
            advice = None if any(item.advice == spent.advice for item in items) else spent.advice
            if asked or (advice and verbosity(verdict) >= 0):
                items.append(Item(f"{cell.target}/{cell.group}", message=[describe_time(spent)], advice=advice))
    return Section("Where the time went", items[: 3 * limits.items], max(0, len(items) - 3 * limits.items))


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


def _as_example(said: Sequence[str], result: Result, own: Sequence[str]) -> Sequence[str]:
    """One failure's numbers must not pass for those of all."""
    return [f"For example, on {one_line(result.target)}:", *said] if any(own) else said


def _mention(result: Result, own: str) -> Mention:
    attempt, details = shown_attempt(result), "; ".join(filter(None, (own, result_details(result))))
    return Mention(result.test, place_of(result), log=attempt.log if attempt else None, details=details)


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
