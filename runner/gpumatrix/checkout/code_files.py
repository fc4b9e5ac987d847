"""Lists the files that a cell's tests may run, by name and content, so that a cache can tell when code has changed."""

from __future__ import annotations

import base64
import functools
import json
import os
import re
import stat
import subprocess
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

from gpumatrix.checkout.digests import sha256_of
from gpumatrix.checkout.git import tracked_files
from gpumatrix.events.log import FILE_NAME

# Tests write files too, so of those that git does not track only these count, and those that code names.
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp", ".tcc", ".def")
_SOURCE = (*_HEADERS, ".py", ".pyx", ".so", ".a", ".c", ".cc", ".cpp", ".cxx", ".cu", ".ptx", ".cubin")
_CODE = (*_SOURCE, ".toml", ".ini", ".cfg", ".yaml", ".yml", ".json", ".jinja")
_LEFT_OUT = (".md", ".rst", ".pyc")
_NEVER_CODE = ("__pycache__", "node_modules", ".dist-info", ".egg-info")
_OUR_MANIFEST = "_gpumatrix_project.json"  # holds the checkout's path
_NAMED_FILE = re.compile(r"""["'/]([\w-][\w.-]*\.\w+)(?=["'])""")
_MOST_FILES = 500_000
_SEARCH_PATH = """
import json, os, sys
library = os.path.dirname(os.__file__)
print(json.dumps([path for path in sys.path if path not in ("", library, os.path.join(library, "lib-dynload"))]))
"""


class UnknownCode(Exception):
    """Nothing can be said to be unchanged."""


@dataclass(frozen=True)
class CodeFiles:
    """Paths by names that do not depend on where the folders lie. A file that cannot be read counts as empty."""

    own: dict[str, str]  # the checkout's
    others: dict[str, str]  # those elsewhere, less the files that are as their package installed them
    loose: dict[str, str]  # the rest of the checkout's: data that git does not track, and what tests have written

    def read(self, name: str) -> bytes:
        with suppress(OSError):
            if os.path.isfile(self.own[name]):
                return Path(self.own[name]).read_bytes()
        return b""

    def digest(self, name: str) -> str:
        return _digest(self._path(name))

    def data_named_in(self, texts: Iterable[str]) -> set[str]:
        named = {name for text in texts for name in _NAMED_FILE.findall(text)} if self.loose else set()
        return {name for name in self.loose if name.rpartition("/")[2] in named}

    def changed_since(self, names: Iterable[str], when: float) -> str | None:
        """The path of one that has."""
        for path in map(self._path, names):
            with suppress(OSError):
                if os.stat(path).st_ctime > when:
                    return path
        return None

    def _path(self, name: str) -> str:
        return self.own.get(name) or self.others.get(name) or self.loose[name]


def list_code_files(checkout: Path, elsewhere: Sequence[Path]) -> CodeFiles:
    visited: set[tuple[int, int]] = set()
    found = {name for name in _files_in(checkout, visited) if not name.endswith((*_LEFT_OUT, ".log"))}
    names = {name for name in tracked_files(checkout) if not name.endswith(_LEFT_OUT)}
    names |= {name for name in found if name.endswith(_CODE)}
    others: dict[str, str] = {}
    for number, top in enumerate(elsewhere):
        if top.is_file():
            others[f"/{number}"] = str(top)
            continue
        installed, start = _installed_in(top), f"{top}/"
        for name in _files_in(top, visited):
            if (
                name.endswith(_CODE)
                and name != _OUR_MANIFEST
                and not _is_as_installed(start + name, installed.get(name))
            ):
                others[f"/{number}/{name}"] = start + name
    own, loose = ({name: f"{checkout}/{name}" for name in each} for each in (names, found - names))
    return CodeFiles(own, others, loose)


def importable_folders(python: str) -> list[Path]:
    """Those on its path but the standard library, and the projects that are installed there in editable form."""
    try:
        done = subprocess.run([python, "-c", _SEARCH_PATH], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        folders = [Path(folder) for folder in json.loads(done.stdout.splitlines()[-1])]
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        raise UnknownCode from error
    for origin in sorted(file for folder in folders for file in folder.glob("*.dist-info/direct_url.json")):
        with suppress(OSError, ValueError, KeyError):
            said = json.loads(origin.read_bytes())
            if said["dir_info"]["editable"]:
                folders.append(Path(unquote(urlparse(said["url"]).path)))
    return folders


def _installed_in(folder: Path) -> dict[str, tuple[str, float]]:
    """Each file's digest and time of installation, by its package's record."""
    found = {}
    for record in folder.glob("*.dist-info/RECORD"):
        with suppress(OSError):
            when = record.stat().st_mtime
            for line in record.read_text("utf-8", "surrogateescape").splitlines():
                name, _, rest = line.partition(",sha256=")
                found[name] = rest.partition(",")[0], when
    return found


def _is_as_installed(path: str, record: tuple[str, float] | None) -> bool:
    try:
        return record is not None and (os.stat(path).st_mtime <= record[1] or _digest(path) == record[0])
    except OSError:
        return False


def _digest(path: str) -> str:
    """In the form that a package's record has."""
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return _read_digest(path, status.st_ino, status.st_size, status.st_ctime_ns)
    return ""


@functools.cache
def _read_digest(path: str, *signs_of_change: int) -> str:
    return base64.urlsafe_b64encode(sha256_of(path).digest()).decode().rstrip("=")


def _files_in(top: Path, visited: set[tuple[int, int]]) -> Iterator[str]:
    """It follows links. An environment with torch has some 70,000 files, and a run waits for this."""
    count, pending = 0, [""]
    while pending:
        inside = pending.pop()
        try:
            status = os.stat(f"{top}/{inside}")
            with os.scandir(f"{top}/{inside}") as listed:
                is_folder = {item.name: _is_folder(item) for item in listed if item.name[0] != "."}
        except OSError:
            continue
        if (count := count + len(is_folder)) > _MOST_FILES:
            raise UnknownCode
        is_foreign = "pyvenv.cfg" in is_folder or "conda-meta" in is_folder or _holds_reports(is_folder)
        if (identity := (status.st_dev, status.st_ino)) not in visited and not (is_foreign and inside):
            visited.add(identity)
            folders = (name for name, kind in is_folder.items() if kind and not name.endswith(_NEVER_CODE))
            pending += [f"{inside}{name}/" for name in sorted(folders, reverse=True)]
            yield from [inside + name for name, kind in is_folder.items() if not kind]


def _is_folder(item: os.DirEntry[str]) -> bool:
    return os.path.isdir(item) if item.is_symlink() else item.is_dir()


def _holds_reports(files: Collection[str]) -> bool:
    return FILE_NAME in files and not any(name.endswith(".py") for name in files)
