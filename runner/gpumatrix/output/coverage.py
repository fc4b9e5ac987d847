"""The step between the verdict and its reports that adds coverage. Without `--cov` it imports nothing of that."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from gpumatrix.checkout.files import walk
from gpumatrix.checkout.git import git, top_of_checkout
from gpumatrix.output.folder import COVERAGE
from gpumatrix.reports.escaping import plain
from gpumatrix.reports.stream import SafeStream
from gpumatrix.verdict.model import CellStatus, Verdict
from gpumatrix.verdict.runs import Run, RunPart


def with_coverage(
    verdict: Verdict,
    runs: Sequence[Run],
    out: Path,
    root: Path,
    mask: Callable[[str], str],
    locate: Callable[[str], Path | None] | None = None,
    *,
    later: bool = False,
) -> Verdict:
    """`locate` leads from a path as the tests saw it to this machine's. It is None in a merge.

    With `later`, a merge will follow: reading every source file takes long, and this job holds a GPU.
    """
    parts = _measured(verdict, runs)
    if not parts:
        return verdict
    from gpumatrix.coverage.combine import SourceFinder
    from gpumatrix.coverage.reports import CoveragePlaces, defer_coverage, report_coverage

    if later or verdict.interrupted:
        return defer_coverage(verdict, parts)
    stream = SafeStream(sys.stdout)
    stream.write("combining coverage\n")
    root = root.resolve()

    def checkout() -> list[Path]:
        top = top_of_checkout(root) or root
        return [top / file for file in walk(top)]

    def within_project(path: str) -> Path | None:
        """A log from elsewhere must not choose any file of this machine to be written."""
        place = (root / path).resolve()
        if not place.is_relative_to(root) or ".git" in place.relative_to(root).parts:
            return None
        return None if git(root, "ls-files", "-z", "--", f":(literal){place}") else place

    places = CoveragePlaces(
        root, out.resolve() / COVERAGE, SourceFinder(root, checkout), locate or within_project, mask
    )
    verdict, table = report_coverage(verdict, runs, parts, places)
    if table:
        stream.write(plain(f"\n{table}"))
    return verdict


def _measured(verdict: Verdict, runs: Sequence[Run]) -> list[RunPart]:
    """All that ran in the cells that measured, in the matrix's order and then in order of time."""
    in_turn = sorted(runs, key=lambda run: run.header.time)
    found = []
    for cell in verdict.cells:
        key = cell.target, cell.group
        parts = [run.parts[key] for run in in_turn if key in run.parts and run.parts[key].plan is not None]
        if cell.status is not CellStatus.DESELECTED and any(
            (p.plan and p.plan.coverage is not None) or p.covered for p in parts
        ):
            found += parts
    return found
