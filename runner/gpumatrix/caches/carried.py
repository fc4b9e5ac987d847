"""The folder of `--cache`: gpumatrix-cache-VERSION/ARCHITECTURE-TOOLCHAIN/SHELF/PACK.

A shelf holds one compiler's entries under one key. A run adds packs with what it compiled, so runs need no lock, and
two folders are joined by copying one over the other. Where packs have the same entry, the newest wins as a whole.
"""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeVar

from gpumatrix.agent.compilers import Compiler
from gpumatrix.caches import packs
from gpumatrix.caches.entries import Entry, entries_in
from gpumatrix.caches.packs import Pack, PackedEntry
from gpumatrix.caches.store import UNUSED_SECONDS
from gpumatrix.matrix.quantities import format_bytes
from gpumatrix.runtimes.scratch import remove_tree

T = TypeVar("T")
R = TypeVar("R")
E = TypeVar("E", Entry, PackedEntry)

_PREFIX = "gpumatrix-cache-"
TOP = f"{_PREFIX}1"
_MARKS = {".gitignore": "*\n", "CACHEDIR.TAG": "Signature: 8a477f597d28d172789f06886806bc55\n"}
_DRAFT = re.compile(rf"{packs.NAME.pattern}\.\w+\.part")
_PACK_BYTES = 8 << 20  # before compression; packs are read and written side by side
_THREADS = min(os.cpu_count() or 1, 16)
_MOST_RUNS = 16  # whose packs a shelf holds before they are joined
_KEYS_KEPT = 4  # for each cell and compiler, so that a few branches can take turns
_DAY = 24 * 3600


@dataclass
class Restored:
    """What came from a shelf, to tell later what is new."""

    times: dict[bytes, dict[bytes, int]] = field(default_factory=dict)  # by entry and file, in seconds
    used: dict[bytes, int] = field(default_factory=dict)
    renewed: float = 0.0  # the time of the newest pack


