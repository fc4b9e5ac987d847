"""The agent's first process. It talks to the host, imports no user code, and outlives whatever the tests do."""

from __future__ import annotations

import itertools
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from typing import Callable

from . import ownership, processes
from .child import Child
from .gpu_use import GpuUse
from .preparation import Preparation
from .processes import write_all
from .protocol import Message, MessageReader, encode
from .session import Session

_CHECK_EVERY = 0.1
_HEARTBEAT_EVERY = 5.0
_FLURRY_PAUSE = 0.004


class Supervisor:
    def __init__(self, scratch: str, from_host: int, to_host: int) -> None:
        self.scratch = scratch
        self._from_host, self._to_host = from_host, to_host
        self._outbox: list[bytes] = []
        self._is_flurry = self._is_awaited = False
        self._withheld: list[bytes] | None = None
        self._children: list[Child] = []
        self._unwinding: list[int] = []  # the keepers of closed children, while they live
        self._numbers = itertools.count()
        self._gpu_use: GpuUse | None = None
        self._preparation: Preparation | None = None
        self._session: Session | None = None

    def tell_host(self, message: Message) -> None:
        if self._gpu_use is not None:
            self._gpu_use.hear(message)
        self._is_flurry |= message.get("duration", 1) < _FLURRY_PAUSE
        self._is_awaited |= message["op"] not in ("start", "result")
        (self._outbox if self._withheld is None else self._withheld).append(encode(message))

    def flush(self) -> None:
        write_all(self._to_host, b"".join(self._outbox))
        self._outbox.clear()

    def withhold(self) -> None:
        """Until `release`, the host hears nothing of the session."""
        self._withheld = []

    def release(self, first: Message) -> None:
        self._outbox += [encode(first), *(self._withheld or ())]
        self._withheld = None

    def new_child(self, on_message: Callable[[Child, Message], None]) -> Child:
        child = Child(os.path.join(self.scratch, str(next(self._numbers))), on_message)
        self._children.append(child)
        return child

    def serve(self) -> None:
        """Until the host closes the stream, or dies."""
        lines = MessageReader[Message]()
        checked = heartbeat = time.monotonic()
        while True:
            readable = self._wait()
            for child in list(self._children):
                if child.events in readable and not child.closed:
                    child.read()
            if self._from_host in readable:
                data = os.read(self._from_host, 1 << 20)
                if not data:
                    return
                for message in lines.feed(data):
                    self._obey(message)
            now = time.monotonic()
            if now - checked >= _CHECK_EVERY:
                checked = now
                self._check(now)
            if now - heartbeat >= _HEARTBEAT_EVERY:
                heartbeat = now
                self._outbox.append(encode({"op": "heartbeat"}))
            self.flush()
            if self._is_flurry and not self._is_awaited:
                time.sleep(_FLURRY_PAUSE)  # so that all processes wake once for several tests
            self._is_flurry = self._is_awaited = False

    def let_all_unwind(self) -> None:
        for child in self._children:
            child.discard()
        self._forget_closed()
        processes.wait_until_gone(self._unwinding, processes.TIME_TO_UNWIND)

    def _forget_closed(self) -> None:
        self._unwinding += [child.keeper for child in self._children if child.closed and child.keeper is not None]
        self._children = [child for child in self._children if not child.closed]

    def _wait(self) -> set[int]:
        self._forget_closed()
        waiting = select.poll()
        waiting.register(self._from_host, select.POLLIN)
        patience = _CHECK_EVERY
        for child in self._children:
            waiting.register(child.events, select.POLLIN)
            child.flush()
            if child.backlogged:
                patience = 0.005
        return {descriptor for descriptor, _ in waiting.poll(patience * 1000)}

    def _check(self, now: float) -> None:
        if self._gpu_use is not None and self._withheld is None:  # until then, the proof itself uses the GPU
            self._gpu_use.look(now)
        for child in list(self._children):
            if not child.closed:
                child.check(now)
        self._unwinding = list(filter(processes.is_alive, self._unwinding))
        processes.reap()

    def _obey(self, message: Message) -> None:
        if message["op"] == "hello":
            self._preparation = Preparation(self, message)
        elif message["op"] in ("open_pytest", "open_commands"):
            assert self._preparation is not None
            if message["has_gpu"]:
                self._gpu_use = GpuUse({**self._preparation.environment, **message["env"]}, self.tell_host)
            self._session = Session(self, message, self._preparation.environment)
        else:
            assert self._session is not None
            self._session.obey(message)


def main() -> None:
    # Nothing that is started from here can reach the host's streams.
    from_host, to_host = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    processes.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    # A background job inherits this as ignored, and so would the tests.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    scratch = tempfile.mkdtemp(prefix="gpumatrix-")
    supervisor = Supervisor(scratch, from_host, to_host)
    try:
        os.mkdir(os.path.join(scratch, "tmp"))
        supervisor.serve()
    except (BrokenPipeError, ConnectionError):
        pass
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP, signal.SIGINT})
        supervisor.let_all_unwind()
        processes.end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        ownership.hand_back()
