"""The user's terminal, and lending it to a debugger in a container."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from gpumatrix.agent.processes import write_all
from gpumatrix.agent.protocol import TerminalSize
from gpumatrix.reports.stream import terminal_size

# Another process restores it once its input ends, which it does even if this one is killed.
_RESTORE = "import sys, termios; sys.stdin.read(); termios.tcsetattr(1, termios.TCSANOW, {!r})"
_USUAL_MODES = b"\x1b[?2004l\x1b[?25h\x1b[0m"  # no bracketed paste, a cursor, no colour: a debugger may die with others


@contextlib.contextmanager
def lent(send: Callable[[bytes, TerminalSize], None]) -> Iterator[None]:
    """Within it, a thread gives each key to `send`, Ctrl-C too, and tells it of each new size."""
    wake, waker = os.pipe()
    thread = threading.Thread(target=_relay, args=(wake, send), daemon=True)
    with _raw():
        thread.start()
        try:
            yield
        finally:
            os.close(waker)
            thread.join()
            os.close(wake)
            write(_USUAL_MODES * (os.environ.get("TERM") != "dumb"))


def write(data: bytes) -> None:
    with contextlib.suppress(OSError):  # it has hung up
        write_all(1, data)


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(termios.error):
            before = termios.tcgetattr(0)
            command = [sys.executable, "-I", "-S", "-c", _RESTORE.format(before)]
            guard = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
            stack.callback(guard.communicate)
            tty.setraw(0, termios.TCSADRAIN)
        yield


def _relay(wake: int, send: Callable[[bytes, TerminalSize], None]) -> None:
    told = None
    with contextlib.suppress(OSError):
        while wake not in (ready := select.select([0, wake], [], [], 0.1 if told else 0)[0]):
            keys, size = os.read(0, 1 << 16) if ready else b"", terminal_size(1)
            if ready and not keys:
                return
            if keys or size != told:
                send(keys, size)
                told = size
