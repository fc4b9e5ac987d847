"""The state of the whole checkout, to tell whether two runs are of the same code and data."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.checkout import activity
from gpumatrix.checkout.files import Listing, list_checkout
from gpumatrix.events.log import FILE_NAME
from gpumatrix.events.types import Checkout, SourceFile
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.ownership import is_ours
from gpumatrix.reports.files import REPORT_FILES

_CODE = (".py", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".sh", ".toml", ".ini", ".cfg")
_REPORTS = {Path(name).suffix: name for name in (*REPORT_FILES, FILE_NAME)}
# A GPU waits meanwhile, so data is read only within limits.
_READ_WHOLE = 16 << 20
_READ_IN_ALL = 512 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 16 << 10


@dataclass(frozen=True)
class Source:
    commit: str | None
    digest: str  # of the code alone
    checkout: Checkout


def read_source(matrix: Matrix, *, untracked: bool = True) -> Source:
    listing = list_checkout(matrix)
    if not untracked and listing.commit:
        listing.untracked.clear()
    reader = _Reader(listing.top)
    files = {name: reader.describe(name) for name in listing.edited}
    files |= _untracked(matrix, listing, reader)
    files |= {name: SourceFile(digest=commit) for name, commit in listing.repositories.items()}
    code = [*listing.edited, *(name for name in listing.untracked if name.endswith(_CODE))]
    root = matrix.root.resolve()
    names = [matrix.path.name, *(os.path.relpath(listing.top / name, root) for name in code)]
    return Source(
        listing.commit, _digest(root, names, listing.commit or ""), Checkout(activity.checkout_id(matrix), files)
    )


def _untracked(matrix: Matrix, listing: Listing, reader: _Reader) -> dict[str, SourceFile]:
    spells, found, telling = activity.spells_in(matrix), {}, set()
    for name in sorted(listing.untracked):
        path, is_code = listing.top / name, name.endswith(_CODE)
        try:
            status = path.stat()
        except OSError:
            continue
        if not stat.S_ISREG(status.st_mode) or is_ours(path, _REPORTS.get(path.suffix)):
            continue
        during = next((spell for spell in spells if spell.holds(status.st_ctime_ns, surely=is_code)), None)
        telling.add(during)
        if is_code or (status.st_size and not during):  # an empty file is a lock, or the like
            found[name] = reader.describe(name)
        if during:
            found.setdefault(name, SourceFile()).written = True
    activity.forget(set(spells) - telling)
    # Code that appears beside other code is more likely somebody's work, saved while the tests ran.
    code = [name for name in (*listing.tracked, *found) if name.endswith(_CODE)]
    sources = {"", *(os.path.dirname(name) for name in code if name not in found or not found[name].written)}
    for name in code:
        if name in found and os.path.dirname(name) in sources:
            found[name].written = False
    return found


class _Reader:
    def __init__(self, top: Path) -> None:
        self._top, self._left = top, _READ_IN_ALL

    def describe(self, name: str) -> SourceFile:
        path = self._top / name
        try:
            status = path.stat()
            size = status.st_size
            if not stat.S_ISREG(status.st_mode):
                return SourceFile(digest=_short(os.fsencode(os.readlink(path))))
            if name.endswith(_CODE):
                return SourceFile(size, _short(path.read_bytes()))
            if self._left <= 0:
                return SourceFile(size, stamp=status.st_mtime_ns)
            with path.open("rb") as file:
                if size <= _READ_WHOLE:
                    self._left -= size
                    return SourceFile(size, _short(file.read()))
                self._left -= _SAMPLES * _SAMPLE_BYTES
                places = ((size - _SAMPLE_BYTES) * at // (_SAMPLES - 1) for at in range(_SAMPLES))
                samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in places)
                return SourceFile(size, _short(samples), stamp=status.st_mtime_ns)
        except OSError:
            return SourceFile(digest="absent")


def _short(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _digest(root: Path, files: Iterable[str], commit: str) -> str:
    digest = hashlib.sha256(commit.encode())
    for file in sorted(set(files)):
        digest.update(os.fsencode(file) + b"\0")
        with contextlib.suppress(OSError):
            if (root / file).is_file():
                with (root / file).open("rb") as opened:
                    while block := opened.read(1 << 20):
                        digest.update(block)
    return digest.hexdigest()[:16]
