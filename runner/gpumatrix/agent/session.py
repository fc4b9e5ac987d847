"""The supervisor's side of one pytest session: its zygote, its collector and its workers."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
from typing import TYPE_CHECKING, Any

from . import processes
from .child import Child
from .watch import WorkerWatch
from .wire import LAST, Message

if TYPE_CHECKING:
    from .supervisor import Supervisor

_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Session:
    def __init__(self, supervisor: Supervisor, spec: Message, environment: dict[str, str]) -> None:
        self._supervisor = supervisor
        pools = dict.fromkeys(_THREAD_POOLS, str(spec["threads"])) if spec["threads"] else {}
        self._environment = {**pools, **environment, **spec.pop("env")}
        self._spec: Message = {**spec, "root": os.getcwd(), "scratch": supervisor.scratch}
        self._timeouts: list[float | None] = []
        self._file: str | None = None  # the one being collected
        self._crashed_files: list[Message] = []
        self._collector: Child | None = None
        self._forks_collected = False
        self._preload: list[Any] = []
        self._zygote_ready = True
        self._unborn: list[Child] = []
        self._workers: dict[int, WorkerWatch] = {}
        self._succeeded = False  # a worker has ended the session in the collector's place
        self._closing = False
        self._write("spec", self._spec)
        self._zygote = self._start_zygote()
        if spec.get("commands"):
            supervisor.tell_host({"op": "collected"})
        else:
            self._start_collector()

    def obey(self, message: Message) -> None:
        op = message["op"]
        if op == "catalog":
            self._timeouts = message["timeouts"]
            self._write("catalog", {key: message[key] for key in ("tests", "same_gpus")})
        elif op == "spawn":
            self._spawn(message["worker"])
        elif op == "close":
            self._close()
        elif message["worker"] in self._workers:
            self._succeeded |= self._forks_collected and LAST in message.get("records", ())
            self._workers[message["worker"]].obey(message)

    def _write(self, name: str, content: object) -> None:
        with open(os.path.join(self._supervisor.scratch, f"{name}.json"), "w", encoding="utf-8") as file:
            file.write(json.dumps(content))

    def _broken(self, reason: str, remains: Message) -> None:
        detail = "\n".join(filter(None, (remains["output"], remains["traceback"])))
        self._supervisor.tell_host({"op": "broken", "reason": reason, "detail": detail})

    # The zygote

    def _start_zygote(self) -> Child:
        zygote = self._supervisor.new_child(self._from_zygote)
        python = sys.executable
        if self._environment.get("PATH") != os.environ.get("PATH"):
            python = _python_on(self._environment.get("PATH"), otherwise=python)
        boot = os.path.join(os.path.dirname(__file__), "boot.py")
        command = [python, "-u", boot, "zygote", zygote.folder]
        zygote.keeper = zygote.pid = os.posix_spawn(python, command, self._environment, setsid=True)
        return zygote

    def _from_zygote(self, zygote: Child, message: Message) -> None:
        if message["op"] == "preloaded" and message["safe"] == len(self._preload):
            zygote.allow(None)
            self._preload = []
            self._fork_unborn()
        elif not self._zygote_ready:
            # Preloading spoiled it. Try again with the imports that came before the one that did, then with none.
            self._end_zygote()
            self._preload = self._preload[: message.get("safe", 0)]
            self._zygote = self._start_zygote()
            self._fork_unborn()
        else:
            remains = zygote.remains(None)
            zygote.close()
            if self._collector is not None and self._collector.keeper is None:  # it will never be forked
                self._collector.close()
                self._collector = None
            self._broken(message.get("reason") or "the process that starts pytest died", remains)

    def _fork_unborn(self) -> None:
        self._zygote_ready = not self._preload
        if self._preload:
            self._zygote.order({"op": "preload", "imports": self._preload})
            self._zygote.allow(self._spec["collect_timeout"])
            return
        for child in self._unborn:
            child.allow(self._spec["collect_timeout"])
            self._zygote.order({"op": "fork", "folder": child.folder, "role": "worker"})
        self._unborn.clear()

    def _end_zygote(self) -> None:
        if not self._zygote.closed and self._zygote.pid is not None:
            processes.send(self._zygote.pid, signal.SIGKILL)
        self._zygote.close()

    # The collector

    def _start_collector(self) -> None:
        self._file = None
        self._collector = self._supervisor.new_child(self._from_collector)
        self._collector.allow(self._spec["collect_timeout"])
        self._zygote.order({"op": "fork", "folder": self._collector.folder, "role": "collector"})

    def _from_collector(self, collector: Child, message: Message) -> None:
        if message["op"] == "collecting":
            self._file = message["file"]
            collector.allow(self._spec["collect_timeout"])
        elif message["op"] == "collected":
            collector.allow(None)
            collector.on_message = self._from_idle_collector
            self._forks_collected = message["unsafe"] is None
            self._preload = message.pop("preload")
            message["files"] += self._crashed_files
            self._supervisor.tell_host(message)
        elif message["op"] == "exit":
            self._collection_died(collector, message["code"])

    def _collection_died(self, collector: Child, code: int | None) -> None:
        remains = collector.remains(code)
        collector.close()
        self._collector = None
        ending = processes.describe_exit(code)
        if collector.overdue:
            ending = f"was killed after {self._spec['collect_timeout']:g} s (collect_timeout)"
        if self._file is None or self._file in self._spec["unsafe_files"]:
            self._broken(f"pytest {ending} before it had collected the tests", remains)
            return
        reason = f"importing it ended the process, which {ending}"
        self._crashed_files.append({"id": self._file, "outcome": "failed", "message": reason, **remains})
        self._spec["unsafe_files"].append(self._file)
        self._write("spec", self._spec)
        self._start_collector()

    def _from_idle_collector(self, collector: Child, message: Message) -> None:
        if message["op"] != "exit":
            return
        remains = collector.remains(message["code"])
        collector.close()
        self._collector = None
        if not self._closing:
            self._supervisor.tell_host(
                {"op": "lost", "reason": f"the collector {processes.describe_exit(message['code'])}"}
            )
        elif message["code"] != 0 and self._forks_collected:
            ending = "hung" if collector.overdue else processes.describe_exit(message["code"])
            self._closed({"trouble": f"pytest {ending} while shutting down", **remains})
        else:
            self._closed({})

    # Workers

    def _spawn(self, number: int) -> None:
        watch = WorkerWatch(number, self._spec, self._timeouts, self._supervisor.tell_host, self._workers)
        collector = self._collector
        if collector is not None and not self._forks_collected:
            # It cannot be forked, but it has collected, so it is the first worker.
            self._collector = None
            watch.adopt(collector)
            collector.order({"op": "work"})
            return
        child = self._supervisor.new_child(watch.on_message)
        watch.adopt(child)
        if collector is not None:
            child.allow(self._spec["collect_timeout"])
            collector.order({"op": "fork", "folder": child.folder})
            return
        self._unborn.append(child)
        if self._zygote_ready:
            self._fork_unborn()

    def _close(self) -> None:
        self._closing = True
        if self._collector is None:
            self._closed({})
        else:
            self._collector.order({"op": "close", "succeeded": self._succeeded})
            self._collector.allow(self._spec["shutdown_timeout"])

    def _closed(self, details: Message) -> None:
        self._end_zygote()
        self._supervisor.tell_host({"op": "closed", **details})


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
