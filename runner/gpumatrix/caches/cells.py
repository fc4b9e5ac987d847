"""Gives each cell of a run its folders for compilers, and keeps what they hold at the end.

Caches that cannot go stale are shared. Each cell has its own of the others, with a key for what they were made from.
The key is taken away while the cache is in use, and written when the run ends. So a cache is not trusted after a run
that was killed, or during which the code was edited. A cache that stays empty needs no key, and costs no time.

Under `--cache` the folders start empty, and are filled from the carried folder alone. So what a pull request has
compiled on a machine never reaches the next job there. That job removes them, so a throwaway machine never has to.
"""

from __future__ import annotations

import functools
import os
import platform
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpumatrix.agent.compilers import COMPILERS, KEPT, Compiler
from gpumatrix.caches import store
from gpumatrix.caches.entries import NoKey, has_changed, has_entries, remove_unfinished
from gpumatrix.images.image import Image, content_address
from gpumatrix.planning.selection import Choice
from gpumatrix.runtimes.caches import CompilerFolders, cache_store, throwaway_caches
from gpumatrix.runtimes.interface import Runtime
from gpumatrix.runtimes.scratch import scratch_folder

if TYPE_CHECKING:
    from gpumatrix.caches.carried import CarriedFolder, Restored
    from gpumatrix.caches.keys import Keys

_SHARED = tuple(compiler for compiler in COMPILERS if compiler.key is None)
_KEYED = tuple(compiler for compiler in COMPILERS if compiler.key)
_CARRIED = "carried-"

_Digest = Callable[[Compiler], str]  # or raises NoKey


class Carrying(NamedTuple):
    source: Path
    destination: Path | None  # of what the run adds


@dataclass
class _Place:
    path: Path  # holds the keys, which tests do not see
    compilers: tuple[Compiler, ...]
    choice: Choice
    image: Image
    since: float = field(default_factory=time.time)
    filled: float = 0.0  # when it was ready for the tests
    keys: dict[str, str] = field(default_factory=dict)  # of the caches that started warm, by compiler
    restored: dict[str, Restored] = field(default_factory=dict)

    def folder(self, compiler: Compiler) -> Path:
        return self.path / KEPT / compiler.folder


