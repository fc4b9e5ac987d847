"""Turns a cell's results into attempts for the journal, and keeps a transcript of them for pytest's plugins."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpumatrix.agent.protocol import TranscriptEntry, TryResult
from gpumatrix.events.types import RED, Attempt, Outcome, RemarkEvent
from gpumatrix.matrix.gpu_spec import Need
from gpumatrix.planning.collected import Test
from gpumatrix.planning.fit import Fit, fit, might_fit
from gpumatrix.scheduling.container import HeldTest, WorkerState
from gpumatrix.scheduling.ports import World
from gpumatrix.scheduling.retries import RERUN_RULES, RerunReason, Reruns, explain
from gpumatrix.scheduling.sessions import Sessions
from gpumatrix.scheduling.timed import was_timed

# A result's field is copied to the attempt's field that is stored under the same name, unless it means something else.
_COPIED = {
    stored: name
    for stored, name in zip(Attempt.__struct_encode_fields__, Attempt.__struct_fields__, strict=True)
    if name not in ("outcome", "test", "cause", "files")
}
_PASSES_ALONE = "It passes when it runs alone, so it may clash with a test that ran beside or before it."


class Results:
    def __init__(self, sessions: Sessions, world: World, tests: Sequence[Test], reruns: Reruns) -> None:
        self._job, self._world, self._tests, self._reruns = sessions.job, world, tests, reruns
        self.failures = 0  # those that count towards --maxfail
        self.transcript = SessionTranscript(sessions, tests)

    def settle(self, places: Sequence[int]) -> dict[int, Fit]:
        """Records the tests whose result is known without a worker. Returns the GPUs that fit each of the others."""
        choice = self._job.choice

        @functools.cache
        def fit_of(need: Need | None) -> Fit | str:
            return fit(need, choice.group.gpus, choice.gpus)

        @functools.cache
        def other_targets(need: Need) -> tuple[str, ...]:
            return tuple(target.name for target in self._job.other_targets if might_fit(need, target))

        fits: dict[int, Fit] = {}
        for place in places:
            test = self._tests[place]
            found = fit_of(test.need)
            if test.settled is not None:
                self._add_settled(place, test.settled)
            elif isinstance(found, Fit):
                fits[place] = found
            elif test.need is not None:
                self._add_settled(place, {"outcome": "unfit", "message": found}, other_targets(test.need))
        return fits

    def add_reused(self, attempts: Mapping[int, Attempt]) -> None:
        for place, attempt in attempts.items():
            self._world.journal.add_attempt(
                self._job.choice.key, self._tests[place], replace(attempt, test=place), True, {}
            )

    def _add_settled(self, place: int, result: TryResult, might_fit_on: tuple[str, ...] = ()) -> None:
        attempt = _attempt(place, result)
        attempt.might = might_fit_on
        if result["outcome"] == "failed" and "id" in result:  # a file that could not be collected
            attempt.cause, attempt.message = "collection", explain(self._world.causes, result, ())[1]
        self._record(attempt, result, final=True)
        self.transcript.add(place, result)

    def add(self, worker: WorkerState, test: HeldTest, result: TryResult) -> str | None:
        """Records a try, and queues the test if it must run again. Returns the cause of a red result."""
        if self._reruns.is_check(test.place):
            self._reruns.end_check(test.place)
            if result["outcome"] == "passed":
                self._world.journal.add(self._job.choice.key, RemarkEvent(test.place, _PASSES_ALONE))
            return None
        attempt = self._describe(worker, test.place, result)
        reason = self._reruns.decide(worker, test, result, attempt)
        if reason is RerunReason.NOT_IMPORTED:  # it never ran
            return None
        for earlier in result.get("earlier", ()):  # a rerun plugin's tries
            self._record(self._describe(worker, test.place, earlier), earlier, final=False)
        attempt.crowded = reason is not None and RERUN_RULES[reason].excused
        self._record(attempt, result, final=reason in (None, RerunReason.CHECK_ALONE))
        if worker.container.traits.wants_transcript:
            self.transcript.add(test.place, result, worker.number)
        return attempt.cause

    def _describe(self, worker: WorkerState, place: int, result: TryResult) -> Attempt:
        attempt = _attempt(place, result)
        attempt.worker, attempt.gpus, attempt.shared = worker.number, tuple(worker.container.uuids), worker.shared
        attempt.used_gpu |= worker.memory.seen_on_gpu
        attempt.peak_memory_mib = worker.memory.peak_mib or None
        if attempt.properties or attempt.timing:
            attempt.timed = was_timed(self._job.choice.group, attempt)
        if attempt.outcome in RED:
            cause, attempt.message = explain(self._world.causes, result, worker.container.gpus)
            attempt.cause = result.get("cause", cause)
        return attempt

    def _record(self, attempt: Attempt, result: TryResult, *, final: bool) -> None:
        job, test = self._job, self._tests[attempt.test]
        if job.stops_early and final and attempt.outcome in RED and not job.is_waived(test.id):
            self.failures += 1
        if job.reuse:
            attempt.reusable = attempt.test in job.reuse.decision.reusable
            job.reuse.note_attempt(test, attempt, result.get("logs", 0))
        if "raised" in result:
            attempt.warned = self._world.journal.add_warnings(job.choice.key, result["raised"])
        self._world.journal.add_attempt(job.choice.key, test, attempt, final, result.get("files", {}))


def _attempt(place: int, result: TryResult) -> Attempt:
    attempt = Attempt(Outcome(result["outcome"]), test=place)
    for key, value in result.items():
        if value and key in _COPIED:
            setattr(attempt, _COPIED[key], value)
    return attempt


class SessionTranscript:
    """Each test's last try, for the plugins and hooks that report on a whole session as it closes."""

    def __init__(self, sessions: Sessions, tests: Sequence[Test]) -> None:
        self._tests = tests
        self._last_tries: dict[int, TranscriptEntry] = {}
        self._workers: dict[int, set[int]] = defaultdict(set)  # by entry
        # The entries of which no one pytest process has seen every result.
        is_shared = sessions.side_by_side or not sessions.job.choice.group.has_sole_worker
        self._split = {test.entry for test in tests} if is_shared else set()

    def add(self, place: int, result: TryResult, worker: int | None = None) -> None:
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

    def of(self, entry: int) -> list[TranscriptEntry]:
        """Empty where there is nothing to add to what its one process knows."""
        places = sorted(self._last_tries) if entry in self._split else []
        return [self._last_tries[place] for place in places if self._tests[place].entry == entry]
