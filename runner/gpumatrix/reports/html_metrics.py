"""The metrics and tolerances as html_assets/metrics.js reads them, with every word and number ready to show."""

from __future__ import annotations

from collections.abc import Sequence

from gpumatrix.events.types import Metric
from gpumatrix.matrix.metrics import TOLERANCE
from gpumatrix.reports.escaping import visible
from gpumatrix.reports.metrics import (
    Listing,
    Row,
    describe_error,
    is_near,
    is_over,
    metric_listings,
    remarks,
    tolerance_listings,
)
from gpumatrix.reports.wording import Tone, plural
from gpumatrix.verdict.metric_words import describe_reference, describe_value
from gpumatrix.verdict.model import Verdict

_MOST_ROWS = 10_000  # of each kind; report.json has the rest
_TONES = {Tone.GOOD: "good", Tone.BAD: "bad", Tone.WARNING: "warn", None: "quiet"}
_CHANGE_TONES = {"worse": "bad", "better": "good", "moved": "warn", None: "quiet"}


def metric_views(verdict: Verdict) -> dict[str, object]:
    """By the name of each view that has something to show."""
    views = {"tolerances": tolerance_listings(verdict), "metrics": metric_listings(verdict)}
    return {name: _view(listings) for name, listings in views.items() if listings[-1].rows}


def _view(listings: Sequence[Listing]) -> dict[str, object]:
    rows = {id(row): row for listing in listings for row in listing.rows[:_MOST_ROWS]}
    places = {key: place for place, key in enumerate(rows)}
    kinds = [
        {"kind": kind, "words": words, "tone": _TONES[tone], "count": len(members)}
        | {"rows": [places[id(row)] for row in members[:_MOST_ROWS]]}
        for kind, words, tone, members in listings
    ]
    return {"kinds": kinds, "rows": [_row(row) for row in rows.values()]}


def _row(row: Row) -> dict[str, object]:
    first = row[0]
    named = {"test": visible(first.test), "group": first.group, "entry": first.entry or "", "name": first.name}
    return {**named, "on": [_on_target(metric) for metric in row]}


def _on_target(metric: Metric) -> dict[str, object]:
    tone, series = _CHANGE_TONES[metric.change], [*metric.past, *metric.pending, metric.value]
    if metric.name == TOLERANCE:
        tone = "bad" if is_over(metric) else "warn" if is_near(metric) or metric.change == "worse" else "quiet"
        about = describe_error(metric)
    else:
        about = f"the median of {plural(metric.samples, 'sample')}" if metric.samples > 1 else ""
    against = describe_reference(metric)
    fields = {
        "target": metric.target,
        "value": describe_value(metric.name, metric.value),
        "share": metric.name == TOLERANCE and round(min(metric.value, 1.0), 3),
        "tone": tone,
        "remarks": remarks(metric),
        "about": "; ".join(filter(None, (about, against and f"against {against}"))),
        "series": len(series) > 1 and [(float(f"{value:.4g}"), describe_value(metric.name, value)) for value in series],
    }
    return {name: value for name, value in fields.items() if value}
