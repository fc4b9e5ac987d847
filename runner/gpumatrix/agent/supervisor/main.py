"""The supervisor's loop: it passes on what the host and the children say, and outlives whatever the tests do."""

from __future__ import annotations

import gc
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from typing import TYPE_CHECKING

from .. import chown, processes
from ..protocol import FromHost, MessageReader
from .activity import Activity
from .child import CHECK_EVERY, Children
from .console import Console
from .host import HostConnection
from .preparation import Preparation
from .session import SupervisedCommands, SupervisedPytest, SupervisedSession
from .standby import Standby

if TYPE_CHECKING:
    from .gpu_use import GpuWatcher

_HEARTBEAT_EVERY = 0.5
_STALL_SECONDS = 2.0


class Supervisor:
    def __init__(self, children: Children, console: Console, from_host: int, host: HostConnection) -> None:
        self._children, self._console, self._from_host, self._host = children, console, from_host, host
        self._gpu_watcher: GpuWatcher | None = None
        self._preparation: Preparation | None = None
        self._session: SupervisedSession | None = None
        self._standby: Standby | None = None  # under --watch
        self._was_cut_short = False  # its last round, perhaps over a GPU's fault
        self._activity = Activity()

    def serve(self) -> None:
        """Until the host closes the stream, or dies."""
        reader = MessageReader[FromHost]()
        checked = heartbeat = time.monotonic()
        while True:
            if self._children.read_all(or_until_readable=self._from_host):
                data = os.read(self._from_host, 1 << 20)
                if not data:
                    return
                for message in reader.feed(data):
                    if message["op"] != "rest":
                        self._handle(message)
                    elif not self._rest():
                        return
            self._console.tick()
            now = time.monotonic()
            if now - checked >= CHECK_EVERY:
                checked = now
                if self._gpu_watcher and not self._host.is_withholding:  # until then, the proof itself uses the GPU
                    self._gpu_watcher.scan_processes(now)
                self._children.check_all(now)
            if now - heartbeat >= _HEARTBEAT_EVERY:
                heartbeat = now
                self._host.send_heartbeat(self._activity.heartbeat())
            self._host.flush_and_pause()
            # A pager may stop taking the live output, and the workers that wait for that are not late.
            if self._console.is_live and (stalled := time.monotonic() - now) > _STALL_SECONDS:
                self._children.postpone_all(stalled)

    def _handle(self, message: FromHost) -> None:
        host, children = self._host, self._children
        if message["op"] == "stay":
            self._standby = self._standby or Standby(children)
            self._standby.edited = message["edited"]
        elif self._preparation is None:
            assert message["op"] == "hello"
            self._preparation = Preparation(host, children, message)
        elif message["op"] == "hello":
            self._preparation.repeat(in_doubt=self._was_cut_short)
        elif message["op"] == "open_pytest" or message["op"] == "open_commands":
            environment, self._console.size = self._preparation.environment, message["terminal"]
            if message["has_gpu"]:
                from .gpu_use import GpuWatcher

                self._gpu_watcher = GpuWatcher({**environment, **message["env"]}, host.send)
                host.before_sending = self._gpu_watcher.take_from
            if message["op"] == "open_pytest":
                self._session = SupervisedPytest(host, children, message, environment, self._standby)
            else:
                self._session = SupervisedCommands(host, children, message, environment)
            self._activity.watch(self._session.cache_folders)
        elif message["op"] == "keys":
            self._console.from_host(message)
        elif self._session and message["op"] != "rest":
            self._session.handle(message)

    def _rest(self) -> bool:
        """Waits for the next round. False if this container cannot serve it: commands may have changed anything."""
        preparation, session, standby = self._preparation, self._session, self._standby
        if not (standby and preparation and preparation.may_be_kept) or isinstance(session, SupervisedCommands):
            return False
        self._session = self._gpu_watcher = None
        self._was_cut_short = not (session and session.is_closed)
        if session:
            session.free_ports()
        if not standby.clear(self._from_host, patiently=not self._was_cut_short):
            return False
        self._host.send_resting(preparation.setup)
        chown.hand_back()
        select.select([self._from_host], [], [])
        return True


def main() -> None:
    # Nothing that is started from here can reach the host's streams.
    from_host, to_host = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    processes.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    # A background job inherits this as ignored, and so would the tests.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    scratch = tempfile.mkdtemp(prefix="gpumatrix-")
    host = HostConnection(to_host)
    console = Console(host)
    children = Children(scratch, console)
    try:
        os.mkdir(os.path.join(scratch, "tmp"))
        Supervisor(children, console, from_host, host).serve()
    except (BrokenPipeError, ConnectionError):
        pass
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP, signal.SIGINT})
        children.end_all()
        processes.end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        chown.hand_back()
        gc.freeze()  # the host is waiting, and Python would search for garbage as it exits
