"""The folder that a run writes to. Only gpumatrix's own files in it are ever replaced."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.events import report_file
from gpumatrix.events.log import FILE_NAME, cannot_write, is_event_log
from gpumatrix.matrix.model import Matrix
from gpumatrix.reports.names import REPORT_FILES

LOGS = "gpumatrix-logs"
COVERAGE = "gpumatrix-coverage"


def state_folder(matrix: Matrix, name: str) -> Path:
    with contextlib.suppress(OSError):
        matrix.state_dir.mkdir(exist_ok=True)
        ignore = matrix.state_dir / ".gitignore"
        if not ignore.exists():
            ignore.write_text("*\n")
    return matrix.state_dir / name


def is_ours(folder: Path) -> bool:
    if is_event_log(folder / FILE_NAME):
        return True
    try:
        with (folder / report_file.FILE_NAME).open("rb") as report:
            start = report.read(200)
    except OSError:
        return False
    return all(word in start for word in (b'"version"', b'"status"', b'"exit_code"'))


@contextlib.contextmanager
def claim(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Make it, check that nobody's files would be lost, and keep other runs out meanwhile."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except (FileExistsError, NotADirectoryError):
        raise UsageError(f"--out {folder} is not a folder. Name a folder, or a path where one can be made.") from None
    except OSError as error:
        raise cannot_write(folder, error) from None
    try:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"waiting for another run that writes to {folder}; give each its own --out to run them together")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        theirs = () if is_ours(folder) else REPORT_FILES
        for name in theirs if is_event_log(folder / FILE_NAME) else (*theirs, FILE_NAME):
            if (folder / name).exists():
                raise UsageError(f"{folder / name} is not gpumatrix's, and would be overwritten. Choose another --out.")
        yield
    finally:
        os.close(descriptor)


def discard_reports(folder: Path) -> None:
    """They can be made again from the event log, and must not pass for those of a run that never began."""
    if is_ours(folder):
        shutil.rmtree(folder / COVERAGE, ignore_errors=True)
        for name in reversed(REPORT_FILES):
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def clear(folder: Path) -> None:
    discard_reports(folder)
    try:
        (folder / FILE_NAME).unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(folder, error) from None
    shutil.rmtree(folder / LOGS, ignore_errors=True)
