"""The reports in a run's folder."""

from __future__ import annotations

from pathlib import Path

from gpumatrix.events import report_file
from gpumatrix.reports.atomic import write_atomically
from gpumatrix.reports.json_report import json_pieces
from gpumatrix.reports.junit import write_junit
from gpumatrix.reports.markdown import render_markdown
from gpumatrix.reports.page import page_pieces
from gpumatrix.verdict.model import Verdict

MARKDOWN = "report.md"
REPORT_FILES: tuple[str, ...] = (report_file.FILE_NAME, "report.html", MARKDOWN, "junit.xml")


def write_reports(verdict: Verdict, out: Path) -> None:
    json_name, page_name, markdown_name, junit_name = REPORT_FILES
    write_atomically(out / json_name, json_pieces(verdict))
    write_atomically(out / page_name, page_pieces(verdict))
    write_atomically(out / markdown_name, [render_markdown(verdict)])
    write_junit(verdict, out / junit_name)
