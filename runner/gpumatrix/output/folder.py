"""The folder that a run writes to. Only gpumatrix's own files in it are ever replaced."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.events.log import FILE_NAME, cannot_write
from gpumatrix.output.ownership import is_ours, refuse_foreign, remove_matching
from gpumatrix.reports.files import REPORT_FILES

LOGS = "gpumatrix-logs"
COVERAGE = "gpumatrix-coverage"
JOBS_FOLDER = "gpumatrix-jobs"
# What gpumatrix writes within those folders.
LOG_FILES = r"(merged/[0-9a-z]*/)?[^/]+/[\w-]*-[0-9a-f]{8}(\.log|-\d+/[^/]+)"
_COVERAGE_FILES = r"coverage\.(sqlite(-\w+)?|xml|json|lcov|md)|(html|annotated)/[^/]+"


@contextlib.contextmanager
def claim(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Make it, check that nobody's files would be lost, and keep other runs out meanwhile."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder, say))
        except (FileExistsError, NotADirectoryError):
            raise UsageError(
                f"--out {folder} is not a folder. Name a folder, or a path where one can be made."
            ) from None
        except OSError as error:
            raise cannot_write(folder, error) from None
        refuse_foreign(folder / name for name in (*REPORT_FILES, FILE_NAME))
        yield


@contextlib.contextmanager
def locked(folder: Path, say: Callable[[str], None] | None = None) -> Iterator[None]:
    """If another command has it, this waits and says so; without `say` it raises BlockingIOError."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if say is None:
                raise
            say(f"waiting for another run that writes to {folder}; give each its own --out to run them together")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


def discard_reports(folder: Path, keep: Collection[str] = ()) -> None:
    """They can be made again from the event log."""
    remove_matching(folder / COVERAGE, _COVERAGE_FILES)
    for name in REPORT_FILES:
        if name not in keep and is_ours(folder / name):
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def clear(folder: Path, keep: Collection[str] = ()) -> None:
    """`keep` names logs, relative to the folder."""
    discard_reports(folder)
    remove_matching(folder / LOGS, LOG_FILES, {folder / name for name in keep})
    try:
        if is_ours(folder / FILE_NAME):
            (folder / FILE_NAME).unlink()
    except OSError as error:
        raise cannot_write(folder, error) from None
