"""Stamps each file that a cell's tests may run, so that a cache can tell when the code has changed."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

from gpumatrix.checkout.git import tracked_files
from gpumatrix.events.log import FILE_NAME

# Tests write files too, so of those that git does not track only these count.
_SOURCE = (".py", ".pyx", ".so", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".inl", ".ptx", ".cubin", ".pth")
_CODE = (*_SOURCE, ".toml", ".ini", ".cfg", ".yaml", ".yml", ".json", ".jinja")
_LEFT_OUT = (".md", ".rst", ".pyc")
_NEVER_CODE = ("__pycache__", "node_modules")
_LARGEST_READ = 1 << 20
_MOST_FILES = 500_000
_SEARCH_PATH = "import json, sys; print(json.dumps(sys.path))"


class UnknownCode(Exception):
    """Nothing can be said to be unchanged."""


@dataclass(frozen=True)
class CodeFiles:
    stamps: dict[str, str]
    last_change: float


def read_code_files(checkout: Path, elsewhere: Sequence[Path]) -> CodeFiles:
    """The checkout's go by content, so that a fresh clone is no change. The others are too many to read."""
    visited: set[str] = set()
    tracked = tracked_files(checkout)
    own = {str(checkout / name) for name in tracked if not name.endswith(_LEFT_OUT)} | {*_code_in([checkout], visited)}
    stamps, last_change = {}, 0.0
    for path in (*own, *_code_in(elsewhere, visited)):
        with suppress(OSError):  # then no test can read it either
            status = os.stat(path)
            is_read = path in own and status.st_size <= _LARGEST_READ and os.path.isfile(path)
            if is_read:
                stamps[path] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
            else:
                stamps[path] = f"{status.st_size} {status.st_mtime_ns}"
            last_change = max(last_change, status.st_ctime)
    return CodeFiles(stamps, last_change)


def importable_folders(python: str) -> list[Path]:
    """Those on its path, and the projects that are installed there in editable form."""
    try:
        done = subprocess.run([python, "-c", _SEARCH_PATH], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        folders = [Path(folder) for folder in json.loads(done.stdout.splitlines()[-1]) if folder]
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        raise UnknownCode from error
    for origin in [file for folder in folders for file in folder.glob("*.dist-info/direct_url.json")]:
        with suppress(OSError, ValueError, KeyError):
            said = json.loads(origin.read_bytes())
            if said["dir_info"]["editable"]:
                folders.append(Path(unquote(urlparse(said["url"]).path)))
    return folders


def _code_in(tops: Iterable[Path], visited: set[str]) -> Iterator[str]:
    count = 0
    for top in map(str, tops):
        if os.path.isfile(top):
            yield top
        for folder, folders, files in os.walk(top, followlinks=True):
            if (count := count + len(files) + 1) > _MOST_FILES:
                raise UnknownCode
            real = os.path.realpath(folder)
            is_foreign = "pyvenv.cfg" in files or "conda-meta" in folders or _holds_reports(files)
            if real in visited or (is_foreign and folder != top):
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _NEVER_CODE)
            yield from (os.path.join(folder, name) for name in files if name.endswith(_CODE) and name[0] != ".")


def _holds_reports(files: Sequence[str]) -> bool:
    return FILE_NAME in files and not any(name.endswith(".py") for name in files)
