"""`gpumatrix report`: one verdict on the runs in several folders."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.checkout.state import record_activity, state_folder
from gpumatrix.errors import ExitCode
from gpumatrix.events.secrets import Masker, masker_for
from gpumatrix.execution.header import listings
from gpumatrix.matrix.model import Matrix
from gpumatrix.output import folder
from gpumatrix.output.coverage import with_coverage
from gpumatrix.output.history import given_history, with_history
from gpumatrix.output.publish import publish, without_garbage_collection
from gpumatrix.output.runs import bring_files, gather
from gpumatrix.planning.selection import Selection, select
from gpumatrix.reports.baseline import load_baseline
from gpumatrix.reports.stream import say_on_stderr
from gpumatrix.request import Request, matrix_if_any, selection_for
from gpumatrix.verdict.judge import Criteria, judge


@without_garbage_collection()
def report(request: Request, folders: Sequence[Path]) -> ExitCode:
    # The logs describe their own cells, so the matrix is needed only to select from.
    matrix = matrix_if_any(request)
    out = request.out or (state_folder(matrix, "report") if matrix else Path(".gpumatrix", "report"))
    baseline, history = load_baseline(request.baseline), given_history(request)
    runs, problems = gather(folders)
    terms = Criteria(merging=True, strict=request.strict, problems=problems, baseline=baseline)
    if matrix is not None:
        terms = _as_selected(terms, matrix, selection_for(request, matrix))
    with folder.claim(out, say_on_stderr), record_activity(matrix) if matrix else contextlib.nullcontext():
        folder.discard_reports(out)
        bring_files(runs, out)
        verdict = with_history(judge(runs, terms), history)
        root, masker = (matrix.root, masker_for(matrix)) if matrix else (Path.cwd(), Masker(()))
        verdict = with_coverage(verdict, runs, out, root, masker.text)
        publish(verdict, out, root=matrix.root if matrix else None)
    return verdict.exit_code


def _as_selected(terms: Criteria, matrix: Matrix, selection: Selection) -> Criteria:
    asked = listings(matrix, select(matrix, replace(selection, optional=True)))
    for listing in asked:
        group = matrix.groups[listing.group]
        is_asked_for = not group.optional or selection.optional or group.name in selection.groups
        if listing.state == "selected" and not is_asked_for:
            listing.state, listing.if_run = "deselected", True
            listing.reason = "optional, and none of the folders ran it"
    # `submit` merges runs whose filter it gave them itself.
    in_full = selection.all and not replace(selection.narrowing, tests=()).filters
    return replace(terms, cells=asked, waivers=matrix.waivers, only=selection.narrowing.tests, in_full=in_full)
