"""The supervisor's end of a slot: one process that it watches, feeds and may have to kill."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time
from typing import Callable

from . import processes
from .artifacts import FOLDER
from .clipping import read_file, read_output
from .keeper import END
from .protocol import RECLAIMED, RECORD, Message, MessageReader, encode
from .slot import temporary_folder

_WEIGH_EVERY = 0.3


class Feed:
    """A pipe that is written without ever blocking the supervisor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.backlog = b""

    def add(self, data: bytes) -> None:
        self.backlog += data
        self.flush()

    def flush(self) -> None:
        while self.backlog:
            try:
                # Up to this size a write is whole or nothing, so no record is ever cut.
                written = os.write(self.descriptor, self.backlog[:512])
            except BlockingIOError:
                return
            self.backlog = self.backlog[written:]


class Child:
    def __init__(self, folder: str, on_message: Callable[[Child, Message], None]) -> None:
        os.makedirs(os.path.join(folder, FOLDER))
        self.folder = folder
        self.on_message = on_message
        self.events = self._pipe("events")
        self._orders = Feed(self._pipe("orders"))
        self._queue = Feed(self._pipe("queue"))
        self._lines = MessageReader[Message]()
        self.keeper: int | None = None  # the process whose end means that this one is gone
        self.pid: int | None = None
        self.deadline: float | None = None
        self.overdue = False
        self.interrupted_at: float | None = None
        self._last_output: str | None = None  # what it prints as it unwinds would hide why it was stuck
        self.closed = False
        self.offspring_mib = 0  # the most RAM seen in the processes that it started
        self._weighed_at = 0.0
        self._kills_before = processes.out_of_memory_kills()

    def _pipe(self, name: str) -> int:
        path = os.path.join(self.folder, name)
        os.mkfifo(path, 0o600)
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def order(self, message: Message) -> None:
        self._orders.add(encode(message))

    def enqueue(self, records: list[int]) -> None:
        self._queue.add(b"".join(map(RECORD.pack, records)))

    def take_back(self) -> list[int]:
        """The tests that the worker has not read. A pipe gives each record to one reader, so none runs twice."""
        data = _drain(self._queue.descriptor) + self._queue.backlog
        self._queue.backlog = b""
        records = [record for (record,) in RECORD.iter_unpack(data)]
        if records:
            self.enqueue([record for record in records if record < 0] + [RECLAIMED])
        return [record for record in records if record >= 0]

    @property
    def backlogged(self) -> bool:
        return bool(self._orders.backlog or self._queue.backlog)

    def flush(self) -> None:
        self._orders.flush()
        self._queue.flush()

    def allow(self, seconds: float | None) -> None:
        if not self.overdue:
            self.deadline = None if seconds is None else time.monotonic() + seconds

    def expire(self) -> None:
        self.allow(0)
        self.check(time.monotonic())

    def interrupt(self) -> None:
        """Only once, or the second would break into the `finally` blocks that the first has started."""
        if self.interrupted_at is None and self.keeper is not None:
            self.interrupted_at, self._last_output = time.monotonic(), read_output(self.folder)
            processes.send(self.keeper, processes.INTERRUPT if self.keeper == self.pid else END)

    def read(self) -> None:
        for message in self._lines.feed(_drain(self.events)):
            if message["op"] == "kept":
                self.keeper = message["keeper"]
            elif message["op"] == "born":
                self.pid = message["pid"]
            elif not self.closed and not self.overdue:
                self.on_message(self, message)
            # Once it is late, that is its result, whatever it still says and even if it unwinds to a clean exit.
            elif not self.closed and message["op"] == "exit":
                self.on_message(self, {**message, "code": message["code"] or None})

    def check(self, now: float) -> None:
        """End it if it is late, and notice if it went without a word."""
        if self.pid is not None and now - self._weighed_at >= _WEIGH_EVERY:
            self._weighed_at = now
            self.offspring_mib = max(self.offspring_mib, sum(map(processes.ram_mib, processes.descendants(self.pid))))
        if self.deadline is not None and now >= self.deadline:
            if self.overdue and self.pid is not None:
                processes.send(self.pid, signal.SIGKILL)
            self.interrupt()
            self.deadline = None if self.overdue else now + processes.TIME_TO_UNWIND
            self.overdue = True
        if (self.overdue and self.pid is None) or (self.keeper is not None and not processes.is_alive(self.keeper)):
            self.read()
            if not self.closed:
                self.on_message(self, {"op": "exit", "code": None, "leaked": []})

    def remains(self, code: int | None) -> Message:
        """What a dead process left to explain itself."""
        killed = code in (-signal.SIGKILL, None) and not self.overdue
        return {
            "traceback": _without_own_frames(read_file(os.path.join(self.folder, "stack"))),
            "output": read_output(self.folder) if self._last_output is None else self._last_output,
            "host_oom": killed and processes.out_of_memory_kills() > self._kills_before,
        }

    def discard(self) -> None:
        """End it unheard. One that is not born yet finds its pipe gone, or has a keeper that is known by then."""
        if self.closed:
            return
        self.on_message = lambda *_: None
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(self.folder, "events"))
        self.read()
        self.interrupt()
        self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            for descriptor in (self.events, self._orders.descriptor, self._queue.descriptor):
                os.close(descriptor)
            for folder in (self.folder, temporary_folder(self.folder)):
                shutil.rmtree(folder, ignore_errors=True)


def _drain(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 20)
    except BlockingIOError:
        return b""


def _without_own_frames(stack: str) -> str:
    noise = ("/_pytest/", "/pluggy/", os.path.dirname(__file__) + "/", "Extension modules:")
    return "\n".join(line for line in stack.splitlines() if not any(part in line for part in noise)).strip()
