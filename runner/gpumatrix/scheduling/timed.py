"""Which tests have a timing that is judged, and so need their GPU to themselves."""

from __future__ import annotations

from gpumatrix.agent.protocol import TryResult
from gpumatrix.matrix.metrics import BENCHMARK, name_of_property, number_in, rule_for
from gpumatrix.matrix.model import Group
from gpumatrix.planning.collected import Test


def may_be_timed(group: Group, test: Test) -> bool:
    """By its fixtures. One that records its timing in another way shows that only as it runs."""
    if not test.measures or group.sanitizer:
        return False
    timings = {name for name, rule in group.rules.items() if rule and rule.timing}
    return bool(timings - {BENCHMARK}) or (BENCHMARK in timings and "benchmark" in test.measures)


def was_timed(group: Group, result: TryResult) -> bool:
    if result["outcome"] != "passed" or group.sanitizer or not ("timing" in result or "properties" in result):
        return False
    names = [name_of_property(name) for name, text in result.get("properties", ()) if number_in(text) is not None]
    rules = (rule_for(group.rules, name) for name in names + [BENCHMARK] * ("timing" in result))
    return any(rule and rule.timing for rule in rules)
