"""The metrics and the distances to the tolerances, as rows that set the targets side by side."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpumatrix.events.types import Metric
from gpumatrix.matrix.metrics import TOLERANCE
from gpumatrix.reports.failures import grouped
from gpumatrix.reports.wording import Tone
from gpumatrix.verdict.metric_words import describe_growth, describe_number, describe_value
from gpumatrix.verdict.model import Verdict

NEAR = 0.8  # of what is allowed
Row = Sequence[Metric]  # one metric of one test, on each target that has it


class Listing(NamedTuple):
    """Rows of one kind, the most notable first."""

    kind: str
    words: str  # they follow the number of rows
    tone: Tone | None
    rows: Sequence[Row]


def tolerance_listings(verdict: Verdict) -> list[Listing]:
    """A row may be of several kinds. The last listing has all."""
    rows = _rows(metric for metric in verdict.metrics if metric.name == TOLERANCE)
    rows.sort(key=lambda row: (is_over(furthest(row)), -furthest(row).value))
    moved = sorted(_with(rows, "worse", "better"), key=lambda row: -max(m.value - (m.reference or 0) for m in row if m.change))
    return [
        Listing("near", "near the limit", Tone.WARNING, [row for row in rows if any(map(is_near, row))]),
        Listing("moved", "moved since the baseline", Tone.WARNING, moved),
        Listing("over", "over the limit", Tone.BAD, [row for row in rows if any(map(is_over, row))]),
        Listing("all", "measured", None, rows),
    ]


def metric_listings(verdict: Verdict) -> list[Listing]:
    rows = _rows(metric for metric in verdict.metrics if metric.name != TOLERANCE)
    rows.sort(key=lambda row: max((m.change == "worse", bool(m.change), _relative_change(m)) for m in row), reverse=True)
    return [
        Listing("worse", "worse", Tone.BAD, _with(rows, "worse")),
        Listing("better", "better", Tone.GOOD, _with(rows, "better")),
        Listing("moved", "moved", Tone.WARNING, _with(rows, "moved")),
        Listing("all", "measured", None, rows),
    ]


def is_near(metric: Metric) -> bool:
    return metric.name == TOLERANCE and NEAR <= metric.value <= 1


def is_over(metric: Metric) -> bool:
    return metric.name == TOLERANCE and metric.value > 1


def furthest(row: Row) -> Metric:
    return max(row, key=lambda metric: metric.value)


def _rows(metrics: Iterable[Metric]) -> list[list[Metric]]:
    return grouped(metrics, lambda metric: (metric.group, metric.entry, metric.test, metric.name))


def _with(rows: Sequence[Row], *changes: str) -> list[Row]:
    return [row for row in rows if any(metric.change in changes for metric in row)]


def _relative_change(metric: Metric) -> float:
    return abs(metric.value / metric.reference - 1) if metric.reference else 0.0


def describe_row(row: Row) -> str:
    """Such as "ada 15 ms (+50%, worse), hopper 8 ms (no change)"."""
    text = ", ".join(f"{m.target} {describe_value(m.name, m.value)}" + (f" ({r})" if (r := _remarks(m)) else "") for m in row)
    if row[0].name != TOLERANCE:
        return f"{row[0].name}: {text}"
    worst = furthest(row)
    return f"{text}; {f'on {worst.target} ' if row[1:] else ''}{describe_error(worst)}"


def _remarks(metric: Metric) -> str:
    if metric.name == TOLERANCE:
        remarks = [describe_growth(metric) if metric.change or is_over(metric) else ""]
    else:
        remarks = [describe_growth(metric), metric.change or "", f"not judged: {metric.unjudged}" if metric.unjudged else ""]
    return ", ".join(filter(None, [*remarks, "reused" * metric.reused]))


def describe_error(metric: Metric) -> str:
    """Of a tolerance."""
    if not metric.error or not metric.value:
        return f"{'no difference' if not metric.value else 'an infinite difference'} at {metric.place}"
    allowed = describe_number(metric.error / metric.value) if metric.value < 1e9 else "none"
    return f"off by {describe_number(metric.error)} where {allowed} is allowed, at {metric.place}"
