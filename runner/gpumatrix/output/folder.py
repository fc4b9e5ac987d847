"""The folder that a run writes to. Only gpumatrix's own files in it are ever replaced or removed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.events.log import FILE_NAME, cannot_write, is_event_log, writing
from gpumatrix.reports.files import JSON, JUNIT, MARKDOWN, PAGE, REPORT_FILES

LOGS = "gpumatrix-logs"
COVERAGE = "gpumatrix-coverage"
JOBS_FOLDER = "gpumatrix-jobs"
# What gpumatrix writes within those folders.
LOG_FILES = r"(merged/[0-9a-z]*/)?[^/]+/[\w-]*-[0-9a-f]{8}(\.log|-\d+/[^/]+)"
_COVERAGE_FILES = r"coverage\.(sqlite(-\w+)?|xml|json|lcov|md)|(html|annotated)/[^/]+"
# Tells gpumatrix's files from other programs' of the same name.
_BEGINNINGS = {
    JSON: rb'\{\s*"version":\s*\d+,\s*"status":\s*"\w+",\s*"exit_code":\s*\d+,\s*"interrupted":',
    PAGE: rb"<!DOCTYPE html>\n.*content=\"default-src 'none'; style-src 'sha256-.*img-src data:; base-uri 'none'",
    MARKDOWN: rb"## (Passed|Failed|Incomplete|Interrupted): (no|[\d,]+( of [\d,]+)?) tests? (ran|had|failed|on |that)",
    JUNIT: rb'<\?xml [^>]*>\s*<testsuites name="gpumatrix" ',
    "plan.json": rb'\{\s*"version": \d+,\s*"groups": \[',
}
_BY_SUFFIX = {Path(name).suffix: name for name in (JSON, PAGE, MARKDOWN, JUNIT, FILE_NAME)}


@contextlib.contextmanager
def claim(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Make it, check that nobody's files would be lost, and keep other runs out meanwhile."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder, say))
        except (FileExistsError, NotADirectoryError):
            fix = "Name a folder, or a path where one can be made."
            raise UsageError(f"--out {folder} is not a folder. {fix}") from None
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
    with writing(folder):
        if is_ours(folder / FILE_NAME):
            (folder / FILE_NAME).unlink()


def logs_and_coverage(folder: Path) -> Iterator[Path]:
    for name, pattern in ((LOGS, LOG_FILES), (COVERAGE, _COVERAGE_FILES)):
        top = os.path.join(folder, name, "")
        for parent, _, files in os.walk(top):
            paths = (os.path.join(parent, file) for file in files)
            yield from (Path(path) for path in paths if re.fullmatch(pattern, path.removeprefix(top)))


def is_ours(path: Path, kind: str | None = None) -> bool:
    """`kind` is the name that such a file usually has, if that is not its own."""
    kind = kind or path.name
    if kind == FILE_NAME:
        return os.path.isfile(path) and is_event_log(path)
    if kind not in _BEGINNINGS or not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return re.match(_BEGINNINGS[kind], file.read(1000), re.DOTALL) is not None
    except OSError:
        return False


def is_report(path: Path) -> bool:
    """One of our reports or event logs, under any name."""
    return is_ours(path, _BY_SUFFIX.get(path.suffix))


def is_foreign(path: Path, kind: str | None = None) -> bool:
    return os.path.lexists(path) and not is_ours(path, kind)


def refuse_foreign(paths: Iterable[Path], flag: str = "--out", kind: str | None = None) -> None:
    for path in paths:
        if is_foreign(path, kind):
            raise UsageError(f"{path} is not gpumatrix's, and would be overwritten. Choose another {flag}.")


def remove_matching(folder: Path, pattern: str, keep: Container[Path] = ()) -> None:
    """Removes the files under it whose relative paths match, and then the folders that are empty."""
    for parent, _, files in os.walk(folder, topdown=False):
        for path in (Path(parent, name) for name in files):
            if re.fullmatch(pattern, path.relative_to(folder).as_posix()) and path not in keep:
                with contextlib.suppress(OSError):
                    path.unlink()
        with contextlib.suppress(OSError):
            os.rmdir(parent)
