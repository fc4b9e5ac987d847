"""A throwaway virtual environment on top of an interpreter: it sees the base's packages, and installs into itself."""

from __future__ import annotations

import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from gpumatrix.errors import InfrastructureError
from gpumatrix.images.environment import VIRTUALENV

_MAKER = Path(__file__).with_name("overlay_maker.py")


class Overlay:
    def __init__(self, base: str, store: Path) -> None:
        store.mkdir(parents=True, exist_ok=True)
        guard = _lock(store)
        try:
            _remove_abandoned(store)
            self._folder = Path(tempfile.mkdtemp(dir=store))
            self._in_use: int | None = _lock(self._folder)
        finally:
            os.close(guard)
        self.python = str(self._folder / "bin" / "python")
        try:
            if _run(base, "-c", _MAKER.read_text(encoding="utf-8"), str(self._folder)).endswith("no pip"):
                _run(*VIRTUALENV, "--python", base, str(self._folder))
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._in_use is not None:
            os.close(self._in_use)
            self._in_use = None


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some network file systems cannot lock a folder; nothing counts as abandoned there
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def _remove_abandoned(store: Path) -> None:
    """Those of a run that was killed: its locks died with it."""
    for folder in store.iterdir():
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(descriptor)


def _run(*command: str) -> str:
    done = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InfrastructureError(f"cannot make a throwaway environment with {command[0]}\n{done.stderr.strip()}")
    return done.stdout.strip()
