"""Withdraws older reports when a command fails to start, since CI publishes the folder whatever happens."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumatrix.errors import ExitCode, GpumatrixError, UsageError
from gpumatrix.events import json_files
from gpumatrix.events.log import FILE_NAME, EventLog
from gpumatrix.events.secrets import Masker
from gpumatrix.events.types import RunProblemEvent
from gpumatrix.matrix.load import find_matrix
from gpumatrix.matrix.model import Matrix
from gpumatrix.output import folder
from gpumatrix.output.folder import is_ours
from gpumatrix.reports.files import JSON, REPORT_FILES, write_atomically

_OUTDATED = "a later command that was to replace these results failed to start"


@contextlib.contextmanager
def no_stale_verdict(out: Path, inputs: Sequence[Path], *, runs_tests: bool, is_rerun: bool) -> Iterator[None]:
    before = _stamps(out)
    try:
        yield
    except (Exception, KeyboardInterrupt):
        if _stamps(out) == before:  # or else it did start, or another command did
            withdraw(out, inputs, runs_tests=runs_tests, is_rerun=is_rerun)
        raise


def withdraw(out: Path, inputs: Sequence[Path] = (), *, runs_tests: bool, is_rerun: bool = False) -> None:
    """`inputs` are what the next try will read. `is_rerun` is for --resume and --failed."""
    report = out / JSON
    with contextlib.suppress(OSError, GpumatrixError), folder.locked(out):
        if is_rerun and is_ours(report) and not _is_green(report):
            return
        if runs_tests and is_ours(out / FILE_NAME):  # a merge would draw the old verdict from it again
            with contextlib.suppress(GpumatrixError), contextlib.closing(EventLog(out, Masker(()))) as log:
                log.add(RunProblemEvent(_OUTDATED))
                log.flush()
        is_read = any(os.path.realpath(path) in map(os.path.realpath, (out, report)) for path in inputs)
        folder.discard_reports(out, keep=[JSON] * is_read)
        if is_read and is_ours(report) and _is_green(report):
            _mark_outdated(report)


def state_dir_of(matrix: str | os.PathLike[str] | None) -> Path:
    """Without reading the matrix, which may be broken or absent."""
    try:
        path = find_matrix(Path(matrix) if matrix else None, Path.cwd())
    except UsageError:
        path = Path(os.path.expanduser(matrix or "."))
    return Matrix(path, {}, {}).state_dir


def _stamps(out: Path) -> list[tuple[int, int, int]]:
    stamps = []
    for name in (*REPORT_FILES, FILE_NAME):
        with contextlib.suppress(OSError):
            status = (out / name).stat()
            stamps.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return stamps


def _is_green(report: Path) -> bool:
    with report.open("rb") as file:
        return b'"passed"' in file.read(200).partition(b'"exit_code"')[0]


def _mark_outdated(report: Path) -> None:
    """It stays good as a history and a baseline."""
    head = {
        "version": json_files.VERSION,
        "status": "incomplete",
        "exit_code": int(ExitCode.INCOMPLETE),
        "interrupted": False,
        "problems": [_OUTDATED],
    }
    with report.open(encoding="utf-8") as file, contextlib.suppress(ValueError):
        if json_files.is_as_written(report):
            first, *_ = itertools.islice(file, len(head))
            lines = [f' "{key}": {json.dumps(value)},\n' for key, value in head.items() if key != "version"]
            write_atomically(report, itertools.chain([first], lines, file))
        else:
            stored = json.load(file)
            write_atomically(report, [json.dumps(stored | head | {"version": stored["version"]})])
