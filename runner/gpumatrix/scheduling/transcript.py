"""What pytest reported of a cell's tests, kept for the plugins and hooks that speak for a whole session."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gpumatrix.agent.protocol import Message
from gpumatrix.events.outcome import RED, Outcome
from gpumatrix.planning.tests import Test
from gpumatrix.scheduling.ports import Job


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
