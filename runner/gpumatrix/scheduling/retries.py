"""Why a test failed, and whether and how it runs again. RERUN_RULES has one line for each reason."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from gpumatrix.agent.protocol import AskRetryMessage, TryResult
from gpumatrix.causes.capability import needed_capability
from gpumatrix.causes.classify import Causes
from gpumatrix.events.types import RED, Attempt, Outcome
from gpumatrix.hardware.gpus import Gpu
from gpumatrix.matrix.model import Group
from gpumatrix.scheduling.container import HeldTest, PendingRetry, WorkerState
from gpumatrix.scheduling.order import TestOrder
from gpumatrix.scheduling.ports import World
from gpumatrix.scheduling.queue import Unit
from gpumatrix.scheduling.sessions import Sessions

OUT_OF_MEMORY = ("cuda-oom", "host-oom")
_FIRST_PAUSE_SECONDS = 1.0
_GRACE_SECONDS = 30.0
_MOST_CHECKS, _LONGEST_CHECK_SECONDS = 3, 120.0
# An earlier test may have left the port or the process group, which a new worker would not have.
_LEFT_BY_TESTS = ("port-in-use", "nccl")
_ABOUT_MEMORY = re.compile(r"memory|\b(?:vram|oom)\b", re.IGNORECASE)


class RerunReason(Enum):
    RETRY_IN_PLACE = auto()  # the group's `retries` allow it, and its worker can go on
    RETRY_ELSEWHERE = auto()  # they allow it, and its worker cannot
    RETRY_COMMAND = auto()  # they allow it, and the later commands wait
    LEFTOVERS = auto()  # it lacked GPU memory, of which processes that earlier tests left hold some
    CROWDED = auto()  # it ran out of memory or time beside other tests, or out of memory after them
    TIMED = auto()  # it passed beside other tests, and recorded a timing that is judged
    HUNG_ON_CPU = auto()  # beside others; with no GPU shared, a hang that goes away is its own, and shows as flaky
    NOT_IMPORTED = auto()  # its worker did not find it, and may have had no memory to import its file
    CONTAINER_LOST = auto()  # if that happens again while it is alone, it is to blame
    CHECK_ALONE = auto()  # it has failed for good; this only shows whether it passes alone


class RerunRule(NamedTuple):
    worker: Literal["same", "new", "any"]  # a test for any worker goes to the head of the queue
    alone: bool = False  # with the GPU to itself
    pause: bool = False
    excused: bool = False  # the try is not held against it


RERUN_RULES = {
    RerunReason.RETRY_IN_PLACE: RerunRule("same", pause=True),
    RerunReason.RETRY_ELSEWHERE: RerunRule("new", pause=True),
    RerunReason.RETRY_COMMAND: RerunRule("any", pause=True),
    RerunReason.LEFTOVERS: RerunRule("same", excused=True),
    RerunReason.CROWDED: RerunRule("new", alone=True, excused=True),
    RerunReason.TIMED: RerunRule("any", alone=True, excused=True),
    RerunReason.HUNG_ON_CPU: RerunRule("new", alone=True),
    RerunReason.NOT_IMPORTED: RerunRule("new", alone=True),
    RerunReason.CONTAINER_LOST: RerunRule("any", alone=True),
    RerunReason.CHECK_ALONE: RerunRule("new", alone=True),
}


class Reruns:
    """Finds the reason, if any, to run one of a cell's tests again, and follows its rule."""

    def __init__(
        self, sessions: Sessions, world: World, order: TestOrder, budget: RetryBudget, newest_worker: Callable[[], int]
    ) -> None:
        self._sessions, self._job, self._group = sessions, sessions.job, sessions.job.choice.group
        self._world, self._queue, self._newest_worker = world, order.queue, newest_worker
        self._is_tied = order.is_tied
        self._retries = RetryCounts(self._group, world.causes, budget)
        self._is_stopped = False
        self._checks: dict[int, bool] = {}  # the tests that had CHECK_ALONE, and whether that is still to come

    def stop(self) -> None:
        self._is_stopped = True

    def is_check(self, place: int) -> bool:
        return self._checks.get(place, False)

    def end_check(self, place: int) -> None:
        self._checks[place] = False

    def retry_in_place(self, worker: WorkerState, test: HeldTest, result: AskRetryMessage) -> PendingRetry | None:
        """For a test that is about to fail or skip, and still has its fixtures."""
        if self._is_stopped or self.is_check(test.place):
            return None
        has_failed = result["outcome"] == "failed"
        cause = explain(self._world.causes, result, worker.container.gpus)[0] if has_failed else None
        if result["leftovers"] and (cause == "cuda-oom" or _skips_for_memory(result)):
            return PendingRetry(self._due(test, RerunReason.LEFTOVERS), alone=False, frees_gpu=True)
        if (
            has_failed
            and self._sessions.retries_in_place
            and cause != "gpu-lost"  # it moves to another container
            and not self._blame_sharing(worker, test, result, cause)
            and self._grant(test, result, cause, pausing=False)
        ):
            # A port or a rendezvous may be the neighbour's for as long as there is one.
            alone = _had_company(worker, test) and self._retries.is_last(test.place)
            return PendingRetry(self._due(test, RerunReason.RETRY_IN_PLACE), alone, frees_gpu=False)
        return None

    def decide(self, worker: WorkerState, test: HeldTest, result: TryResult, attempt: Attempt) -> RerunReason | None:
        """For a try that has ended. Queues the test, unless it stays in its worker."""
        if worker.retry is not None:
            return RerunReason.LEFTOVERS if worker.retry.frees_gpu else RerunReason.RETRY_IN_PLACE
        reason = None if self._is_stopped else self._reason(worker, test, result, attempt)
        if reason is not None:
            self.enqueue(test, reason)
        elif Outcome(result["outcome"]) not in RED:
            self._retries.passed(test.place, result.get("duration", 0.0))
        return reason

    def enqueue(self, test: HeldTest, reason: RerunReason) -> None:
        rule, unit = RERUN_RULES[reason], Unit((test.place,))
        if rule.worker == "new":  # if it was alone already, only the tests before it are left to avoid
            unit = Unit(unit.tests, newer_than=self._newest_worker(), fresh=rule.alone and test.lane.fit.alone)
        lane = test.lane.alone if rule.alone else test.lane
        if rule.pause:
            self._queue.add_later(self._due(test, reason), lane, unit, first=rule.worker == "any")
        else:
            self._queue.add(lane, unit, first=rule.worker == "any")
        if reason is RerunReason.CHECK_ALONE:
            self._checks[test.place] = True

    def _due(self, test: HeldTest, reason: RerunReason) -> float:
        return self._world.clock() + (self._retries.pause_for(test.place) if RERUN_RULES[reason].pause else 0)

    def _reason(self, worker: WorkerState, test: HeldTest, result: TryResult, attempt: Attempt) -> RerunReason | None:
        cause = attempt.cause
        if result["outcome"] == "missing" and self._sessions.side_by_side and not test.lane.fit.alone:
            return RerunReason.NOT_IMPORTED
        if reason := self._blame_sharing(worker, test, result, cause):
            return reason
        # One that runs together with others may not pass a second time, or without them.
        if attempt.timed and _had_company(worker, test) and not self._is_tied(test.place):
            return RerunReason.TIMED
        # A clean try disproves no finding of a sanitizer.
        if Outcome(result["outcome"]) not in RED or self._job.repeat > 1 or cause == "sanitizer":
            return None
        could_not_ask = result.get("retire") or cause == "gpu-lost" or not self._sessions.retries_in_place
        may_be_inherited = cause in _LEFT_BY_TESTS and result.get("retire") and worker.results > 1
        may_retry = could_not_ask and (self._group.retry_any or not may_be_inherited)
        if may_retry and self._grant(test, result, cause, pausing=self._queue.is_pausing):
            return RerunReason.RETRY_COMMAND if self._sessions.one_shell else RerunReason.RETRY_ELSEWHERE
        is_ordinary = cause is None and result.get("duration", 0.0) <= _LONGEST_CHECK_SECONDS
        may_check = not (self._job.stops_early or result.get("debugged")) and len(self._checks) < _MOST_CHECKS
        return RerunReason.CHECK_ALONE if _had_company(worker, test) and is_ordinary and may_check else None

    def _blame_sharing(
        self, worker: WorkerState, test: HeldTest, result: TryResult, cause: str | None
    ) -> RerunReason | None:
        has_gpu = bool(worker.container.gpus)
        if cause == "cuda-oom" and worker.results > 1 and self._group.workers == "auto":
            is_crowded = True  # what earlier tests left in the worker takes memory too
        elif not _had_company(worker, test):
            is_crowded = False
        elif result["outcome"] == "timeout":
            is_crowded = has_gpu or self._job.repeat == 1
        else:
            is_crowded = cause in OUT_OF_MEMORY or (has_gpu and _skips_for_memory(result))
        if not is_crowded:
            return None
        return RerunReason.HUNG_ON_CPU if result["outcome"] == "timeout" and not has_gpu else RerunReason.CROWDED

    def _grant(self, test: HeldTest, result: TryResult, cause: str | None, *, pausing: bool) -> bool:
        was_exhausted = self._retries.exhausted
        granted = self._retries.grant(test.place, result.get("duration", 0.0), cause, pausing=pausing)
        if self._retries.exhausted and not was_exhausted:
            label = self._job.choice.label
            self._world.journal.say(f"[{label}] retries have taken as long as the tests; some are left out")
        return granted


