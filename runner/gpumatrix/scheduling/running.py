"""Runs a cell's planned tests: follows the workers' messages, and takes back what a lost container held."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gpumatrix.agent.protocol import AboutWorker, CollectedMessage, TryResult
from gpumatrix.planning.collected import from_collection
from gpumatrix.planning.shards import Plan, multi_gpu_cases
from gpumatrix.scheduling.container import ContainerState, WorkerState, WorkerStatus
from gpumatrix.scheduling.estimates import Estimates, MemoryUse
from gpumatrix.scheduling.order import TestOrder
from gpumatrix.scheduling.packing import Packing
from gpumatrix.scheduling.ports import World
from gpumatrix.scheduling.queue import Unit
from gpumatrix.scheduling.results import Results
from gpumatrix.scheduling.retries import OUT_OF_MEMORY, RerunReason, Reruns, RetryBudget
from gpumatrix.scheduling.sessions import Sessions
from gpumatrix.scheduling.workers import Dispatcher, WorkerCount


class RunningTests:
    def __init__(
        self,
        sessions: Sessions,
        world: World,
        plan: Plan,
        containers: Sequence[ContainerState],
        packing: Packing,
        budget: RetryBudget,
    ) -> None:
        self._sessions, self._job, self._world, self._packing = sessions, sessions.job, world, packing
        # A container with more GPUs may add to these three.
        self._tests, self._shards = list(plan.tests), list(plan.shards)
        self._catalogs: dict[int, dict[int, int]] = defaultdict(dict)  # each entry's places, to the agent's numbers
        self._add_to_catalogs(range(len(self._tests)))
        self._collected_on: set[tuple[int, int]] = set()  # entries, with a number of GPUs
        self._lost_with_a_container: set[int] = set()
        self._estimates = Estimates(self._job, self._tests, side_by_side=sessions.side_by_side)
        self._order = TestOrder(sessions, self._tests, self._estimates, packing, containers, world.clock)
        self.queue = self._order.queue
        count = WorkerCount(self._job.choice.group, self._estimates, packing, self._order, world.clock)
        self._dispatcher = Dispatcher(sessions, packing, self._order, count, self._catalogs, containers, world.clock)
        self._reruns = Reruns(sessions, world, self._order, budget, lambda: count.newest)
        self.results = Results(sessions, world, self._tests, self._reruns)

    def enqueue(self, places: Sequence[int]) -> None:
        self._order.enqueue(self.results.settle(places))

    def abandon(self) -> None:
        self._reruns.stop()
        self.queue.clear()

    def add_multi_gpu_cases(self, container: ContainerState, collected: CollectedMessage) -> None:
        """From the first container that collects an entry with more GPUs than the plan was made on."""
        entry, count, shard = container.entry, len(container.gpus), self._job.shard[0]
        if count <= self._job.choice.group.gpus or (entry, count) in self._collected_on:
            return
        self._collected_on.add((entry, count))
        tests = self._job.keep(from_collection(entry, {**collected, "files": []}))
        new, gone = multi_gpu_cases(Plan(self._tests, (), self._shards), shard, entry, count, tests)
        if not new and not gone:
            return
        added = range(len(self._tests), len(self._tests) + len(new))
        self._tests += new
        self._shards += [shard] * len(new)
        self._add_to_catalogs(added)
        self._estimates.add_new_tests()
        # Those that wait for such a container are queued anew, so that all are in this collection's order.
        lanes = [lane for lane in self.queue.lanes() if (lane.entry, lane.fit.count) == (entry, count)]
        waiting = {place for lane in lanes for place in self.queue.take_all(lane)}
        growth = (len(new) - len(waiting.intersection(gone))) * self._job.repeat
        self._world.journal.add_cases(self._job.choice.key, new, shard, gone, growth)
        order = {test.key: at for at, test in enumerate(tests)}
        self.enqueue(sorted([*waiting.difference(gone), *added], key=lambda at: order.get(self._tests[at].key, 0)))

    def _add_to_catalogs(self, places: Iterable[int]) -> None:
        for place in places:
            catalog = self._catalogs[self._tests[place].entry]
            catalog[place] = len(catalog)

    def has_tests_in(self, entry: int) -> bool:
        return bool(self._catalogs[entry])

    def feed(self, container: ContainerState) -> bool:
        """False once its session has nothing left to do, and no worker."""
        if not container.has_catalog:
            tests = [self._tests[place] for place in self._catalogs[container.entry]]
            container.send_catalog(self._sessions.catalog(tests, len(container.gpus)))
        return self._dispatcher.feed(container)

    def handle(self, worker: WorkerState, message: AboutWorker) -> None:
        """Any message but a result."""
        match message["op"]:
            case "start":
                place, _ = worker.note_start(self._world.clock())
                if not self._reruns.is_check(place):
                    self._world.journal.test_started(self._job.choice.key, worker.number, self._tests[place])
            case "want_tests" if worker.status is not WorkerStatus.FINISHING:
                worker.note_wants_tests(idle=message["idle"])
                # The last sample may be older than a short test. NVML can block, so an allocator's account comes first.
                if not message["pooled"] and not worker.is_fresh:
                    worker.container.sample_now()
            case "ask_retry" if worker.running:
                worker.answer_retry(self._reruns.retry_in_place(worker, worker.running, message))
            case "fixtures_ready" if worker.running:
                self._estimates.learn_setup(worker.running.place, message["seconds"])
            case "working":
                worker.note_pid(message["pid"])
            case "returned":
                self._take_back(worker, len(message["tests"]))
            case "exited":
                self._take_back(worker, len(worker.leased))
                worker.container.forget(worker)

    def add_result(self, worker: WorkerState, result: TryResult) -> str | None:
        """Returns the cause of a red result."""
        test = worker.note_result(result, self._world.clock())
        cause = self.results.add(worker, test, result)
        memory = None
        if self._packing.is_auto and result["outcome"] != "skipped":
            card_mib = max((gpu.memory_mib for gpu in worker.container.gpus), default=0)
            least_mib = card_mib // 2 if cause in OUT_OF_MEMORY else 0
            memory = MemoryUse(max(worker.memory.peak_mib, least_mib), result.get("peak_ram_mib", 0))
        seconds = max(0.0, result.get("duration", 0.0) - result.get("setup", 0.0))
        self._estimates.learn(test.place, seconds, memory, nth_in_worker=worker.results)
        if worker.results > 1:  # a first test also pays for the worker's imports
            self._order.learn(test.place, seconds)
        return cause

    def vacate(self, container: ContainerState, blame: TryResult | None = None, *, is_certain: bool = False) -> None:
        """Takes all tests out of a container that is gone.

        A running one gets `blame` as its result if that is certain, or it was in such a container before.
        """
        for worker in container.workers.values():
            self._take_back(worker, len(worker.leased))
            if (test := worker.running) is None:
                continue
            if blame is not None and (is_certain or test.place in self._lost_with_a_container):
                self.add_result(worker, {**blame, "duration": self._world.clock() - worker.started_at, "retire": True})
            else:
                self._reruns.enqueue(test, RerunReason.CONTAINER_LOST)
            self._lost_with_a_container.add(test.place)
        container.forget(*container.workers.values())

    def _take_back(self, worker: WorkerState, count: int) -> None:
        """Returns the last `count` of a worker's tests to the head of the queue. What is left of a unit stays whole."""
        tests = worker.give_back(count)
        if len(worker.batch.units) > 1:
            for place, lane in tests:
                self.queue.add(lane, Unit((place,)), first=True)
            return
        for lane in dict.fromkeys(test.lane for test in tests):
            self.queue.add(lane, Unit(tuple(test.place for test in reversed(tests) if test.lane == lane)), first=True)
