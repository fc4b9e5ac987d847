"""The words that every format shares: counts, times, the verdict, and what changed since the baseline."""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum

from gpumatrix.events.types import NOT_RUN, RED, Outcome
from gpumatrix.matrix.metrics import TOLERANCE
from gpumatrix.reports.escaping import one_line
from gpumatrix.verdict import model
from gpumatrix.verdict.amounts import Amount, amount_of
from gpumatrix.verdict.model import OUTCOMES, CellStatus, CellVerdict, ChangeKind, Result, RunStatus, Verdict

Quote = Callable[[str, int], str]  # makes a name inert, and no longer than this
_NAMED_TARGETS, _LONGEST_NAME = 3, 30  # in each half of the last line
NO_GPU = "no GPU was used"
_WORST_FIRST = sorted(Outcome, key=lambda outcome: (outcome not in RED, outcome is not Outcome.MISSING))


class Tone(Enum):
    """Each value is the ANSI code that shows it."""

    GOOD = "32"
    BAD = "31"
    WARNING = "33"
    QUIET = "2"
    STRONG = "1"


STATUS_TONES = {
    CellStatus.PASSED: Tone.GOOD,
    CellStatus.FAILED: Tone.BAD,
    CellStatus.INCOMPLETE: Tone.WARNING,
    CellStatus.UNAVAILABLE: Tone.QUIET,
    CellStatus.DESELECTED: Tone.QUIET,
}
CHANGE_TITLES = {
    ChangeKind.NEW_FAILURE: "New failures",
    ChangeKind.STILL_FAILING: "Still failing",
    ChangeKind.FIXED: "Fixed",
    ChangeKind.NO_LONGER_RUNS: "No longer run",
    ChangeKind.SLOWER: "Much slower",
    ChangeKind.HUNGRIER: "Much hungrier",
}


def paint(text: str, tone: Tone | None, colour: bool) -> str:
    return f"\x1b[{tone.value}m{text}\x1b[0m" if colour and tone else text


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def memory(mib: int) -> str:
    return f"{mib:,} MiB" if mib < 1024 else f"{mib / 1024:.1f} GiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_amount(amount: Amount) -> str:
    results = f" ({plural(amount.results, 'result')})" if amount.results != amount.tests else ""
    return plural(amount.tests, "test") + results


def count_phrases(counts: Mapping[Outcome, int]) -> list[str]:
    return [f"{counts[outcome]:,} {outcome.value}" for outcome in _WORST_FIRST if counts.get(outcome)]


def cell_phrases(cell: CellVerdict) -> list[str]:
    """What was reused is counted apart from what ran."""
    reused = sum(cell.reused.values())
    return count_phrases(cell.fresh) + [f"{reused:,} reused"] * bool(reused)


def listing(names: Iterable[str], limit: int = 8) -> str:
    distinct = list(dict.fromkeys(names))
    rest = f" and {len(distinct) - limit:,} more" if len(distinct) > limit else ""
    return ", ".join(distinct[:limit]) + rest


def gpu_names(cells: Iterable[CellVerdict]) -> list[str]:
    return model.models(gpu.name for cell in cells for gpu in cell.gpus)


def place_of(test: Result | model.AbsentTest) -> str:
    return "/".join(filter(None, (test.target, test.group, test.entry)))


def cell_names(keys: Collection[tuple[str, str]], every: Sequence[CellVerdict]) -> str:
    """A whole column is named `target/*`, and a whole row `*/group`."""
    columns = _whole((target for target, _ in keys), (cell.target for cell in every))
    rows = _whole((group for _, group in keys), (cell.group for cell in every))
    return listing(
        f"{target}/*" if target in columns else f"{'*' if group in rows else target}/{group}" for target, group in keys
    )


def _whole(some: Iterable[str], every: Iterable[str]) -> set[str]:
    totals = Counter(every)
    return {name for name, count in Counter(some).items() if count == totals[name] > 1}


