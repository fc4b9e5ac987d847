"""One cell from its image to its end: what each of its containers does next."""

from __future__ import annotations

from gpumatrix.agent.protocol import Message
from gpumatrix.hardware.gpus import Gpu
from gpumatrix.planning.fit import Fit
from gpumatrix.planning.selection import Choice
from gpumatrix.scheduling import sessions
from gpumatrix.scheduling.collection import Collecting
from gpumatrix.scheduling.container import Phase, Station
from gpumatrix.scheduling.gpu_pool import Demand, Pool
from gpumatrix.scheduling.packing import Packing
from gpumatrix.scheduling.ports import Ended, Job, Journal, World
from gpumatrix.scheduling.queue import WorkQueue
from gpumatrix.scheduling.retries import Budget, explain
from gpumatrix.scheduling.workers import Running


class Cell:
    def __init__(self, job: Job, world: World, pool: Pool, budget: Budget) -> None:
        self.job, self._world, self._pool, self._budget = job, world, pool, budget
        choice = job.choice
        self._group = choice.group
        self._packing = Packing(job, world, lambda: pool.places)
        self._collecting = Collecting(job)
        self._collector: Station | None = None
        self._running: Running | None = None
        self._started: float | None = None
        self._was_crowded_out = False
        self._has_lost_one = False  # a test then starts only once that is reported, so that it can be blamed
        self._expiring = False  # its workers are being killed for time, and their last words are awaited
        self.stations: list[Station] = []
        self.standing = Standing(choice, world.journal)
        self._demand = Demand(job, pool, self.stations)
        self.has_image = False
        self.done = False

    @property
    def failures(self) -> int:
        return self._running.results.failures if self._running else 0

    # Containers

    @property
    def _queue(self) -> WorkQueue | None:
        return None if self._running is None else self._running.queue

    def need(self) -> Fit | None:
        return self._demand.need(self._queue) if self.has_image and not self.standing.abandoned else None

    def wish(self) -> Fit | None:
        return None if self.standing.abandoned else self._demand.wish(self._queue)

    @property
    def is_sociable(self) -> bool:
        """Whether it may share a GPU with other such cells.

        A setup may start servers, a time limit runs on, and a sanitizer may wait for that of the cell beside it.
        """
        group = self._group
        return group.workers == "auto" and not (
            group.commands or group.setup or group.time_limit or group.sanitizer or self._was_crowded_out
        )

    def add_station(self, number: int, gpus: tuple[Gpu, ...], peers: list[Station]) -> Station:
        if self._started is None:
            self._started = self._world.clock()
            self._record("started", {})
        station = Station(number, gpus, self._world.clock(), peers)
        peers.append(station)
        for peer in peers:
            peer.had_peers = len(peers) > 1
        self.stations.append(station)
        self._world.machine.start(number, self.job.choice.key, gpus)
        self._send(station, sessions.hello(self.job, station.uuids))
        return station

    def _stop(self, station: Station) -> None:
        if station.phase is not Phase.STOPPING:
            station.phase = Phase.STOPPING
            self._world.machine.stop(station.number)

    # What the agents say

    def hear(self, station: Station, message: Message) -> None:
        op = message["op"]
        if station.phase is Phase.STOPPING:
            return
        if op == "covered":
            self._record("covered", message["piece"])
        elif "worker" in message:
            self._hear_worker(station, message)
        elif station.had_peers and self._found_no_room(station, message):
            self._was_crowded_out = True
            self.standing.notice("it ran out of memory while starting beside another group, and waits for the GPU")
            self._evacuate(station, "it ran out of memory")
        elif op == "proven":
            self._record("proven", {"gpus": station.uuids})
        elif op == "gpu_use":
            self._record("gpu_use", {"touched": message["touched"], "builds": message["builds"]})
        elif op == "notice":
            self.standing.notice(message["text"])
        elif op in ("ready", "closed"):
            if op == "ready" and self._group.setup and self._running is None:
                self._record("set-up", {})
            station.phase = Phase.EMPTY
            if "trouble" in message and self._running is not None:
                self.standing.trouble(message)
        elif op == "unusable" and message["stage"] == "proof":
            self._demand.unproven.update(station.uuids)
            self.standing.problem("incomplete", message["reason"], message["detail"])
            self._evacuate(station, message["reason"])
        elif op == "unusable":
            status = "failed" if message["stage"] == "setup" else "incomplete"
            self.standing.abandon(status, message["reason"], message["detail"])
        elif op in ("collected", "opened"):
            self._collected(station, message)
        elif op == "broken":
            self._broken(station, message)
        elif op == "lost":
            self.lose_station(station, Ended(station.number, message["reason"]))

    def _found_no_room(self, station: Station, message: Message) -> bool:
        """Whether the proof of hardware or an import ran out of memory."""
        if message["op"] in ("unusable", "broken"):
            is_context = "CUDA_ERROR_OUT_OF_MEMORY" in message["reason"]
            failures = [{"output": message["detail"]}]
        else:
            is_context, failures = False, message.get("files", [])
        causes = (explain(self._world.causes, failure, station.gpus)[0] for failure in failures)
        return is_context or any(cause in ("cuda-oom", "host-oom") for cause in causes)

    def _collected(self, station: Station, message: Message) -> None:
        station.phase, station.records = Phase.OPEN, message.get("records", False)
        station.cleans_up = message.get("cleans_up", False)
        station.workers_clean_up = station.cleans_up and message["unsafe"] is not None
        station.may_keep_spares = bool(message.get("unsafe")) and not (station.cleans_up or message["has_context"])
        station.spares = message.get("spares", 0) + bool(message.get("unsafe"))  # the collector is then the first
        if message.get("unsafe") and not self._group.has_sole_worker:
            self.standing.notice(f"each worker collects for itself, which is slower, because {message['unsafe']}")
        for notice in message.get("notices", ()):
            self.standing.notice(notice)
        if piece := message.pop("covered", None):
            self._record("covered", piece)
        if self._running is not None and not self._group.commands:
            self._running.take_cases(station, message)
        if station is self._collector:
            self._collecting.collected(message)
            if self._collecting.next_entry is not None:
                self._close(station)

    def _broken(self, station: Station, message: Message) -> None:
        sessions.check_arguments(self.job, message["detail"])
        if station is self._collector:
            self.standing.problem("failed", message["reason"], message["detail"])
            self._collecting.give_up_entry()
            self._close(station)
        elif self._running is None or not self._running.has_tests_in(station.entry):
            self._close(station)  # it guessed the entry that the collector finds broken too
        else:
            self.lose_station(station, Ended(station.number, message["reason"], message["detail"]))

    def _hear_worker(self, station: Station, message: Message) -> None:
        worker = station.workers.get(message["worker"])
        if worker is None or self._running is None:
            return
        if message["op"] == "result":
            self.standing.made_progress()
            # On a GPU that has vanished, tests fail or skip in any number of ways.
            if message["outcome"] != "passed" and self._check_gpus(station, message):
                return
        cause = self._running.hear(station, worker, message)
        if cause == "gpu-lost" and station.gpus:
            for uuid in station.uuids:
                self._pool.suspect(uuid)
            self._evacuate(station, "it was in a container that lost its GPU")
        elif message["op"] == "exited":
            if message.get("leaked") and not self._group.commands:
                self._record("leaked", {"commands": message["leaked"]})
            if "trouble" in message:
                if not (message.get("host_oom") and worker.shared):  # the others' tests may have taken the memory
                    self.standing.trouble(message)
                if not worker.results:
                    self.standing.setback(message["trouble"])

    # Losses

    def _check_gpus(self, station: Station, result: Message) -> bool:
        for uuid in station.uuids:
            if reason := self._world.machine.look_at(uuid).lost:
                self.lose_gpu(station, uuid, reason, {key: result.get(key) for key in ("traceback", "output")})
                return True
        return False

    def lose_gpu(self, station: Station, uuid: str, reason: str, evidence: Message) -> None:
        self._pool.lose(uuid, reason)
        if self._running is not None:
            lost = {"outcome": "failed", "cause": "gpu-lost", "message": f"{uuid} was lost: {reason}"}
            known = {key: value for key, value in evidence.items() if value and len(station.workers) == 1}
            self._running.vacate(station, lambda _: {**lost, **known})
        self._evacuate(station, f"{uuid} was lost")

    def lose_station(self, station: Station, ending: Ended) -> None:
        if station.phase is Phase.STOPPING:
            return
        self._has_lost_one = True
        crashed = {"outcome": "crashed", "message": ending.reason, "host_oom": ending.out_of_memory}
        if self._running is not None:
            self._running.vacate(station, lambda again: crashed if again or ending.out_of_memory else None)
        self._evacuate(station, ending.reason)
        self.standing.setback(ending.reason, ending.detail)

    def _evacuate(self, station: Station, reason: str) -> None:
        self._stop(station)
        if station is self._collector:
            self._collector = None
        if self._running is not None:
            self._running.vacate(station, lambda _: None)
            if self._group.commands and self._running.queue:
                self.standing.abandon("incomplete", f"the commands cannot go on in another container: {reason}")

    def ended(self, station: Station, ending: Ended) -> None:
        self.lose_station(station, ending)
        self.stations.remove(station)
        station.peers.remove(station)
        self._pool.give_back(station.gpus)

    def cut_short(self, reason: str) -> None:
        """Abandon it, unless all that is left is to shut down."""
        held = any(worker.has_tests for station in self.stations for worker in station.workers.values())
        if self._running is None or self._running.queue or held:
            self.standing.abandon("incomplete", reason)

    # The next step

    def advance(self) -> None:
        now = self._world.clock()
        limit = self._group.time_limit
        if (
            limit is not None
            and self._started is not None
            and now - self._started > limit
            and not self.standing.abandoned
        ):
            self._run_out_of_time(limit)
        if self._running is None and self._collecting.next_entry is None and not self.standing.abandoned:
            self._plan()
        self._drop_what_cannot_run()
        if self._running is not None:
            self._running.queue.wake(now)
        for station in self.stations:
            self._advance_station(station)
        is_over = self.standing.abandoned or (self._running is not None and not self._running.queue)
        if is_over and not self.stations:
            self.done = True
            self._record("finished", {"seconds": 0 if self._started is None else round(now - self._started, 3)})

    def _run_out_of_time(self, limit: float) -> None:
        self.cut_short(f"the group's time_limit of {limit:g} s ran out")
        self._expiring = self.standing.abandoned
        reason = f"still running at the group's time_limit of {limit:g} s, and was killed"
        for station in self.stations if self._expiring else ():
            for number in station.workers:
                self._send(station, {"op": "expire", "worker": number, "reason": reason})

    def _plan(self) -> None:
        plan = self._collecting.plan()
        places = plan.places_in(self.job.shard[0])
        if self.job.finished is not None:
            finished = self.job.finished(plan)
            places = [place for place in places if place not in finished]
        self._world.journal.planned(
            self.job.choice.key, plan, len(places) * self.job.repeat, self._collecting.particulars()
        )
        if installed := self._collecting.installed:
            self._record("packages", installed)
        if mismatch := self._collecting.mismatch(plan):
            self.standing.notice(mismatch)
        self._collector = None
        self._running = Running(self.job, self._world, plan, self.stations, self._packing, self._budget)
        if not self.job.plan_only:
            self._running.begin(places)

    def _drop_what_cannot_run(self) -> None:
        if self._running is not None and self.standing.abandoned:
            self._running.results.may_retry = False
            self._running.queue.clear()
        if reason := self._demand.drop_hopeless(self._queue):
            (self.standing.problem if self._running else self.standing.abandon)("incomplete", reason)

    def _advance_station(self, station: Station) -> None:
        if self.standing.abandoned and not (self._expiring and station.workers):
            self._stop(station)
        elif self._running is None:
            self._collect_in(station)
        elif station.phase is Phase.OPEN:
            if not self._running.feed(station):
                self._close(station)
        elif station.phase is not Phase.CLOSING:
            queue = self._running.queue
            lane = next((lane for lane in (*queue.lanes(), *queue.paused_lanes()) if station.serves(lane.fit)), None)
            if lane is None and (station.phase is Phase.EMPTY or not self._is_at_work()):
                self._stop(station)
            elif lane is not None and station.phase is Phase.EMPTY:
                self._open(station, lane.entry)

    def _is_at_work(self) -> bool:
        """A container that is still starting may yet get a batch that another hands back."""
        return any(worker.leased for station in self.stations for worker in station.workers.values())

    def _collect_in(self, station: Station) -> None:
        entry = self._collecting.next_entry
        if self._collector is None and station.phase is Phase.OPEN:
            self._close(station)
        if station.phase is not Phase.EMPTY or entry is None:
            return
        self._collector = self._collector or station
        if station is self._collector:
            self._open(station, entry)
        elif not station.has_guessed:  # importing takes long, so it starts beside the collector
            station.has_guessed = True
            self._open(station, self._collecting.first_entry)

    def _open(self, station: Station, entry: int) -> None:
        station.records = False
        station.phase, station.entry, station.has_catalog, station.wound_down = Phase.OPENING, entry, False, False
        brief = sessions.open_session(self.job, station, self._packing, self._collecting.unsafe_files(entry))
        self._send(station, {**brief, "lockstep": self._has_lost_one})

    def _close(self, station: Station) -> None:
        transcript = None
        if station.records and self._running is not None:
            if any(other.phase is Phase.CLOSING for other in self.stations):
                return  # both would write the same files
            transcript = self._running.results.transcript.of(station.entry)
        station.phase = Phase.CLOSING
        self._send(station, {"op": "close", "transcript": transcript})

    def _send(self, station: Station, message: Message) -> None:
        self._world.machine.send(station.number, message)

    def _record(self, kind: str, fields: Message) -> None:
        self._world.journal.record(self.job.choice.key, kind, fields)


