"""A planned cell at work: follows its workers' messages, and deals with what a lost container held."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from gpumatrix.agent.protocol import Message
from gpumatrix.planning.shards import Plan, revise
from gpumatrix.planning.tests import from_collection
from gpumatrix.scheduling import sessions
from gpumatrix.scheduling.container import Mood, Station, Worker
from gpumatrix.scheduling.dispatch import Dispatch
from gpumatrix.scheduling.estimates import Forecast, Memory
from gpumatrix.scheduling.order import Choosing, fill
from gpumatrix.scheduling.packing import Packing, workers_beside
from gpumatrix.scheduling.ports import Job, World
from gpumatrix.scheduling.queue import Unit
from gpumatrix.scheduling.results import Results
from gpumatrix.scheduling.retries import Budget

_CONTEXT_MIB = 600
_SAME_CLOCK_SECONDS = 5.0  # a container in a virtual machine has a clock of its own


class Running:
    def __init__(
        self,
        job: Job,
        world: World,
        plan: Plan,
        stations: Sequence[Station],
        packing: Packing,
        budget: Budget,
    ) -> None:
        tests = list(plan.tests)  # which a container with more GPUs may add to
        self._job, self._world, self._tests, self._packing = job, world, tests, packing
        self._shards = list(plan.shards)
        self._revised: set[tuple[int, int]] = set()  # entries, with a number of GPUs
        self._catalogs: dict[int, dict[int, int]] = defaultdict(dict)  # each entry's places, to the agent's numbers
        self._add_to_catalogs(range(len(tests)))
        self._lost_with_a_container: set[int] = set()
        group = job.choice.group
        forecast = self._forecast = Forecast(job, tests)
        choosing = Choosing(job, tests, forecast, packing, stations, world.clock)
        self.queue = choosing.queue
        self._dispatch = Dispatch(world, group, forecast, choosing, packing, self._catalogs, stations)
        self.results = Results(job, world, tests, self.queue, budget, lambda: self._dispatch.staffing.newest)

    def begin(self, places: Sequence[int]) -> None:
        fill(self.queue, self.results, self._job, self._tests, places, self._forecast)

    def take_cases(self, station: Station, collected: Message) -> None:
        """From the first container that collects an entry with more GPUs than the plan was made on."""
        entry, count, shard = station.entry, len(station.gpus), self._job.shard[0]
        if count <= self._job.choice.group.gpus or (entry, count) in self._revised:
            return
        self._revised.add((entry, count))
        tests = self._job.keep(from_collection(entry, {**collected, "files": []}))
        new, gone = revise(Plan(self._tests, (), self._shards), shard, entry, count, tests)
        if not new and not gone:
            return
        lanes = [lane for lane in self.queue.lanes() if (lane.entry, lane.fit.count) == (entry, count)]
        waiting = {place for lane in lanes for place in self.queue.empty(lane)}
        added = range(len(self._tests), len(self._tests) + len(new))
        self._tests += new
        self._shards += [shard] * len(new)
        self._add_to_catalogs(added)
        self._forecast.add(len(new))
        growth = (len(new) - len(waiting.intersection(gone))) * self._job.repeat
        self._world.journal.revised(self._job.choice.key, new, shard, gone, growth)
        order = {test.key: at for at, test in enumerate(tests)}
        self.begin(sorted([*waiting.difference(gone), *added], key=lambda at: order.get(self._tests[at].key, 0)))

    def _add_to_catalogs(self, places: Iterable[int]) -> None:
        for place in places:
            catalog = self._catalogs[self._tests[place].entry]
            catalog[place] = len(catalog)

    def has_tests_in(self, entry: int) -> bool:
        return bool(self._catalogs[entry])

    def feed(self, station: Station) -> bool:
        if not station.has_catalog:
            station.has_catalog = True
            own = [self._tests[place] for place in self._catalogs[station.entry]]
            self._world.machine.send(station.number, sessions.catalog(self._job, own, len(station.gpus)))
        return self._dispatch.feed(station)

    def hear(self, station: Station, worker: Worker, message: Message) -> str | None:
        """Returns the cause of a red result."""
        op = message["op"]
        if op == "start":
            self._started(station, worker)
        elif op == "result":
            return self.finished(station, worker, message)
        elif op == "want_tests" and worker.mood is not Mood.FINISHING:
            worker.mood = Mood.IDLE if message["idle"] else Mood.ASKING
            if not message.get("pooled") and (worker.running or worker.results):
                self._look(station)
            if not worker.results and not worker.running:
                worker.born_with_mib = worker.memory_mib
        elif op == "ask_retry" and worker.running:
            worker.again = self.results.doubt(station, worker, *worker.running, message)
            answer = {"op": "retry_answer", "worker": worker.number, "granted": worker.again is not None}
            self._world.machine.send(station.number, answer)
        elif op == "fixtures_ready" and worker.running:
            self._forecast.learn_setup(worker.running[0], message["seconds"])
        elif op == "working":
            worker.pid = message["pid"]
        elif op == "returned":
            self._dispatch.take_back(worker, len(message["tests"]))
        elif op == "exited":
            self._dispatch.take_back(worker, len(worker.leased))
            del station.workers[worker.number]
        return None

    def _look(self, station: Station) -> None:
        """The last sample may be older than a short test. NVML can block, so a pool's own account is preferred."""
        for uuid in station.uuids:
            usage = self._world.machine.look_at(uuid)
            for peer in () if usage.lost else station.peers:
                peer.observed_at = self._world.clock()
                peer.observe(uuid, usage, self._world.machine.host_pid(peer.number), peer.observed_at)

    def _started(self, station: Station, worker: Worker) -> None:
        worker.running = worker.leased.popleft()
        worker.since = self._world.clock()
        worker.shared = any(other is not worker for other in workers_beside(station))
        worker.asked_back = False
        if not self.results.is_check(worker.running[0]):
            self._world.journal.test_started(self._job.choice.key, worker.number, self._tests[worker.running[0]])

    def finished(self, station: Station, worker: Worker, result: Message) -> str | None:
        place, lane = worker.running or worker.leased.popleft()
        worker.running = None
        worker.results += 1
        if result.get("retire"):
            worker.mood = Mood.FINISHING
        if station.gpus:
            now, ended = self._world.clock(), result.get("ended", 0.0)
            worker.close_peak(ended if 0 <= now - ended < _SAME_CLOCK_SECONDS else now)
        if "pool_mib" in result:  # no sample misses what an allocator has cached
            worker.peak_mib = max(worker.peak_mib, result["pool_mib"] + _CONTEXT_MIB)
        cause = self.results.take(station, worker, place, lane, result)
        if "will_retry" in result:
            worker.leased.appendleft((place, lane))
        else:
            worker.again = None
        memory = None
        if self._packing.is_auto and result["outcome"] != "skipped":
            ran_out = cause in ("cuda-oom", "host-oom")
            half = max((gpu.memory_mib for gpu in station.gpus), default=0) // 2 * ran_out
            memory = Memory(max(worker.peak_mib, half), result.get("peak_ram_mib", 0))
        seconds = max(0.0, result.get("duration", 0.0) - result.get("setup", 0.0))
        self._forecast.learn(place, seconds, memory, nth_in_worker=worker.results)
        if "left_mib" in result:  # it has released the rest, which samples that are on their way still show
            worker.memory_mib = min(worker.memory_mib, result["left_mib"] + _CONTEXT_MIB)
            station.observed_at = self._world.clock()
        return cause

    def vacate(self, station: Station, blame: Callable[[bool], Message | None]) -> None:
        """Empty a container that is gone. `blame`, told if a test was in such a one before, may give it a result."""
        for worker in station.workers.values():
            self._dispatch.take_back(worker, len(worker.leased))
            if worker.running is None:
                continue
            place, lane = worker.running
            result = blame(place in self._lost_with_a_container)
            self._lost_with_a_container.add(place)
            if result is not None:
                self.finished(
                    station, worker, {**result, "duration": self._world.clock() - worker.since, "retire": True}
                )
            else:
                # Alone, so that if it happens again it is known whose doing it was.
                self.queue.add(lane.alone, Unit((place,)), first=True)
        station.workers.clear()
