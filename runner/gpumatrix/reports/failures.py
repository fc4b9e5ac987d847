"""Picks the attempt that explains a failure, groups failures that are alike, and shortens their tracebacks."""

from __future__ import annotations

import itertools
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from gpumatrix.events.types import NOT_RUN, RED, Attempt, Display, Outcome
from gpumatrix.reports.escaping import readable, shorten
from gpumatrix.reports.wholes import wholes_around
from gpumatrix.reports.wording import gpu_names, has_change, listing
from gpumatrix.verdict.amounts import TestKey, key_of
from gpumatrix.verdict.model import ChangeKind, Result, Verdict

T = TypeVar("T")

_NUMBER = re.compile(r"0x[0-9a-fA-F]+|GPU-[0-9a-f-]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_FRAME = re.compile(r"^\S+\.py:\d+(?=:)")
_MESSAGE_LINES = 4
_MESSAGE_LENGTH = 400
_OWN_LINES = 3
_LONGEST_LINE = 1000
_DUMP_LINES = 12  # beyond these, a stack dump has only pytest's own frames
_DUMP = "(most recent call first):"
_SECTION = re.compile(r"^\[((?:Captured )?(stdout|stderr|log)(?: setup| call| teardown)?)\]$", re.MULTILINE)
_SANITIZER_MARK = "========="
_SANITIZER_HEADING = f"{_SANITIZER_MARK} COMPUTE-SANITIZER"
_HOST_STACK = re.compile(r" +(?:Saved host backtrace|Host Frame:)")


def failed_attempts(result: Result) -> list[Attempt]:
    """Those that are held against the test: not one that ran out of memory or time while sharing a GPU."""
    return [attempt for attempt in result.attempts if attempt.outcome in RED and not attempt.crowded]


def has_notable_attempts(result: Result) -> bool:
    """Whether its attempts say more than the result does."""
    attempts = result.attempts
    if len(attempts) != 1:
        return bool(attempts)
    return attempts[0].outcome in RED or bool(attempts[0].log or attempts[0].files or attempts[0].remark)


def shown_attempt(result: Result) -> Attempt | None:
    """The attempt whose traceback reports show: the first failure that the result quotes, or else the last."""
    failed = failed_attempts(result) or [attempt for attempt in result.attempts if attempt.outcome in RED]
    for attempt in failed:
        if (attempt.outcome, attempt.message) == (result.outcome, result.message):
            return attempt
    return failed[-1] if failed else None


def explanation(result: Result) -> tuple[str | None, str | None]:
    """Its cause and message. A flaky result may have neither, and then those of its failure are taken."""
    if result.message is None and (attempt := shown_attempt(result)) and not attempt.crowded:
        return result.cause or attempt.cause, attempt.message
    return result.cause, result.message


def is_old(result: Result) -> bool:
    return has_change(result, ChangeKind.STILL_FAILING)


def signature(result: Result) -> Hashable:
    """Equal for failures that differ only in sizes, addresses and other numbers."""
    cause, message = explanation(result)
    headline = (message or "")[:300].strip().partition("\n")[0]
    place = None
    # Unrelated assertions read alike once their numbers are masked, so their place tells them apart.
    if cause is None and (not headline or headline.startswith(("assert", "AssertionError"))):
        attempt = shown_attempt(result)
        lines = attempt.traceback[-1000:].split("\n") if attempt and attempt.traceback else []
        frame = next(filter(None, map(_FRAME.match, reversed(lines))), None)
        place = frame[0] if frame else result.test.partition("[")[0]
    return result.outcome, cause, _NUMBER.sub("0", headline), place


def grouped(members: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: defaultdict[Hashable, list[T]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return list(groups.values())


def largest_first(members: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    return sorted(grouped(members, key), key=len, reverse=True)


def failure_groups(results: Iterable[Result]) -> list[list[Result]]:
    """The red results by signature: first the new failures, and then those that the baseline had too."""
    groups = largest_first((r for r in results if r.outcome in RED), lambda r: (signature(r), is_old(r)))
    return sorted(map(targets_in_turn, groups), key=lambda group: is_old(group[0]))


def targets_in_turn(results: Sequence[Result]) -> list[Result]:
    """So that the first few, which reports name, are not all of one target."""
    turns = itertools.zip_longest(*grouped(results, lambda result: result.target))
    return [result for turn in turns for result in turn if result is not None]


def own_words(group: Sequence[Result]) -> list[str]:
    """For each of these alike failures, the lines of its message that not all of them have, such as its numbers."""
    messages = [explanation(result)[1] for result in group]
    if len(set(messages)) == 1:
        return [""] * len(group)
    lines = {message: dict.fromkeys(map(str.strip, _lines((message or "")[:2000]))) for message in set(messages)}
    having = Counter(line for each in lines.values() for line in each)
    own = {message: [line for line in each if having[line] < len(lines)] for message, each in lines.items()}
    return [shorten("; ".join(own[message][:_OWN_LINES]), _MESSAGE_LENGTH) for message in messages]


def where_they_fail(groups: Sequence[Sequence[Result]], verdict: Verdict) -> list[str]:
    """Where each group's tests fail, such as "only on ada". Empty where the report has nothing to compare."""
    active = {cell.target for cell in verdict.cells if cell.counts.keys() - NOT_RUN}
    if len(active) < 2 or not groups:
        return [""] * len(groups)
    related = _related({key_of(result) for group in groups for result in group}, verdict.results)
    models = {target: listing(gpu_names(c for c in verdict.cells if c.target == target)) for target in active}

    def describe(group: Sequence[Result]) -> str:
        failing = [target for target in verdict.targets if any(result.target == target for result in group)]
        members, tests = set(map(id, group)), dict.fromkeys(map(key_of, group))
        rest = [pair for key in tests for pair in related[key] if id(pair[0]) not in members]
        names = listing(failing) + (f" ({models[failing[0]]})" if len(failing) == 1 and models.get(failing[0]) else "")
        elsewhere = [result for result, counts in rest if counts and result.target not in failing]
        troubles = grouped(((_trouble(other, group[0]), other.target) for other in elsewhere), lambda pair: pair[0])
        if also := [f"{same[0][0]} on {listing(target for _, target in same)}" for same in troubles if same[0][0]]:
            return "; ".join([f"on {names}", *also])
        if any(result.target not in failing for result, _ in rest):
            return f"only on {names}"
        if rest:
            return f"on {names}, but not each test on each" if len(failing) > 1 else f"on {names}"
        if len(failing) == 1:
            return f"on {names}; ran on no other target"
        return "on every target" if len(failing) == len(verdict.targets) else f"on every target that ran it: {names}"

    return [describe(group) for group in groups]


def _related(wanted: set[TestKey], results: Sequence[Result]) -> dict[TestKey, list[tuple[Result, bool]]]:
    """The results that tell how each fares, and whether their outcome counts.

    A file's failure counts for its tests. A test's result only shows that its file could be imported.
    """
    related: dict[TestKey, list[tuple[Result, bool]]] = {key: [] for key in wanted}
    names, around = {test for _, _, test in wanted}, wholes_around(results)
    inside = defaultdict(list)
    for key in wanted:
        for whole in around(key) if around else ():
            inside[whole].append(key)
    names.update(test for _, _, test in inside)
    for result in results:
        if result.test in names and result.outcome not in NOT_RUN:
            for key in {key_of(result), *inside.get(key_of(result), ())} & wanted:
                related[key].append((result, True))
        for whole in around(key_of(result)) if around else ():
            if whole in wanted:
                related[whole].append((result, False))
    return related


def _trouble(other: Result, failure: Result) -> str:
    """How the same test went wrong on another target, if it did."""
    if other.outcome not in RED:
        return {Outcome.WAIVED: "fails under a waiver", Outcome.FLAKY: "flaky"}.get(other.outcome, "")
    if other.test != failure.test and other.cause == "collection" != failure.cause:
        return "cannot be imported"
    if signature(other) != signature(failure):
        return "fails in another way"
    return "was already failing" if is_old(other) else "newly fails"


def first_lines(text: str | None) -> list[str]:
    lines = _lines(text)
    kept: list[str] = []
    for line in lines[:_MESSAGE_LINES]:
        if sum(map(len, kept)) < _MESSAGE_LENGTH:
            kept.append(shorten(line, _MESSAGE_LENGTH))
    if len(kept) < len(lines):
        kept[-1] += " ..."
    return kept


def excerpt(text: str | None, count: int) -> list[str]:
    """The lines nearest to the fault: the last, but in a stack dump or a sanitizer's report the first."""
    lines = [line for line in _lines(text) if not line.startswith("_ _ _ _")]
    dump = next((index for index, line in enumerate(lines) if line.endswith(_DUMP)), None)
    if lines and lines[0] == _SANITIZER_HEADING and lines[-1].startswith(_SANITIZER_MARK):
        findings = (line.removeprefix(_SANITIZER_MARK) for line in lines[1:])
        kept = [line for line in findings if line and not _HOST_STACK.match(line)][:count]
    elif dump is None:
        failing = max((index for index, line in enumerate(lines) if line.startswith(">   ")), default=len(lines))
        if failing < len(lines) - count:  # a long explanation must not push out the line that pytest points at
            kept = [*lines[failing : failing + count - 2], "...", lines[-1]]
        else:
            kept = lines[-count:]
    else:
        dump = next((index for index, line in enumerate(lines) if line.startswith("Current thread")), dump)
        kept = lines[dump : dump + count]
    return textwrap.dedent("\n".join(shorten(line, 200) for line in kept)).splitlines()


def quotation(attempt: Attempt, display: Display, count: int) -> list[str]:
    """Its traceback and its output as pytest shows them, in at most `count` lines each."""
    traceback = attempt.traceback or ""
    if display.traceback == "no" and traceback:
        return []
    if display.traceback == "line" and _FRAME.match(last := traceback.rpartition("\n")[2]):
        return _lines(last)
    count = sys.maxsize if display.full_trace else count
    lines = _whole_lines(indented(traceback))
    if not display.full_trace and (_DUMP in traceback or traceback.startswith(_SANITIZER_HEADING)):
        lines = excerpt(traceback, min(count, _DUMP_LINES))
    elif len(lines) > count:
        lines = excerpt(traceback, count) if count <= 2 * _DUMP_LINES else _without_middle(lines, count)
    output = _captured(attempt.output or "", display.show_capture)
    return lines + _without_middle(output, count)


def indented(traceback: str) -> str:
    """pytest strips the first line of its indent."""
    return "    " * traceback.startswith(("def ", "async def ", "@")) + traceback


def _captured(output: str, wanted: str) -> list[str]:
    first, *parts = _SECTION.split(output)
    lines = _whole_lines(first) if wanted != "no" else []
    for title, stream, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if wanted in ("all", stream):
            lines += [f"----- {title} -----", *_whole_lines(text)]
    return lines


def _without_middle(lines: list[str], count: int) -> list[str]:
    if len(lines) <= count:
        return lines
    head = max(1, count // 4)
    return [*lines[:head], f"... {len(lines) - count + 1:,} more lines are in the log ...", *lines[head - count + 1 :]]


def _whole_lines(text: str) -> list[str]:
    lines = readable(text).expandtabs(4).strip("\n").split("\n") if text.strip() else []
    return [shorten(line.rstrip(), _LONGEST_LINE) for line in lines]


def _lines(text: str | None) -> list[str]:
    lines = readable(shorten(text or "", 20_000)).expandtabs(4).split("\n")
    return [line.rstrip() for line in lines if line.strip()]
