"""CI publishes a folder whatever happens, so a command that fails to start must not leave an older verdict there."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumatrix.errors import ExitCode, GpumatrixError
from gpumatrix.events import json_files
from gpumatrix.events.log import FILE_NAME, EventLog
from gpumatrix.events.secrets import Masker
from gpumatrix.events.types import RunProblemEvent
from gpumatrix.output import folder
from gpumatrix.output.ownership import is_ours
from gpumatrix.reports.files import JSON, REPORT_FILES, write_atomically

_OUTDATED = "a later command that was to replace these results failed to start"


@contextlib.contextmanager
def no_stale_verdict(out: Path, inputs: Sequence[Path], *, runs_tests: bool, goes_on: bool) -> Iterator[None]:
    before = _stamps(out)
    try:
        yield
    except (Exception, KeyboardInterrupt):
        if _stamps(out) == before:  # or else it did start, or another command did
            withdraw(out, inputs, runs_tests=runs_tests, goes_on=goes_on)
        raise


def withdraw(out: Path, inputs: Sequence[Path] = (), *, runs_tests: bool, goes_on: bool = False) -> None:
    """`inputs` are what the next try will read. With `goes_on`, the command was to continue the folder's run."""
    report = out / JSON
    with contextlib.suppress(OSError, GpumatrixError), folder.locked(out):
        if goes_on and is_ours(report) and not _is_green(report):
            return
        if runs_tests and is_ours(out / FILE_NAME):  # a merge would draw the old verdict from it again
            with contextlib.suppress(GpumatrixError), contextlib.closing(EventLog(out, Masker(()))) as log:
                log.add(RunProblemEvent(_OUTDATED))
                log.flush()
        is_read = any(os.path.realpath(path) in map(os.path.realpath, (out, report)) for path in inputs)
        folder.discard_reports(out, keep=[JSON] * is_read)
        if is_read and is_ours(report) and _is_green(report):
            _mark_outdated(report)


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
