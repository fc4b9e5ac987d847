"""Has processes take turns at building one of torch's C++ extensions.

torch's own lock is a file, which outlives a killed builder, and then all others wait for ever. And those who wait load
whichever library they find, which after a failed build is an earlier run's.
"""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator
from typing import Any

from ..compilers import KEPT
from ..unpatched import os
from .after_import import around_calls


def guard_extension_builds() -> None:
    around_calls("torch.utils.cpp_extension", "_jit_compile", _turn_if_kept)


def _turn_if_kept(given: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    folder = str(given.get("build_directory"))
    return _turn(folder) if f"/{KEPT}/" in folder else contextlib.nullcontext()


@contextlib.contextmanager
def _turn(folder: str) -> Iterator[None]:
    """The file is empty unless a build is under way, or has been killed."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # it goes ahead without
            file = os.open(f"{folder}/turn.lock", os.O_RDWR | os.O_CREAT, 0o666)
            held.callback(os.close, file)
            fcntl.flock(file, fcntl.LOCK_EX)  # unlike lockf, it holds between threads
            held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a fork may share it
            if os.read(file, 1):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{folder}/lock")
            os.pwrite(file, b"1", 0)
            held.callback(os.ftruncate, file, 0)
        yield
