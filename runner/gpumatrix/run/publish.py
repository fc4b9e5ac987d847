"""Gives the verdict to the user: as files, and on the terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from gpumatrix.events.log import cannot_write
from gpumatrix.planning.selection import CellKey
from gpumatrix.reports.files import write_reports
from gpumatrix.reports.junit import write_junit
from gpumatrix.reports.stream import SafeStream, wants_colour
from gpumatrix.reports.terminal import render_summary
from gpumatrix.verdict.model import Verdict


def publish(verdict: Verdict, out: Path, own_junit: Mapping[Path, Collection[CellKey]] | None = None) -> None:
    """`own_junit` has the files that pytest was told to write, with the cells that were to write each."""
    stream = SafeStream(sys.stdout)
    summary = render_summary(verdict, width=stream.size()[0], colour=wants_colour(sys.stdout, os.environ), out=out)
    path = out
    try:
        write_reports(verdict, out)
        for path, keys in (own_junit or {}).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_junit(_only(verdict, keys), path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        stream.write(f"\n{summary}\n")


def _only(verdict: Verdict, keys: Collection[CellKey]) -> Verdict:
    cells = tuple(cell for cell in verdict.cells if (cell.target, cell.group) in keys)
    return replace(verdict, cells=cells, results=tuple(r for r in verdict.results if (r.target, r.group) in keys))
