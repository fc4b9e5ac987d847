"""Where images are kept, which of them are a project's, and the lock that keeps two runs from making one at once."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpumatrix.images.progress import BuildProgress
from gpumatrix.matrix.model import Matrix

STORE_VARIABLE = "GPUMATRIX_SIF_DIR"


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def sif_store() -> Path:
    return Path(os.environ.get(STORE_VARIABLE) or user_cache() / "gpumatrix" / "sif").expanduser().absolute()


def venv_store(matrix: Matrix) -> Path:
    return Path(os.path.realpath(matrix.state_dir / "environments"))  # a bisect's worktree links to the user's


class ProjectImages:
    """Tells `clean` which images were made for a project: a folder of empty files, named after tags and .sif files."""

    def __init__(self, matrix: Matrix) -> None:
        self._folder = matrix.state_dir / "images"

    def add(self, name: str) -> None:
        with suppress(OSError):  # a read-only checkout can still run
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / ".gitignore").write_text("*\n")
            (self._folder / name).touch()

    def names(self) -> set[str]:
        return {path.name for path in self._folder.glob("[!.]*")}

    def forget(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)


@contextmanager
def exclusively(path: Path, doing: str, progress: BuildProgress) -> Iterator[None]:
    """Holds the lock for making `path`, and says what it waits for."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock")
    with suppress(NotImplementedError):  # some cluster file systems have no locks
        with suppress(Timeout):
            lock.acquire(timeout=0)
        if not lock.is_locked:
            progress.notice(f"waiting for another run, which is {doing}")
        while not lock.is_locked:
            progress.cancellation.check()
            with suppress(Timeout):
                lock.acquire(timeout=0.2)
    try:
        yield
    finally:
        lock.release()


def is_held(path: Path) -> bool:
    from filelock import FileLock, Timeout

    if not Path(f"{path}.lock").exists():
        return False
    try:
        with suppress(NotImplementedError, PermissionError), FileLock(f"{path}.lock", timeout=0):
            return False
    except Timeout:
        return True
    return False
