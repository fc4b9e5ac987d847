"""Which attempt explains a result, and which failures share a root."""

from __future__ import annotations

import re
from collections.abc import Hashable

from gpumatrix.events.outcome import RED
from gpumatrix.verdict.model import Attempt, Result

_NUMBER = re.compile(r"0x[0-9a-fA-F]+|GPU-[0-9a-f-]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_FRAME = re.compile(r"^\S+\.py:\d+(?=:)", re.MULTILINE)


def failed_attempts(result: Result) -> list[Attempt]:
    """Those that are held against the test."""
    return [attempt for attempt in result.attempts if attempt.outcome in RED and not attempt.crowded]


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
