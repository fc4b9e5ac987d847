"""A running container: the agent's streams and how it ended. Without Docker, it is a child process of ours."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from gpumatrix.agent.processes import PARENT, SESSION, START_TIME, everyone, read_proc, shows_life
from gpumatrix.errors import InfrastructureError
from gpumatrix.signals import ending_signals, handled_by

BOOT_SCRIPT = Path(__file__).parent.parent / "agent" / "boot.py"
AGENT_FOLDER = "/gpumatrix/agent"  # where a container has the folder of that script

_KEPT_STDERR = 8192
_KILL_SECONDS = 5.0  # a process inside a driver call may not die at once

_ACTIVATE = "/usr/local/share/gpumatrix/activate"  # as images/inside/install_environment.py writes it
_FIND_PYTHON = """
python=$(command -v python3 || command -v python) && exec "$python" "$@"
echo "the image has neither python3 nor python on its PATH ($PATH)." \\
  "Give it as image.base, to have Python added, or set PATH in it." >&2
exit 127
"""


def python_command(*arguments: str) -> list[str]:
    """Runs whichever Python the image has."""
    return activated("/bin/sh", "-c", _FIND_PYTHON, "gpumatrix", *arguments)


def activated(*command: str) -> list[str]:
    """Runs it in the tests' environment, where the image is one that gpumatrix has built."""
    return ["/bin/sh", "-c", '[ ! -x "$0" ] || exec "$0" "$@"; exec "$@"', _ACTIVATE, *command]


class ContainerExit(Struct, frozen=True):
    exit_code: int | None  # None if it vanished
    out_of_memory: bool = False
    detail: str = ""  # the end of the agent's stderr, or what the engine said


class RunningContainer(ABC):
    """`read`, `write` and `stop` may run in three threads."""

    host_pid: int | None = None  # a process on this machine from which all of the container's processes descend
    _stdin: socket.socket
    _stdout: socket.socket

    def __init__(self) -> None:
        self._last_stderr = b""
        self._exit: ContainerExit | None = None
        self._stopping = threading.Lock()

    def write(self, data: bytes) -> None:
        """Send to the agent's stdin. Writing to a dead agent is no error: `read` tells of its end."""
        with suppress(OSError):
            self._stdin.sendall(data)

    def read(self) -> bytes:
        """Wait for some of the agent's stdout. Empty once it has ended."""
        if data := receive(self._stdout):
            return data
        self._stdout.close()
        return b""

    def stop(self, grace: float) -> ContainerExit:
        """Close stdin, wait up to `grace` seconds, kill what is left and remove it. Safe to repeat; never raises."""
        with self._stopping:
            if self._exit is None:
                self._close_input()
                self._exit = self._end(grace)
            return self._exit

    def _close_input(self) -> None:
        shut(self._stdin, socket.SHUT_WR)

    @abstractmethod
    def _end(self, grace: float) -> ContainerExit:
        """Called once, with the agent's input closed."""

    def _add_stderr(self, data: bytes) -> None:
        self._last_stderr = (self._last_stderr + data)[-_KEPT_STDERR:]

    def _stderr_text(self) -> str:
        return self._last_stderr.decode(errors="replace").strip()


def _exit_code(returncode: int) -> int:
    """A death by signal reads as it does in a container."""
    return 128 - returncode if returncode < 0 else returncode


def receive(stream: socket.socket, size: int = 1 << 16) -> bytes:
    """Empty at the end of the stream, however it ended."""
    try:
        return stream.recv(size)
    except OSError:
        return b""


def shut(stream: socket.socket, how: int) -> None:
    """Unlike closing, this wakes a thread that waits on the socket."""
    with suppress(OSError):
        stream.shutdown(how)


class ProcessContainer(RunningContainer):
    """Its streams are sockets, not pipes, so that they can be ended while a stray child still holds them."""

    def __init__(self, command: Sequence[str], cwd: Path, env: Mapping[str, str], held: ExitStack) -> None:
        """Once it has started, it takes over what `held` holds, until it stops."""
        super().__init__()
        self._mark = f"GPUMATRIX_PROCESS_{os.urandom(8).hex()}"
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
        self.host_pid = self._process.pid
        self._held = held.pop_all()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._error_reader = threading.Thread(target=self._read_errors, daemon=True)
        self._watcher.start()
        self._error_reader.start()

    def _end(self, grace: float) -> ContainerExit:
        self._watcher.join(grace)
        _kill_process_tree(self._process.pid, self._mark)
        self._watcher.join(_KILL_SECONDS)
        self._end_streams()
        self._error_reader.join()
        self._stdin.close()
        self._stderr.close()
        self._held.close()
        code = self._process.poll()
        return ContainerExit(code and _exit_code(code), detail=self._stderr_text())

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
            self._add_stderr(data)


@contextmanager
def starting(what: str) -> Iterator[ExitStack]:
    """For a runtime that runs a command. The stack holds what the command needs, such as its scratch folder."""
    try:
        with ExitStack() as held:
            yield held
    except OSError as error:
        raise InfrastructureError(f"cannot start {what}: {error}") from error


def _kill_process_tree(leader: int, mark: str) -> None:
    deadline = time.monotonic() + _KILL_SECONDS
    while (tree := _process_tree(leader, mark)) and time.monotonic() < deadline:
        for pid in tree:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _process_tree(leader: int, mark: str) -> set[int]:
    """The leader's session, the daemons that left it but inherited its mark, and the descendants of both."""
    states = everyone()
    born = int(states[leader][START_TIME]) if leader in states else 0
    younger = {pid: state for pid, state in states.items() if int(state[START_TIME]) >= born and shows_life(state)}
    tree = {
        pid
        for pid, state in younger.items()
        if int(state[SESSION]) == leader or mark in read_proc(f"/proc/{pid}/environ")
    }
    while children := {pid for pid, state in younger.items() if int(state[PARENT]) in tree} - tree:
        tree |= children
    return tree


def run_on_terminal(
    command: Sequence[str], env: Mapping[str, str], cwd: Path | None = None, ending: Sequence[int] = ()
) -> int:
    """Signals that end us end the command, which would go on using GPUs that are no longer leased."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        process.send_signal(number)

    with (
        subprocess.Popen(command, env=env, cwd=cwd) as process,
        # The command gets Ctrl-C too, and decides what it means. An exception within `wait` could lose its exit code.
        handled_by(lambda *_: None, signal.SIGINT),
        handled_by(pass_on, *ending_signals(), *ending),
    ):
        process.wait()
    return _exit_code(-received[0] if received else process.returncode)
