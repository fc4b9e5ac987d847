"""What the user sees of the children while they run: their live output, and the terminals of their debuggers."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import time

from .. import processes
from ..channel import LIVE_LOG, SHOWN, terminal_link
from ..clipping import TEXT_LIMIT, read_clipped
from ..protocol import QUIT, FromChild, KeysMessage, ResultMessage, StoppedMessage, TerminalSize
from .child import Child
from .host import HostConnection

_MOST_AT_ONCE = 4 << 20  # bytes; a test can write faster than any terminal shows


class Console:
    def __init__(self, host: HostConnection) -> None:
        self._host = host
        self._live: dict[Child, _LiveFiles] = {}
        self._terminals: dict[tuple[Child, int], _Terminal] = {}  # by the process that has stopped, which may be a fork
        self._numbers = itertools.count(1)
        self._quitters: set[Child] = set()
        self._ticked = time.monotonic()
        self.size: TerminalSize | None = None  # of the user's terminal, when the session began

    @property
    def descriptors(self) -> list[int]:
        return [terminal.master for terminal in self._terminals.values()]

    @property
    def is_live(self) -> bool:
        return bool(self._live)

    def take(self, child: Child, message: FromChild) -> bool:
        """Sees each message of a child first. Returns whether nobody else is to."""
        if message["op"] == "live":
            self._live[child] = _LiveFiles(child.folder, message["prints"], self._host)
        elif message["op"] == "forget_output":
            self._live[child].start_anew(message["subject"])
        elif message["op"] == "stopped":
            self._stop(child, message)
        elif message["op"] == "resumed":
            self._terminals[child, message["pid"]].close_prompt(has_quit=message["quit"])
            if message["quit"]:
                self._quitters.add(child)
        else:
            if message["op"] == "result" and (self._live or self._terminals):
                self._before_result(child, message)
            return False
        return True

    def from_host(self, message: KeysMessage) -> None:
        for terminal in self._terminals.values():
            if terminal.prompt == message["prompt"]:
                terminal.type(message["keys"].encode("utf-8", "surrogateescape"), message["size"])

    def tick(self) -> None:
        """Time stands still for a child that is stopped."""
        before, self._ticked = self._ticked, time.monotonic()
        for files in self._live.values():
            files.show()
        for terminal in self._terminals.values():
            terminal.show()
            if terminal.prompt and not processes.is_alive(terminal.pid):
                terminal.close_prompt()
        for child in {child for (child, _), terminal in self._terminals.items() if terminal.prompt}:
            child.postpone(self._ticked - before)

    def forget(self, child: Child) -> None:
        """It is about to be closed."""
        for key in [key for key in self._terminals if key[0] is child]:
            self._terminals.pop(key).close()
        if child in self._live:
            self._live.pop(child).close()
        self._quitters.discard(child)

    def _stop(self, child: Child, message: StoppedMessage) -> None:
        pid, link = message["pid"], terminal_link(child.folder, message["pid"])
        if child in self._live:
            self._live[child].show(to_the_end=True)
        try:
            if (child, pid) not in self._terminals:
                self._terminals[child, pid] = _Terminal(child.folder, pid, self._host)
        except OSError as error:
            os.symlink(f"{error.strerror}; is /dev/pts mounted?", link)
            return
        terminal = self._terminals[child, pid]
        terminal.open_prompt(next(self._numbers), message, self.size)
        os.symlink(terminal.path, link)

    def _before_result(self, child: Child, result: ResultMessage) -> None:
        if child in self._live:
            self._live[child].show(to_the_end=True)
        if child in self._quitters and result["outcome"] != "failed":  # in a fork, whose end the test ignored
            result.update({"outcome": "failed", "message": QUIT, "errors": [QUIT], "traceback": ""})


class _LiveFiles:
    """Follows the files of a child's output. Only whole lines go to the host, which could not mask half a secret."""

    def __init__(self, folder: str, prints: bool, host: HostConnection) -> None:
        self._host, self._subject = host, ""
        self._files = [os.open(os.path.join(folder, name), os.O_RDWR) for name in (LIVE_LOG, "stdout", "stderr")]
        self._offsets = dict.fromkeys(self._files if prints else self._files[:1], 0)
        self._shown = os.open(os.path.join(folder, SHOWN), os.O_RDWR)

    def show(self, *, to_the_end: bool = False) -> None:
        for file, start in self._offsets.items():
            end = os.fstat(file).st_size
            if end > start and not to_the_end:
                near = max(start, end - TEXT_LIMIT)
                last = max(map(os.pread(file, end - near, near).rfind, b"\n\r"))
                end = start if last < 0 else near + last + 1
            if end > start:
                text = read_clipped(file, start, end, _MOST_AT_ONCE)
                self._host.send({"op": "output", "subject": self._subject, "text": text})
            self._offsets[file] = end

    def start_anew(self, subject: str) -> None:
        """The child waits for this, since what it writes next is another test's."""
        self.show(to_the_end=True)
        for file in self._files:
            os.ftruncate(file, 0)
        self._offsets, self._subject = dict.fromkeys(self._offsets, 0), subject
        os.write(self._shown, b"!")

    def close(self) -> None:
        self.show(to_the_end=True)
        for descriptor in (*self._files, self._shown):
            os.close(descriptor)


