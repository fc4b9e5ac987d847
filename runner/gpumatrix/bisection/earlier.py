"""What earlier reports know of the test: where it last passed, what it ran on there, and how flaky it is."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpumatrix.agent.node_ids import is_within
from gpumatrix.errors import UsageError
from gpumatrix.events.json_files import FILE_NAME, read_report, reading
from gpumatrix.events.types import NOT_RUN, PASSES, RED, Outcome
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.earlier import kept_runs
from gpumatrix.planning.selection import CellKey, Selection
from gpumatrix.reports.baseline import load_baseline
from gpumatrix.reports.json_report import BaselineRecord
from gpumatrix.verdict.compare import lasting_name
from gpumatrix.verdict.model import LETTERS, CellEnvironment, EarlierResult


@dataclass(frozen=True)
class Memory:
    """From one report."""

    report: Path
    last_passed: str | None  # the commit
    passed_on: CellEnvironment | None
    flakes: int
    runs: int


def recall(baseline: Path | None, matrix: Matrix, selection: Selection) -> Iterator[Memory]:
    """From the baseline, and then from the checkout's last runs. Only the reports that have the test count."""
    if baseline and (memory := _read(baseline, selection)):
        yield memory
    for folder in (matrix.state_dir / "run", *kept_runs(matrix.state_dir)):
        with contextlib.suppress(UsageError):
            if memory := _read(folder / FILE_NAME, selection):
                yield memory


def _read(path: Path, selection: Selection) -> Memory | None:
    report = load_baseline(path)
    assert report is not None
    wanted, entries = lasting_name(selection.narrowing.tests[0], ()), selection.narrowing.entries
    found = [
        (session[:2], result)
        for session, tests in report.tests.items()
        if session[0] in selection.targets
        and session[1] in (selection.groups or session[1:2])
        and session[2] in (entries or session[2:])
        for name, result in tests.items()
        if is_within(name, wanted) or is_within(wanted, name)  # the second for a file that could not be imported
    ]
    if not found:
        return None
    cell, result = max(found, key=lambda each: _relevance(each[1]))
    last_passed, passed_on = result.past.last_passed, report.environments.get(cell)
    commit = last_passed.commit if last_passed else None
    if result.outcome not in PASSES:
        # The run before is the baseline of this report, which says what has changed since.
        before = _baseline_of(path) if _passed_before(result) else None
        commit = commit or (before.commit if before else None)
        passed_on = _as_before(passed_on, cell, before) if passed_on and before else None
    return Memory(path, commit, passed_on, *_flakes(result.past.outcomes))


def _relevance(result: EarlierResult) -> tuple[bool, bool, bool]:
    return result.past.ever_passed, result.outcome in RED, result.outcome not in NOT_RUN


def _passed_before(result: EarlierResult) -> bool:
    return result.carried_since is None and result.past.outcomes[-2:-1] in {LETTERS[outcome] for outcome in PASSES}


def _baseline_of(path: Path) -> BaselineRecord | None:
    with reading(path, "--baseline", "is not a gpumatrix report", "Give another.") as file:
        head = read_report(file, {}, lambda records: next(records)[1])
        return msgspec.convert(head.get("baseline"), BaselineRecord | None)


def _as_before(now: CellEnvironment, cell: CellKey, baseline: BaselineRecord) -> CellEnvironment:
    changes = [change for change in baseline.underneath if cell in change.cells]
    on = {**now.on, **{change.what: change.before for change in changes if not change.is_package}}
    packages = {**now.packages, **{change.what: change.before for change in changes if change.is_package}}
    known = ({name: value for name, value in values.items() if value} for values in (on, packages))
    return CellEnvironment(*cell, *known)


def _flakes(letters: str) -> tuple[int, int]:
    """In how many runs it failed for no lasting reason, and of how many. Without retries, that is a lone failure."""
    kinds = {LETTERS[Outcome.PASSED]: "p", LETTERS[Outcome.FLAKY]: "k"} | {LETTERS[outcome]: "f" for outcome in RED}
    runs = "".join(kinds.get(letter, "") for letter in letters).rstrip("f")
    return runs.count("k") + len(re.findall(r"(?<=[pk])f(?=[pk])", runs)), len(runs)
