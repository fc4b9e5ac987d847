"""The project's files and commit, to tell whether two runs are of the same code."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.git import git, untracked_files
from gpumatrix.matrix.model import Matrix

# Tests write files too, so of those that git does not track only these count.
_SOURCE = (".py", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".sh", ".toml", ".ini", ".cfg")
_NOT_THE_PROJECT = frozenset({"__pycache__", "node_modules", "build", "dist", "site-packages"})
_MOST_FILES = 200_000


@dataclass(frozen=True)
class Source:
    commit: str | None
    digest: str
    files: list[str]  # relative to the matrix


def read_source(matrix: Matrix) -> Source:
    root = matrix.root
    commit = commit_of(root)
    tracked = git(root, "ls-files", "-z") if commit else None
    if not commit or not tracked:
        files = walk(root)
        return Source(
            None, _digest(root, [matrix.path.name, *(file for file in files if file.endswith(_SOURCE))]), files
        )
    untracked = untracked_files(root)
    changed = git(root, "diff", "-z", "--name-only", "--no-renames", "--relative", "HEAD") or []
    counted = [matrix.path.name, *changed, *(file for file in untracked if file.endswith(_SOURCE))]
    return Source(commit, _digest(root, counted, commit), tracked + untracked)


def commit_of(folder: Path) -> str | None:
    head = git(folder, "rev-parse", "HEAD")
    return head[0].strip() if head else None


def walk(root: Path) -> list[str]:
    found: list[str] = []
    for folder, folders, files in os.walk(root):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        if (is_environment and folder != str(root)) or len(found) > _MOST_FILES:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _NOT_THE_PROJECT)
        found += [os.path.relpath(os.path.join(folder, name), root) for name in files]
    return found


def _digest(root: Path, files: Iterable[str], commit: str = "") -> str:
    digest = hashlib.sha256(commit.encode())
    for file in sorted(set(files)):
        digest.update(os.fsencode(file) + b"\0")
        try:
            if (root / file).is_file():
                with (root / file).open("rb") as opened:
                    while block := opened.read(1 << 20):
                        digest.update(block)
        except OSError:
            digest.update(b"unreadable")
    return digest.hexdigest()[:16]
