"""The supervisor's end of the zygotes: forks pytest processes from the warmest one that is known to be safe."""

from __future__ import annotations

import os
import shutil
import sys
from typing import TYPE_CHECKING, Any, Callable

from .child import Child
from .processes import agent_command
from .protocol import Message

if TYPE_CHECKING:
    from .supervisor import Supervisor


class Nursery:
    """An import may spoil a zygote, so a fork of it, the loader, tries them first and then takes its place."""

    def __init__(
        self, supervisor: Supervisor, environment: dict[str, str], patience: float, on_death: Callable[[Message], None]
    ) -> None:
        self._supervisor, self._patience, self._on_death = supervisor, patience, on_death
        self._zygotes = [self._start_first(environment)]
        self._loader: Child | None = None
        self._loading = False
        self._steps: list[Any] = []  # the imports that no zygote has yet
        self._loaded = 0  # how many of them the loader has
        self._preloads = False
        self._met_hazard = False
        self._unborn: list[Message] = []

    def fork(self, child: Child, role: str, env: dict[str, str], *, warm: bool) -> None:
        """A warm one has the heavy libraries already."""
        order = {"op": "fork", "folder": child.folder, "role": role, "env": env}
        if warm:
            self._unborn.append(order)
            self.preload()
        else:
            self._zygotes[0].order(order)

    def note_import(self, step: Any) -> None:
        if not self._met_hazard:
            self._steps.append(step)
            self._proceed()

    def preload(self) -> None:
        """From now on, import what the collector imports, while it does."""
        self._preloads = True
        self._proceed()

    def drop_loader(self) -> None:
        self._preloads = False
        self._end_loader()

    def close(self) -> None:
        self._end_loader()
        for zygote in self._zygotes:
            zygote.discard()

    def _start_first(self, environment: dict[str, str]) -> Child:
        zygote = self._supervisor.new_child(self._from_zygote)
        python = sys.executable
        if environment.get("PATH") != os.environ.get("PATH"):
            python = _python_on(environment.get("PATH"), otherwise=python)
        command = agent_command(python, "zygote", zygote.folder)
        zygote.keeper = zygote.pid = os.posix_spawn(python, command, environment)
        return zygote

    def _proceed(self) -> None:
        if self._loading:
            return
        if self._preloads and self._loaded < len(self._steps):
            if self._loader is None:
                self._loader = self._supervisor.new_child(self._from_loader)
                self._zygotes[-1].order({"op": "fork", "folder": self._loader.folder, "role": "zygote", "env": {}})
            self._loading = True
            self._loader.allow(self._patience)
            self._loader.order({"op": "preload", "imports": self._steps[self._loaded :]})
            return
        if self._unborn and self._loader is not None:
            self._loader.on_message = self._from_zygote
            self._zygotes.append(self._loader)
            self._loader, self._steps, self._loaded = None, self._steps[self._loaded :], 0
        for order in self._unborn:
            self._zygotes[-1].order(order)
        self._unborn.clear()

    def _from_loader(self, loader: Child, message: Message) -> None:
        self._loading = False
        loader.allow(None)
        self._loaded += message.get("safe", 0)
        if message.get("spoiled", True):  # start again, with the imports that came before the one to blame
            self._met_hazard = True
            self._steps = self._steps[: self._loaded if "safe" in message else 0]
            self._end_loader()
        self._proceed()

    def _end_loader(self) -> None:
        if self._loader is not None:
            self._loader.discard()
        self._loader, self._loading, self._loaded = None, False, 0

    def _from_zygote(self, zygote: Child, message: Message) -> None:
        remains = zygote.remains(None)
        zygote.close()
        self._on_death({"reason": message.get("reason") or "the process that starts pytest died", **remains})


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
