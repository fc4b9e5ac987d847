"""The folders in which nox's test sessions leave their results for its report session."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from gpumatrix.checkout.source import read_source
from gpumatrix.events import report_file
from gpumatrix.execution.header import describe_checkout
from gpumatrix.execution.secrets import masker_for
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.earlier import runs_in
from gpumatrix.output.folder import state_folder
from gpumatrix.output.stale import withdraw
from gpumatrix.verdict.agreement import source_difference
from gpumatrix.verdict.judge import NO_MATCH, Terms, judge
from gpumatrix.verdict.model import CellStatus


def session_folder(matrix: Matrix, target: str, group: str, out: str | None) -> Path:
    return (Path(out) if out else state_folder(matrix, "sessions")) / f"{target}-{group}"


def current_folders(matrix: Matrix) -> list[Path]:
    """Those whose run was of the source as it is now."""
    source = read_source(matrix)
    now = {"commit": source.commit, "source": source.digest, "checkout": describe_checkout(source, masker_for(matrix))}
    folders = sorted(state_folder(matrix, "sessions").glob("*"))
    return [folder for folder in folders if any(not source_difference(run.header, now) for run in runs_in(folder))]


def withdraw_all(state: Path, out: str | None, inputs: Sequence[Path]) -> None:
    """When no session can start, and it is not known which were asked for."""
    for folder in [Path(out)] if out else [state / "run", state / "report", *state.glob("sessions/*")]:
        withdraw(folder, inputs, runs_tests=True)


def matched_nothing(folder: Path) -> bool:
    """Whether all that is wrong with its run is that a filter left it no test."""
    if not (folder / report_file.FILE_NAME).exists():
        return False
    verdict = judge(runs_in(folder), Terms())
    return verdict.problems == (NO_MATCH,) and all(cell.status is CellStatus.DESELECTED for cell in verdict.cells)
