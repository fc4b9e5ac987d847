"""A running Docker container: its streams, and how it ended."""

from __future__ import annotations

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from docker import APIClient

from gpumatrix.images.engine import engine_errors, explain
from gpumatrix.runtimes.protocol import Ending
from gpumatrix.runtimes.streams import SocketContainer, receive, shut

_HEADER = struct.Struct(">BxxxI")  # each frame of an attached stream starts with its source and its length
_STDOUT = 1
_REMOVAL_SECONDS = 30


class DockerContainer(SocketContainer):
    """Starts a container that was created. The engine removes it as it exits, so its fate is read from events."""

    def __init__(self, api: APIClient, container_id: str, after_kill: Callable[[], None]) -> None:
        super().__init__()
        self._api = api
        self._id = container_id
        self._after_kill = after_kill
        self._exit_code: int | None = None
        self._out_of_memory = False
        self._ended = threading.Event()
        with ExitStack() as stack:
            self._events = api.events(filters={"type": "container", "container": container_id}, decode=True)
            stack.callback(self._hang_up_events)
            attached: Any = api.attach_socket(container_id, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
            stack.callback(attached.close)
            stack.callback(attached._response.close)
            self._socket = getattr(attached, "_sock", attached)
            self._stdin = self._socket
            self._socket.settimeout(None)
            api.start(container_id)
            self._connections = stack.pop_all()
        self.host_pid: int | None = None
        with suppress(*engine_errors()):
            self.host_pid = api.inspect_container(container_id)["State"]["Pid"] or None
        # Stdout passes through a socket of our own, so that a slow reader holds the agent back.
        self._stdout, self._relay = socket.socketpair()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._splitter = threading.Thread(target=self._split, daemon=True)
        self._watcher.start()
        self._splitter.start()

    def _end(self, grace: float) -> Ending:
        trouble = ""
        self._ended.wait(grace)
        if self._exit_code is not None:
            self._splitter.join(1.0)
        # Drop what nobody reads: the engine neither kills nor removes a container until its output is taken.
        shut(self._relay, socket.SHUT_WR)
        if self._exit_code is None:
            self._api.timeout = _REMOVAL_SECONDS
            try:
                self._api.kill(self._id)
            except engine_errors() as error:
                trouble = explain(error)
        self._watcher.join(_REMOVAL_SECONDS)
        self._splitter.join(1.0)
        shut(self._socket, socket.SHUT_RDWR)
        self._splitter.join()
        with suppress(*engine_errors()):
            self._connections.close()
        if self._exit_code != 0:
            self._after_kill()
        self._api.close()
        detail = self._errors.text()
        if self._exit_code is None:
            detail = f"{detail}\nthe Docker engine lost the container: {trouble or 'it never reported its end'}".strip()
        return Ending(self._exit_code, self._out_of_memory, detail)

    def _watch(self) -> None:
        with suppress(*engine_errors()):
            for event in self._events:
                action = event.get("Action")
                if action == "oom":
                    self._out_of_memory = True
                elif action == "die":
                    self._exit_code = int(event["Actor"]["Attributes"]["exitCode"])
                    self._ended.set()
                elif action in ("destroy", "remove"):  # the second is Podman's word
                    break
        self._ended.set()

    def _split(self) -> None:
        with self._relay:
            while len(header := self._exactly(_HEADER.size)) == _HEADER.size:
                source, size = _HEADER.unpack(header)
                data = self._exactly(size)
                if source == _STDOUT:
                    with suppress(OSError):
                        self._relay.sendall(data)
                else:
                    self._errors.add(data)

    def _exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := receive(self._socket, size - len(data))):
            data += more
        return data

    def _hang_up_events(self) -> None:
        with suppress(AttributeError, *engine_errors()):
            self._events.close()