def _had_company(worker: WorkerState, test: HeldTest) -> bool:
    return worker.shared and not test.lane.fit.alone


def _skips_for_memory(result: TryResult) -> bool:
    """Some suites look at the free memory first."""
    is_skip = result["outcome"] == "skipped" and not result.get("by_marker")
    return is_skip and bool(_ABOUT_MEMORY.search(result.get("message", "")))


class RetryBudget:
    """A run's retries may take as long as first tries did, and a little more: an outage cannot triple it."""

    def __init__(self) -> None:
        self._seconds = _GRACE_SECONDS

    def earn(self, seconds: float) -> None:
        self._seconds += seconds

    def spend(self, seconds: float) -> bool:
        if has_enough := seconds <= self._seconds:
            self._seconds -= seconds
        return has_enough


class RetryCounts:
    """Holds each test of a cell to the group's `retries`, and to the run's budget."""

    def __init__(self, group: Group, causes: Causes, budget: RetryBudget) -> None:
        self._group, self._causes, self._budget = group, causes, budget
        self._tries: Counter[int] = Counter()
        self._charged: dict[int, float] = {}  # given back if the test passes in the end
        self.exhausted = False

    def pause_for(self, test: int) -> float:
        return float(min(_FIRST_PAUSE_SECONDS * 3 ** (self._tries[test] - 1), 30))

    def is_last(self, test: int) -> bool:
        return self._tries[test] >= self._group.retries

    def passed(self, test: int, seconds: float) -> None:
        self._budget.earn(seconds + self._charged.pop(test, 0))

    def grant(self, test: int, seconds: float, cause: str | None, *, pausing: bool) -> bool:
        """Whether a test that has failed gets another try."""
        if not self._tries[test]:
            self._budget.earn(seconds)
        if self.is_last(test) or not (self._group.retry_any or self._causes.is_transient(cause)):
            return False
        self._tries[test] += 1
        if not self._group.retry_any:
            # Tests that wait at the same time share one pause.
            cost = seconds + 0.05 + (0 if pausing else self.pause_for(test))
            if not self._budget.spend(cost):
                self.exhausted = True
                return False
            self._charged[test] = self._charged.get(test, 0) + cost
        return True


