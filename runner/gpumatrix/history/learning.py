"""What one run adds to history, and what history forgets."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from gpumatrix.history.model import Cost, History, Record

KEPT_DAYS = 90
_ALONE_DAYS = 30  # then it is given another chance to share
_USUAL_MIB = 2048


def learn(before: Cost | None, seen: Cost, crowded_by: str | None) -> Cost:
    """`seen` is one run's measure. `crowded_by` is what the test ran out of while sharing: a cause, or "time"."""
    if before is not None and seen.failure:  # it may have stopped short
        most = {name: max(getattr(before, name), getattr(seen, name)) for name in ("seconds", "ram_mib", "gpu_mib")}
        seen = replace(seen, **most, card_mib=seen.card_mib or before.card_mib)
    if crowded_by and not seen.failure and not _outgrew(before, seen, crowded_by):
        return replace(seen, alone_until=seen.day + _ALONE_DAYS)
    if before is not None and before.alone_until > seen.day:
        return replace(seen, alone_until=before.alone_until)
    return seen


def _outgrew(before: Cost | None, seen: Cost, crowded_by: str) -> bool:
    """Whether its new peak explains the trouble, so that packing by that peak will avoid it."""
    gpu, ram = (before.gpu_mib, before.ram_mib) if before is not None and before.ram_mib else (_USUAL_MIB, _USUAL_MIB)
    return {"cuda-oom": seen.gpu_mib > 1.25 * gpu, "host-oom": seen.ram_mib > 1.25 * ram}.get(crowded_by, False)


def without_old(history: History, today: int) -> History:
    """A copy, which the caller may add to."""
    sessions = {}
    for key, record in history.sessions.items():
        if tests := {test: cost for test, cost in record.tests.items() if today - cost.day <= KEPT_DAYS}:
            sessions[key] = Record(tests, record.overlap, record.startup)
    return History(sessions)


def covered_seconds(spans: Iterable[tuple[float, float]]) -> float:
    """For how long at least one of these (start, length) pairs lasted."""
    total, reached = 0.0, 0.0
    for start, length in sorted(spans):
        if (end := start + length) > reached:
            total += length if start > reached else end - reached
            reached = end
    return total
