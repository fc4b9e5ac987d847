"""Decides what a worker runs next: another try of the same test, or the next one from its queue."""

from __future__ import annotations

from typing import Any, Callable

import pytest

from ..channel import Channel
from ..plugins.gpu_libraries import has_pool
from ..protocol import PAUSE
from ..unpatched import os
from .leaks import Leaks
from .results import ResultBuilder


class RetryInPlace:
    """Tries a test again where it failed: in the same process, with the same fixtures.

    A new process would lack whatever earlier tests left behind, and so would excuse the suite's own faults.
    """

    def __init__(self, channel: Channel, leaks: Leaks, *, allowed: bool) -> None:
        self._channel, self._leaks, self._allowed = channel, leaks, allowed
        self._granted: bool | None = None

    def begin_test(self) -> None:
        self._granted = None

    def rule_out(self) -> None:
        if self._granted is None:
            self._granted = False

    def is_granted(self, so_far: ResultBuilder) -> bool:
        """The host is asked once for each try, since it knows the causes."""
        if self._granted is None and so_far.outcome in ("failed", "skipped"):
            channel, leftovers = self._channel, bool(self._leaks.on_the_gpu())
            if leftovers or (self._allowed and so_far.outcome == "failed"):
                channel.send({"op": "ask_retry", "worker": channel.worker, **so_far.result(), "leftovers": leftovers})
                answer = channel.next_order()
                assert answer["op"] == "retry_answer"
                self._granted = answer["granted"]
        return bool(self._granted)

    def wait(self) -> None:
        """Until the host starts the next try."""
        self._leaks.end_latest()
        order = self._channel.next_order()
        assert order["op"] == "retry"
        if order["free_gpu"]:
            self._leaks.end_those_on_the_gpu()


class Lookahead:
    """Takes the next test as late as it can, which leaves the queue to idle workers.

    pytest needs it only at teardown, where `nextitem` decides which fixtures live on.
    """

    def __init__(
        self, channel: Channel, session: pytest.Session, places: list[int | None], stays: Callable[[], bool]
    ) -> None:
        """`stays` says whether the current test is to run again."""
        self._stays = stays
        self._channel, self._session, self._places = channel, session, places
        self._pid = os.getpid()
        self._sets_up_only = session.config.getoption("setuponly", False)
        self._record: int | None = None
        self._stop_monitoring: Callable[[], None] | None = None

    @property
    def has_chosen(self) -> bool:
        return self._record is not None or self._stays()

    def take(self) -> int:
        record, self._record = self._record, None
        return PAUSE if record is None else record

    def item_after(self, item: pytest.Item) -> Any:
        if self._stays():
            return item.parent
        if self._record is None:
            self._record = self._channel.next_record(idle=False, pooled=has_pool())
        place = self._places[self._record] if self._record >= 0 else None
        following = None if place is None else self._session.items[place]
        # A test that is its own next would keep its function's fixtures.
        return item.parent if following is item else following

    def note(self, phase: str | None, *, passed: bool) -> None:
        """Monitoring slows every hook, so it starts only when the teardown comes next."""
        call_follows = phase == "setup" and passed and not self._sets_up_only
        if phase != "teardown" and not call_follows and self._stop_monitoring is None:
            manager = self._session.config.pluginmanager
            self._stop_monitoring = manager.add_hookcall_monitoring(self._before_hook, lambda *_: None)

    def _before_hook(self, hook: str, _: object, arguments: Any) -> None:
        if hook == "pytest_runtest_teardown" and os.getpid() == self._pid and self._stop_monitoring:
            self._stop_monitoring()
            self._stop_monitoring = None
            arguments["nextitem"] = self.item_after(arguments["item"])
