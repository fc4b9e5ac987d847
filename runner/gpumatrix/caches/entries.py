"""Divides a compiler's cache into entries: the sets of files that are kept, carried and removed as one."""

from __future__ import annotations

import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.agent.compilers import Compiler
from gpumatrix.runtimes.scratch import remove_tree

# Drafts, logs, locks that die with their process, and what vLLM has learnt of one machine's GPUs.
_LEFT_OUT = re.compile(r"^(tmp\.pid_|gpu_p2p_)|\.(lock|log|tmp)$")
_TWIN = re.compile(r"-(atime|cache)$")  # JAX needs both
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")


class NoKey(Exception):
    """Says why nobody can tell what a cache's entries were made from."""


@dataclass
class Entry:
    name: str
    files: dict[str, os.stat_result] = field(default_factory=dict)  # by their path within the cache
    is_folder: bool = False

    @property
    def size(self) -> int:
        return sum(status.st_size for status in self.files.values())

    @property
    def last_use(self) -> float:
        """Where the file system notes no reads, that is when it was written."""
        return max(max(status.st_atime, status.st_mtime) for status in self.files.values())

    @property
    def is_plain(self) -> bool:
        return all(stat.S_ISREG(status.st_mode) for status in self.files.values())

    def remove(self, top: Path) -> None:
        if self.is_folder:
            remove_tree(top / self.name)
        for name in self.files:
            with suppress(OSError):
                os.unlink(top / name)


def entries_in(top: Path, compiler: Compiler) -> list[Entry]:
    """Unless the cache is flat, an entry is an outermost folder that has a file in it."""
    found: dict[str, Entry] = {}

    def visit(folder: str, around: str | None) -> None:
        files, folders = _listing(top, folder)
        if around is None and folder and files and not compiler.is_flat:
            around = folder[:-1]
        for name, status in files.items():
            owner = around or _TWIN.sub("", name)
            found.setdefault(owner, Entry(owner, is_folder=bool(around))).files[name] = status
        for name in folders:
            visit(f"{name}/", around)

    if not top.is_symlink():
        visit("", None)
    return list(found.values())


def has_entries(top: Path) -> bool:
    return any(not _LEFT_OUT.search(name) for _, _, files in os.walk(top) for name in files)


def has_changed(top: Path, compiler: Compiler, since: float) -> bool:
    return any(status.st_ctime > since for entry in entries_in(top, compiler) for status in entry.files.values())


def remove_unfinished(top: Path, compiler: Compiler) -> None:
    """What a killed builder has left: a lock that torch would wait on for ever, or half of a library."""
    for entry in entries_in(top, compiler):
        if any(name.endswith("/lock") or _is_cut_short(top, name, status) for name, status in entry.files.items()):
            entry.remove(top)


def _is_cut_short(top: Path, name: str, status: os.stat_result) -> bool:
    if not (name.endswith(".so") and stat.S_ISREG(status.st_mode)):
        return False
    try:
        magic, start, each, count = _ELF_HEADER.unpack_from(read_unnoticed(top / name, status, _ELF_HEADER.size))
    except (OSError, struct.error):
        return True
    return bool(magic != b"\x7fELF" or start + each * count > status.st_size)  # the table of sections comes last


def read_unnoticed(path: str | Path, status: os.stat_result, size: int = -1) -> bytes:
    """It does not count as a use."""
    with open(path, "rb", buffering=0) as file:
        data = file.read(size)
        with suppress(OSError):
            os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
    return data


def _listing(top: Path, folder: str) -> tuple[dict[str, os.stat_result], list[str]]:
    files, folders = {}, []
    for item in _items(f"{top}/{folder}"):
        with suppress(OSError):
            if item.is_dir(follow_symlinks=False):
                folders.append(folder + item.name)
            else:
                files[folder + item.name] = item.stat(follow_symlinks=False)
    return files, folders


def _items(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as items:
        yield from (item for item in items if not _LEFT_OUT.search(item.name))
