"""The names of the report files, and how to write a file so that a reader never sees half of it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from gpumatrix.events import json_files

JSON = json_files.FILE_NAME
PAGE = "report.html"
MARKDOWN = "report.md"
JUNIT = "junit.xml"
REPORT_FILES: tuple[str, ...] = (JSON, PAGE, MARKDOWN, JUNIT)


def write_atomically(path: Path, pieces: Iterable[str] | bytes) -> None:
    if path.exists() and not path.is_file():  # such as /dev/null, which must not be replaced
        _write(path, pieces)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".gpumatrix-{os.urandom(6).hex()}.tmp")
    try:
        _write(draft, pieces)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write(path: Path, pieces: Iterable[str] | bytes) -> None:
    if isinstance(pieces, bytes):
        path.write_bytes(pieces)
        return
    with path.open("w", 1 << 20, encoding="utf-8", newline="\n") as file:
        file.writelines(pieces)
