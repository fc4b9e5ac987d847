"""A metric in words, for a test's failure and for the reports."""

from __future__ import annotations

import math

from gpumatrix.events.types import Metric
from gpumatrix.matrix.metrics import BENCHMARK, TOLERANCE

_TIME_UNITS = (1, "s"), (1e3, "ms"), (1e6, "us"), (1e9, "ns")


def describe_value(name: str, value: float) -> str:
    if name == TOLERANCE:
        if value >= 10:
            return f"{value:,.0f}x" if value < 1e9 else "infinite"
        # Rounding must not hide which side of the limit it is on.
        percent = math.ceil(value * 100) if value > 1 else round(value * 100) if value < 0.99 else int(value * 100)
        return f"{percent}%" if percent or not value else "<1%"
    if name == BENCHMARK:
        scale, unit = next((each for each in _TIME_UNITS if abs(value) * each[0] >= 1), _TIME_UNITS[-1])
        return f"{describe_number(value * scale)} {unit}"
    return describe_number(value)


def describe_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def describe_growth(metric: Metric) -> str:
    """Empty without a past."""
    if metric.reference is None:
        return ""
    if metric.name == TOLERANCE or not metric.reference:
        return f"was {describe_value(metric.name, metric.reference)}"
    percent = 100 * (metric.value - metric.reference) / abs(metric.reference)
    return "no change" if abs(percent) < 0.05 else f"{percent:+,.{0 if abs(percent) >= 10 else 1}f}%"


def describe_reference(metric: Metric) -> str:
    """What it was held against. Empty without a past."""
    if metric.reference is None:
        return ""
    runs = "the baseline" if len(metric.past) == 1 else f"the median of {len(metric.past)} earlier runs"
    text = f"{describe_value(metric.name, metric.reference)} in {runs}{f' on {metric.gpu}' if metric.gpu else ''}"
    if metric.allowed is not None:
        noise = "not measured yet" if metric.noise is None else describe_value(metric.name, metric.noise)
        limits = f"; it may differ by {describe_value(metric.name, metric.allowed)}, and the noise is {noise}"
        text += limits.replace("%", " points")
    return text


def describe_regression(metric: Metric) -> str:
    growth = describe_growth(metric)
    now = describe_value(metric.name, metric.value) + (f" ({growth})" if growth[0] in "+-" else "")
    return f"{metric.name} got worse: {now}, against {describe_reference(metric)}"