class CarriedFolder:
    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self.path, self._top, self._say = path, path / TOP, say
        self._said: set[str] = set()
        with suppress(OSError):
            names = os.listdir(path)
            if TOP not in names and any(name.startswith(_PREFIX) for name in names):
                self._notice("is from another version of gpumatrix, so this run starts cold")
            elif TOP not in names and names:
                self._notice(f"holds no cache. Its files are left alone, and the cache goes into {TOP} beside them")

    def has_shelves(self, start: str) -> bool:
        return any(self._top.glob(f"{start}*"))

    def restore(self, shelf: str, folder: Path) -> Restored:
        """Into an empty folder, which stays empty if that fails."""
        found = self._packs_on(shelf)
        restored = Restored(renewed=max(map(packs.time_of, found), default=0.0))

        def unpack(entries: list[PackedEntry]) -> None:
            packs.unpack(entries, folder)
            for entry in entries:
                restored.times[entry.name] = {file.name: file.written_ns // 10**9 for file in entry.files}

        try:
            list(_side_by_side(unpack, self._newest_entries(shelf, found, restored.used)))
        except OSError as error:
            self._notice(f"could not be restored, so {shelf.rpartition('/')[2]} starts cold: {error.strerror}")
            remove_tree(folder)
            folder.mkdir()
            return Restored()
        return restored

    def save(self, shelf: str, folder: Path, compiler: Compiler, restored: Restored | None) -> int:
        """Adds what is new, and which of the rest were used. Returns how many entries are new."""
        now, new, used, restored = time.time(), [], {}, restored or Restored()
        for entry in entries_in(folder, compiler):
            name = os.fsencode(entry.name)
            if restored.times.get(name) != {os.fsencode(file): int(s.st_mtime) for file, s in entry.files.items()}:
                new += [entry] if entry.is_plain and entry.size <= packs.LARGEST_ENTRY else []
            elif entry.last_use > restored.used[name] + _DAY:
                used[name] = int(entry.last_use)
        if not (new or used or (restored.times and now > restored.renewed + _DAY)):
            return 0

        def write(entries: list[Entry]) -> int:
            readable = []
            for entry in entries:
                with suppress(OSError):  # such as another user's
                    readable.append(packs.packed(entry, folder))
            packs.write_pack(Pack(shelf, readable), place, now)
            return len(readable)

        try:
            place = self._make(shelf)
            if used or not new:
                packs.write_pack(Pack(shelf, [], used), place, now)
            return sum(_side_by_side(write, _packfuls(new)))
        except OSError as error:
            self._notice(f"could not be renewed: {error.strerror}")
            return 0

    def tidy(self, limit: int, *, most_runs: int = _MOST_RUNS, keys_kept: int = _KEYS_KEPT) -> None:
        """Joins packs, and removes those that were used longest ago. It touches no other file."""
        found, room = self._shelves(), limit
        keys: dict[str, int] = {}
        for shelf in sorted(found, key=lambda shelf: found[shelf][0].name, reverse=True):
            owner = shelf.partition("@")[0]
            keys[owner] = keys.get(owner, 0) + 1
            is_wanted = keys[owner] <= keys_kept and time.time() - packs.time_of(found[shelf][0]) < UNUSED_SECONDS
            with suppress(OSError):  # a folder that is only to be read, or another run is at it
                if is_wanted and len(set(map(packs.time_of, found[shelf]))) > most_runs:
                    self._join(shelf, found[shelf])
                for pack in self._packs_on(shelf):
                    if is_wanted and (size := pack.stat().st_size) <= room:
                        room -= size
                    else:
                        if is_wanted:
                            self._notice(f"is over its limit of {format_bytes(limit)}, so its oldest packs go")
                        pack.unlink()
                for draft in (self._top / shelf).iterdir():
                    if _DRAFT.fullmatch(draft.name) and time.time() - packs.time_of(draft) > _DAY:
                        draft.unlink()
                (self._top / shelf).rmdir()  # if it is empty

    def clear(self) -> None:
        self.tidy(0, keys_kept=0)

    def take_in(self, other: CarriedFolder) -> int:
        """Moves its packs here, and returns how many. They are checked when they are read."""
        moved = []
        try:
            for shelf, found in other._shelves().items():
                moved += [shutil.move(pack, self._make(shelf) / pack.name) for pack in found]
        except OSError as error:
            self._notice(f"could not be renewed: {error.strerror}")
        return len(moved)

    def _shelves(self) -> dict[str, list[Path]]:
        shelves = (f"{folder.parent.name}/{folder.name}" for folder in self._top.glob("*/*"))
        return {shelf: found for shelf in shelves if (found := self._packs_on(shelf))}

    def _join(self, shelf: str, old: Sequence[Path]) -> None:
        used: dict[bytes, int] = {}
        since = time.time() - UNUSED_SECONDS
        entries = (entry for some in self._newest_entries(shelf, old, used) for entry in some if entry.used > since)
        place, when = self._top / shelf, packs.time_of(old[0])
        new = set(_side_by_side(lambda some: packs.write_pack(Pack(shelf, some), place, when), _packfuls(entries)))
        for pack in set(old) - new:
            pack.unlink(missing_ok=True)

    def _newest_entries(self, shelf: str, paths: Sequence[Path], used: dict[bytes, int]) -> Iterator[list[PackedEntry]]:
        """Each entry once, with its last use, which also goes into `used`."""
        seen: set[bytes] = set()
        taken: set[bytes] = set()
        for pack in filter(None, _side_by_side(lambda path: self._read(shelf, path), paths)):
            for name, when in (*pack.used.items(), *((entry.name, entry.used) for entry in pack.entries)):
                used[name] = max(when, used.get(name, 0))
            fresh = []
            for entry in pack.entries:
                # Two runs may have divided one folder's files differently.
                if entry.name not in seen and taken.isdisjoint(names := [file.name for file in entry.files]):
                    seen.add(entry.name)
                    taken.update(names)
                    entry.used = used[entry.name]
                    fresh.append(entry)
            yield fresh

    def _read(self, shelf: str, path: Path) -> Pack | None:
        try:
            return packs.read_pack(path, shelf)
        except FileNotFoundError:  # another run has just joined it with others
            pass
        except OSError as error:
            self._notice(f"has files that cannot be read, which are ignored: {error.strerror}")
        except packs.Damaged:
            self._notice("has damaged files, which are ignored. What they held is compiled again")
            with suppress(OSError):
                path.unlink()
        return None

    def _packs_on(self, shelf: str) -> list[Path]:
        """The newest first."""
        with suppress(OSError):
            if not self._leaves(shelf):
                with os.scandir(self._top / shelf) as items:
                    found = (item for item in items if item.is_file(follow_symlinks=False))
                    return sorted((Path(item) for item in found if packs.NAME.fullmatch(item.name)), reverse=True)
        return []

    def _leaves(self, shelf: str) -> bool:
        return os.path.realpath(self._top / shelf) != os.path.join(os.path.realpath(self.path), TOP, shelf)

    def _make(self, shelf: str) -> Path:
        if self._leaves(shelf):
            raise OSError(0, "a link in it leads elsewhere")
        (self._top / shelf).mkdir(parents=True, exist_ok=True)
        for name, text in _MARKS.items():
            with suppress(FileExistsError), (self._top / name).open("x") as file:
                file.write(text)
        return self._top / shelf

    def _notice(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(f"cache: {self.path} {text}")


def _packfuls(entries: Iterable[E]) -> Iterator[list[E]]:
    some: list[E] = []
    size = 0
    for entry in entries:
        some.append(entry)
        if (size := size + entry.size) >= _PACK_BYTES:
            yield some
            some, size = [], 0
    if some:
        yield some


def _side_by_side(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """In order, with only a few in memory at a time."""
    rest = iter(items)
    with ThreadPoolExecutor(_THREADS) as pool:
        running = [pool.submit(work, item) for item in islice(rest, _THREADS)]
        while running:
            result = running.pop(0).result()
            running += [pool.submit(work, item) for item in islice(rest, 1)]
            yield result
