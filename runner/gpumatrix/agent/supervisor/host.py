"""The supervisor's messages to the host, sent in batches."""

from __future__ import annotations

import time
from typing import Callable

from ..processes import write_all
from ..protocol import HeartbeatMessage, RestingMessage, ToHost, encode

_BATCH_SECONDS = 0.004


class HostConnection:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._outbox: list[bytes] = []
        self._withheld: list[bytes] | None = None
        self._tests_are_fast = self._is_awaited = False
        self.before_sending: Callable[[ToHost], None] = lambda _: None

    def send(self, message: ToHost) -> None:
        self.before_sending(message)
        if message["op"] == "result":
            self._tests_are_fast |= message.get("duration", 1) < _BATCH_SECONDS
        elif message["op"] != "start":
            self._is_awaited = True
        (self._outbox if self._withheld is None else self._withheld).append(encode(message))

    def send_heartbeat(self, heartbeat: HeartbeatMessage) -> None:
        self._outbox.append(encode(heartbeat))

    def send_resting(self, setup: str) -> None:
        self._outbox.append(encode(RestingMessage(op="resting", setup=setup)))
        self.flush()

    def flush(self) -> None:
        write_all(self._descriptor, b"".join(self._outbox))
        self._outbox.clear()

    def flush_and_pause(self) -> None:
        """While tests are fast and nobody waits for an answer, a pause lets all processes wake once for several."""
        self.flush()
        if self._tests_are_fast and not self._is_awaited:
            time.sleep(_BATCH_SECONDS)
        self._tests_are_fast = self._is_awaited = False

    @property
    def is_withholding(self) -> bool:
        return self._withheld is not None

    def withhold(self) -> None:
        """Keep back all messages until `release`."""
        self._withheld = []

    def release(self, first: ToHost) -> None:
        self._outbox += [encode(first), *(self._withheld or ())]
        self._withheld = None
