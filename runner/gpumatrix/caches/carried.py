"""The folder of `--cache`: gpumatrix-cache-VERSION/ARCHITECTURE-TOOLCHAIN/SHELF/PACK.

A shelf holds one compiler's entries under one key. A run adds packs with what it compiled, so runs need no lock, and
two folders are joined by copying one over the other. Where packs have the same entry, the newest wins as a whole.
"""

from __future__ import annotations

import os
import re
import shutil
import time
from collections import Counter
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
_FILLED = 0.8  # of its limit, after it was over that, so that the next runs need not write it all again
_DAY = 24 * 3600


@dataclass
class Restored:
    """What came from a shelf, to tell later what is new."""

    times: dict[bytes, dict[bytes, int]] = field(default_factory=dict)  # by entry and file, in seconds
    used: dict[bytes, int] = field(default_factory=dict)
    renewed: float = 0.0  # the time of the newest pack


class CarriedFolder:
    def __init__(self, path: Path, say: Callable[[str], None], secrets: Iterable[str] = ()) -> None:
        self.path, self._top, self._say = path, path / TOP, say
        self._secrets = [os.fsencode(value.strip()) for value in secrets if value.strip()]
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

        def unpack(pack: Pack) -> None:
            packs.unpack(pack.entries, folder)
            for entry in pack.entries:
                restored.times[entry.name] = {file.name: file.written_ns // 10**9 for file in entry.files}

        try:
            list(_side_by_side(unpack, self._newest(shelf, found, restored.used)))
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
            safe = [entry for entry in readable if not any(map(entry.holds, self._secrets))]
            if len(safe) < len(readable):
                self._notice(f"does not get the files of {compiler.folder} that hold one of your secrets")
            packs.write_pack(Pack(shelf, safe), place, now)
            return len(safe)

        try:
            place = self._make(shelf)
            if used or not new:
                packs.write_pack(Pack(shelf, [], used), place, now)
            return sum(_side_by_side(write, _packfuls(new)))
        except OSError as error:
            self._notice(f"could not be renewed: {error.strerror}")
            return 0

    def tidy(self, limit: int, *, most_runs: int = _MOST_RUNS, keys_kept: int = _KEYS_KEPT) -> None:
        """Joins packs, and removes what was used longest ago. It touches no other file."""
        found, since = self._shelves(), time.time() - UNUSED_SECONDS
        keys: Counter[str] = Counter()
        with suppress(OSError):  # a folder that is only to be read, or another run is at it
            for shelf in sorted(found, key=lambda shelf: found[shelf][0].name, reverse=True):
                keys[owner := shelf.partition("@")[0]] += 1
                if keys[owner] > keys_kept or packs.time_of(found[shelf][0]) < since:
                    self._replace(shelf, found[shelf], ())
                elif len(set(map(packs.time_of, found[shelf]))) > most_runs:
                    self._join(shelf, found[shelf], lambda entry: entry.used > since)
            found = self._shelves()
            size = sum(pack.stat().st_size for paths in found.values() for pack in paths)
            if size > limit and os.access(self._top, os.W_OK):
                self._notice(f"is over its limit of {format_bytes(limit)}, so what was used longest ago is removed")
                self._shrink(found, limit * _FILLED)
        for draft in self._top.glob("*/*/*.part"):  # a killed run's
            with suppress(OSError):
                is_old = _DRAFT.fullmatch(draft.name) and time.time() - packs.time_of(draft) > _DAY
                if is_old and not self._leaves(str(draft.parent.relative_to(self._top))):
                    draft.unlink()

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

    def _shrink(self, found: dict[str, list[Path]], room: float) -> None:
        uses: list[tuple[int, str, bytes, float]] = []
        for shelf, paths in found.items():
            for pack in self._newest(shelf, paths, {}):
                uses += [(entry.used, shelf, entry.name, entry.size * pack.compression) for entry in pack.entries]
        kept: dict[str, set[bytes]] = {shelf: set() for shelf in found}
        for _, shelf, name, size in sorted(uses, reverse=True):
            if size <= room:
                room -= size
                kept[shelf].add(name)
        for shelf, names in kept.items():
            self._join(shelf, found[shelf], lambda entry: entry.name in names)  # noqa: B023

    def _join(self, shelf: str, old: Sequence[Path], is_wanted: Callable[[PackedEntry], bool]) -> None:
        entries = (entry for pack in self._newest(shelf, old, {}) for entry in pack.entries if is_wanted(entry))
        place, when = self._top / shelf, packs.time_of(old[0])
        new = _side_by_side(lambda some: packs.write_pack(Pack(shelf, some), place, when), _packfuls(entries))
        self._replace(shelf, old, new)

    def _replace(self, shelf: str, old: Iterable[Path], new: Iterable[Path]) -> None:
        for pack in set(old) - set(new):
            pack.unlink(missing_ok=True)
        with suppress(OSError):
            (self._top / shelf).rmdir()  # if it is empty

    def _newest(self, shelf: str, paths: Sequence[Path], used: dict[bytes, int]) -> Iterator[Pack]:
        """With each entry once, and its last use, which also goes into `used`."""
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
            pack.entries = fresh
            yield pack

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
