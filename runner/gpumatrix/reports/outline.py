"""What the summaries say under the grid, folded and bounded. The terminal and Markdown each lay it out."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from gpumatrix.events.outcome import RED, Outcome
from gpumatrix.reports.failures import explanation, failed_attempts, signature, telling_attempt
from gpumatrix.reports.text import one_line, readable, shorten
from gpumatrix.reports.wording import STATUS_TONES, Tone, listing, plural
from gpumatrix.verdict.model import Cell, CellStatus, Finding, Result, Verdict

T = TypeVar("T")

_CELL_ORDER = (
    CellStatus.FAILED,
    CellStatus.INCOMPLETE,
    CellStatus.PASSED,
    CellStatus.UNAVAILABLE,
    CellStatus.DESELECTED,
)
_MESSAGE_LINES = 4
_MESSAGE_LENGTH = 400


@dataclass(frozen=True)
class Limits:
    items: int  # in a section
    tests: int  # a section with no more tests than this names them all
    examples: int  # the tests that an item names otherwise
    tracebacks: int  # they are quoted if there are no more kinds of failure than this
    excerpt_lines: int


@dataclass(frozen=True)
class Mention:
    test: str
    where: str = ""
    note: str = ""  # the report's own words
    log: str | None = None
    repro: str = ""


@dataclass(frozen=True)
class Item:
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


def outline(verdict: Verdict, limits: Limits) -> list[Section]:
    red, flaky, waived, missing = (
        [result for result in verdict.results if result.outcome in outcomes]
        for outcomes in (RED, {Outcome.FLAKY}, {Outcome.WAIVED}, {Outcome.MISSING})
    )
    sections = [
        _failures(red, verdict, limits),
        _repeats([*red, *flaky, *waived], verdict.repeat, limits),
        _flaky(flaky, limits),
        _waived(waived, limits),
        _missing(missing, limits),
        *_cells(verdict, limits),
        _audit(verdict.audit, limits),
        _problems(verdict.problems, limits),
    ]
    return [section for section in sections if section.items]


def _failures(results: Sequence[Result], verdict: Verdict, limits: Limits) -> Section:
    groups = _largest_first(results, signature)
    advice = dict(verdict.advice)

    def item(group: Sequence[Result], named: Sequence[Result]) -> Item:
        cause, message = explanation(group[0])
        attempt = telling_attempt(group[0])
        quoted = (attempt.traceback or attempt.output) if attempt and len(groups) <= limits.tracebacks else None
        return Item(
            _label(group, cause),
            Tone.BAD,
            "on " + listing(result.target for result in group) if len(named) < len(group) else "",
            _message(message),
            _excerpt(quoted, limits.excerpt_lines),
            advice.pop(cause, None) if cause else None,  # said once for each cause
            [replace(_mention(result, _tries(result, verdict.repeat)), repro=result.repro) for result in named],
        )

    return _section("Failures", groups, item, limits)


def _tries(result: Result, repeat: int) -> str:
    failed = len(failed_attempts(result))
    return f"failed {failed} times" if failed > 1 and repeat == 1 else ""


def _repeats(results: Sequence[Result], repeat: int, limits: Limits) -> Section:
    failed = [result for result in results if failed_attempts(result)] if repeat > 1 else []
    failed.sort(key=lambda result: -len(failed_attempts(result)))
    named = [Mention(result.test, _where(result), _share_that_failed(result)) for result in failed[: 2 * limits.tests]]
    items = [Item(tests=named, more_tests=len(failed) - len(named))] if failed else []
    return Section(f"Repeated {repeat:,} times", items)


def _share_that_failed(result: Result) -> str:
    runs = sum(not attempt.crowded for attempt in result.attempts)
    return f"{len(failed_attempts(result)):,} of {plural(runs, 'run')} failed"


def _flaky(results: Sequence[Result], limits: Limits) -> Section:
    def item(group: Sequence[Result], named: Sequence[Result]) -> Item:
        cause, message = explanation(group[0])
        tests = [_mention(result) for result in named]
        return Item(_label(group, cause), Tone.WARNING, message=_message(message), tests=tests)

    return _section("Flaky", _largest_first(results, signature), item, limits)


def _waived(results: Sequence[Result], limits: Limits) -> Section:
    def item(group: Sequence[Result], named: Sequence[Result]) -> Item:
        tests = [Mention(result.test, _where(result)) for result in named]
        return Item(_label(group), Tone.WARNING, message=_message(group[0].waiver), tests=tests)

    return _section("Waived", _largest_first(results, lambda result: result.waiver), item, limits)


def _missing(results: Sequence[Result], limits: Limits) -> Section:
    def item(group: Sequence[Result], named: Sequence[Result]) -> Item:
        tests = [Mention(result.test, _where(result)) for result in named]
        return Item(_label(group), Tone.WARNING, message=_message(group[0].message), tests=tests)

    groups = _largest_first(results, lambda result: result.message)
    return _section("Missing", groups, item, replace(limits, tests=limits.tests // 2))


def _cells(verdict: Verdict, limits: Limits) -> list[Section]:
    noted = [
        cell
        for cell in verdict.cells
        if cell.reason or cell.detail or not (cell.counts or cell.status is CellStatus.PASSED)
    ]
    noted.sort(key=lambda cell: _CELL_ORDER.index(cell.status))
    groups = _grouped(noted, lambda cell: (cell.status, cell.reason, cell.detail))

    def section(title: str, alike: Sequence[Sequence[Cell]]) -> Section:
        items = [
            Item(
                cells[0].status.value,
                STATUS_TONES[cells[0].status],
                _cell_names(cells, verdict.cells),
                _message(cells[0].reason),
                _excerpt(cells[0].detail, 2 * limits.excerpt_lines if index < limits.tracebacks else 3),
            )
            for index, cells in enumerate(alike[: 3 * limits.items])
        ]
        return Section(title, items, len(alike) - len(items))

    left_out = (CellStatus.UNAVAILABLE, CellStatus.DESELECTED)
    return [
        section("Cell details", [cells for cells in groups if cells[0].status not in left_out]),
        section("Not run", [cells for cells in groups if cells[0].status in left_out]),
    ]


def _cell_names(cells: Sequence[Cell], every: Sequence[Cell]) -> str:
    """A whole column is named `target/*`, and a whole row `*/group`."""
    columns = _whole(Counter(cell.target for cell in cells), Counter(cell.target for cell in every))
    rows = _whole(Counter(cell.group for cell in cells), Counter(cell.group for cell in every))
    return listing(
        f"{cell.target}/*" if cell.target in columns else f"{'*' if cell.group in rows else cell.target}/{cell.group}"
        for cell in cells
    )


def _whole(some: Counter[str], every: Counter[str]) -> set[str]:
    return {name for name, count in some.items() if count == every[name] > 1}


def _audit(findings: Sequence[Finding], limits: Limits) -> Section:
    def item(group: Sequence[Finding], named: Sequence[Finding]) -> Item:
        first = group[0]
        label = first.kind.value + (f" ({len(group):,})" if len(group) > 1 else "")
        tests = [
            Mention(finding.test or where, where if finding.test else "")
            for finding in named
            if (where := "/".join(filter(None, (finding.target, finding.group)))) or finding.test
        ]
        return Item(label, Tone.WARNING, message=_message(first.detail), tests=tests)

    def reason(finding: Finding) -> Hashable:
        return finding.kind, finding.detail, finding.blocking

    # Most machines lack some target, and what follows from that must not push the table off the screen.
    expected = [finding for finding in findings if finding.expected]
    folded = len(expected) > limits.tests // 2
    groups = _largest_first((finding for finding in findings if not (folded and finding.expected)), reason)
    groups.sort(key=lambda group: not group[0].blocking)
    section = _section("Audit", groups, item, replace(limits, tests=limits.tests // 2))
    rest = _largest_first(expected, reason) if folded else []
    counted = [item(group, ()) for group in rest[: limits.items // 2]]
    return Section("Audit", [*section.items, *counted], section.more_items + len(rest) - len(counted))


def _problems(problems: Sequence[str], limits: Limits) -> Section:
    items = [Item(message=_message(problem)) for problem in problems[: 3 * limits.items]]
    return Section("Problems with the run", items, len(problems) - len(items))


def _section(
    title: str, groups: Sequence[Sequence[T]], item: Callable[[Sequence[T], Sequence[T]], Item], limits: Limits
) -> Section:
    few = sum(map(len, groups)) <= limits.tests
    items = []
    for group in groups if few else groups[: limits.items]:
        named = group if few else group[: limits.examples]
        items.append(replace(item(group, named), more_tests=len(group) - len(named)))
    return Section(title, items, len(groups) - len(items))


def _grouped(members: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: defaultdict[Hashable, list[T]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return list(groups.values())


def _largest_first(members: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    return sorted(_grouped(members, key), key=len, reverse=True)


def _label(group: Sequence[Result], cause: str | None = None) -> str:
    return f"{len(group):,} {group[0].outcome.value}" + (f" ({one_line(cause, 40)})" if cause else "")


def _where(result: Result) -> str:
    return "/".join(filter(None, (result.target, result.group, result.entry)))


def _mention(result: Result, note: str = "") -> Mention:
    attempt = telling_attempt(result)
    return Mention(result.test, _where(result), note, attempt.log if attempt else None)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in readable(text).expandtabs(4).split("\n") if line.strip()]


def _message(text: str | None) -> list[str]:
    lines = _lines(shorten(text or "", 20_000))
    kept: list[str] = []
    for line in lines[:_MESSAGE_LINES]:
        if sum(map(len, kept)) < _MESSAGE_LENGTH:
            kept.append(shorten(line, _MESSAGE_LENGTH))
    if len(kept) < len(lines):
        kept[-1] += " ..."
    return kept


def _excerpt(text: str | None, count: int) -> list[str]:
    """The lines nearest to the fault: the last, but in a stack dump the first."""
    lines = _lines(shorten(text or "", 20_000))
    dump = next((index for index, line in enumerate(lines) if line.endswith("(most recent call first):")), None)
    if dump is None:
        failing = max((index for index, line in enumerate(lines) if line.startswith(">   ")), default=len(lines))
        if failing < len(lines) - count:  # a long explanation must not push out the line that pytest points at
            kept = [*lines[failing : failing + count - 2], "...", lines[-1]]
        else:
            kept = lines[-count:]
    else:
        dump = next((index for index, line in enumerate(lines) if line.startswith("Current thread")), dump)
        kept = lines[dump : dump + count]
    return textwrap.dedent("\n".join(shorten(line, 200) for line in kept)).splitlines()
