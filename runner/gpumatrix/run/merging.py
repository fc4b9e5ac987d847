"""`gpumatrix report`: one verdict on the runs in several folders."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.errors import ExitCode
from gpumatrix.events.log import FILE_NAME, is_event_log, read_events
from gpumatrix.planning.selection import Selection, select
from gpumatrix.run import folder
from gpumatrix.run.header import listings
from gpumatrix.run.publish import publish
from gpumatrix.run.request import Request, matrix_if_any, selection_for
from gpumatrix.verdict.judge import Terms, judge
from gpumatrix.verdict.runs import Run, read_runs


def report(request: Request, folders: Sequence[Path]) -> ExitCode:
    # The logs describe their own cells, so the matrix is needed only to select from.
    matrix = matrix_if_any(request)
    out = request.out or (folder.state_folder(matrix, "report") if matrix else Path(".gpumatrix", "report"))
    runs, problems = _gather(folders, out)
    terms = Terms(merging=True, strict=request.strict, problems=problems)
    if matrix is not None:
        selection = selection_for(request, matrix)
        asked = listings(matrix, select(matrix, replace(selection, optional=True)))
        for listing in asked:
            group = matrix.groups[listing["group"]]
            if group.optional and listing["state"] == "selected" and not _is_asked_for(group.name, selection):
                listing.update(state="deselected", reason="optional, and none of the folders ran it", if_run=True)
        terms = replace(terms, cells=asked, waivers=matrix.waivers, only=selection.narrowing.tests)
    verdict = judge(runs, terms)
    with folder.claim(out, lambda text: print(text, file=sys.stderr)):
        folder.discard_reports(out)
        publish(verdict, out)
    return verdict.exit_code


def _is_asked_for(optional_group: str, selection: Selection) -> bool:
    return selection.optional or optional_group in selection.groups


def _gather(folders: Sequence[Path], out: Path) -> tuple[list[Run], list[str]]:
    runs: dict[str, list[Run]] = {}
    problems = []
    for given in folders:
        found = [given] if given.is_file() else sorted(given.rglob(FILE_NAME))
        logs = [path for path in found if is_event_log(path)]
        if not logs:
            problems.append(f"{given} {'holds no run' if given.exists() else 'does not exist'}")
        for log in logs:
            inside = read_runs(read_events(log), str(log.parent), os.path.relpath(log.parent, out))
            if not inside:
                problems.append(f"the event log in {log.parent} is cut off or damaged")
                continue
            # The same folder may come twice, or a copy of it from before it was resumed.
            first = inside[0].header["id"]
            runs[first] = max(inside, runs.get(first, []), key=lambda log: (len(log), bool(log) and log[-1].ended))
    return [run for inside in runs.values() for run in inside], problems
