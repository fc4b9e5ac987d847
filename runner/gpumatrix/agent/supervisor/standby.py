"""What an agent keeps from one round of --watch to the next."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import time
from collections.abc import Iterable

from .. import processes
from ..protocol import ROUND_VARIABLES, PytestSpec
from .child import Children
from .fork_servers import ForkServers, OnDeath

_MOST_SERVERS = 6  # each holds a few hundred MB
_TIME_TO_LOAD = 4.0


class Standby:
    def __init__(self, children: Children) -> None:
        self._children = children
        self._servers: dict[object, ForkServers] = {}  # the least recently used first
        self.edited: list[str] = []  # during this watch

    def servers_for(self, spec: PytestSpec, environment: dict[str, str], on_death: OnDeath) -> ForkServers:
        """Those of an earlier round, if they were started in the same way."""
        _remove_doubtful_bytecode(self.edited, environment.get("PYTHONPYCACHEPREFIX"))
        of_round = {name: environment[name] for name in ROUND_VARIABLES if name in environment}
        key = spec["entry"], spec["workdir"], frozenset(environment.items() - of_round.items())
        servers = self._servers.pop(key, None)
        if servers is None or not servers.are_alive():
            if servers is not None:
                servers.close()
            servers = ForkServers(self._children, environment, spec["collect_timeout"], on_death)
        servers.keep_for(of_round, on_death)
        self._servers[key] = servers
        if len(self._servers) > _MOST_SERVERS:
            self._servers.pop(next(iter(self._servers))).close()
        return servers

    def clear(self, from_host: int, *, patiently: bool) -> bool:
        """Ends all but the fork servers, which never start CUDA. False if some process is left, such as setup's."""
        servers = self._servers.values()
        for each in servers:
            each.set_aside()
        self._end_others()
        # An import may yet start CUDA, and the GPU is about to be given back.
        deadline = time.monotonic() + _TIME_TO_LOAD * patiently
        while any(each.is_loading for each in servers) and time.monotonic() < deadline:
            self._children.read_all(or_until_readable=from_host)
        for each in servers:
            each.put_off_loading()
        self._end_others()
        temporary = os.path.join(self._children.scratch, "tmp")  # where workers leave things for each other
        shutil.rmtree(temporary, ignore_errors=True)
        os.makedirs(temporary, exist_ok=True)
        processes.reap()
        ours = {child.pid for each in servers for child in each.processes}
        return not any(map(processes.is_alive, set(processes.children(os.getpid())) - ours))

    def _end_others(self) -> None:
        self._children.end_all(but=[child for each in self._servers.values() for child in each.processes])


def _remove_doubtful_bytecode(sources: Iterable[str], prefix: str | None) -> None:
    """Python and pytest go by a source's size and its time in whole seconds, so they can miss a quick second edit."""
    for source in sources:
        folder, name = os.path.split(os.path.abspath(source))
        cache = prefix + folder if prefix else os.path.join(folder, "__pycache__")
        for compiled in glob.glob(glob.escape(os.path.join(cache, name.removesuffix(".py"))) + ".*.pyc"):
            with contextlib.suppress(OSError):
                if os.stat(compiled).st_mtime < os.stat(source).st_ctime + 1:
                    os.remove(compiled)