def verdict_sentence(verdict: Verdict, quote: Quote = one_line) -> str:
    """The last line: the verdict, on which targets tests ran and on which none did, and what else decided it."""
    counts: Counter[Outcome] = Counter()
    for cell in verdict.cells:
        counts.update(cell.fresh)
    reused = sum(count for cell in verdict.cells for count in cell.reused.values())
    ran = verdict.ran.results
    red = sum(counts[outcome] for outcome in RED)
    passed = verdict.status is RunStatus.PASSED
    changes = verdict.comparison.counts if verdict.comparison else {}
    tested = {cell.target for cell in verdict.cells if cell.counts.keys() - NOT_RUN}
    idle = [name for name in verdict.targets if name not in tested]
    if ran:
        clauses = [_what_ran(verdict, counts, quote)]
    else:
        clauses = ["no test had to run" if reused else "no test ran on any target"]
    if reused:
        targets = [name for name in verdict.targets if any(c.reused and c.target == name for c in verdict.cells)]
        amount = plural(reused, "result") if len(targets) > 1 else f"{reused:,}"
        clauses.append(f"{amount} reused on {_where(targets, verdict, quote)}")
    worse = (m for m in verdict.metrics if m.change == "worse" and not m.fails and m.name != TOLERANCE)
    if metrics := {(metric.group, metric.entry, metric.test, metric.name) for metric in worse}:
        clauses.append(f"{plural(len(metrics), 'metric')} got worse")
    if ChangeKind.FIXED in changes:
        clauses.append(f"{changes[ChangeKind.FIXED]:,} fixed")
    if counts[Outcome.MISSING]:
        clauses.append(f"{counts[Outcome.MISSING]:,} missing")
    if (ran or reused) and idle:
        clauses.append(f"none ran on {_some(idle, 'or', quote)}")
    clauses += _unaccounted_cells(verdict, tested, quote)
    if not (passed or red or verdict.interrupted):
        if verdict.coverage and verdict.problems == (verdict.coverage.summary,):
            clauses.append("coverage is too low" if verdict.status is RunStatus.FAILED else "coverage is not known")
        elif verdict.problems:
            clauses.append(plural(len(verdict.problems), "problem"))
        elif blocking := sum(finding.blocking for finding in verdict.audit):
            clauses.append(plural(blocking, "audit finding"))
    word = "interrupted" if verdict.interrupted else verdict.status.value
    return f"{word.capitalize()}: {'; '.join(clauses)}."


def _what_ran(verdict: Verdict, counts: Mapping[Outcome, int], quote: Quote) -> str:
    """It counts tests. Where one ran on several targets, it counts results too."""
    ran, red = verdict.ran, amount_of([result for result in verdict.results if result.outcome in RED])
    cells = [cell for cell in verdict.cells if cell.fresh.keys() - NOT_RUN]
    where = _where([name for name in verdict.targets if any(cell.target == name for cell in cells)], verdict, quote)
    asides = [plural(ran.results, "result")] if ran.results != ran.tests else []
    ending = ""
    if red.results:
        is_all = ran.results == len(verdict.results)
        words = f"{red.tests:,} of {plural(ran.tests, 'test')}{'' if is_all else ' that ran'} on {where} failed"
        asides = [f"{red.results:,} of {results}" for results in asides]
        if verdict.comparison:
            new = verdict.comparison.counts.get(ChangeKind.NEW_FAILURE)
            asides.append(f"{new:,} new" if new else "none new")
    else:
        words = f"{plural(ran.tests, 'test')} ran on {where}"
        if verdict.status is RunStatus.PASSED:
            asides += count_phrases({outcome: counts[outcome] for outcome in (Outcome.FLAKY, Outcome.WAIVED)})
            untouched = {(f.target, f.group) for f in verdict.audit if f.kind is model.FindingKind.NO_GPU_USE}
            ending = "" if any(cell.gpus and cell.key not in untouched for cell in cells) else f", and {NO_GPU}"
    return words + (f" ({', '.join(asides)})" if asides else "") + ending


def _where(targets: Sequence[str], verdict: Verdict, quote: Quote) -> str:
    is_all = len(targets) == len(verdict.targets) > _NAMED_TARGETS
    return f"all {len(targets)} targets" if is_all else _some(targets, "and", quote)


def _some(targets: Sequence[str], conjunction: str, quote: Quote) -> str:
    shown = [quote(name, _LONGEST_NAME) for name in targets[:_NAMED_TARGETS]]
    if len(targets) > _NAMED_TARGETS:
        shown[-1] = f"{len(targets) - _NAMED_TARGETS + 1} other targets"
    return f" {conjunction} ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def _unaccounted_cells(verdict: Verdict, tested: Collection[str], quote: Quote) -> Iterator[str]:
    """Those that no red test explains, and those that a green run lacks on a target on which it did run tests."""
    cells = [cell for cell in verdict.cells if not has_red_test(cell)]
    lacking = [cell for cell in cells if cell.target in tested and verdict.status is RunStatus.PASSED]
    for status, among, one, several in (
        (CellStatus.FAILED, cells, "failed", "failed"),
        (CellStatus.INCOMPLETE, cells, "is incomplete", "are incomplete"),
        (CellStatus.UNAVAILABLE, lacking, "could not run here", "could not run here"),
    ):
        if found := [cell for cell in among if cell.status is status]:
            first = quote(f"{found[0].target}/{found[0].group}", 2 * _LONGEST_NAME)
            yield f"{first} and {len(found) - 1:,} more {several}" if found[1:] else f"{first} {one}"


