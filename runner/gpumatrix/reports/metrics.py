"""The metrics and the distances to the tolerances, as rows that set the targets side by side."""

from __future__ import annotations

import math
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
    moved = sorted(_with(rows, "worse", "better"), key=lambda row: -max(map(_growth, row)))
    return [
        Listing("near", "near the limit", Tone.WARNING, [row for row in rows if any(map(is_near, row))]),
        Listing("moved", "moved since the baseline", Tone.WARNING, moved),
        Listing("over", "over the limit", Tone.BAD, [row for row in rows if any(map(is_over, row))]),
        Listing("all", "measured", None, rows),
    ]


def metric_listings(verdict: Verdict) -> list[Listing]:
    rows = _rows(metric for metric in verdict.metrics if metric.name != TOLERANCE)
    rows.sort(key=lambda row: max(map(_weight, row)), reverse=True)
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


def _growth(metric: Metric) -> float:
    return metric.value - (metric.reference or 0) if metric.change else -math.inf


def _weight(metric: Metric) -> tuple[bool, bool, float]:
    share = abs(metric.value / metric.reference - 1) if metric.reference else 0.0
    return metric.change == "worse", bool(metric.change), share


def describe_row(row: Row) -> str:
    """Such as "ada 15 ms (+50%, worse), hopper 8 ms (no change)"."""
    text = ", ".join(map(_on_target, row))
    if row[0].name != TOLERANCE:
        return f"{row[0].name}: {text}"
    worst = furthest(row)
    return f"{text}; {f'on {worst.target} ' if row[1:] else ''}{describe_error(worst)}"


def _on_target(metric: Metric) -> str:
    text = f"{metric.target} {describe_value(metric.name, metric.value)}"
    return f"{text} ({said})" if (said := remarks(metric)) else text


def remarks(metric: Metric) -> str:
    if metric.name == TOLERANCE:
        words = [describe_growth(metric) if metric.change or is_over(metric) else None]
    else:
        words = [describe_growth(metric), metric.change, metric.unjudged and f"not judged: {metric.unjudged}"]
    return ", ".join(filter(None, [*words, "reused" * metric.reused]))


def describe_error(metric: Metric) -> str:
    """Of a tolerance."""
    if not metric.error or not metric.value:
        return f"{'no difference' if not metric.value else 'an infinite difference'} at {metric.place}"
    allowed = describe_number(metric.error / metric.value) if metric.value < 1e9 else "none"
    return f"off by {describe_number(metric.error)} where {allowed} is allowed, at {metric.place}"
