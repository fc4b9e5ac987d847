"""This machine's compiler caches: places that runs hold while they use them, within a limit on their size."""

from __future__ import annotations

import fcntl
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.agent.compilers import COMPILERS, KEPT
from gpumatrix.caches.entries import entries_in
from gpumatrix.errors import UsageError
from gpumatrix.matrix.quantities import parse_bytes
from gpumatrix.runtimes.scratch import remove_tree

if TYPE_CHECKING:
    from gpumatrix.runtimes.leftovers import Leftover

FOLDER = "compilers"  # within the store of all caches
UNUSED_SECONDS = 14 * 24 * 3600
SIZE_VARIABLE = "GPUMATRIX_CACHE_SIZE"
_DEFAULT_SIZE = "10GB"
_TRASH = ".trash"
_NEXT_TRIM = ".next-trim"
_QUICK_SECONDS = 0.02
_PAUSE_FACTOR = 100  # measuring a large store takes a hundredth of the time at most


def size_limit() -> int:
    try:
        return parse_bytes(os.environ.get(SIZE_VARIABLE) or _DEFAULT_SIZE)
    except ValueError as error:
        raise UsageError(f"{SIZE_VARIABLE}: {error}.") from None


def check_cache_settings(carried: Path | None) -> None:
    size_limit()
    if carried and os.path.lexists(carried) and not os.path.isdir(carried):
        raise UsageError(f"--cache: {carried} is not a folder. Name a folder, which need not exist yet.")


def take_place(store: Path, name: str, held: ExitStack) -> Path:
    """For one run alone. Runs at the same time get one each."""
    places = (store / f"{name}-{number}" for number in itertools.count())
    return _used(next(place for place in places if _lock(place, fcntl.LOCK_EX | fcntl.LOCK_NB, held)))


def share_place(store: Path, name: str, held: ExitStack) -> Path:
    _lock(store / name, fcntl.LOCK_SH, held)
    return _used(store / name)


def discard(folder: Path, store: Path) -> None:
    """At once, since removing many files can take longer than making them. `empty_trash` does the rest."""
    if os.path.lexists(folder):
        (store / _TRASH).mkdir(exist_ok=True)
        folder.rename(store / _TRASH / os.urandom(8).hex())


def discard_places(store: Path, prefix: str) -> None:
    for place in _places(store):
        if place.name.startswith(prefix):
            _discard_if_free(place)


def empty_trash(store: Path) -> None:
    """Another user's files stay."""
    for folder in store.glob(f"{_TRASH}/*"):
        remove_tree(folder)


def trim(store: Path, limit: int) -> None:
    """Removes what was used longest ago. A place that a run holds is left alone."""
    note = store / _NEXT_TRIM
    with suppress(OSError, ValueError):
        due, earlier_limit = map(float, note.read_text().split())
        if time.time() < due and limit == earlier_limit:
            return
    started, found = time.thread_time(), []
    for place in _places(store):
        used = place.stat().st_mtime
        if time.time() - used > UNUSED_SECONDS:
            _discard_if_free(place)
        for compiler in COMPILERS:
            top = place / KEPT / compiler.folder
            found += [(place, top, entry, used) for entry in entries_in(top, compiler)]
    excess = sum(entry.size for _, _, entry, _ in found) - limit
    if excess > 0:
        # Without times of access, a place's own last use is all that tells an old favourite from what is abandoned.
        notes_reads = any(s.st_atime > s.st_mtime + 1 for _, _, entry, _ in found for s in entry.files.values())
        found.sort(key=lambda item: (0 if notes_reads else item[3], item[2].last_use))
        with ExitStack() as held:
            free = {place for place in _places(store) if _lock(place, fcntl.LOCK_EX | fcntl.LOCK_NB, held)}
            for place, top, entry, _ in found:
                if excess > 0 and place in free:
                    entry.remove(top)
                    excess -= entry.size
    empty_trash(store)
    spent = time.thread_time() - started
    note.write_text(f"{time.time() + _PAUSE_FACTOR * spent * (spent > _QUICK_SECONDS)} {limit}")


def leftovers(store: Path) -> Iterator[Leftover]:
    """For `clean`."""
    from gpumatrix.runtimes.leftovers import Leftover

    for place in _places(store):
        with ExitStack() as held:
            is_free = _lock(place, fcntl.LOCK_EX | fcntl.LOCK_NB, held)
        yield Leftover("cache", str(place), partial(_remove_if_free, place), None if is_free else "a run is using it")


def _places(store: Path) -> list[Path]:
    return sorted(lock.parent for lock in store.glob("*/lock"))


def _remove_if_free(place: Path) -> None:
    _discard_if_free(place)
    empty_trash(place.parent)


def _discard_if_free(place: Path) -> None:
    with ExitStack() as held:
        if _lock(place, fcntl.LOCK_EX | fcntl.LOCK_NB, held):
            discard(place, place.parent)


def _used(place: Path) -> Path:
    (place / KEPT).mkdir(exist_ok=True)
    os.utime(place)
    return place


def _lock(place: Path, how: int, held: ExitStack) -> bool:
    while True:
        place.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack, suppress(FileNotFoundError):
            file = stack.enter_context((place / "lock").open("a+"))
            try:
                fcntl.flock(file, how)
            except BlockingIOError:
                return False
            if os.path.samestat(os.fstat(file.fileno()), (place / "lock").stat()):  # or it was removed meanwhile
                held.push(stack.pop_all())
                return True
