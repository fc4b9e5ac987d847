"""The history of test times: where a run gets it, and what a verdict adds to it."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from gpumatrix.checkout.state import state_folder
from gpumatrix.errors import UsageError
from gpumatrix.events.types import NOT_RUN, RED, Outcome
from gpumatrix.history import Cost, History, SessionHistory, history_json, learn, load_history, stored, without_old
from gpumatrix.matrix.model import Matrix
from gpumatrix.reports.files import write_atomically
from gpumatrix.verdict.model import CellVerdict, Result, Verdict

_LOCAL_FILE = "history.json"
_DAY = 86400


def given_history(given: Path | None) -> History:
    return load_history(given) if given else History()


def history_for(given: Path | None, matrix: Matrix, say: Callable[[str], None]) -> History:
    """That of --history, or else the one under .gpumatrix that each run renews."""
    if given:
        return load_history(given)
    path = matrix.state_dir / _LOCAL_FILE
    try:
        return load_history(path) if path.is_file() else History()
    except UsageError:
        say(f"{path} is damaged, or from a newer gpumatrix; this run learns its tests anew")
        return History()


def save_local_history(matrix: Matrix, verdict: Verdict) -> None:
    """Only a convenience, so a checkout that cannot be written does without."""
    with contextlib.suppress(OSError):
        write_atomically(state_folder(matrix, _LOCAL_FILE), [history_json(verdict.history)])


def today() -> int:
    return int(time.time() // _DAY)


def with_history(verdict: Verdict, prior: History) -> Verdict:
    day = int(max((run.started for run in verdict.runs), default=time.time()) // _DAY)
    history = without_old(prior, day)
    by_cell: dict[tuple[str, str], list[Result]] = defaultdict(list)
    missing = Outcome.MISSING
    for result in verdict.results:
        if result.attempts and result.outcome is not missing and not result.reused:
            by_cell[result.target, result.group].append(result)
    for cell in verdict.cells:
        if results := by_cell.get(cell.key):
            _add_cell(history, cell, results, day)
    return replace(verdict, history=tuple(stored(history)))


def _add_cell(history: History, cell: CellVerdict, results: Sequence[Result], day: int) -> None:
    cards = {gpu.uuid: gpu.memory_mib for gpu in cell.gpus}
    entries = dict.fromkeys(result.entry for result in results)
    records = {entry: history.sessions.setdefault((*cell.key, entry), SessionHistory()) for entry in entries}
    spans: dict[tuple[str, ...], list[tuple[float, float]]] = defaultdict(list)
    for result in results:
        tests = records[result.entry].tests
        before = tests.get(result.test)
        crowded_by = None
        for attempt in result.attempts:
            spans[attempt.gpus].append((attempt.started, attempt.duration))
            if attempt.crowded or attempt.timed:
                crowded_by = attempt.cause or "time"
        # A skip says nothing of the memory that the test takes when it runs.
        if before is None or result.outcome not in NOT_RUN:
            tests[result.test] = learn(before, _cost_of(result, cards, day), crowded_by)
        else:
            tests[result.test] = msgspec.structs.replace(before, day=day, failure=0, seconds=round(result.duration, 4))
    # A few chosen tests say little of the whole cell.
    if 2 * len(results) >= sum(len(record.tests) for record in records.values()):
        busy = [_covered_seconds(on_gpu) for on_gpu in spans.values()]
        total = sum(length for on_gpu in spans.values() for _, length in on_gpu)
        startup = max(0.0, cell.seconds - (sum(busy) if cell.jobs > 1 else max(busy))) / cell.jobs
        for record in records.values():
            record.overlap, record.startup = round(max(1.0, total / (sum(busy) or 1)), 2), round(startup, 2)


def _covered_seconds(spans: Iterable[tuple[float, float]]) -> float:
    """For how long at least one of these (start, length) pairs lasted."""
    total, reached = 0.0, 0.0
    for start, length in sorted(spans):
        if (end := start + length) > reached:
            total += length if start > reached else end - reached
            reached = end
    return total


def _cost_of(result: Result, cards: dict[str, int], day: int) -> Cost:
    last = result.attempts[-1]
    gpu, card = last.peak_memory_mib or 0, cards.get(last.gpus[0], 0) if last.gpus else 0
    failure = 1 if result.outcome in RED else 0
    seconds = int(result.duration * 10_000) / 10_000  # `round` takes several times as long
    return Cost(seconds, day, last.peak_ram_mib or 0, gpu, card if 2 * gpu > card else 0, last.setup_seconds, failure)
