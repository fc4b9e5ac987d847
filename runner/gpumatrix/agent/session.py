"""The supervisor's side of one pytest session: its collector, its workers and spares, and its controller."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING

from . import caches, processes
from .child import Child
from .nursery import Nursery
from .protocol import Message
from .seats import WORKER_ID, Seats
from .watch import WorkerWatch

if TYPE_CHECKING:
    from .supervisor import Supervisor


class Session:
    def __init__(self, supervisor: Supervisor, spec: Message, environment: dict[str, str]) -> None:
        self._supervisor = supervisor
        own_caches = caches.apart(spec["entry"], environment) if spec["env"] else {}
        environment = {**spec.pop("default_env"), **environment, **own_caches, **spec.pop("env")}
        self._spec: Message = {**spec, "root": os.getcwd(), "scratch": supervisor.scratch, "controlled": False}
        self._timeouts: list[float | None] = []
        self._file: str | None = None  # the one being collected
        self._crashed_files: list[Message] = []
        self._collector: Child | None = None
        self._forks_collected = False
        self._spares: list[Child] = []
        self._workers: dict[int, WorkerWatch] = {}
        self._controller: Child | None = None
        self._has_transcript = False
        self._closing = False
        self._last_words: Message = {}
        self._write("spec", self._spec)
        self._seats = Seats(spec, environment)
        self._nursery = Nursery(supervisor, environment, spec["collect_timeout"], self._zygote_died)
        if spec.get("commands"):
            supervisor.tell_host({"op": "opened"})
            return
        self._start_collector()
        if spec["preload_at_once"]:
            self._nursery.preload()

    def obey(self, message: Message) -> None:
        op = message["op"]
        if op == "catalog":
            self._timeouts = message["timeouts"]
            self._write("catalog", {key: message[key] for key in ("tests", "same_gpus")})
        elif op == "spawn":
            self._spawn(message["worker"])
        elif op == "spares":
            self._keep_spares(message["count"])
        elif op == "close":
            self._close(message.get("transcript"))
        elif message["worker"] in self._workers:
            self._workers[message["worker"]].obey(message)

    def _write(self, name: str, content: object) -> None:
        with open(os.path.join(self._supervisor.scratch, f"{name}.json"), "w", encoding="utf-8") as file:
            file.write(json.dumps(content))

    def _broken(self, reason: str, remains: Message) -> None:
        detail = "\n".join(filter(None, (remains["output"], remains["traceback"])))
        self._supervisor.tell_host({"op": "broken", "reason": reason, "detail": detail})

    def _zygote_died(self, remains: Message) -> None:
        if self._collector is not None and self._collector.keeper is None:  # it will never be forked
            self._collector.close()
            self._collector = None
        self._broken(remains["reason"], remains)

    # The collector

    def _start_collector(self) -> None:
        self._file = None
        self._collector = self._supervisor.new_child(self._from_collector)
        self._collector.allow(self._spec["collect_timeout"])
        is_warm = self._controller is not None and self._spec["preload_at_once"]
        self._nursery.fork(self._collector, "collector", self._seat(self._collector), warm=is_warm)

    def _from_collector(self, collector: Child, message: Message) -> None:
        op = message["op"]
        if op == "collecting":
            self._file = message["file"]
            collector.allow(self._spec["collect_timeout"])
        elif op == "controlling":
            self._take_as_controller(collector)
        elif op == "importing" and not self._spec["sanitizer"]:  # under one, each worker starts anew
            self._nursery.note_import(message["step"])
        elif op == "unforkable":  # each worker will have to collect, and may as well do so beside the collector
            self._keep_spares(self._spec["expected_workers"] - 1)
        elif op == "collected":
            collector.allow(None)
            collector.on_message = self._from_idle_collector
            self._forks_collected = message["unsafe"] is None
            if self._forks_collected:
                self._nursery.drop_loader()
                self._seats.free(collector)
            if self._forks_collected or message["cleans_up"]:
                self._keep_spares(0)
            message["files"] += self._crashed_files
            self._supervisor.tell_host({**message, "spares": len(self._spares)})
        elif op == "exit":
            self._collection_died(collector, message["code"])

    def _collection_died(self, collector: Child, code: int | None) -> None:
        remains = collector.remains(code)
        collector.close()
        self._collector = None
        self._keep_spares(0)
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
            self._last_words = {"trouble": f"pytest {ending} while shutting down", **remains}
            self._close_controller()
        else:
            self._close_controller()

    # The controller

    def _take_as_controller(self, child: Child) -> None:
        self._controller, child.on_message = child, self._from_controller
        child.allow(None)
        self._seats.free(child)
        self._spec["controlled"] = True
        self._write("spec", self._spec)
        self._start_collector()

    def _from_controller(self, controller: Child, message: Message) -> None:
        if message["op"] != "exit":
            return
        code, remains = message["code"], controller.remains(message["code"])
        controller.close()
        self._controller = None
        ending = "hung" if controller.overdue else processes.describe_exit(code)
        if not self._closing:
            self._broken(f"pytest's controller {ending}", remains)
        else:
            trouble = f"a plugin or conftest failed the pytest session: its controller {ending}"
            self._closed({"trouble": trouble, **remains} if code != 0 else self._last_words)

    def _seat(self, child: Child) -> dict[str, str]:
        env = self._seats.give(child)
        if self._controller is not None:
            self._controller.order({"op": "node", "folder": child.folder, "name": env[WORKER_ID]})
        return env

    # Workers

    def _spawn(self, number: int) -> None:
        watch = WorkerWatch(number, self._spec, self._timeouts, self._relay, self._workers)
        collector = self._collector
        if collector is not None and self._forks_collected:
            child = self._supervisor.new_child(watch.on_message)
            collector.order({"op": "fork", "folder": child.folder, "env": self._seat(child)})
        else:
            # A collector that cannot be forked has collected all the same, so it is the first worker.
            child = collector or (self._spares.pop(0) if self._spares else self._new_spare())
            self._collector = None
            child.order({"op": "work"})
        watch.adopt(child)
        child.allow(2 * self._spec["collect_timeout"])  # the heavy libraries may have to be imported first

    def _relay(self, message: Message) -> None:
        self._supervisor.tell_host(message)
        if message["op"] == "start" and self._spec["lockstep"] and not self._spec.get("commands"):
            self._supervisor.flush()
            self._workers[message["worker"]].let_go()

    def _new_spare(self) -> Child:
        child = self._supervisor.new_child(self._from_spare)
        self._nursery.fork(child, "worker", self._seat(child), warm=True)
        return child

    def _keep_spares(self, count: int) -> None:
        self._spares += [self._new_spare() for _ in range(count - len(self._spares))]
        while len(self._spares) > count:
            self._spares.pop().discard()

    def _from_spare(self, spare: Child, message: Message) -> None:
        if message["op"] == "exit":
            self._spares.remove(spare)
            spare.close()

    def _close(self, transcript: list[Message] | None) -> None:
        self._closing = True
        self._keep_spares(0)
        self._has_transcript = bool(transcript)
        self._write("transcript", {"tests": transcript or []})
        if self._collector is None:
            self._close_controller()
        else:
            self._collector.order({"op": "close"})
            self._collector.allow(self._spec["shutdown_timeout"])

    def _close_controller(self) -> None:
        """It comes last, so its files stand. Where no workers ran side by side, it has not been needed until now."""
        if self._controller is None and self._has_transcript and not self._spec["side_by_side"]:
            self._controller = self._supervisor.new_child(self._from_controller)
            self._nursery.fork(self._controller, "controller", self._seats.give(self._controller), warm=False)
        if self._controller is None:
            self._closed(self._last_words)
        else:
            self._controller.order({"op": "close"})
            self._controller.allow(self._spec["collect_timeout"])

    def _closed(self, details: Message) -> None:
        self._nursery.close()
        self._seats.close()
        self._supervisor.tell_host({"op": "closed", **details})
