"""Writes the reports into a run's folder."""

from __future__ import annotations

from pathlib import Path

from gpumatrix.reports import names
from gpumatrix.reports.atomic import write_atomically
from gpumatrix.reports.json_report import json_pieces
from gpumatrix.reports.junit import write_junit
from gpumatrix.reports.markdown import render_markdown
from gpumatrix.reports.page import page_pieces
from gpumatrix.verdict.model import Verdict


def write_reports(verdict: Verdict, out: Path) -> None:
    write_atomically(out / names.JSON, json_pieces(verdict))
    write_atomically(out / names.PAGE, page_pieces(verdict))
    write_atomically(out / names.MARKDOWN, [render_markdown(verdict)])
    write_junit(verdict, out / names.JUNIT)
