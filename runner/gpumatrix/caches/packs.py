"""The file in which entries travel: a compressed pack, named after its time and its content, and never changed."""

from __future__ import annotations

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from gpumatrix.agent.processes import write_all
from gpumatrix.caches.entries import Entry, read_unnoticed

NAME = re.compile(r"(\d{13})-([0-9a-f]{32})\.pack")
LARGEST_ENTRY = 1 << 30
_LARGEST_PACK = 2 * LARGEST_ENTRY
_TRITON_GROUP = b"/__grp__"  # lists a kernel's files by their full paths
_HERE = b"\0"

_Time = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class Damaged(Exception):
    pass


class PackedFile(msgspec.Struct, array_like=True):
    name: bytes
    written_ns: _Time  # ninja compares it with its log
    is_executable: bool
    data: bytes


class PackedEntry(msgspec.Struct, array_like=True):
    name: bytes
    used: _Time
    files: list[PackedFile]

    @property
    def size(self) -> int:
        return sum(len(file.name) + len(file.data) for file in self.files)

    def holds(self, text: bytes) -> bool:
        return any(text in file.data or text in file.name for file in self.files)


class Pack(msgspec.Struct, omit_defaults=True):
    shelf: str  # so that it is no use under another key
    entries: list[PackedEntry]
    used: dict[bytes, _Time] = {}  # for the entries of older packs
    compression: float = 1.0  # known once it is read


def time_of(pack: Path) -> float:
    """Not the file's own time, which CI systems do not keep."""
    return int(pack.name[:13]) / 1000


def write_pack(pack: Pack, folder: Path, when: float) -> Path:
    data = zlib.compress(msgspec.msgpack.encode(pack), 1)
    path = folder / f"{round(when * 1000):013}-{_digest(data)}.pack"
    draft = folder / f"{path.name}.{os.urandom(4).hex()}.part"
    try:
        draft.write_bytes(data)
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_pack(path: Path, shelf: str) -> Pack:
    if path.stat().st_size > _LARGEST_PACK:
        raise Damaged
    data = path.read_bytes()
    if not path.name.endswith(f"-{_digest(data)}.pack"):
        raise Damaged
    try:
        pack = msgspec.msgpack.decode(zlib.decompressobj().decompress(data, _LARGEST_PACK), type=Pack)
    except (zlib.error, msgspec.DecodeError) as error:
        raise Damaged from error
    if pack.shelf != shelf or not all(_stays_inside(file.name) for entry in pack.entries for file in entry.files):
        raise Damaged
    pack.compression = min(len(data) / (1 + sum(entry.size for entry in pack.entries)), 2.0)
    return pack


def packed(entry: Entry, top: Path) -> PackedEntry:
    files = []
    for name, status in entry.files.items():
        file = PackedFile(
            os.fsencode(name),
            max(status.st_mtime_ns, 0),
            bool(status.st_mode & 0o100),
            read_unnoticed(f"{top}/{name}", status),
        )
        if _TRITON_GROUP in file.name:
            file.data = file.data.replace(_in_json(top), _HERE)
        files.append(file)
    return PackedEntry(os.fsencode(entry.name), max(int(entry.last_use), 0), files)


def unpack(entries: Iterable[PackedEntry], top: Path) -> None:
    """Into a folder that has no links. A file's time of access is set back, so that the next read moves it."""
    start, made = os.fsencode(top) + b"/", set()
    for file in (file for entry in entries for file in entry.files):
        path = start + file.name
        if (folder := path.rpartition(b"/")[0]) not in made:
            os.makedirs(folder, exist_ok=True)
            made.add(folder)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if file.is_executable else 0o666)
        try:
            write_all(descriptor, file.data.replace(_HERE, _in_json(top)) if _TRITON_GROUP in file.name else file.data)
            os.utime(descriptor, ns=(file.written_ns, file.written_ns))
        finally:
            os.close(descriptor)


def _stays_inside(name: bytes) -> bool:
    return b"\0" not in name and {b"", b".", b".."}.isdisjoint(name.split(b"/"))


def _in_json(folder: Path) -> bytes:
    return json.dumps(str(folder))[1:-1].encode()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
