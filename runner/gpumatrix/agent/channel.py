"""A child's connection to the supervisor: a folder with named pipes, and files for the child's output.

Everything is opened by path, so a process that was forked from any other can open one.
"""

from __future__ import annotations

import faulthandler
import fcntl
import json
import resource
import select
import signal
from collections import deque
from typing import Any

from . import processes
from .protocol import RECLAIMED, RECORD, CatalogMessage, CloseMessage, FromChild, MessageReader, Spec, ToChild, encode
from .unpatched import os

ARTIFACTS, LIVE_LOG, SHOWN = "artifacts", "log", "shown"  # within the channel's folder


def open_high(path: str, flags: int) -> int:
    """Out of the way of tests that close the low descriptors."""
    low = os.open(path, flags, 0o600)
    try:
        return fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, min(900, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 40))
    finally:
        os.close(low)


def temporary_folder(child_folder: str) -> str:
    """All workers' have one parent, as under xdist, where suites keep their locks."""
    scratch, name = os.path.split(child_folder)
    return os.path.join(scratch, "tmp", name)


def terminal_link(folder: str, pid: int) -> str:
    return os.path.join(folder, f"terminal-{pid}")


class Channel:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.worker = 0  # the host's number for this process, once it is told to work
        self.subject = ""  # the test or file that it is at
        self._live_log: int | None = None
        self._shown: int | None = None  # the supervisor's answers to `forget_output`
        appending = os.O_RDWR | os.O_CREAT | os.O_APPEND
        self.stdout, self.stderr, self._stack = (
            open_high(self.path(name), appending) for name in ("stdout", "stderr", "stack")
        )
        self._stdin = open_high(os.devnull, os.O_RDONLY)
        self._standard = self._stdin, self.stdout, self.stderr
        self._events = open_high(self.path("events"), os.O_RDWR)
        self._orders = open_high(self.path("orders"), os.O_RDWR)
        self._queue = open_high(self.path("queue"), os.O_RDWR | os.O_NONBLOCK)
        self._reader = MessageReader[ToChild]()
        self._unread: deque[ToChild] = deque()
        self._is_waiting = False
        self.interrupted = False
        self.redirect()
        self.watch_stack()

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def redirect(self) -> None:
        for standard, descriptor in enumerate(self._standard):
            os.dup2(descriptor, standard)

    def forget_output(self) -> None:
        if self._shown is None:
            os.ftruncate(self.stdout, 0)
            os.ftruncate(self.stderr, 0)
        else:
            self.send({"op": "forget_output", "subject": self.subject})
            os.read(self._shown, 1)

    @property
    def is_live(self) -> bool:
        return self._shown is not None

    def go_live(self, *, prints: bool) -> None:
        """Has the supervisor show what `write_live` is given and, with `prints`, all other output."""
        if self.is_live:
            return
        os.mkfifo(self.path(SHOWN), 0o600)
        self._shown = open_high(self.path(SHOWN), os.O_RDWR)
        self._live_log = open_high(self.path(LIVE_LOG), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if prints:  # in one file, they keep their order
            os.dup2(self.stdout, self._live_log, inheritable=False)
            self._standard = self._stdin, self.stdout, self.stdout
            self.redirect()
        self.send({"op": "live", "prints": prints})

    def write_live(self, text: str) -> None:
        if self._live_log is not None:  # a debugger that is stepping has the user's terminal
            processes.write_all(1 if os.isatty(1) else self._live_log, text.encode("utf-8", "backslashreplace"))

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
        live = filter(None, (self._live_log, self._shown))
        return (self.stdout, self.stderr, self._stack, self._stdin, self._events, self._orders, self._queue, *live)

    def close(self) -> None:
        for descriptor in self.descriptors():
            os.close(descriptor)

    def send(self, message: FromChild) -> None:
        processes.write_all(self._events, encode(message))

    def next_order(self) -> ToChild:
        self._is_waiting = True
        while not self._unread:
            self._unread.extend(self._reader.feed(os.read(self._orders, 1 << 16)))
        self._is_waiting = False
        return self._unread.popleft()

    def next_record(self, *, idle: bool, pooled: bool) -> int:
        """The next test, or a word such as PAUSE. A worker that is not idle is in a test, and is answered at once."""
        asked = False
        while True:
            try:
                record: int = RECORD.unpack(os.read(self._queue, RECORD.size))[0]
            except BlockingIOError:
                if not asked:
                    self.send({"op": "want_tests", "worker": self.worker, "idle": idle, "pooled": pooled})
                    asked = True
                waiting = select.poll()
                waiting.register(self._queue, select.POLLIN)
                waiting.poll()
                continue
            if record != RECLAIMED:
                return record
            asked = False

    def set_artifacts_aside(self) -> str:
        """Returns the name of their new folder, if the test left any. The next test finds the usual one empty."""
        folder = f"{self.folder}/{ARTIFACTS}"
        try:
            if not os.listdir(folder):
                return ""
            name = f"{ARTIFACTS}-{os.urandom(4).hex()}"
            os.rename(folder, f"{self.folder}/{name}")
        except OSError:  # the test removed it
            name = ""
        os.makedirs(folder, exist_ok=True)
        return name

    # The supervisor saves these messages beside the channels, since every child may need them.

    def read_spec(self) -> Spec:
        spec: Spec = self._read_saved("spec")
        return spec

    def read_catalog(self) -> CatalogMessage:
        catalog: CatalogMessage = self._read_saved("catalog")
        return catalog

    def read_close(self) -> CloseMessage:
        close: CloseMessage = self._read_saved("close")
        return close

    def _read_saved(self, name: str) -> Any:
        with open(os.path.join(os.path.dirname(self.folder), f"{name}.json"), encoding="utf-8") as file:
            return json.load(file)


def open_channel(folder: str) -> Channel:
    """For a process that has just been forked."""
    try:
        channel = Channel(folder)
    except FileNotFoundError:  # the supervisor no longer wants it
        os._exit(0)
    channel.send({"op": "born", "pid": os.getpid()})
    return channel
