"""A group's `metrics`: how each number that its tests record is judged, and which rule goes with which name."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, TypeVar, get_args

from gpumatrix.matrix import kinds
from gpumatrix.matrix.keys import Kind, key, kind, mapping_of
from gpumatrix.matrix.values import YamlValue

T = TypeVar("T")
Direction = Literal["higher", "lower"]
BENCHMARK, TOLERANCE = "benchmark", "tolerance"  # the metrics that no test names
LARGEST = 1e100  # beyond it, sums and squares would overflow
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)


class Allowance(NamedTuple):
    amount: float
    is_share: bool  # of the earlier value; or else it is in the metric's own unit


def number_in(text: str) -> float | None:
    """None unless the text is one number."""
    value = float(text) if _NUMBER.fullmatch(text := text.strip()) else math.inf
    return value if abs(value) < LARGEST else None


@kind("a share such as 10%, or an amount such as 0.5", kinds.such_as("10%"))
def _allowance(value: YamlValue, form: str) -> Allowance:
    written = value.text(form)
    amount = number_in(written.removesuffix("%"))
    if amount is None or amount < 0:
        raise value.expected(form)
    return Allowance(amount / 100, True) if written.endswith("%") else Allowance(amount, False)


@dataclass(frozen=True)
class MetricRule:
    """One item of a group's `metrics`."""

    worse: Direction = key(kinds.choice(get_args(Direction)))
    """Which way is worse: `higher` for a time, and `lower` for a throughput."""
    by: Allowance = key(_allowance, Allowance(0.1, True))
    """How much worse it may get, as a share of the earlier value or as an amount in the metric's own unit."""
    fail: bool = key(kinds.boolean, False)
    """Whether a test fails if it gets worse than that. Otherwise the reports only say so."""
    timing: bool = key(kinds.boolean, True)
    """Whether it depends on speed, so that a test which records it must have its GPU to itself."""


USUAL_RULES = {BENCHMARK: MetricRule("higher"), TOLERANCE: MetricRule("higher", Allowance(0.1, False), timing=False)}
_rule = kinds.or_none(mapping_of(MetricRule))


def _rules(value: YamlValue, form: str) -> dict[str, MetricRule | None]:
    found = {name: child.read(_rule) for name, child in value.pairs(form).items()}
    if rule := found.get(TOLERANCE):
        if rule.by.amount >= 1:
            raise ValueError('expected a "by" below 100% for tolerance, such as 10% for ten points')
        # It is a share itself, so that 10% can only mean ten points.
        found[TOLERANCE] = replace(rule, by=Allowance(rule.by.amount, False), timing=False)
    return found


metric_rules = Kind(
    "a mapping from each metric's name to its rule, such as {latency: {worse: higher}}",
    _rules,
    kinds.by_name(kinds.either(_rule.schema, {"enum": ["none"]}), re.compile(".+")),
)


def name_of_property(name: str) -> str:
    return f"{name} (property)" if name in USUAL_RULES else name


def rule_for(rules: Mapping[str, T], name: str) -> T | None:
    """The one of that name, or else the last whose * makes it fit. No pattern stands for the built-in metrics."""
    if name in rules or name in USUAL_RULES:
        return rules.get(name)
    fitting = (pattern for pattern in reversed(list(rules)) if fnmatchcase(name, re.sub(r"[?\[]", r"[\g<0>]", pattern)))
    return next(map(rules.get, fitting), None)
