"""The folder of --reuse. A file in it never changes, so runs need no lock, and copying joins two folders."""

from __future__ import annotations

import contextlib
import gzip
import json
import os
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec

from gpumatrix.errors import UsageError
from gpumatrix.matrix.model import LONGEST_REUSE
from gpumatrix.planning.selection import CellKey
from gpumatrix.reports.files import write_atomically
from gpumatrix.reuse.records import VERSION, Pack
from gpumatrix.reuse.snapshot import digest_of

FOLDER = f"gpumatrix-reuse-{VERSION}"
_GENERATIONS = 3  # of each test, so that going back to another branch finds its passes
_DAMAGE = (OSError, EOFError, zlib.error, ValueError, msgspec.ValidationError)


class Store:
    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"--reuse: {folder} is a file. Name a folder, which is made if there is none.")
        self._given, self._folder, self._say = folder, folder / FOLDER, say

    def packs(self, cell: CellKey) -> list[Pack]:
        """The newest first. None at all if one is damaged, since that one may have told of a failure."""
        packs = {path: _read(path) for path in self._paths(cell)}
        if damaged := next((path for path, pack in packs.items() if pack is None), None):
            self._say(f"reuse: {damaged} is damaged, so all of {'/'.join(cell)} runs")
            return []
        return sorted(filter(None, packs.values()), key=lambda pack: -pack.time)

    def source(self, digest: str) -> bytes | None:
        with contextlib.suppress(*_DAMAGE):
            text = gzip.decompress(self._source_path(digest).read_bytes()) if digest.isalnum() else b""
            if digest_of(text) == digest:
                return text
        return None

    def add(self, cell: CellKey, pack: Pack, sources: Iterable[bytes]) -> None:
        try:
            self._add(cell, pack, sources)
        except OSError as error:
            self._say(f"reuse: {'/'.join(cell)} is not recorded in {self._given}: {error.strerror}")

    def _add(self, cell: CellKey, pack: Pack, sources: Iterable[bytes]) -> None:
        write_atomically(self._folder / ".gitignore", b"*\n")
        name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(pack.time))}-{os.urandom(4).hex()}.json.gz"
        write_atomically(
            self._cell_folder(cell) / name, gzip.compress(json.dumps(msgspec.to_builtins(pack)).encode(), 6)
        )
        for text in sources:
            if self.source(digest := digest_of(text)) is None:
                write_atomically(self._source_path(digest), gzip.compress(text, 6))

    def tidy(self) -> None:
        """Removes what newer packs have made needless, and whatever a damaged one has put in doubt."""
        needed: set[str] = set()
        for folder in self._folder.glob("cells/*/*"):
            for pack in self._tidy_cell({path: _read(path) for path in folder.glob("*.json.gz")}):
                needed.update(pack.snapshot.values())
        for path in self._folder.glob("sources/*.gz"):
            if path.stem not in needed:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _tidy_cell(self, found: Mapping[Path, Pack | None]) -> list[Pack]:
        packs = sorted(((pack, path) for path, pack in found.items() if pack), key=lambda pair: -pair[0].time)
        if damaged := [path for path, pack in found.items() if pack is None]:
            packs = [(pack, path) for pack, path in packs if path.name > max(damaged).name or _has_miss(pack)]
        kept: dict[Path, Pack] = {}
        newer = Counter[tuple[object, ...]]()
        for pack, path in (pair for pair in packs if pair[0].time > time.time() - LONGEST_REUSE):
            keys = [(f.entry, f.file, test) for f in pack.files for test in [t.id for t in f.tests] or [""]]
            is_needed = _has_miss(pack) or pack is packs[0][0] or any(newer[key] < _GENERATIONS for key in keys)
            if is_needed:
                kept[path] = pack
            # Shards split by the packs before their own, which must stay until all of them have started.
            if not (pack.sharded and pack.snapshot == packs[0][0].snapshot):
                newer.update(keys)
        # A failure is remembered for as long as any pass before it.
        oldest = min((pack.time for pack in kept.values() if not _has_miss(pack)), default=time.time())
        kept |= {path: pack for pack, path in packs if pack.time > oldest and any(f.failed for f in pack.files)}
        for path in found.keys() - kept.keys():
            with contextlib.suppress(OSError):
                path.unlink()
        return list(kept.values())

    def _cell_folder(self, cell: CellKey) -> Path:
        return self._folder.joinpath("cells", *cell)

    def _paths(self, cell: CellKey) -> list[Path]:
        return sorted(self._cell_folder(cell).glob("*.json.gz"))

    def _source_path(self, digest: str) -> Path:
        return self._folder / "sources" / f"{digest}.gz"


def _has_miss(pack: Pack) -> bool:
    return any(record.missed for record in pack.files)


def _read(path: Path) -> Pack | None:
    try:
        pack = msgspec.convert(json.loads(gzip.decompress(path.read_bytes())), Pack)
    except _DAMAGE:
        return None
    is_whole = all(0 <= place < len(pack.traces) for record in pack.files for place in record.traces)
    return pack if pack.version == VERSION and is_whole and all(f.traces for f in pack.files if f.tests) else None
