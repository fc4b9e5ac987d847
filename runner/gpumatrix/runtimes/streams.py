"""What the runtimes share about the agent and its streams."""

from __future__ import annotations

import socket
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from gpumatrix.runtimes.protocol import Ending

BOOT_SCRIPT = Path(__file__).parent.parent / "agent" / "boot.py"
CHUNK = 1 << 16

_FIND_PYTHON = """
python=$(command -v python3 || command -v python) && exec "$python" "$@"
echo "the image has neither python3 nor python on its PATH ($PATH)." \\
  "Give it as image.base, to have Python added, or set PATH in it." >&2
exit 127
"""


def python_command(*arguments: str) -> list[str]:
    return ["/bin/sh", "-c", _FIND_PYTHON, "gpumatrix", *arguments]


class Tail:
    """The end of a stream, in constant memory."""

    def __init__(self) -> None:
        self._data = b""

    def add(self, data: bytes) -> None:
        self._data = (self._data + data)[-8192:]

    def text(self) -> str:
        return self._data.decode(errors="replace").strip()


class SocketContainer(ABC):
    """A `Container` whose agent is reached through sockets."""

    _stdin: socket.socket
    _stdout: socket.socket

    def __init__(self) -> None:
        self._errors = Tail()
        self._ending: Ending | None = None
        self._stopping = threading.Lock()

    def write(self, data: bytes) -> None:
        with suppress(OSError):
            self._stdin.sendall(data)

    def read(self) -> bytes:
        if data := receive(self._stdout):
            return data
        self._stdout.close()
        return b""

    def stop(self, grace: float) -> Ending:
        with self._stopping:
            if self._ending is None:
                shut(self._stdin, socket.SHUT_WR)
                self._ending = self._end(grace)
            return self._ending

    @abstractmethod
    def _end(self, grace: float) -> Ending:
        """Called once, with the agent's input closed."""


def exit_code(returncode: int) -> int:
    """A death by signal reads as it does in a container."""
    return 128 - returncode if returncode < 0 else returncode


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
