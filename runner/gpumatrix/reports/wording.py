"""The words that every format uses for counts, times and the verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum

from gpumatrix.events.outcome import NOT_RUN, RED, Outcome
from gpumatrix.verdict.model import Cell, CellStatus, RunStatus, Verdict
from gpumatrix.verdict.past import ChangeKind, models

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


def count_phrases(counts: Mapping[Outcome, int]) -> list[str]:
    return [f"{counts[outcome]:,} {outcome.value}" for outcome in _WORST_FIRST if counts.get(outcome)]


def listing(names: Iterable[str], limit: int = 8) -> str:
    distinct = list(dict.fromkeys(names))
    rest = f" and {len(distinct) - limit:,} more" if len(distinct) > limit else ""
    return ", ".join(distinct[:limit]) + rest


def gpu_names(cells: Iterable[Cell]) -> list[str]:
    return models(gpu.name for cell in cells for gpu in cell.gpus)


def verdict_sentence(verdict: Verdict) -> str:
    counts: Counter[Outcome] = Counter()
    for cell in verdict.cells:
        counts.update(cell.counts)
    ran = sum(count for outcome, count in counts.items() if outcome not in NOT_RUN)
    red = sum(counts[outcome] for outcome in RED)
    passed = verdict.status is RunStatus.PASSED
    changes = verdict.comparison.counts if verdict.comparison else {}
    if red:
        new = f"{changes[ChangeKind.NEW_FAILURE]:,}" if ChangeKind.NEW_FAILURE in changes else "none"
        clauses = [f"{red:,} of {plural(ran, 'test')} failed" + (f" ({new} new)" if verdict.comparison else "")]
    elif ran:
        excused = count_phrases({outcome: counts[outcome] for outcome in (Outcome.FLAKY, Outcome.WAIVED)})
        remark = f" ({', '.join(excused)})" if excused else " and none failed"
        clauses = [f"{plural(ran, 'test')} ran{remark if passed else ''}"]
    else:
        clauses = ["no test ran"]
    if ChangeKind.FIXED in changes:
        clauses.append(f"{changes[ChangeKind.FIXED]:,} fixed")
    if counts[Outcome.MISSING]:
        clauses.append(f"{counts[Outcome.MISSING]:,} missing")

    # A failed cell is news only where no failed test accounts for it.
    statuses = Counter(cell.status for cell in verdict.cells if not has_red_test(cell))
    noted = [CellStatus.FAILED, CellStatus.INCOMPLETE]
    if passed or not ran:
        noted.append(CellStatus.UNAVAILABLE)
    if passed and not ran:
        noted.append(CellStatus.DESELECTED)
    if cells := [f"{plural(statuses[status], 'cell')} {status.value}" for status in noted if statuses[status]]:
        clauses.append(", ".join(cells))
    if not (passed or red or verdict.interrupted):
        if verdict.coverage and verdict.problems == (verdict.coverage.summary,):
            clauses.append("coverage is too low" if verdict.status is RunStatus.FAILED else "coverage is not known")
        elif verdict.problems:
            clauses.append(plural(len(verdict.problems), "problem"))
        elif blocking := sum(finding.blocking for finding in verdict.audit):
            clauses.append(plural(blocking, "audit finding"))
    word = "interrupted" if verdict.interrupted else verdict.status.value
    return f"{word.capitalize()}: {'; '.join(clauses)}."


def has_red_test(cell: Cell) -> bool:
    return any(cell.counts.get(outcome) for outcome in RED)
