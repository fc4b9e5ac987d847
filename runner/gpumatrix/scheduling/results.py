"""Takes a cell's results as they come: records each, and queues what must run again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpumatrix.agent.wire import Message
from gpumatrix.events.outcome import RED, Outcome
from gpumatrix.planning.tests import Test
from gpumatrix.scheduling.ports import Job, World
from gpumatrix.scheduling.queue import Lane, Unit, WorkQueue
from gpumatrix.scheduling.retries import Budget, Next, Retries, explain
from gpumatrix.scheduling.station import Station, Worker

_KEPT = ("duration", "message", "traceback", "output", "used_gpu", "hidden_skip", "ran_nothing", "leaked", "might")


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
        self.may_retry = job.repeat == 1
        self.failures = 0

    def settle(self, place: int, result: Message) -> None:
        """For a test that needs no worker."""
        fields = _kept(result)
        if result["outcome"] == "failed":
            self.failures += 1
            if "id" in result:
                _, fields["message"] = explain(self._world.causes, result, ())
                fields["cause"] = "collection"
        self._record(0, place, result["outcome"], True, fields)

    def take(
        self, station: Station, worker: Worker, place: int, lane: Lane, result: Message
    ) -> tuple[str | None, Next]:
        """Returns the cause, and what comes next for the test."""
        for earlier in result.get("earlier", ()):  # a rerun plugin's tries
            fields = self._describe(station, worker, earlier)
            self._record(worker.number, place, earlier["outcome"], False, fields)
        fields = self._describe(station, worker, result)
        cause, step = fields.get("cause"), Next.NOTHING
        if Outcome(result["outcome"]) not in RED:
            self._retries.passed(place, result.get("duration", 0.0))
        elif self.may_retry:
            step = self._requeue(place, lane, result, cause, worker.shared and not lane.fit.alone)
        # With no GPU shared, a hang that goes away is more likely the test's own, and shows as flaky.
        if step is Next.ALONE and (station.gpus or result["outcome"] != "timeout"):
            fields["crowded"] = True
        self.failures += step is Next.NOTHING and Outcome(result["outcome"]) in RED
        self._record(worker.number, place, result["outcome"], step is Next.NOTHING, fields)
        return cause, step

    def _requeue(self, place: int, lane: Lane, result: Message, cause: str | None, shared: bool) -> Next:
        was_exhausted = self._retries.exhausted
        step = self._retries.after_failure(place, result, cause, shared=shared, pausing=self._queue.is_pausing)
        in_order = bool(self._job.choice.group.commands)
        unit = Unit((place,), newer_than=0 if in_order else self._newest_worker())
        if step is Next.ALONE:
            self._queue.add(Lane(lane.entry, replace(lane.fit, alone=True)), unit)
        elif step is Next.RETRY:
            self._queue.add_later(self._world.clock() + self._retries.pause_for(place), lane, unit, first=in_order)
        elif self._retries.exhausted and not was_exhausted:
            self._world.journal.say(
                f"[{self._job.choice.label}] retries have taken as long as the tests; some are left out"
            )
        return step

    def _describe(self, station: Station, worker: Worker, result: Message) -> dict[str, Any]:
        fields = _kept(result)
        if station.gpus:
            fields["gpus"] = station.uuids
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
    return {key: result[key] for key in _KEPT if result.get(key)}
