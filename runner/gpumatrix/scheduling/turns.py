"""Tests that a sole worker runs before their turn, and the results of theirs that may be the order's doing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from gpumatrix.history.model import FAILED_EARLY, RAN_EARLY, fingerprint
from gpumatrix.planning.tests import Test
from gpumatrix.scheduling.forecast import Forecast
from gpumatrix.scheduling.queue import Lane, Unit, WorkQueue

MOST_CHECKS = 3
LONGEST_CHECK_SECONDS = 120.0
_PASSES_IN_TURN = "It ran early, and passes only after the tests before it. `split: file` keeps their order."
_FAILS_IN_TURN = "It passes when it runs first, so one of the tests before it may leave something behind."
_FAILS_TWICE = "It passed early, and failed when it ran again in its place: for the order, or for running twice."


class Turns:
    def __init__(self, queue: WorkQueue, forecast: Forecast, newest_worker: Callable[[], int], *, hasty: bool) -> None:
        self._queue, self._forecast, self._newest_worker, self._hasty = queue, forecast, newest_worker, hasty
        self._ahead: set[int] = set()
        self._ahead_in_their_file: set[int] = set()
        self._failed_early: set[int] = set()
        self._passed_early: set[int] = set()
        self._checks: Counter[int] = Counter()  # by the last run's failure

    def note_overtaking(self, work: Sequence[tuple[Lane, Unit]], tests: Sequence[Test]) -> None:
        """`work` is in pytest's order."""
        entries: set[int] = set()
        files: set[tuple[int, str]] = set()
        for lane, unit in work:
            file = lane.entry, tests[unit.tests[0]].file
            if not unit.early:
                entries.add(lane.entry)
                files.add(file)
            elif lane.entry in entries and len(unit.tests) == 1:
                self._ahead.add(unit.tests[0])
                if file in files:
                    self._ahead_in_their_file.add(unit.tests[0])

    def doubts_pass(self, place: int, lane: Lane, fields: dict[str, Any]) -> bool:
        """True if the test runs again: it may have failed before only for what an earlier test leaves behind."""
        if place in self._failed_early:
            fields["remark"] = _PASSES_IN_TURN
        if place not in self._ahead:
            return False
        self._ahead.remove(place)
        self._ahead_in_their_file.discard(place)
        before = self._forecast.failure(place)
        is_cheap = self._checks[before] < MOST_CHECKS and fields.get("duration", 0.0) <= LONGEST_CHECK_SECONDS
        if before in (0, FAILED_EARLY) or not is_cheap:
            return False
        self._checks[before] += 1
        self._passed_early.add(place)
        self._queue.add_in_order(lane, Unit((place,)))
        return True

    def doubts_failure(self, place: int, lane: Lane, fields: dict[str, Any]) -> bool:
        """True if the test runs again."""
        is_as_before = fingerprint(fields["message"]) == self._forecast.failure(place)
        self._ahead.discard(place)
        if place in self._passed_early:
            self._passed_early.remove(place)
            fields["remark"] = _FAILS_IN_TURN if is_as_before else _FAILS_TWICE
            if not is_as_before:
                self._queue.add(lane, Unit((place,), newer_than=self._newest_worker()))
            return not is_as_before
        if place not in self._ahead_in_their_file:
            return False
        self._ahead_in_their_file.remove(place)
        if self._hasty or is_as_before:
            fields["remark"] = RAN_EARLY
            return False
        self._failed_early.add(place)
        self._queue.add_in_order(lane, Unit((place,)))
        return True