def explain(causes: Causes, result: TryResult, gpus: Sequence[Gpu]) -> tuple[str | None, str]:
    """A red result's cause, and its message with the evidence for that."""
    message = result.get("message", "")
    if result.get("cause") == "sanitizer":
        return "sanitizer", message
    if result.get("host_oom"):
        return "host-oom", f"{message}: the machine or container ran out of memory"
    errors = result.get("errors", [])
    found = causes.explain(errors, result.get("output", ""), timed_out=result["outcome"] == "timeout")
    if result.get("fault") and (found is None or found.cause != "gpu-lost"):
        # The driver's word on the context outweighs what the test made of it.
        found = causes.explain([f"RuntimeError: CUDA error: {result['fault']}"], "")
        message = message if result["fault"].partition(": ")[2] in message else f"{message}\n{result['fault']}"
        return ("gpu-lost" if found and found.cause == "gpu-lost" else "cuda-fault"), message
    if found is None:
        return None, message
    if found.evidence not in message:
        message += f"\n{found.evidence}"
    if found.cause == "wrong-arch" and gpus:
        needed = needed_capability("\n".join((*errors, found.evidence)))
        wanted = f"needs capability {needed}" if needed else "was not built for this GPU"
        message += f"\nThe code {wanted}; {gpus[0].name} has capability {gpus[0].capability_text}."
    return found.cause, message
