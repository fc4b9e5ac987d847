"""Tries a test again where it failed: in the same process, with the same fixtures.

A new process would lack whatever earlier tests left behind, and so would excuse the suite's own faults.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from .leaks import Leaks
from .slot import Slot
from .tally import Tally


class Retry:
    def __init__(self, slot: Slot, leaks: Leaks, *, allowed: bool) -> None:
        self._slot, self._leaks, self._allowed = slot, leaks, allowed
        self._granted: bool | None = None
        self._broken: list[tuple[Any, pytest.FixtureRequest]] = []  # shared fixtures whose setup failed

    def begin_test(self) -> None:
        self._granted = None

    def rule_out(self) -> None:
        if self._granted is None:
            self._granted = False

    def is_granted(self, tally: Tally) -> bool:
        """The host is asked once for each try, since it knows the causes."""
        if self._granted is None and tally.outcome in ("failed", "skipped"):
            leftovers = bool(self._leaks.on_the_gpu())
            if leftovers or (self._allowed and tally.outcome == "failed"):
                self._slot.send({"op": "ask_retry", **tally.result(), "leftovers": leftovers})
                self._granted = self._slot.next_order()["granted"]
        return bool(self._granted)

    def wait(self) -> None:
        """Until the host starts the next try."""
        self._leaks.end_latest()
        if self._slot.next_order()["free_gpu"]:
            self._leaks.end_those_on_the_gpu()
        while self._broken:  # pytest would raise their errors again
            definition, request = self._broken.pop()
            if definition.cached_result is not None and definition.cached_result[2]:
                definition.finish(request)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, None]:
        if (yield).excinfo and request.scope != "function":
            self._broken.append((fixturedef, request))