class _Terminal:
    """A pseudo-terminal. It outlasts each prompt, since a process that was started from one goes on writing to it."""

    def __init__(self, folder: str, pid: int, host: HostConnection) -> None:
        self._folder, self.pid, self._host = folder, pid, host
        self.master, self._slave = os.openpty()
        os.set_blocking(self.master, False)
        self.path = os.ttyname(self._slave)
        self.prompt = 0  # its number, while one is open
        self._size: TerminalSize | None = None
        self._unwritten = b""

    def open_prompt(self, number: int, stopped: StoppedMessage, size: TerminalSize | None) -> None:
        self.close_prompt()
        self.prompt = number
        self._resize(self._size or size)
        self._host.send({"op": "prompt", "prompt": number, "worker": stopped["worker"], "subject": stopped["subject"]})

    def close_prompt(self, *, has_quit: bool = False) -> None:
        self.show()
        if self.prompt:
            self._host.send({"op": "prompt_closed", "prompt": self.prompt, "quit": has_quit})
        self.prompt = 0

    def type(self, keys: bytes, size: TerminalSize) -> None:
        """It is nobody's controlling terminal, so the kernel sends no signal for it."""
        import termios

        if size != self._size:
            self._resize(size)
        *_, modes, _, _, special = termios.tcgetattr(self._slave)
        self._unwritten += keys
        for key, number in ((termios.VINTR, signal.SIGINT), (termios.VQUIT, signal.SIGQUIT)):
            if modes & termios.ISIG and special[key] in keys:
                # Given the key, the kernel would drop the output a moment later, and with it the answer to the signal.
                self._unwritten = self._unwritten.rpartition(special[key])[2]
                termios.tcflush(self._slave, termios.TCIFLUSH)
                processes.send(self.pid, number)
        self._write()

    def show(self) -> None:
        self._write()
        data = b""
        with contextlib.suppress(BlockingIOError):
            while len(data) < _MOST_AT_ONCE:
                data += os.read(self.master, 1 << 16)
        if data and self.prompt:
            self._host.send({"op": "screen", "prompt": self.prompt, "text": data.decode("utf-8", "surrogateescape")})
        elif data:
            with open(os.path.join(self._folder, "stdout"), "ab") as file:
                file.write(data)

    def close(self) -> None:
        self.close_prompt()
        os.close(self.master)
        os.close(self._slave)

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self.master, self._unwritten) :]

    def _resize(self, size: TerminalSize | None) -> None:
        import fcntl
        import struct
        import termios

        self._size = size
        if size is not None:
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
            processes.send(self.pid, signal.SIGWINCH)
