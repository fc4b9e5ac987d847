"""What must happen when a process that runs pytest forks a worker, or replaces itself; and how such a worker ends."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, Callable, NoReturn

import pytest

from .. import processes
from ..channel import Channel, temporary_folder
from ..plugins.pytest_private import move_tmp_path
from ..protocol import Role


def put_off_garbage_collection() -> None:
    """If a garbage collection were nearly due, each worker would run it, and so copy every page that it visits.

    This restarts the counts. Objects that stayed frozen would never be freed, and `gc.get_referrers` would miss them.
    """
    if gc.get_freeze_count() < 10_000:  # else the suite has frozen its own; Python 3.12 starts with a few hundred
        gc.freeze()
        gc.unfreeze()


def switch_channel(config: pytest.Config, collector: Channel, channel: Channel) -> None:
    # Plugins keep copies of the standard streams.
    streams = [(os.fstat(collector.stdout), channel.stdout), (os.fstat(collector.stderr), channel.stderr)]
    for descriptor in set(map(int, processes.listing("/proc/self/fd"))) - {0, 1, 2, *collector.descriptors()}:
        with contextlib.suppress(OSError):  # the listing's own
            for inherited, fresh in streams:
                if os.path.samestat(os.fstat(descriptor), inherited):
                    os.dup2(fresh, descriptor, inheritable=False)
    collector.close()
    move_tmp_path(config, temporary_folder(channel.folder))


def drop_exit_handlers() -> None:
    """The collector's clean up what all workers use, so only the collector runs them."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for inherited in list(finalize._registry):
        inherited.atexit = False
    finalize._registered_with_atexit = False
    if "multiprocessing.util" in sys.modules:
        atexit.register(sys.modules["multiprocessing.util"]._exit_function)


@contextlib.contextmanager
def never_unwinding() -> Iterator[None]:
    """An error must not climb the collector's stack, where it would run the collector's clean-up."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def exit_early(code: int) -> NoReturn:
    """Ends this process's own state as a normal exit would, so that a crash or hang there shows."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    os._exit(code)


def follow_restarts(folder: str, role: Role, root: str) -> Callable[[], None]:
    """Lets a conftest start Python anew, as it must for LD_PRELOAD, and go on with the same channel.

    Returns what ends this. All of `os.exec*` go through the two functions that it replaces.
    """
    pid, execv, execve, typed = os.getpid(), os.execv, os.execve, sys.argv[1:]

    def replace(program: Any, words: Any, environment: Any = None) -> None:
        environment = os.environ if environment is None else environment
        if os.getpid() != pid or os.execve is not replace:
            execve(program, words, environment)
        words = list(map(os.fsdecode, words))
        if words[len(words) - len(typed) :] != typed and words[1:] != getattr(sys, "orig_argv", sys.argv)[1:]:
            sys.exit(
                f"pytest replaced itself with `{' '.join(words)}`, whose tests gpumatrix could not follow. "
                "Keep `sys.argv` as it is, or move the change to the group's `env`, `setup` or `args`"
            )
        os.chdir(root)
        command = processes.agent_command(sys.executable, "forkserver.main:restart", folder, role)
        execve(sys.executable, command, environment)

    def stop() -> None:
        os.execv, os.execve = execv, execve

    os.execv = os.execve = replace  # type: ignore[assignment]
    return stop
