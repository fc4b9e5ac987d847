"""The pytest plugin that has output shown as it is written, under `-s` and pytest's live logging."""

from __future__ import annotations

from typing import Callable

import pytest

from ..channel import Channel
from ..plugins.pytest_private import redirect_live_logs


class LiveOutput:
    def __init__(
        self, channel: Callable[[], Channel], hide_reporter: Callable[[pytest.Config], None], *, from_the_start: bool
    ) -> None:
        self._channel, self._hide_reporter = channel, hide_reporter
        self._prints = self._logs = False
        self._from_the_start = from_the_start  # only one process shows what the imports write

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._prints = session.config.getoption("capture", None) in ("no", "tee-sys")
        self._logs = redirect_live_logs(session.config, self)
        if self._prints:
            self._hide_reporter(session.config)
        if self._from_the_start:
            self.start()

    def start(self) -> None:
        if self._prints or self._logs:
            self._channel().go_live(prints=self._prints)

    # What pytest's handler of live logs uses of the terminal reporter

    def write(self, text: str) -> None:
        if text.strip():
            self._channel().write_live(text)

    def section(self, *_: object, **__: object) -> None:
        """The host says whose output it is."""
