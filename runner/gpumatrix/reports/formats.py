"""Writes every report format into a run's folder. A new format is added here, and named in files.py."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from gpumatrix.reports.files import JSON, JUNIT, MARKDOWN, PAGE, write_atomically
from gpumatrix.reports.html_report import page_pieces
from gpumatrix.reports.json_report import json_pieces
from gpumatrix.reports.junit import write_junit
from gpumatrix.reports.markdown import render_markdown
from gpumatrix.verdict.model import Verdict


def write_reports(verdict: Verdict, out: Path, skip: Collection[str] = ()) -> None:
    writers: dict[str, Callable[[Path], None]] = {
        JSON: lambda path: write_atomically(path, json_pieces(verdict)),
        PAGE: lambda path: write_atomically(path, page_pieces(verdict)),
        MARKDOWN: lambda path: write_atomically(path, [render_markdown(verdict)]),
        JUNIT: lambda path: write_junit(verdict, path),
    }
    for name, write in writers.items():
        if name not in skip:
            write(out / name)