class CellCaches:
    def __init__(
        self, runtime: Runtime, args: Sequence[str], carrying: Carrying | None, say: Callable[[str], None]
    ) -> None:
        self._args = args  # for pytest, from the command line
        self._runtime, self._matrix, self._say = runtime, runtime.matrix, say
        self._limit = store.size_limit()
        self._places: dict[str, _Place] = {}
        self._held = ExitStack()
        self._guard = threading.Lock()
        self._removals: list[threading.Thread] = []
        self._carried = self._renewed = None
        if carrying:
            from gpumatrix.caches.carried import CarriedFolder

            secrets = [os.environ.get(name, "") for name in self._matrix.secrets]
            folders = {path: CarriedFolder(path, say, secrets) for path in {*carrying} if path}
            self._carried = folders[carrying.source]
            self._renewed = folders[carrying.destination] if carrying.destination else None

    def folders_for(self, choice: Choice, image: Image) -> CompilerFolders:
        """Ask as the cell starts, since the code may have changed while it waited."""
        scope = self._scope(choice) if self._carried else "shared"
        # The path of a carried cache is the same for any checkout, since Inductor writes it into its files.
        cell = _short(choice.label, self._runtime.name, scope if self._carried else str(self._matrix.path))
        with self._guard:
            started, before = time.monotonic(), self._count_restored()
            is_new = cell not in self._places
            shared = self._place(scope + (f"-{_short(user)}" if (user := choice.group.user) else ""), choice, image)
            keyed = self._place(cell, choice, image, _KEYED)
            if is_new:
                self._removals.append(threading.Thread(target=self._remove_old_files, daemon=True))
                self._removals[-1].start()
            if count := self._count_restored() - before:
                self._say(f"cache: restored {count:,} entries for {choice.label} in {time.monotonic() - started:.1f} s")
        return CompilerFolders(shared.path / KEPT, keyed.path / KEPT, is_carried=bool(self._carried))

    def close(self, *, in_haste: bool) -> None:
        """A run that has been signalled may have only seconds left to write its reports."""
        if in_haste:
            self._renewed = None
        with self._guard, self._held:
            started = time.monotonic()
            if count := sum(map(self._keep, self._places.values())):
                self._say(f"cache: saved {count:,} new entries in {time.monotonic() - started:.1f} s")
        if in_haste:
            return
        for thread in self._removals:
            thread.join()
        with suppress(OSError):
            if self._renewed:
                self._renewed.tidy(self._limit)
            if self._places and not self._carried:
                store.trim(self._store, self._limit)

    @property
    def _store(self) -> Path:
        return cache_store(self._matrix) / store.FOLDER

    def _remove_old_files(self) -> None:
        with suppress(OSError):
            with self._guard:
                store.discard_places(self._store, _CARRIED)
            store.empty_trash(self._store)

    def _place(self, name: str, choice: Choice, image: Image, compilers: tuple[Compiler, ...] = _SHARED) -> _Place:
        if name not in self._places:
            try:
                self._places[name] = self._fill(_Place(self._hold(name, compilers), compilers, choice, image))
            except OSError:  # a folder that cannot be written or locked
                path = self._held.enter_context(throwaway_caches(self._matrix))
                self._places[name] = self._fill(_Place(path, compilers, choice, image))
        return self._places[name]

    def _hold(self, name: str, compilers: tuple[Compiler, ...]) -> Path:
        if not self._carried:
            return (store.take_place if compilers is _KEYED else store.share_place)(self._store, name, self._held)
        # A cluster's home is slow, and a lock there may hold for one node only.
        if self._runtime.name == "apptainer" or (self._runtime.name == "process" and "SLURM_JOB_ID" in os.environ):
            return self._held.enter_context(scratch_folder(Path(tempfile.gettempdir())))
        return store.take_place(self._store, _CARRIED + name, self._held)

    def _fill(self, place: _Place) -> _Place:
        if self._carried:
            store.discard(place.path / KEPT, self._store)
        digest = self._digests(place)
        for compiler in place.compilers:
            place.folder(compiler).mkdir(parents=True, exist_ok=True)
            if self._carried:
                self._restore(self._carried, place, compiler, digest)
            elif compiler.key:
                self._empty_if_stale(place, compiler, digest)
        place.filled = time.time()
        return place

    def _empty_if_stale(self, place: _Place, compiler: Compiler, digest: _Digest) -> None:
        folder, file = place.folder(compiler), place.path / f"{compiler.folder}.key"
        with suppress(NoKey):
            if file.exists() and (key := digest(compiler)) == file.read_text(errors="replace"):
                place.keys[compiler.folder] = key
        if compiler.folder not in place.keys and has_entries(folder):
            store.discard(folder, self._store)
            folder.mkdir()
        file.unlink(missing_ok=True)

    def _restore(self, carried: CarriedFolder, place: _Place, compiler: Compiler, digest: _Digest) -> None:
        start, name, folder = self._shelf(place, compiler), compiler.folder, place.folder(compiler)
        if not carried.has_shelves(start):
            return
        try:
            if not carried.has_shelves(start + (key := digest(compiler))):
                raise NoKey("its code, settings or variables are new")
        except NoKey as why:
            self._say(f"cache: {name} starts cold in {place.choice.label}, as {why}")
            return
        place.keys[name], place.restored[name] = key, carried.restore(start + key, folder)
        for inner, _, _ in os.walk(folder) if place.choice.group.user else ():
            os.chmod(inner, 0o777)

    def _keep(self, place: _Place) -> int:
        """Returns how many entries it has added to the carried folder."""
        digest, count = self._digests(place), 0
        for compiler in place.compilers:
            name, folder = compiler.folder, place.folder(compiler)
            if not (self._renewed if self._carried else compiler.key) or not has_entries(folder):
                continue
            # What nothing was added to keeps its key, whatever has become of the code.
            is_as_found = compiler.key and name in place.keys and not has_changed(folder, compiler, place.filled)
            try:
                if (key := place.keys[name] if is_as_found else digest(compiler)) != place.keys.get(name, key):
                    raise NoKey("its code changed during the run")
            except NoKey as why:
                self._say(f"cache: {name} is not kept for {place.choice.label}, as {why}")
                continue
            if compiler.key and not is_as_found:
                remove_unfinished(folder, compiler)
            if self._renewed:
                shelf = self._shelf(place, compiler) + key
                count += self._renewed.save(shelf, folder, compiler, place.restored.get(name))
            else:
                with suppress(OSError):
                    (place.path / f"{name}.key").write_text(key)
        return count

    def _digests(self, place: _Place) -> _Digest:
        """For the code as it is now, which is read only if some key is asked for."""

        @functools.cache
        def keys() -> Keys:
            from gpumatrix.caches.keys import Keys

            return Keys(self._matrix, self._runtime.name, place.choice.group, place.image, self._args, place.since)

        return lambda compiler: keys().digest(compiler.key) if compiler.key else "any"

    def _scope(self, choice: Choice) -> str:
        """The architecture and the toolchain, as far as the matrix tells them. The agent divides it further."""
        spec = choice.group.images[choice.target.name]
        gpus = "-".join(sorted({"sm{}{}".format(*gpu.capability) for gpu in choice.gpus})) or "cpu"
        toolchain = _short(self._runtime.name == "process", spec.cuda, spec.python, spec.base, spec.stage)
        return f"{platform.machine()}-{gpus}-{toolchain}"

    def _shelf(self, place: _Place, compiler: Compiler) -> str:
        """All of its name but the key."""
        cell = f"-{_short(place.choice.label)}" if compiler.key else ""
        return f"{self._scope(place.choice)}/{compiler.folder}{cell}@"

    def _count_restored(self) -> int:
        return sum(len(each.times) for place in self._places.values() for each in place.restored.values())


@contextmanager
def caches_for_shell(runtime: Runtime) -> Iterator[CompilerFolders]:
    """The code is edited while a shell is open, so it keeps only what cannot go stale."""
    with ExitStack() as held:
        shared = keyed = held.enter_context(throwaway_caches(runtime.matrix))
        with suppress(OSError):
            shared = store.share_place(cache_store(runtime.matrix) / store.FOLDER, f"shell-{runtime.name}", held)
        for compiler in COMPILERS:
            (keyed if compiler.key else shared).joinpath(KEPT, compiler.folder).mkdir(parents=True, exist_ok=True)
        yield CompilerFolders(shared / KEPT, keyed / KEPT, has_agent=False)


def _short(*facts: object) -> str:
    return content_address(facts, {})[:12]
