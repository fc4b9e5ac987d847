"""Tells gpumatrix's files from other programs' of the same name, each by how it begins."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Container, Iterable
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.events import log
from gpumatrix.reports.files import JSON, JUNIT, MARKDOWN, PAGE

_BEGINNINGS = {
    JSON: rb'\{\s*"version":\s*\d+,\s*"status":\s*"\w+",\s*"exit_code":\s*\d+,\s*"interrupted":',
    PAGE: rb"<!DOCTYPE html>\n.*content=\"default-src 'none'; style-src 'sha256-.*img-src data:; base-uri 'none'",
    MARKDOWN: rb"## (Passed|Failed|Incomplete|Interrupted): (no|[\d,]+( of [\d,]+)?) tests? (ran|failed)",
    JUNIT: rb'<\?xml [^>]*>\s*<testsuites name="gpumatrix" ',
    "plan.json": rb'\{\s*"version": \d+,\s*"groups": \[',
}
_BY_SUFFIX = {Path(name).suffix: name for name in (JSON, PAGE, MARKDOWN, JUNIT, log.FILE_NAME)}


def is_ours(path: Path, kind: str | None = None) -> bool:
    """`kind` is the name that such a file usually has, if that is not its own."""
    kind = kind or path.name
    if (kind != log.FILE_NAME and kind not in _BEGINNINGS) or not os.path.isfile(path):
        return False
    if kind == log.FILE_NAME:
        return log.is_event_log(path)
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
