"""Forks a process under a reaper: a parent that outlives it, ends what it left behind, and reports its exit."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import NoReturn

from . import processes
from .protocol import ExitMessage, PidMessage, encode

END = signal.SIGXCPU  # asks a reaper to end its process. Any signal will do that no test sends to its parent


def fork_under_reaper(folder: str) -> bool:
    """True in the new process, False in the caller."""
    if os.fork():
        return False
    # A plugin may have a handler here, and a test may signal its parent.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.adopt_orphans()
    processes.signal_when_parent_dies(END)
    try:
        events = os.open(os.path.join(folder, "events"), os.O_RDWR)
    except FileNotFoundError:  # the supervisor no longer wants it
        os._exit(0)
    processes.write_all(events, encode(PidMessage(op="reaper", pid=os.getpid())))
    # The process gets a group of its own to signal, but leads none, so that it may call setpgrp or setsid.
    group = os.getpgrp()
    os.setpgrp()
    child = os.fork()
    if child:
        with contextlib.suppress(PermissionError):  # all its members have ended
            os.setpgid(0, group)
        _reap(child, events)
    os.close(events)
    processes.signal_when_parent_dies(signal.SIGKILL)
    signal.signal(signal.SIGCHLD, on_child if on_child is not None else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return True


def _reap(child: int, events: int) -> NoReturn:
    try:
        code = _wait_for(child)
        left = processes.wait_until_gone(processes.descendants(os.getpid()), 0.5)
        leaked = [processes.command_of(pid) for pid in left if not processes.is_helper(pid)]
        processes.end_descendants()
        # The newline ends whatever line the process was writing.
        processes.write_all(events, b"\n" + encode(ExitMessage(op="exit", code=code, leaked=leaked)))
    finally:
        os._exit(0)


def _wait_for(child: int) -> int:
    signal.signal(signal.SIGCHLD, lambda *_: None)
    deadline = None
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            return os.waitstatus_to_exitcode(status)
        if pid:
            continue
        if deadline is not None:
            if signal.sigtimedwait({signal.SIGCHLD}, 0.1) is None and time.monotonic() > deadline:
                processes.send(child, signal.SIGKILL)
        elif signal.sigwait({signal.SIGCHLD, END}) == END:
            processes.send(child, processes.INTERRUPT)
            deadline = time.monotonic() + processes.TIME_TO_UNWIND
