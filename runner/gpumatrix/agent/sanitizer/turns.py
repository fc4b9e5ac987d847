"""Containers that share a network take turns with compute-sanitizer.

It finds its program at an abstract socket that is named after the process id. Such names belong to the network, and
each container numbers its processes from 1. Two would attach to each other's programs, and hang or report nothing.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import re
import time
from typing import Any

from ..processes import read_proc

WAITING = (
    "it waits for another container's compute-sanitizer, since two on one network disturb each other; "
    "they run together if `image.network` is a bridge or none"
)
_NAME = "gpumatrix-sanitizer"
_TICKET = re.compile(rf"@{_NAME}:(\d+):\d+:(\d+)$", re.MULTILINE)
_LOOK_EVERY = 0.25


class Ticket:
    """A place in the queue, held as long as this process lives. Those that number processes alike go together."""

    def __init__(self) -> None:
        self._space = self._time = 0
        with contextlib.suppress(OSError):
            self._space = os.stat("/proc/self/ns/pid").st_ino
            # First in line until its time is shown, or one that came later could find the queue empty.
            with contextlib.closing(self._show()):
                self._time = time.monotonic_ns()
                self._socket = self._show()

    def _show(self) -> Any:
        held = _socket.socket(_socket.AF_UNIX)
        held.bind(f"\0{_NAME}:{self._space}:{os.getpid()}:{self._time}")
        return held

    def is_up(self) -> bool:
        listed = read_proc("/proc/net/unix") + read_proc("/proc/net/unix")  # one reading can skip a line that moves
        others = [(int(when), int(space)) for space, when in _TICKET.findall(listed) if int(space) != self._space]
        return all((self._time, self._space) < other for other in others)

    def wait(self) -> None:
        while not self.is_up():
            time.sleep(_LOOK_EVERY)
