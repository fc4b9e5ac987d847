"""`gpumatrix report`: one verdict on the runs in several folders."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.errors import ExitCode
from gpumatrix.planning.selection import Selection, select
from gpumatrix.reports.baseline import load_baseline
from gpumatrix.run import folder
from gpumatrix.run.covering import with_coverage
from gpumatrix.run.gathering import bring_files, gather
from gpumatrix.run.header import listings
from gpumatrix.run.publish import publish, without_garbage_collection
from gpumatrix.run.remembering import given_history, with_history
from gpumatrix.run.request import Request, matrix_if_any, selection_for
from gpumatrix.verdict.judge import Terms, judge


@without_garbage_collection()
def report(request: Request, folders: Sequence[Path]) -> ExitCode:
    # The logs describe their own cells, so the matrix is needed only to select from.
    matrix = matrix_if_any(request)
    out = request.out or (folder.state_folder(matrix, "report") if matrix else Path(".gpumatrix", "report"))
    baseline, history = load_baseline(request.baseline), given_history(request)
    runs, problems = gather(folders)
    terms = Terms(merging=True, strict=request.strict, problems=problems, baseline=baseline)
    if matrix is not None:
        selection = selection_for(request, matrix)
        asked = listings(matrix, select(matrix, replace(selection, optional=True)))
        for listing in asked:
            group = matrix.groups[listing["group"]]
            if group.optional and listing["state"] == "selected" and not _is_asked_for(group.name, selection):
                listing.update(state="deselected", reason="optional, and none of the folders ran it", if_run=True)
        terms = replace(terms, cells=asked, waivers=matrix.waivers, only=selection.narrowing.tests)
    with folder.claim(out, lambda text: print(text, file=sys.stderr)):
        folder.discard_reports(out)
        bring_files(runs, out)
        verdict = with_history(judge(runs, terms), history)
        verdict = with_coverage(verdict, runs, out, matrix.root if matrix else Path.cwd())
        publish(verdict, out, root=matrix.root if matrix else None)
    return verdict.exit_code


def _is_asked_for(optional_group: str, selection: Selection) -> bool:
    return selection.optional or optional_group in selection.groups
