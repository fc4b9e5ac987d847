"""Sets each number that a test gave against its past on that GPU model. docs/guides/metrics.md has the rules."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from statistics import median
from typing import NamedTuple

from gpumatrix.events.types import NOT_RUN, PASSES, Attempt, BaselineEvent, Metric, Outcome, RuleListing, RunEvent
from gpumatrix.matrix.metrics import BENCHMARK, TOLERANCE, name_of_property, number_in, rule_for
from gpumatrix.verdict.metric_words import describe_regression
from gpumatrix.verdict.model import CARRIED_SECONDS, Result, models
from gpumatrix.verdict.runs import RunPart

CAUSE = "regression"
ADVICE = "If the change is meant, waive the test for one run of the default branch, and its new value becomes the past."
DID_NOT_PASS = "the test did not pass"
KEPT_VALUES = 20
_ENOUGH = 3  # values to measure the noise between runs, or to show a new level
_SIGMAS = 3
_QN_TO_NORMAL, _MOST_SAMPLES = 2.219, 100
_UNRULED_SHARE = 0.1
_NOT_FINITE = re.compile(r"\s*[-+]?(nan|inf|infinity)\s*", re.IGNORECASE)

MetricKey = tuple[str, str, str | None, str, str, str]


def key_of(metric: Metric) -> MetricKey:
    return metric.target, metric.group, metric.entry, metric.test, metric.name, metric.gpu


class EarlierMetrics(NamedTuple):
    source: str  # the --baseline that they are from
    metrics: Mapping[MetricKey, Metric]
    run_ids: frozenset[str] = frozenset()  # of the runs that are being judged


def baseline_event(earlier: EarlierMetrics, header: RunEvent) -> BaselineEvent | None:
    rules = {(cell.target, cell.group): cell.metrics for cell in header.cells if cell.state != "deselected"}
    ruled = ((each, rule_for(rules.get(key[:2], {}), each.name)) for key, each in earlier.metrics.items())
    decisive = [metric for metric, rule in ruled if rule and rule.fail]
    return BaselineEvent(earlier.source, decisive) if decisive else None


def metrics_of(result: Result, part: RunPart, earlier: EarlierMetrics) -> Iterator[Metric]:
    """Under --repeat each attempt is a sample. Otherwise only the last counts, so that a retried job measures anew."""
    header = part.run.header
    attempts = [each for each in result.attempts if not each.crowded and each.outcome not in NOT_RUN][-header.repeat :]
    uuids = part.gpus if result.reused else result.gpus  # a pass is reused only on the same model
    gpu = ", ".join(models(each.name for each in header.gpus if each.uuid in uuids))
    for name, measured in _measured(attempts):
        metric = Metric(
            result.target, result.group, result.entry, result.test, name, gpu, header.id, header.time, *measured
        )
        rule = rule_for(part.listing.metrics, name)
        if before := earlier.metrics.get(key_of(metric)):
            # A run that is resumed, or merged a second time, is still one run.
            metric.past, metric.pending = (
                (before.past, before.pending) if before.run in earlier.run_ids else _learned(before)
            )
        metric.reference = median(metric.past) if metric.past else None
        metric.reused = bool(result.reused)
        if result.outcome not in PASSES:
            metric.unjudged = DID_NOT_PASS
        elif part.listing.sanitized and (rule is None or rule.timing):
            metric.unjudged = "it ran under a sanitizer"
        elif rule and rule.timing and any(attempt.shared for attempt in attempts):
            metric.unjudged = "other tests ran beside it"
        else:
            _judge(metric, rule)
        yield metric


class _Measured(NamedTuple):
    """The fields of a Metric, from its value on."""

    value: float
    samples: int
    spread: float = 0.0
    error: float | None = None
    place: str | None = None


def _measured(attempts: Sequence[Attempt]) -> Iterator[tuple[str, _Measured]]:
    if uses := [attempt.tolerance for attempt in attempts if attempt.tolerance]:
        worst = max(uses, key=lambda use: use.share)
        yield TOLERANCE, _Measured(worst.share, len(uses), 0.0, worst.error, worst.place)
    timings = [attempt.timing for attempt in attempts if attempt.timing]
    if len(timings) >= _ENOUGH:  # whole runs differ by more than the rounds of one
        yield BENCHMARK, _of_samples([timing.median for timing in timings])
    elif timings:
        yield BENCHMARK, _Measured(timings[-1].median, timings[-1].rounds, timings[-1].spread)
    samples = defaultdict(list)
    for name, text in (pair for attempt in attempts for pair in attempt.properties):
        if (number := number_in(text)) is not None:
            samples[name_of_property(name)].append(number)
    yield from ((name, _of_samples(values)) for name, values in samples.items())


def _of_samples(values: Sequence[float]) -> _Measured:
    return _Measured(median(values), len(values), _spread(values))


def _spread(values: Sequence[float]) -> float:
    """A standard deviation that outliers do not move: Rousseeuw and Croux's Qn, which errs high for few values."""
    values = values[-_MOST_SAMPLES:]
    gaps = sorted(abs(one - other) for one, other in combinations(values, 2))
    return _QN_TO_NORMAL * gaps[math.comb(len(values) // 2 + 1, 2) - 1] if gaps else 0.0


def _noise(past: Sequence[float]) -> float:
    """A steady drift widens the spread of the values, but not that of the steps between them."""
    steps = [after - before for before, after in pairwise(past)]
    return min(_spread(past), _spread(steps)) if len(steps) >= _ENOUGH else _spread(past)


def _judge(metric: Metric, rule: RuleListing | None) -> None:
    if metric.reference is None or (rule is None and len(metric.past) < _ENOUGH):
        return
    if len(metric.past) >= _ENOUGH:
        metric.noise = max(_noise(metric.past), metric.spread / math.sqrt(metric.samples))
    elif metric.samples > 1:  # many samples of one run still say little of the next
        metric.noise = metric.spread / math.sqrt(min(metric.samples, _ENOUGH))
    metric.allowed = max(allowed_by(rule, metric.reference), _SIGMAS * (metric.noise or 0.0))
    growth = metric.value - metric.reference
    if abs(growth) > metric.allowed and not math.isclose(abs(growth), metric.allowed):
        metric.change = "moved" if rule is None else "worse" if (growth > 0) == (rule.worse == "higher") else "better"
        metric.fails = bool(rule and rule.fail and metric.change == "worse")


def allowed_by(rule: RuleListing | None, reference: float) -> float:
    amount, is_share = (rule.by, rule.is_share) if rule else (_UNRULED_SHARE, True)
    return amount * (abs(reference) if is_share else 1)


def _learned(metric: Metric) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Its past and pending values for the next run.

    A value that differs waits, so that a regression neither becomes the norm overnight nor passes for noise. It was
    noise if the next run does not repeat it.
    """
    past, pending, value = metric.past, metric.pending, metric.value
    if metric.unjudged or metric.reused:
        return past, pending
    if metric.waived or metric.reference is None:
        return (value,), ()
    growth = median(pending) - metric.reference if pending else 0.0
    if not (metric.change and (growth > 0) == (value > metric.reference)):
        was_noise = len(pending) == 1 or abs(growth) <= (metric.allowed or 0.0)
        past, pending = (past + pending * was_noise)[-KEPT_VALUES:], ()
    if not metric.change:
        return (*past, value)[-KEPT_VALUES:], ()
    pending = (*pending, value)[-KEPT_VALUES:]
    return (pending, ()) if len(pending) >= _ENOUGH and not metric.fails else (past, pending)


def fail(result: Result, metrics: Iterable[Metric], rules: Mapping[str, RuleListing | None]) -> bool:
    """Makes it red if one of its metrics says so."""
    reasons = [describe_regression(metric) for metric in metrics if metric.fails]
    for name, text in result.attempts[-1].properties if result.outcome in PASSES else ():
        if _NOT_FINITE.fullmatch(text) and (rule := rule_for(rules, name_of_property(name))) and rule.fail:
            reasons.append(f"{name} is {text.strip()}")
    if reasons:
        result.outcome, result.cause, result.message = Outcome.FAILED, CAUSE, "\n".join(dict.fromkeys(reasons))
    return bool(reasons)


def carried(earlier: EarlierMetrics, measured: Iterable[Metric], now: float) -> list[Metric]:
    """Those of other cells, tests and GPU models, whose past must outlast this report."""
    present = set(map(key_of, measured)) if earlier.metrics else set()
    return [each for key, each in earlier.metrics.items() if key not in present and now - each.time < CARRIED_SECONDS]
