"""Gives the verdict to the user: as files, and on the terminal."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from gpumatrix.events.log import cannot_write
from gpumatrix.output.ownership import is_foreign, refuse_foreign
from gpumatrix.planning.selection import CellKey
from gpumatrix.reports.ci_summary import announce
from gpumatrix.reports.files import MARKDOWN, REPORT_FILES
from gpumatrix.reports.formats import write_reports
from gpumatrix.reports.junit import write_junit
from gpumatrix.reports.stream import SafeStream, wants_colour
from gpumatrix.reports.terminal import render_summary
from gpumatrix.verdict.model import Verdict

_MANY_OBJECTS = 300_000


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A verdict is a great many small objects that all live on, so searching them for garbage only takes time."""
    if sys.getallocatedblocks() > _MANY_OBJECTS:
        gc.collect()  # what the scheduler left makes room for it
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()
            gc.enable()


def publish(
    verdict: Verdict, out: Path, own_junit: Mapping[Path, Collection[CellKey]] | None = None, root: Path | None = None
) -> None:
    """`own_junit` has the files that pytest was told to write, with the cells of each. `root` is the matrix's."""
    stream = SafeStream(sys.stdout)
    summary = render_summary(verdict, width=stream.size()[0], colour=wants_colour(sys.stdout, os.environ), out=out)
    path = out
    try:
        # A test, or a plugin, may have written one of that name since the folder was claimed.
        foreign = [name for name in REPORT_FILES if is_foreign(out / name)]
        write_reports(verdict, out, skip=foreign)
        for path, keys in (own_junit or {}).items():
            write_junit(_only(verdict, keys), path)
        refuse_foreign(out / name for name in foreign)
        for line in announce(verdict, out / MARKDOWN, root, os.environ):
            stream.write(f"{line}\n")
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        stream.write(f"\n{summary}\n")


def _only(verdict: Verdict, keys: Collection[CellKey]) -> Verdict:
    cells = tuple(cell for cell in verdict.cells if (cell.target, cell.group) in keys)
    return replace(verdict, cells=cells, results=tuple(r for r in verdict.results if (r.target, r.group) in keys))
