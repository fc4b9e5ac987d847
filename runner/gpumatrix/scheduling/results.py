"""Takes a cell's results as they come: records each, and queues what must run again."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from gpumatrix.agent.protocol import Message
from gpumatrix.events.types import RED, Outcome
from gpumatrix.planning.tests import Test
from gpumatrix.scheduling.container import Again, Station, Worker
from gpumatrix.scheduling.ports import Job, World
from gpumatrix.scheduling.queue import Lane, Unit, WorkQueue
from gpumatrix.scheduling.retries import Budget, Retries, explain

_KEPT = {"duration", "message", "traceback", "output", "remark", "files", "properties", "peak_ram_mib", "setup"}
_KEPT |= {"used_gpu", "hidden_skip", "ran_nothing", "unchecked", "leaked", "might", "warnings"}  # for the verdict
_MOST_CHECKS, _LONGEST_CHECK_SECONDS = 3, 120.0
# An earlier test may have left the port or the process group, which a new worker would not have.
_LEFT_BY_TESTS = ("port-in-use", "nccl")
_OF_MEMORY = re.compile(r"memory|\b(?:vram|oom)\b", re.IGNORECASE)
_PASSES_ALONE = "It passes when it runs alone, so it may clash with a test that ran beside or before it."


class Results:
    def __init__(
        self,
        job: Job,
        world: World,
        tests: Sequence[Test],
        queue: WorkQueue,
        budget: Budget,
        newest_worker: Callable[[], int],
    ) -> None:
        self._job, self._world, self._tests, self._queue, self._newest_worker = job, world, tests, queue, newest_worker
        self._retries = Retries(job.choice.group, world.causes, budget)
        self.may_retry = True
        self.failures = 0
        self.transcript = Transcript(job, tests)
        self._checked: dict[int, bool] = {}  # the failures that run again alone, and whether that is still to come

    def settle(self, place: int, result: Message) -> None:
        """For a test that needs no worker."""
        fields = _kept(result)
        if result["outcome"] == "failed":
            self._count_failure(place)
            if "id" in result:
                _, fields["message"] = explain(self._world.causes, result, ())
                fields["cause"] = "collection"
        self._record(0, place, result["outcome"], True, fields)
        self.transcript.add(place, result)

    def is_check(self, place: int) -> bool:
        """Whether it has its result, and runs again only to show if it passes alone."""
        return self._checked.get(place, False)

    def take(self, station: Station, worker: Worker, place: int, lane: Lane, result: Message) -> str | None:
        """Returns the cause of a red result."""
        if self.is_check(place):
            self._checked[place] = False
            if result["outcome"] == "passed":
                self._world.journal.record(self._job.choice.key, "remark", {"test": place, "text": _PASSES_ALONE})
            return None
        if result["outcome"] == "missing" and self._job.side_by_side and not lane.fit.alone and self.may_retry:
            # Its worker may have had no room to import its file.
            self._queue.add(lane.alone, Unit((place,), newer_than=self._newest_worker()))
            return None
        for earlier in result.get("earlier", ()):  # a rerun plugin's tries
            fields = self._describe(station, worker, earlier)
            self._record(worker.number, place, earlier["outcome"], False, fields)
        fields = self._describe(station, worker, result)
        cause, is_final = fields.get("cause"), True
        is_red = Outcome(result["outcome"]) in RED
        had_company = worker.shared and not lane.fit.alone
        if "will_retry" in result and worker.again is not None:
            is_final = False
            if worker.again.needs_room:
                fields["crowded"] = True
        elif self.may_retry and self._blames_sharing(station, worker, result, cause, had_company=had_company):
            is_final = False
            # With no GPU shared, a hang that goes away is more likely the test's own, and shows as flaky.
            if station.gpus or result["outcome"] != "timeout":
                fields["crowded"] = True
            self._queue.add(lane.alone, Unit((place,), self._newest_worker(), fresh=lane.fit.alone))
        elif not is_red:
            self._retries.passed(place, result.get("duration", 0.0))
        elif self.may_retry and self._job.repeat == 1 and cause != "sanitizer":  # a clean try disproves no finding
            has_no_process = result.get("retire") or cause == "gpu-lost" or not self._job.retries_in_place
            is_final = not (has_no_process and self._retry_elsewhere(worker, place, lane, result, cause))
            if is_final and had_company:
                self._check_alone(place, lane, fields)
        if is_final and is_red:
            self._count_failure(place)
        self._record(worker.number, place, result["outcome"], is_final, fields)
        if station.records:
            self.transcript.add(place, result, worker.number)
        return cause

    def doubt(self, station: Station, worker: Worker, place: int, lane: Lane, result: Message) -> Again | None:
        """Whether a test that is about to fail or skip gets another try where it is."""
        if not self.may_retry or self.is_check(place):
            return None
        cause = explain(self._world.causes, result, station.gpus)[0] if result["outcome"] == "failed" else None
        if result["leftovers"] and (cause == "cuda-oom" or _skips_for_memory(result)):
            return Again(needs_room=True)
        had_company = worker.shared and not lane.fit.alone
        if (
            result["outcome"] != "failed"
            or not self._job.retries_in_place
            or cause == "gpu-lost"  # it moves to another container
            or self._blames_sharing(station, worker, result, cause, had_company=had_company)
            or not self._grant(place, result, cause, pausing=False)
        ):
            return None
        # A port or a rendezvous may be the neighbour's for as long as there is one.
        alone = had_company and self._retries.is_last(place)
        return Again(self._world.clock() + self._retries.pause_for(place), alone)

    def _blames_sharing(
        self, station: Station, worker: Worker, result: Message, cause: str | None, *, had_company: bool
    ) -> bool:
        if cause == "cuda-oom" and worker.results > 1 and self._job.choice.group.workers == "auto":
            return True  # what earlier tests left in the worker takes room too
        if not had_company:
            return False
        if result["outcome"] == "skipped":
            return bool(station.gpus) and _skips_for_memory(result)
        if result["outcome"] == "timeout":
            return bool(station.gpus) or self._job.repeat == 1
        return cause in ("cuda-oom", "host-oom")

    def _count_failure(self, place: int) -> None:
        self.failures += self._job.stops_early and not self._job.is_waived(self._tests[place].id)

    def _check_alone(self, place: int, lane: Lane, fields: dict[str, Any]) -> None:
        is_ordinary = "cause" not in fields and fields.get("duration", 0.0) <= _LONGEST_CHECK_SECONDS
        if is_ordinary and not self._job.stops_early and len(self._checked) < _MOST_CHECKS:
            self._checked[place] = True
            self._queue.add(lane.alone, Unit((place,), newer_than=self._newest_worker()))

    def _retry_elsewhere(self, worker: Worker, place: int, lane: Lane, result: Message, cause: str | None) -> bool:
        may_be_inherited = cause in _LEFT_BY_TESTS and result.get("retire") and worker.results > 1
        if may_be_inherited and not self._job.choice.group.retry_any:
            return False
        if not self._grant(place, result, cause, pausing=self._queue.is_pausing):
            return False
        in_order = bool(self._job.choice.group.commands)
        unit = Unit((place,), newer_than=0 if in_order else self._newest_worker())
        self._queue.add_later(self._world.clock() + self._retries.pause_for(place), lane, unit, first=in_order)
        return True

    def _grant(self, place: int, result: Message, cause: str | None, *, pausing: bool) -> bool:
        was_exhausted = self._retries.exhausted
        granted = self._retries.grant(place, result.get("duration", 0.0), cause, pausing=pausing)
        if self._retries.exhausted and not was_exhausted:
            self._world.journal.say(
                f"[{self._job.choice.label}] retries have taken as long as the tests; some are left out"
            )
        return granted

    def _describe(self, station: Station, worker: Worker, result: Message) -> dict[str, Any]:
        fields = _kept(result)
        if station.gpus:
            fields["gpus"] = station.uuids
        if worker.shared:
            fields["shared"] = True
        if worker.seen_on_gpu:
            fields["used_gpu"] = True
        if worker.peak_mib:
            fields["peak_memory_mib"] = worker.peak_mib
        if Outcome(result["outcome"]) in RED:
            cause, fields["message"] = explain(self._world.causes, result, station.gpus)
            if cause := result.get("cause", cause):
                fields["cause"] = cause
        return fields

    def _record(self, worker: int, place: int, outcome: str, final: bool, fields: dict[str, Any]) -> None:
        fields["test"] = place
        self._world.journal.test_finished(
            self._job.choice.key, worker, self._tests[place], Outcome(outcome), final, fields
        )


def _kept(result: Message) -> dict[str, Any]:
    return {key: value for key, value in result.items() if key in _KEPT and value}


def _skips_for_memory(result: Message) -> bool:
    """Some suites look at the free memory first."""
    is_skip = result["outcome"] == "skipped" and not result.get("by_marker")
    return is_skip and bool(_OF_MEMORY.search(result.get("message", "")))


class Transcript:
    def __init__(self, job: Job, tests: Sequence[Test]) -> None:
        self._tests = tests
        self._last_tries: dict[int, Message] = {}
        self._workers: dict[int, set[int]] = defaultdict(set)  # by entry
        # The entries of which no one pytest process has seen the whole truth.
        is_shared = job.side_by_side or not job.choice.group.has_sole_worker
        self._split = {test.entry for test in tests} if is_shared else set()

    def add(self, place: int, result: Message, worker: int | None = None) -> None:
        test = self._tests[place]
        if worker is not None:
            self._workers[test.entry].add(worker)
            if len(self._workers[test.entry]) > 1 or result.get("retire") or place in self._last_tries:
                self._split.add(test.entry)
        self._last_tries[place] = {
            "id": test.id,
            "is_red": Outcome(result["outcome"]) in RED or result["outcome"] == "missing",
            "message": result.get("message", ""),
            "recorded": result.get("recorded"),
        }

    def of(self, entry: int) -> list[Message]:
        """Empty where there is nothing to add to what its one process knows."""
        places = sorted(self._last_tries) if entry in self._split else []
        return [self._last_tries[place] for place in places if self._tests[place].entry == entry]
