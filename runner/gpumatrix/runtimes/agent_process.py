"""What the runtimes share about the agent and its streams."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from gpumatrix.agent.processes import PARENT, SESSION, START_TIME, everyone, read_proc, shows_life
from gpumatrix.runtimes.interface import Ending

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


_PATIENCE = 5.0  # a process inside a driver call may not die at once


class ProcessContainer(SocketContainer):
    """Its streams are sockets, not pipes, so that they can be ended while a stray child still holds them."""

    def __init__(self, command: Sequence[str], cwd: Path, env: Mapping[str, str], clean_up: Callable[[], None]) -> None:
        super().__init__()
        self._mark = f"GPUMATRIX_PROCESS_{os.urandom(8).hex()}"
        self._clean_up = clean_up
        (self._stdin, stdin), (self._stdout, stdout), (self._stderr, stderr) = (socket.socketpair() for _ in range(3))
        with stdin, stdout, stderr:
            self._process = subprocess.Popen(
                command,
                cwd=cwd,
                env={**env, self._mark: "1"},
                stdin=stdin.fileno(),
                stdout=stdout.fileno(),
                stderr=stderr.fileno(),
                start_new_session=True,
            )
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._error_reader = threading.Thread(target=self._read_errors, daemon=True)
        self._watcher.start()
        self._error_reader.start()

    @property
    def host_pid(self) -> int:
        return self._process.pid

    def _end(self, grace: float) -> Ending:
        self._watcher.join(grace)
        _kill_family(self._process.pid, self._mark)
        self._watcher.join(_PATIENCE)
        self._end_streams()
        self._error_reader.join()
        self._stdin.close()
        self._stderr.close()
        self._clean_up()
        code = self._process.poll()
        return Ending(code and exit_code(code), detail=self._errors.text())

    def _watch(self) -> None:
        # Left unreaped until `stop`, so that no stranger can be given its process id before then.
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        self._end_streams()

    def _end_streams(self) -> None:
        for stream in (self._stdin, self._stdout, self._stderr):
            shut(stream, socket.SHUT_RDWR)

    def _read_errors(self) -> None:
        while data := receive(self._stderr):
            self._errors.add(data)


def start_owning(command: Sequence[str], cwd: Path, env: Mapping[str, str], stack: ExitStack) -> ProcessContainer:
    """Once it has started, what `stack` holds is let go only when it stops."""
    clean_up = ExitStack()
    container = ProcessContainer(command, cwd, env, clean_up.close)
    clean_up.push(stack.pop_all())
    return container


def _kill_family(leader: int, mark: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while (family := _living_family(leader, mark)) and time.monotonic() < deadline:
        for pid in family:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _living_family(leader: int, mark: str) -> set[int]:
    """The leader's session, the daemons that left it but inherited its mark, and the descendants of both."""
    states = everyone()
    born = int(states[leader][START_TIME]) if leader in states else 0
    younger = {pid: state for pid, state in states.items() if int(state[START_TIME]) >= born and shows_life(state)}
    family = {
        pid
        for pid, state in younger.items()
        if int(state[SESSION]) == leader or mark in read_proc(f"/proc/{pid}/environ")
    }
    while children := {pid for pid, state in younger.items() if int(state[PARENT]) in family} - family:
        family |= children
    return family


def run_on_terminal(command: Sequence[str], env: Mapping[str, str], cwd: Path | None = None) -> int:
    with subprocess.Popen(command, env=env, cwd=cwd) as process:
        while process.returncode is None:
            with suppress(KeyboardInterrupt):  # the command got it too, and decides what it means
                process.wait()
    return exit_code(process.returncode)
