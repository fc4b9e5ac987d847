"""How `run` and `report` both end: the verdict, coverage and history, and then the reports and the summary."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.checkout.git import git
from gpumatrix.events.log import cannot_write
from gpumatrix.events.secrets import Masker, masker_for
from gpumatrix.history import History
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.folder import COVERAGE, is_foreign, refuse_foreign
from gpumatrix.output.history import with_history
from gpumatrix.planning.selection import CellKey
from gpumatrix.reports.ci_summary import publish_to_ci
from gpumatrix.reports.escaping import plain
from gpumatrix.reports.files import MARKDOWN, REPORT_FILES
from gpumatrix.reports.formats import starting_reports, write_junit
from gpumatrix.reports.stream import SafeStream, wants_colour
from gpumatrix.reports.terminal import render_summary
from gpumatrix.verdict.judge import Criteria, judge
from gpumatrix.verdict.model import CellStatus, Verdict
from gpumatrix.verdict.runs import Run, RunPart

JunitFiles = Mapping[Path, Collection[CellKey]]  # with the cells of each
Locate = Callable[[str], Path | None]
_MANY_OBJECTS = 300_000


def judge_and_publish(
    read_runs: Callable[[], Sequence[Run]],
    criteria: Criteria,
    history: History,
    out: Path,
    matrix: Matrix | None,
    *,
    junit: JunitFiles | None = None,
    locate: Locate | None = None,
    merge_follows: bool = False,
) -> Verdict:
    """The runs are read here, so that their memory is free again for the reports.

    `junit` has the files of pytest's --junitxml, and `locate` leads from a path as the tests saw it to this machine's.
    If a merge follows, coverage is left to it: reading every source file takes long, and this job holds a GPU.
    """
    verdict = _judge_with_coverage(read_runs(), criteria, out, matrix, locate, defer=merge_follows)
    # A test, or a plugin, may have written one of that name since the folder was claimed.
    foreign = [name for name in REPORT_FILES if is_foreign(out / name)]
    with starting_reports(verdict, out, skip=foreign) as write_reports:
        verdict = with_history(verdict, history)
        _publish(verdict, out, write_reports, foreign, junit or {}, matrix.root if matrix else None)
    return verdict


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A verdict is a great many small objects that all live on, so searching them for garbage only takes time."""
    if sys.getallocatedblocks() > _MANY_OBJECTS:
        gc.collect()  # what the scheduler left makes room for it
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()
            gc.enable()


def _judge_with_coverage(
    runs: Sequence[Run], criteria: Criteria, out: Path, matrix: Matrix | None, locate: Locate | None, *, defer: bool
) -> Verdict:
    """Without `--cov`, this imports nothing of coverage."""
    verdict = judge(runs, criteria)
    parts = _parts_with_coverage(verdict, runs)
    if not parts:
        return verdict
    from gpumatrix.coverage.reports import defer_coverage, report_coverage

    if defer or verdict.interrupted:
        return defer_coverage(verdict, parts)
    stream = SafeStream(sys.stdout)
    stream.write("combining coverage\n")
    root, masker = (matrix.root.resolve(), masker_for(matrix)) if matrix else (Path.cwd().resolve(), Masker(()))

    def within_project(path: str) -> Path | None:
        """A log from elsewhere must not choose any file of this machine to be written."""
        place = (root / path).resolve()
        if not place.is_relative_to(root) or ".git" in place.relative_to(root).parts:
            return None
        return None if git(root, "ls-files", "-z", "--", f":(literal){place}") else place

    locate = locate or within_project
    verdict, table = report_coverage(verdict, runs, parts, root, out.resolve() / COVERAGE, locate, masker.text)
    if table:
        stream.write(plain(f"\n{table}"))
    return verdict


def _parts_with_coverage(verdict: Verdict, runs: Sequence[Run]) -> list[RunPart]:
    """All that ran in the cells that measured, in the matrix's order and then in order of time."""
    in_turn = sorted(runs, key=lambda run: run.header.time)
    found = []
    for cell in verdict.cells:
        key = cell.target, cell.group
        parts = [run.parts[key] for run in in_turn if key in run.parts and run.parts[key].plan is not None]
        measured = any((p.plan and p.plan.coverage is not None) or p.covered for p in parts)
        if measured and cell.status is not CellStatus.DESELECTED:
            found += parts
    return found


def _publish(
    verdict: Verdict,
    out: Path,
    write_reports: Callable[[Verdict], None],
    foreign: Sequence[str],
    junit: JunitFiles,
    root: Path | None,
) -> None:
    stream = SafeStream(sys.stdout)
    asked = {display.colour for display in verdict.displays.values()} - {"auto"}
    colour = asked == {"yes"} if asked else wants_colour(sys.stdout, os.environ)
    summary = render_summary(verdict, width=stream.size()[0], colour=colour, out=out)
    path = out
    try:
        write_reports(verdict)
        for path, keys in junit.items():
            write_junit(_only(verdict, keys), path)
        refuse_foreign(out / name for name in foreign)
        for line in publish_to_ci(verdict, out / MARKDOWN, root, os.environ):
            stream.write(f"{line}\n")
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        stream.write(f"\n{summary}\n")


def _only(verdict: Verdict, keys: Collection[CellKey]) -> Verdict:
    cells = tuple(cell for cell in verdict.cells if cell.key in keys)
    return replace(verdict, cells=cells, results=tuple(r for r in verdict.results if (r.target, r.group) in keys))