def has_red_test(cell: CellVerdict) -> bool:
    return any(cell.counts.get(outcome) for outcome in RED)


def has_change(result: Result, kind: ChangeKind) -> bool:
    return result.change is not None and kind in result.change.kinds


def describe_run(run: model.RunStamp) -> str:
    day = time.strftime("%Y-%m-%d", time.gmtime(run.started)) if run.started else ""
    if run.commit:
        return f"commit {run.commit[:10]}" + (f" of {day}" if day else "")
    return f"the run of {day}" if day else "the baseline"


def describe_change(change: model.EnvironmentChange) -> str:
    if change.before and change.now:
        return f"{change.what}: {_short_digest(change.before)} -> {_short_digest(change.now)}"
    return f"{change.what}: {change.now} added" if change.now else f"{change.what}: {change.before} removed"


def _short_digest(value: str) -> str:
    return value[:19] if value.startswith("sha256:") else value


def result_details(result: Result) -> str:
    """What is known of a result beyond its message. It may hold users' text."""
    # A remark is what the runner found out about a failure, such as that it passes alone.
    phrases = [next((attempt.remark for attempt in reversed(result.attempts) if attempt.remark), None)]
    if result.outcome is Outcome.PASSED and (crowded := [each for each in result.attempts if each.crowded]):
        lacked = "time" if crowded[-1].outcome is Outcome.TIMEOUT else "memory"
        told = f"ran out of {lacked} beside other tests, and then passed"
        phrases.append("was run again alone, for its timing" if crowded[-1].timed else told)
    if result.reused:
        phrases.append(f"reused from {describe_run(model.RunStamp(result.reused.commit, result.reused.time))}")
    if result.change is not None:
        phrases += [_describe_difference(kind, result.change, result) for kind in result.change.kinds]
    if result.past is not None:
        phrases.append(describe_past(result.past))
    return "; ".join(filter(None, phrases))


def _describe_difference(kind: ChangeKind, change: model.Change, result: Result) -> str | None:
    before = change.before
    if before is None:
        return "no such failure in the baseline" if result.cause == "collection" else "not in the baseline"
    match kind:
        case ChangeKind.NEW_FAILURE:
            did = "passed" if before.outcome is Outcome.PASSED else f"was {before.outcome.value}"
            if before.outcome in RED:
                did = "failed"
            there = before.gpu or change.elsewhere
            if there and (before.gpu != change.gpu or change.elsewhere) and before.outcome not in NOT_RUN:
                there = f"{change.elsewhere} ({there})" if change.elsewhere and before.gpu else there
                return f"{did} on {there} in the baseline, now fails on {change.gpu or result.target}"
            return f"{did} in the baseline"
        case ChangeKind.FIXED if before.past.failing_since:
            return f"had been failing since {describe_run(before.past.failing_since)}"
        case ChangeKind.NO_LONGER_RUNS:
            return "ran in the baseline"
        case ChangeKind.SLOWER:
            was, now = duration(before.seconds), duration(result.duration - result.setup_seconds)
            return f"took {was} in the baseline, now {now}"
        case ChangeKind.HUNGRIER:
            was, now = memory(before.peak_memory_mib or 0), memory(result.peak_memory_mib or 0)
            return f"peak GPU memory was {was} in the baseline, now {now}"
    return None


def never_passed(past: model.Past) -> bool:
    """It fails now, and that is not its first failure."""
    failed = [OUTCOMES[letter] in RED or OUTCOMES[letter] is Outcome.WAIVED for letter in past.outcomes]
    return not past.ever_passed and sum(failed) > 1 and failed[-1]


@functools.cache
def describe_past(past: model.Past) -> str:
    ran = [OUTCOMES[letter] for letter in past.outcomes if OUTCOMES[letter] not in NOT_RUN]
    failures = (outcome in RED or outcome is Outcome.WAIVED for outcome in ran)
    streaks = [len(list(runs)) for failed, runs in itertools.groupby(failures) if failed]
    phrases = []
    if past.failing_since and streaks and streaks[-1] > 1:
        phrases.append(f"failing since {describe_run(past.failing_since)}")
    if never_passed(past):
        phrases.append("has never passed on this target")
    if len(ran) > 1 and Outcome.FLAKY in ran:
        phrases.append(f"flaky in {ran.count(Outcome.FLAKY)} of {len(ran)} runs")
    if len(streaks) > 1:
        phrases.append(f"failed in {sum(streaks)} of {len(ran)} runs")
    return "; ".join(phrases)
