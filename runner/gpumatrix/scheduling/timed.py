"""Which tests have a timing that is judged, and so need their GPU to themselves."""

from __future__ import annotations

from gpumatrix.events.types import Attempt, Outcome
from gpumatrix.matrix.metrics import BENCHMARK, TOLERANCE, MetricRule, name_of_property, number_in, rule_for
from gpumatrix.matrix.model import Group
from gpumatrix.planning.collected import Test


def may_be_timed(group: Group, test: Test, *, is_new: bool) -> bool:
    """By its fixtures. History knows whether a test that has run records a timing by `record_property`."""
    if not test.measures or group.sanitizer:
        return False
    timings = {name for name, rule in group.rules.items() if rule and rule.timing}
    return (is_new and bool(timings - {BENCHMARK})) or (BENCHMARK in timings and "benchmark" in test.measures)


def was_timed(group: Group, attempt: Attempt) -> bool:
    is_counted = attempt.outcome is Outcome.PASSED and not group.sanitizer
    return is_counted and any(rule.timing for rule in rules_of(group, attempt))


def rules_of(group: Group, attempt: Attempt) -> list[MetricRule]:
    """Those that its metrics are judged by."""
    names = [name_of_property(name) for name, text in attempt.properties if number_in(text) is not None]
    names += [name for name, found in ((BENCHMARK, attempt.timing), (TOLERANCE, attempt.tolerance)) if found]
    return [rule for name in names if (rule := rule_for(group.rules, name))]
