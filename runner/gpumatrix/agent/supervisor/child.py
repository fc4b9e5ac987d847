"""The processes that the supervisor watches, feeds and may have to kill. ../channel.py is their end of it."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import shutil
import signal
import time
from collections.abc import Container
from typing import Callable, Protocol

from .. import processes
from ..channel import ARTIFACTS, temporary_folder
from ..clipping import read_file, read_output
from ..plugins.known_packages import PYTEST_FOLDERS
from ..protocol import RECLAIMED, RECORD, DeathEvidence, FromChild, MessageReader, ToChild, encode
from ..reaper import END

CHECK_EVERY = 0.1
_MEASURE_RAM_EVERY = 0.3


class _PipeWriter:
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


class Observer(Protocol):
    """Follows every child, whatever its role. console.py has the one."""

    @property
    def descriptors(self) -> list[int]: ...

    def take(self, child: Child, message: FromChild) -> bool: ...

    def forget(self, child: Child) -> None: ...


class Child:
    def __init__(self, folder: str, on_message: Callable[[Child, FromChild], None], observer: Observer) -> None:
        os.makedirs(os.path.join(folder, ARTIFACTS))
        self.folder = folder
        self.on_message, self._observer = on_message, observer
        self.events = self._pipe("events")
        self._orders = _PipeWriter(self._pipe("orders"))
        self._queue = _PipeWriter(self._pipe("queue"))
        self._reader = MessageReader[FromChild]()
        self.reaper: int | None = None  # the process whose end means that this one is gone
        self.pid: int | None = None
        self.deadline: float | None = None
        self.postponed = 0.0  # the seconds for which it has waited for the user
        self.overdue = False
        self.interrupted_at: float | None = None
        self._last_output: str | None = None  # what it prints as it unwinds would hide why it was stuck
        self.closed = False
        self.descendants_mib = 0  # the most RAM seen in the processes that it started
        self._measured_at = 0.0
        self._kills_before = processes.out_of_memory_kills()

    def _pipe(self, name: str) -> int:
        path = os.path.join(self.folder, name)
        os.mkfifo(path, 0o600)
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def order(self, message: ToChild) -> None:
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

    def flush(self) -> bool:
        """Whether the pipes had room for everything."""
        self._orders.flush()
        self._queue.flush()
        return not (self._orders.backlog or self._queue.backlog)

    def set_deadline(self, seconds: float | None) -> None:
        if not self.overdue:
            self.deadline = None if seconds is None else time.monotonic() + seconds

    def postpone(self, seconds: float) -> None:
        self.postponed += seconds
        if self.deadline is not None and not self.overdue:
            self.deadline += seconds

    def expire(self) -> None:
        self.set_deadline(0)
        self.check(time.monotonic())

    def interrupt(self) -> None:
        """Only once, or the second would break into the `finally` blocks that the first has started."""
        if self.interrupted_at is None and self.reaper is not None:
            self.interrupted_at, self._last_output = time.monotonic(), read_output(self.folder)
            processes.send(self.reaper, processes.INTERRUPT if self.reaper == self.pid else END)

    def read(self) -> None:
        for message in self._reader.feed(_drain(self.events)):
            if message["op"] == "reaper":
                self.reaper = message["pid"]
            elif message["op"] == "born":
                self.pid = message["pid"]
            elif self.closed or self._observer.take(self, message):
                continue
            elif not self.overdue:
                self.on_message(self, message)
            # Once it is late, that is its result, whatever it still says and even if it unwinds to a clean exit.
            elif message["op"] == "exit":
                self.on_message(self, {**message, "code": message["code"] or None})

    def check(self, now: float) -> None:
        """End it if it is late, and notice if it went without a word."""
        if self.pid is not None and now - self._measured_at >= _MEASURE_RAM_EVERY:
            self._measured_at = now
            self.descendants_mib = max(
                self.descendants_mib, sum(map(processes.ram_mib, processes.descendants(self.pid)))
            )
        if self.deadline is not None and now >= self.deadline:
            if self.overdue and self.pid is not None:  # a reaper does this too, but not every child has one
                processes.send(self.pid, signal.SIGKILL)
            self.interrupt()
            self.deadline = None if self.overdue else now + processes.TIME_TO_UNWIND
            self.overdue = True
        if (self.overdue and self.pid is None) or (self.reaper is not None and not processes.is_alive(self.reaper)):
            self.read()
            if not self.closed:
                self.on_message(self, {"op": "exit", "code": None, "leaked": []})

    def describe_end(self, code: int | None) -> str:
        return "hung" if self.overdue else processes.describe_exit(code)

    def evidence(self, code: int | None) -> DeathEvidence:
        killed = code in (-signal.SIGKILL, None) and not self.overdue
        return {
            "traceback": _without_own_frames(read_file(os.path.join(self.folder, "stack"))),
            "output": read_output(self.folder) if self._last_output is None else self._last_output,
            "host_oom": killed and processes.out_of_memory_kills() > self._kills_before,
        }

    def discard(self) -> None:
        """End it, and ignore what it says. One that is not born yet finds its pipe gone, or has a known reaper."""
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
            self._observer.forget(self)
            for descriptor in (self.events, self._orders.descriptor, self._queue.descriptor):
                os.close(descriptor)
            for folder in (self.folder, temporary_folder(self.folder)):
                shutil.rmtree(folder, ignore_errors=True)


class Children:
    def __init__(self, scratch: str, observer: Observer) -> None:
        self.scratch, self._observer = scratch, observer
        self._open: list[Child] = []
        self._unwinding: list[int] = []  # the reapers of closed children, while they live
        self._numbers = itertools.count()

    def add(self, on_message: Callable[[Child, FromChild], None]) -> Child:
        """Makes the channel. The caller has a process started for it."""
        self._open.append(Child(os.path.join(self.scratch, str(next(self._numbers))), on_message, self._observer))
        return self._open[-1]

    def read_all(self, *, or_until_readable: int) -> bool:
        """Waits a little for their messages, and handles them. Returns whether that descriptor can be read."""
        self._forget_closed()
        waiting = select.poll()
        for descriptor in (or_until_readable, *self._observer.descriptors):
            waiting.register(descriptor, select.POLLIN)
        seconds = CHECK_EVERY
        for child in self._open:
            waiting.register(child.events, select.POLLIN)
            if not child.flush():
                seconds = 0.005
        readable = {descriptor for descriptor, _ in waiting.poll(seconds * 1000)}
        for child in list(self._open):
            if child.events in readable and not child.closed:
                child.read()
        return or_until_readable in readable

    def check_all(self, now: float) -> None:
        for child in list(self._open):
            if not child.closed:
                child.check(now)
        self._unwinding = list(filter(processes.is_alive, self._unwinding))
        processes.reap()

    def postpone_all(self, seconds: float) -> None:
        for child in self._open:
            child.postpone(seconds)

    def end_all(self, but: Container[Child] = ()) -> None:
        for child in self._open:
            if child not in but:
                child.discard()
        self._forget_closed()
        processes.wait_until_gone(self._unwinding, processes.TIME_TO_UNWIND)

    def _forget_closed(self) -> None:
        self._unwinding += [child.reaper for child in self._open if child.closed and child.reaper is not None]
        self._open = [child for child in self._open if not child.closed]


def add_evidence(message: DeathEvidence, evidence: DeathEvidence) -> None:
    """mypy allows this only on the base type."""
    message.update(evidence)


def _drain(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 20)
    except BlockingIOError:
        return b""


def _without_own_frames(stack: str) -> str:
    noise = (*PYTEST_FOLDERS, processes.AGENT_FOLDER + "/", "Extension modules:")
    return "\n".join(line for line in stack.splitlines() if not any(part in line for part in noise)).strip()
