"""Has processes take turns at building one of torch's C++ extensions.

torch's own lock is a file, which outlives a killed builder, and then all others wait for ever. And those who wait load
whichever library they find, which after a failed build is an earlier run's.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from ..compilers import KEPT
from ..unpatched import os
from .after_import import after_import


def guard_extension_builds() -> None:
    after_import("torch.utils.cpp_extension", _build_in_turn)


def _build_in_turn(module: Any) -> None:
    original = getattr(module, "_jit_compile", None)
    if not inspect.isfunction(original):
        return
    names = list(inspect.signature(original).parameters)

    @functools.wraps(original)
    def in_turn(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        folder = str(dict(zip(names, args), **kwargs).get("build_directory"))
        with _turn(folder) if f"/{KEPT}/" in folder else contextlib.nullcontext():
            return original(*args, **kwargs)

    module._jit_compile = in_turn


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
