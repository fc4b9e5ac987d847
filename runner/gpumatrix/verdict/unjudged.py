"""Finds the rules of `metrics` that could not have failed, since those look just like ones that held."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpumatrix.events.types import PASSES, Metric, RuleListing
from gpumatrix.matrix.metrics import BENCHMARK, TOLERANCE, rule_for
from gpumatrix.verdict.cells import JudgedCell
from gpumatrix.verdict.metrics import DID_NOT_PASS, allowed_by
from gpumatrix.verdict.model import CellStatus, Finding, FindingKind

_NO_COMPARISON = "`tolerances` saw no call of assert_close, allclose or assert_allclose that allows a difference"


def unjudged(judged: JudgedCell, carried: Sequence[Metric]) -> Iterator[Finding]:
    """`carried` are the baseline's metrics that were not measured now."""
    if judged.merged is None:
        return
    cell, listing = judged.cell, judged.merged.parts[-1].listing

    def finding(test: str | None, detail: str, *, blocking: bool = False) -> Finding:
        return Finding(FindingKind.NOT_JUDGED, test, detail, *cell.key, blocking=blocking)

    def decisive(metric: Metric) -> RuleListing | None:
        return rule if (rule := rule_for(listing.metrics, metric.name)) and rule.fail else None

    for metric in judged.metrics:
        if (rule := decisive(metric)) and (why := _why_not(metric, rule)):
            yield finding(metric.test, f"{metric.name} {why}")
    earlier = {(m.entry, m.test, m.name) for m in carried if (m.target, m.group) == cell.key and decisive(m)}
    if gone := earlier - {(metric.entry, metric.test, metric.name) for metric in judged.metrics if earlier}:
        passed = {(result.entry, result.test) for result in judged.results if result.outcome in PASSES}
        for _, test, name in sorted((each for each in gone if each[:2] in passed), key=lambda each: each[1:]):
            yield finding(test, f"{name} could not fail: the test no longer records it")
    if cell.whole and cell.status is CellStatus.PASSED:
        names = {metric.name for metric in judged.metrics}
        if listing.tolerances and TOLERANCE not in names:
            yield finding(None, _NO_COMPARISON)
        for pattern, rule in listing.metrics.items():
            is_asked_for = rule and (rule.fail or pattern not in (BENCHMARK, TOLERANCE))
            if rule and is_asked_for and not any(rule_for({pattern: rule}, name) for name in names):
                yield finding(None, f'no test recorded a number for "{pattern}" of `metrics`', blocking=rule.fail)


def _why_not(metric: Metric, rule: RuleListing) -> str | None:
    if metric.unjudged:
        return None if metric.unjudged == DID_NOT_PASS else f"could not fail: {metric.unjudged}"
    if metric.reference is None or metric.allowed is None:
        return "could not fail: no baseline has it" + (f" for {metric.gpu}" if metric.gpu else "")
    is_noisy = metric.allowed > 2 * allowed_by(rule, metric.reference) > 0
    return "is so noisy that it may get over twice as much worse as its rule says" if is_noisy else None
