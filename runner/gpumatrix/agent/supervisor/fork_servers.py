"""Starts the fork servers, and has processes forked from the one with the most imports that is known to be safe."""

from __future__ import annotations

import os
import shutil
import sys
import time
from typing import Callable

from ..processes import agent_command, is_alive
from ..protocol import CHECKPOINT_SECONDS, DeathEvidence, ForkMessage, FromChild, ImportStep, Role
from .child import Child, Children

OnDeath = Callable[[str, DeathEvidence], None]


class ForkServers:
    """An import may make a server unfit to fork, so a fork of it, the loader, tries them and then takes its place.

    It also does so after every few seconds of imports, so that a later hazard does not undo those.
    """

    def __init__(self, children: Children, environment: dict[str, str], timeout: float, on_death: OnDeath) -> None:
        self._children, self._timeout, self._on_death = children, timeout, on_death
        self._servers = [self._start_first(environment)]
        self._loader: Child | None = None
        self._loading = False
        self._steps: list[ImportStep] = []  # the imports that no server has yet
        self._loaded = 0  # how many of them the loader has
        self._loader_seconds = self._ordered_at = 0.0
        self._unused: list[list[ImportStep]] = []  # what each of the last servers added, until one of them is needed
        self._preloads = False
        self._met_hazard = False
        self._pending: list[ForkMessage] = []  # they wait for the loader
        self._noted: set[str] = set()
        self._is_kept = False
        self._of_round: dict[str, str] = {}

    def fork(self, child: Child, role: Role, env: dict[str, str], *, warm: bool) -> None:
        """A warm one has the heavy libraries already."""
        order: ForkMessage = {"op": "fork", "folder": child.folder, "role": role, "env": {**self._of_round, **env}}
        if warm:
            self._pending.append(order)
            self.preload()
        else:
            self._servers[0].order(order)

    def note_import(self, step: ImportStep) -> None:
        if not self._met_hazard and step[0] not in self._noted:
            self._noted.add(step[0])
            self._steps.append(step)
            self._proceed()

    def preload(self) -> None:
        """From now on, import what the collector imports, while it does."""
        self._preloads = True
        self._proceed()

    def stop_preloading(self) -> None:
        if not self._is_kept:
            self._preloads = False
            self._end_loader()
            while self._unused:
                self._servers.pop().discard()
                self._steps[:0] = self._unused.pop()

    def close(self) -> None:
        self._end_loader()
        for server in self._servers:
            server.discard()

    # Under --watch

    def keep_for(self, variables: dict[str, str], on_death: OnDeath) -> None:
        """For a session with these `ROUND_VARIABLES`. All that it imports is loaded for the next."""
        self._is_kept, self._of_round, self._on_death = True, variables, on_death

    def set_aside(self) -> None:
        """Its session is over."""
        self._pending.clear()
        self._on_death = lambda *_: None

    def put_off_loading(self) -> None:
        if self._loading:
            self._end_loader()

    @property
    def is_loading(self) -> bool:
        return self._loading

    @property
    def processes(self) -> list[Child]:
        return [*self._servers, *filter(None, [self._loader])]

    def are_alive(self) -> bool:
        return not any(child.closed or (child.pid and not is_alive(child.pid)) for child in self.processes)

    def _start_first(self, environment: dict[str, str]) -> Child:
        server = self._children.add(self._from_server)
        python = sys.executable
        if environment.get("PATH") != os.environ.get("PATH"):
            python = _python_on(environment.get("PATH"), otherwise=python)
        command = agent_command(python, "forkserver.main:main", server.folder)
        server.reaper = server.pid = os.posix_spawn(python, command, environment)
        return server

    def _proceed(self) -> None:
        if self._loading:
            return
        has_more = self._preloads and self._loaded < len(self._steps)
        if self._loader and (self._loader_seconds > CHECKPOINT_SECONDS or (self._pending and not has_more)):
            self._loader.on_message = self._from_server
            self._servers.append(self._loader)
            self._unused.append(self._steps[: self._loaded])
            self._loader, self._steps, self._loaded = None, self._steps[self._loaded :], 0
        if has_more:
            if self._loader is None:
                self._loader, self._loader_seconds = self._children.add(self._from_loader), 0.0
                self._servers[-1].order({"op": "fork", "folder": self._loader.folder, "role": "forkserver", "env": {}})
            self._loading, self._ordered_at = True, time.monotonic()
            self._loader.set_deadline(self._timeout)
            self._loader.order({"op": "preload", "imports": self._steps[self._loaded :]})
            return
        for order in self._pending:
            self._unused.clear()
            self._servers[-1].order(order)
        self._pending.clear()

    def _from_loader(self, loader: Child, message: FromChild) -> None:
        self._loading = False
        self._loader_seconds += time.monotonic() - self._ordered_at
        loader.set_deadline(None)
        self._loaded = self._loaded + message["safe"] if message["op"] == "preloaded" else 0
        if message["op"] != "preloaded" or message["spoiled"]:
            self._met_hazard = True
            self._steps = self._steps[: self._loaded]  # start again, with those before the one to blame
            self._end_loader()
        self._proceed()

    def _end_loader(self) -> None:
        if self._loader is not None:
            self._loader.discard()
        self._loader, self._loading, self._loaded = None, False, 0

    def _from_server(self, server: Child, message: FromChild) -> None:
        evidence = server.evidence(None)
        server.close()
        reason = message["reason"] if message["op"] == "cannot_start" else "the process that starts pytest died"
        self._on_death(reason, evidence)


def _python_on(path: str | None, otherwise: str) -> str:
    """The interpreter of an environment that setup activated."""
    known = os.environ.get("PATH", "").split(os.pathsep)
    for folder in (path or "").split(os.pathsep):
        if folder in known:
            break
        found = shutil.which("python", path=folder) or shutil.which("python3", path=folder)
        if found:
            return os.path.abspath(found)
    return otherwise
