"""What sets one worker apart from the others: its name, its ports and its folder of files to keep."""

from __future__ import annotations

import os
from typing import Any

from .artifacts import FOLDER, VARIABLE
from .child import Child
from .protocol import Message

WORKER_ID = "PYTEST_XDIST_WORKER"
OWN_VARIABLES = (WORKER_ID, "MASTER_PORT", "GPUMATRIX_PORT", VARIABLE)

_PORTS_EACH = 20
_PORTS = range(20000, 32000, _PORTS_EACH)  # below those that the kernel hands out


class Seats:
    def __init__(self, spec: Message, environment: dict[str, str]) -> None:
        self._spec, self._environment = spec, environment
        self._taken: list[Child | None] = []
        self._locks: list[Any] = []

    def give(self, child: Child) -> dict[str, str]:
        """The variables of the lowest seat that is free."""
        seat = next((at for at, holder in enumerate(self._taken) if holder is None or holder.closed), len(self._taken))
        if seat == len(self._taken):
            self._taken.append(None)
            self._locks.append(_lock_ports())
        self._taken[seat] = child
        env = {VARIABLE: os.path.join(child.folder, FOLDER)}
        if self._locks[seat] is not None:
            last = self._locks[seat].getsockname()[1]
            env["GPUMATRIX_PORT"] = str(last - _PORTS_EACH + 1)
            if self._spec["spread"] and "MASTER_PORT" not in self._environment:
                env["MASTER_PORT"] = str(last - 1)
        if self._spec["side_by_side"]:
            env[WORKER_ID] = f"gw{self._spec['first_worker_id'] + seat}"
        return env

    def free(self, child: Child) -> None:
        self._taken[self._taken.index(child)] = None

    def close(self) -> None:
        for lock in filter(None, self._locks):
            lock.close()


def _lock_ports() -> Any:
    """Holding a block's last port keeps other containers on this network from taking the block."""
    import _socket  # `socket` takes ten times as long to import

    first = int.from_bytes(os.urandom(2), "little")
    for step in range(len(_PORTS)):
        start = _PORTS[(first + step) % len(_PORTS)]
        held = []
        try:
            for port in reversed(range(start, start + _PORTS_EACH)):
                held.append(_socket.socket())
                held[-1].bind(("", port))
            return held.pop(0)
        except OSError:
            continue
        finally:
            for other in held:
                other.close()
    return None
