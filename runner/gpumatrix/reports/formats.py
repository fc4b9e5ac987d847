"""Writes every report format into a run's folder. A new format is added here, and named in files.py."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from gpumatrix.reports.files import JSON, JUNIT, MARKDOWN, PAGE, write_atomically
from gpumatrix.reports.html_report import page_pieces
from gpumatrix.reports.json_report import json_pieces
from gpumatrix.reports.junit import junit_pieces
from gpumatrix.reports.markdown import render_markdown
from gpumatrix.verdict.model import Verdict

# Each gives its text in pieces, so that a huge report is never in memory whole.
_FORMATS: dict[str, Callable[[Verdict], Iterable[str]]] = {
    JSON: json_pieces,
    PAGE: page_pieces,
    MARKDOWN: lambda verdict: [render_markdown(verdict)],
    JUNIT: junit_pieces,
}


def write_reports(verdict: Verdict, out: Path, skip: Collection[str] = ()) -> None:
    for name, pieces in _FORMATS.items():
        if name not in skip:
            write_atomically(out / name, pieces(verdict))


def write_junit(verdict: Verdict, path: Path) -> None:
    write_atomically(path, junit_pieces(verdict))
