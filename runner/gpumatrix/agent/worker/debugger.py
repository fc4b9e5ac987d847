"""The pytest plugin that gives pdb, and the debuggers built on it, a terminal for as long as they have stopped."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Generator
from types import FrameType
from typing import Any, Callable

import pytest

from ..channel import Channel, open_high, terminal_link
from ..plugins import pytest_private
from ..protocol import PytestSpec
from ..unpatched import os, time

_STREAMS = ("stdin", "stdout", "stderr")
_NO_TERMINAL = (
    "it stopped at a breakpoint, and this run has no terminal for the debugger. "
    "Remove the breakpoint, or run the test from a terminal"
)


class Debugger:
    def __init__(self, channel: Callable[[], Channel], spec: PytestSpec) -> None:
        self._channel, self._spec = channel, spec
        self._terminal: _Terminal | None = None
        self._depth = 0  # pdb's `debug` command starts one within another
        self.has_quit = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        if early_config.pluginmanager.is_blocked("debugging"):  # as where a project's own `code` or `cmd` breaks pdb
            return
        import pdb

        # pytest's entry comes before a debugger is made, which is when IPython's looks for a terminal.
        pytest_private.before_each_debugger(self._stop)
        pdb.Pdb.interaction = self._on_terminal(pdb.Pdb.interaction)  # type: ignore[method-assign]

    def _on_terminal(self, interaction: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(interaction)
        def interact(debugger: Any, frame: FrameType | None, *rest: object) -> None:
            __tracebackhide__ = True
            if not debugger.use_rawinput:  # it was given streams of its own, as a remote debugger is
                return interaction(debugger, frame, *rest)
            self._stop()
            debugger.stdin, debugger.stdout = sys.stdin, sys.stdout
            debugger.nosigint = True  # after `continue`, Ctrl-C is the run's again
            self._depth += 1
            try:
                return interaction(debugger, frame, *rest)
            finally:
                self._depth -= 1
                if not self._depth:
                    self.has_quit = bool(debugger.quitting)
                    # While it steps, it keeps the terminal.
                    if self.has_quit or frame is None or debugger.stoplineno == -1:
                        self.resume()
                if self._channel().interrupted:  # pdb took that for Ctrl-C at its prompt
                    raise KeyboardInterrupt

        return interact

    def _stop(self) -> None:
        __tracebackhide__ = True
        channel = self._channel()
        if channel.interrupted:
            raise KeyboardInterrupt
        if self.has_quit:
            pytest.exit("Quitting debugger")
        if self._spec["terminal"] is None:
            pytest.fail(_NO_TERMINAL)
        if self._terminal is None or self._terminal.pid != os.getpid():
            self._terminal = _Terminal(channel)
        self._terminal.take_streams()

    def resume(self) -> None:
        """Gives the terminal back, if this process has one."""
        terminal, self._terminal = self._terminal, None
        if terminal is not None and terminal.pid == os.getpid():
            terminal.close()
            self._channel().send({"op": "resumed", "pid": terminal.pid, "quit": self.has_quit})

    @pytest.hookimpl(hookwrapper=True)
    def pytest_exception_interact(self, node: pytest.Item) -> Generator[None, Any, None]:
        """`--pdb` shows the failure before it starts the debugger."""
        if not node.config.getoption("usepdb", False):
            yield
            return
        pytest_private.suspend_capture(node.config)
        self._stop()
        with pytest_private.terminal_redirected(node.config, sys.stdout):
            yield
        self.resume()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool | None:
        """pytest-timeout's limits are off with the others."""
        return self._spec["debugging"] or None


class _Terminal:
    """One that the supervisor makes for this process, and relays to the user's."""

    def __init__(self, channel: Channel) -> None:
        __tracebackhide__ = True
        self.pid = os.getpid()
        self._descriptors: dict[int, int] = {}  # copies of those that it has replaced
        self._streams: dict[str, object] = {}  # likewise
        link = terminal_link(channel.folder, self.pid)
        channel.send({"op": "stopped", "pid": self.pid, "worker": channel.worker, "subject": channel.subject})
        while not (path := _read_link(link)):
            time.sleep(0.005)
        os.remove(link)
        if not path.startswith("/"):
            pytest.fail(f"it stopped at a breakpoint, and its container cannot make a terminal: {path}")
        self._descriptor = open_high(path, os.O_RDWR | os.O_NOCTTY)

    def take_streams(self) -> None:
        """Python edits lines only on the standard descriptors."""
        for number, name in enumerate(_STREAMS):
            if not self._is_at(number):
                self._descriptors.setdefault(number, os.dup(number))
                os.dup2(self._descriptor, number)
            self._streams.setdefault(name, getattr(sys, name))
            setattr(sys, name, getattr(sys, f"__{name}__"))

    def close(self) -> None:
        """What a fixture such as capfd has taken meanwhile is left to it."""
        for number, copy in self._descriptors.items():
            if self._is_at(number):
                os.dup2(copy, number)
            os.close(copy)
        for name, stream in self._streams.items():
            if getattr(sys, name) is getattr(sys, f"__{name}__"):
                setattr(sys, name, stream)
        os.close(self._descriptor)

    def _is_at(self, number: int) -> bool:
        return os.fstat(number).st_rdev == os.fstat(self._descriptor).st_rdev


def _read_link(path: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        return os.readlink(path)
    return ""