_MOST_SETBACKS = 3  # in a row, with no result between them


class Standing:
    def __init__(self, choice: Choice, journal: Journal) -> None:
        self._choice, self._journal = choice, journal
        self._said: set[str] = set()
        self._setbacks = 0
        self.abandoned = False

    def notice(self, text: str) -> None:
        if self._is_new(text):
            self._journal.say(f"[{self._choice.label}] {text}")

    def problem(self, status: str, reason: str, detail: str = "") -> None:
        if self._is_new(reason):
            self._journal.record(self._choice.key, "problem", {"status": status, "reason": reason, "detail": detail})

    def trouble(self, death: Message) -> None:
        """A process died outside any test."""
        detail = "\n".join(filter(None, (death["output"], death["traceback"])))
        self.problem(death.get("status", "failed"), death["trouble"], detail)

    def abandon(self, status: str, reason: str, detail: str = "") -> None:
        """No further test starts."""
        if not self.abandoned:
            self.abandoned = True
            self.problem(status, reason, detail)

    def setback(self, reason: str, detail: str = "") -> None:
        self._setbacks += 1
        if self._setbacks >= _MOST_SETBACKS:
            self.abandon("incomplete", reason, detail)
        elif not self.abandoned:
            self.notice(f"{reason}; starting again")

    def made_progress(self) -> None:
        self._setbacks = 0

    def _is_new(self, text: str) -> bool:
        new = text not in self._said
        self._said.add(text)
        return new
