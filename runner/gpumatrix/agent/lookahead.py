"""Chooses a worker's next test as late as it can, which leaves the queue to idle workers.

pytest needs it only at teardown, where `nextitem` decides which fixtures live on.
"""

from __future__ import annotations

from typing import Any, Callable

import pytest

from .protocol import PAUSE
from .slot import Slot
from .unpatched import os


class Lookahead:
    def __init__(
        self, slot: Slot, session: pytest.Session, places: list[int | None], stays: Callable[[], bool]
    ) -> None:
        """`stays` says whether the current test is to run again."""
        self._stays = stays
        self._slot, self._session, self._places = slot, session, places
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
            self._record = self._slot.next_record(idle=False)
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
