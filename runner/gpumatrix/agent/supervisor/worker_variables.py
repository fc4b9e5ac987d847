"""The variables that set one worker apart from the others: its name, its ports and its folder of artifacts."""

from __future__ import annotations

import os
from typing import Any

from ..channel import ARTIFACTS
from ..protocol import ARTIFACTS_VARIABLE, WORKER_ID, SessionOptions
from .child import Child

_PORTS_EACH = 20
_PORTS = range(20000, 32000, _PORTS_EACH)  # below those that the kernel hands out


class WorkerVariables:
    def __init__(self, spec: SessionOptions, environment: dict[str, str]) -> None:
        self._spec, self._environment = spec, environment
        self._taken: list[Child | None] = []
        self._locks: list[Any] = []

    def assign(self, child: Child) -> dict[str, str]:
        """The variables of the lowest number that is free."""
        number = next(
            (at for at, holder in enumerate(self._taken) if holder is None or holder.closed), len(self._taken)
        )
        if number == len(self._taken):
            self._taken.append(None)
            self._locks.append(_lock_ports())
        self._taken[number] = child
        env = {ARTIFACTS_VARIABLE: os.path.join(child.folder, ARTIFACTS)}
        if self._locks[number] is not None:
            last = self._locks[number].getsockname()[1]
            env["GPUMATRIX_PORT"] = str(last - _PORTS_EACH + 1)
            if self._spec["spread"] and "MASTER_PORT" not in self._environment:
                env["MASTER_PORT"] = str(last - 1)
        if self._spec["side_by_side"]:
            env[WORKER_ID] = f"gw{self._spec['first_worker_id'] + number}"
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
