"""What the runtimes share about the agent and its streams."""

from __future__ import annotations

import socket
from contextlib import suppress
from pathlib import Path

BOOT_SCRIPT = Path(__file__).parent.parent / "agent" / "boot.py"
CHUNK = 1 << 16


class Tail:
    """The end of a stream, in constant memory."""

    def __init__(self) -> None:
        self._data = b""

    def add(self, data: bytes) -> None:
        self._data = (self._data + data)[-8192:]

    def text(self) -> str:
        return self._data.decode(errors="replace").strip()


def receive(stream: socket.socket, size: int = CHUNK) -> bytes:
    """Empty at the end of the stream, however it ended."""
    try:
        return stream.recv(size)
    except OSError:
        return b""


def shut(stream: socket.socket, how: int) -> None:
    """Unlike closing, this wakes a thread that waits on the socket."""
    with suppress(OSError):
        stream.shutdown(how)
