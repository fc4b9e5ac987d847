"""What Ctrl-C, SIGTERM and SIGHUP do to a command."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def stop_signals(*, hang_up: bool = True) -> Iterator[threading.Event]:
    """Within it, these signals only set the event, so that containers are removed and reports written."""
    stop = threading.Event()
    with handled_by(lambda *_: stop.set(), signal.SIGINT, *ending_signals(hang_up=hang_up)):
        yield stop


def ending_signals(*, hang_up: bool = True) -> list[int]:
    heeds_hang_up = hang_up and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # under nohup it stays ignored
    return [signal.SIGTERM, signal.SIGHUP] if heeds_hang_up else [signal.SIGTERM]


def interrupted_by(*numbers: int) -> contextlib.AbstractContextManager[None]:
    """Within it, these signals raise KeyboardInterrupt."""
    return handled_by(signal.default_int_handler, *numbers)


@contextlib.contextmanager
def handled_by(handler: Callable[..., object], *numbers: int) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old_handler in before.items():
            signal.signal(number, old_handler)
