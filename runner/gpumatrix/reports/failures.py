"""Which attempt explains a result, and which failures share a root."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from gpumatrix.events.attempt import Attempt
from gpumatrix.events.outcome import NOT_RUN, RED
from gpumatrix.reports.wording import gpu_names, listing
from gpumatrix.verdict.model import Result, Verdict
from gpumatrix.verdict.past import ChangeKind

T = TypeVar("T")

_NUMBER = re.compile(r"0x[0-9a-fA-F]+|GPU-[0-9a-f-]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_FRAME = re.compile(r"^\S+\.py:\d+(?=:)", re.MULTILINE)


def failed_attempts(result: Result) -> list[Attempt]:
    """Those that are held against the test."""
    return [attempt for attempt in result.attempts if attempt.outcome in RED and not attempt.crowded]


def has_tries(result: Result) -> bool:
    """Whether its attempts say more than the result does."""
    attempts = result.attempts
    if len(attempts) != 1:
        return bool(attempts)
    return attempts[0].outcome in RED or bool(attempts[0].log or attempts[0].files or attempts[0].remark)


def telling_attempt(result: Result) -> Attempt | None:
    """The first failure that the result quotes, or else its last failure."""
    failed = failed_attempts(result) or [attempt for attempt in result.attempts if attempt.outcome in RED]
    for attempt in failed:
        if (attempt.outcome, attempt.message) == (result.outcome, result.message):
            return attempt
    return failed[-1] if failed else None


def explanation(result: Result) -> tuple[str | None, str | None]:
    """Its cause and message. A flaky result may have neither, and then its failure speaks for it."""
    if result.message is None and (attempt := telling_attempt(result)):
        return result.cause or attempt.cause, attempt.message
    return result.cause, result.message


def remark(result: Result) -> str | None:
    """What the runner found out about a failure, such as that it passes alone."""
    return next((attempt.remark for attempt in reversed(result.attempts) if attempt.remark), None)


def is_old(result: Result) -> bool:
    return result.change is not None and ChangeKind.STILL_FAILING in result.change.kinds


def signature(result: Result) -> Hashable:
    """Equal for failures that differ only in sizes, addresses and other numbers."""
    cause, message = explanation(result)
    headline = (message or "")[:300].strip().partition("\n")[0]
    place = None
    # Unrelated assertions read alike once their numbers are masked, so their place tells them apart.
    if cause is None and (not headline or headline.startswith(("assert", "AssertionError"))):
        attempt = telling_attempt(result)
        frames = _FRAME.findall(attempt.traceback[-1000:]) if attempt and attempt.traceback else []
        place = frames[-1] if frames else result.test.partition("[")[0]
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
    return sorted(groups, key=lambda group: is_old(group[0]))


def patterns(groups: Sequence[Sequence[Result]], verdict: Verdict) -> list[str]:
    """Where each group's tests fail, such as "only on ada". Empty where the report has nothing to compare."""
    active = {cell.target for cell in verdict.cells if cell.counts.keys() - NOT_RUN}
    if len(active) < 2 or not groups:
        return [""] * len(groups)
    wanted = {result.test for group in groups for result in group}
    fates: defaultdict[tuple[str, str | None, str], list[Result]] = defaultdict(list)
    for result in verdict.results:
        if result.test in wanted and result.outcome not in NOT_RUN:
            fates[result.group, result.entry, result.test].append(result)
    models = {target: listing(gpu_names(c for c in verdict.cells if c.target == target)) for target in active}

    def pattern(group: Sequence[Result]) -> str:
        ran = [other for result in group for other in fates[result.group, result.entry, result.test]]
        failing = list(dict.fromkeys(result.target for result in group))
        others = [result for result in ran if result.target not in failing]
        names = listing(failing) + (f" ({models[failing[0]]})" if len(failing) == 1 and models.get(failing[0]) else "")
        if others:
            differently = listing(result.target for result in others if result.outcome in RED)
            return f"on {names}; fails in another way on {differently}" if differently else f"only on {names}"
        if len(failing) == 1:
            return f"on {names}; ran on no other target"
        return "on every target" if len(failing) == len(verdict.targets) else f"on every target that ran it: {names}"

    return [pattern(group) for group in groups]
