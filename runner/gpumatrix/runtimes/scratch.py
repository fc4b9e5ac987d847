"""A folder that lasts as long as one container, even where the run that made it is killed."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "gpumatrix-scratch-"
_LOCKED = ".locked"  # made only once the folder is held, so that a new one is never taken for abandoned


@contextmanager
def scratch_folder(store: Path) -> Iterator[Path]:
    store.mkdir(parents=True, exist_ok=True)
    for abandoned in list(abandoned_in(store)):
        remove_tree(abandoned)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=store))
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder; nothing counts as abandoned there
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            (folder / _LOCKED).touch()
        yield folder
    finally:
        remove_tree(folder)
        os.close(descriptor)


def abandoned_in(store: Path) -> Iterator[Path]:
    """This user's folders whose run was killed: its locks died with it."""
    for folder in store.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.geteuid() and (folder / _LOCKED).exists():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    yield folder
            finally:
                os.close(descriptor)


def remove_tree(top: Path) -> None:
    """Also what has no permissions left, as an overlay's working folder does."""
    for parent, folders, _ in os.walk(top):
        for folder in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not folder.is_symlink() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                    folder.chmod(0o700)
    shutil.rmtree(top, ignore_errors=True)
