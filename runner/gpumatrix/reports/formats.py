"""Writes every report format into a run's folder. A new format is added here, and named in files.py."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.reports.files import JSON, JUNIT, MARKDOWN, PAGE, write_atomically
from gpumatrix.reports.html_report import page_pieces
from gpumatrix.reports.json_report import json_pieces
from gpumatrix.reports.junit import junit_pieces
from gpumatrix.reports.markdown import render_markdown
from gpumatrix.verdict.model import Verdict

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

# Each gives its text in pieces, so that a huge report is never in memory whole.
_FORMATS: dict[str, Callable[[Verdict], Iterable[str]]] = {
    JSON: json_pieces,
    PAGE: page_pieces,
    MARKDOWN: lambda verdict: [render_markdown(verdict)],
    JUNIT: junit_pieces,
}
_WORTH_A_FORK = 10_000  # results


def write_reports(verdict: Verdict, out: Path, skip: Collection[str] = ()) -> None:
    for name, pieces in _FORMATS.items():
        if name not in skip:
            write_atomically(out / name, pieces(verdict))


@contextlib.contextmanager
def starting_reports(verdict: Verdict, out: Path, skip: Collection[str]) -> Iterator[Callable[[Verdict], None]]:
    """Gives a function that takes the verdict with its history, and returns once every report is written.

    Only report.json holds the history. If there are many results, a fork of this process starts on the others at once.
    """
    fork = _start_fork(verdict, out, skip={*skip, JSON})

    def finish(with_history: Verdict) -> None:
        write_reports(with_history, out, skip={*skip, *_FORMATS.keys() - {JSON}})
        if fork:
            fork.join()
        if not fork or fork.exitcode:  # whatever stopped it is then raised here
            write_reports(verdict, out, skip={*skip, JSON})

    try:
        yield finish
    finally:
        if fork:
            fork.terminate()
            fork.join()


def _start_fork(verdict: Verdict, out: Path, skip: Collection[str]) -> BaseProcess | None:
    if len(verdict.results) < _WORTH_A_FORK:
        return None
    import multiprocessing

    def write_quietly() -> None:
        try:
            write_reports(verdict, out, skip)
        except BaseException:
            sys.exit(1)

    fork = multiprocessing.get_context("fork").Process(target=write_quietly)
    try:
        fork.start()
    except OSError:  # no memory or process is left
        return None
    return fork


def write_junit(verdict: Verdict, path: Path) -> None:
    write_atomically(path, junit_pieces(verdict))
