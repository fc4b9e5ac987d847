"""A supervised process's end of its folder: pipes to and from the supervisor, and files for its output.

Everything is opened by path, so a process that was forked from any other can take a slot.
"""

from __future__ import annotations

import faulthandler
import fcntl
import resource
import select
import signal
import sys
from collections import deque

from . import processes
from .processes import write_all
from .protocol import RECLAIMED, RECORD, Message, MessageReader, encode
from .unpatched import os


def open_high(path: str, flags: int) -> int:
    """Out of the way of tests that close the low descriptors."""
    low = os.open(path, flags, 0o600)
    try:
        return fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, min(900, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 40))
    finally:
        os.close(low)


def temporary_folder(slot_folder: str) -> str:
    """All workers' have one parent, as under xdist, where suites keep their locks."""
    scratch, name = os.path.split(slot_folder)
    return os.path.join(scratch, "tmp", name)


class Slot:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        appending = os.O_RDWR | os.O_CREAT | os.O_APPEND
        self.stdout, self.stderr, self._stack = (
            open_high(self.path(name), appending) for name in ("stdout", "stderr", "stack")
        )
        self._stdin = open_high(os.devnull, os.O_RDONLY)
        self._events = open_high(self.path("events"), os.O_RDWR)
        self._orders = open_high(self.path("orders"), os.O_RDWR)
        self._queue = open_high(self.path("queue"), os.O_RDWR | os.O_NONBLOCK)
        self._lines = MessageReader[Message]()
        self._unread: deque[Message] = deque()
        self._is_waiting = False
        self.interrupted = False
        self.redirect()
        self.watch_stack()

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def redirect(self) -> None:
        for standard, descriptor in enumerate((self._stdin, self.stdout, self.stderr)):
            os.dup2(descriptor, standard)

    def forget_output(self) -> None:
        os.ftruncate(self.stdout, 0)
        os.ftruncate(self.stderr, 0)

    def watch_stack(self) -> None:
        faulthandler.enable(self._stack, all_threads=True)
        faulthandler.unregister(processes.INTERRUPT)
        signal.signal(processes.INTERRUPT, self._interrupt)
        # faulthandler answers even while C code holds the GIL.
        faulthandler.register(processes.INTERRUPT, self._stack, all_threads=True, chain=True)
        signal.siginterrupt(processes.INTERRUPT, True)

    def _interrupt(self, *_: object) -> None:
        """What Ctrl-C would do, so that `finally` blocks run here and in the processes below."""
        if self._is_waiting:
            os._exit(1)
        self.interrupted = True
        for pid in processes.descendants(os.getpid()):
            processes.send(pid, signal.SIGINT)
        raise KeyboardInterrupt

    def descriptors(self) -> tuple[int, ...]:
        return (self.stdout, self.stderr, self._stack, self._stdin, self._events, self._orders, self._queue)

    def close(self) -> None:
        for descriptor in self.descriptors():
            os.close(descriptor)

    def send(self, message: Message) -> None:
        write_all(self._events, encode(message))

    def next_order(self) -> Message:
        self._is_waiting = True
        while not self._unread:
            self._unread.extend(self._lines.feed(os.read(self._orders, 1 << 16)))
        self._is_waiting = False
        return self._unread.popleft()

    def next_record(self, idle: bool) -> int:
        """The next test, or a word such as PAUSE. A worker that is not idle is in a test, and is answered at once."""
        asked = False
        while True:
            try:
                record: int = RECORD.unpack(os.read(self._queue, RECORD.size))[0]
            except BlockingIOError:
                if not asked:
                    self.send(
                        {"op": "want_tests", "idle": idle, "pooled": "torch" in sys.modules or "cupy" in sys.modules}
                    )
                    asked = True
                waiting = select.poll()
                waiting.register(self._queue, select.POLLIN)
                waiting.poll()
                continue
            if record != RECLAIMED:
                return record
            asked = False
