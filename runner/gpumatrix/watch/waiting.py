"""Waits between rounds, for a saved file or a key."""

from __future__ import annotations

import contextlib
import os
import select
import termios
import threading
import time
import tty
from collections.abc import Iterable, Iterator
from enum import Enum

import watchfiles

from gpumatrix.watch.saves import Saves

_QUIET_MS, _LONGEST_BURST_MS = 10, 300  # an editor saves in several steps
_KEYS_EVERY_MS = 50
_SCAN_EVERY = 1.0  # seconds; the kernel tells of no edit that another machine makes to a network file system
_SCAN_SHARE = 0.03  # of the time, at most


class Key(Enum):
    AGAIN = "again"
    ALL = "all"
    QUIT = "quit"


KEYS_HELP = "Enter runs again, a runs all, q quits"
_KEYS = {b"\n": Key.AGAIN, b"\r": Key.AGAIN, b"a": Key.ALL, b"q": Key.QUIT, b"\x04": Key.QUIT, b"": Key.QUIT}


@contextlib.contextmanager
def single_keys() -> Iterator[bool]:
    """Whether keys can be read: a job in the background would be stopped for trying."""
    before = None
    with contextlib.suppress(OSError, termios.error):
        if os.tcgetpgrp(0) == os.getpgrp():
            before = termios.tcgetattr(0)
            tty.setcbreak(0)  # which drops what was typed during the round
    try:
        yield before is not None
    finally:
        if before is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, before)


def wait(saves: Saves, has_keys: bool, stop: threading.Event) -> tuple[set[str], Key | None]:
    """The files that were saved, and the key that was pressed."""
    due = 0.0
    for touched in _ticks(saves.folders):
        if stop.is_set():
            break
        if touched or time.monotonic() >= due:
            started = time.monotonic()
            if saved := saves.while_waiting(touched):
                return saved, None
            due = started + max(_SCAN_EVERY, (time.monotonic() - started) / _SCAN_SHARE)
        if has_keys and select.select([0], [], [], 0)[0] and (key := _KEYS.get(os.read(0, 1))):
            return saves.while_waiting(), key
    return set(), None


def _ticks(folders: Iterable[str]) -> Iterator[set[str]]:
    """What was touched in these folders. Those below them are left out, since one may hold a data set."""
    with contextlib.suppress(OSError, RuntimeError):  # as at the user's limit of watches
        for changes in watchfiles.watch(
            *folders,
            watch_filter=lambda _, path: not path.endswith(".log"),
            debounce=_LONGEST_BURST_MS,
            step=_QUIET_MS,
            rust_timeout=_KEYS_EVERY_MS,
            yield_on_timeout=True,
            recursive=False,
            ignore_permission_denied=True,
        ):
            yield {path for _, path in changes}
    while True:
        yield set()
        time.sleep(_KEYS_EVERY_MS / 1000)
