"""The state of the whole checkout, to tell whether two runs are of the same code and data.

Files that tests wrote must not count. So each command keeps a small file under .gpumatrix/activity fresh while it runs,
and a file that changed meanwhile is taken for a test's. All times are the file system's own.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from gpumatrix.checkout.digests import sha256_of
from gpumatrix.checkout.files import Listing, list_checkout
from gpumatrix.events.types import Checkout, SourceFile
from gpumatrix.matrix.model import Matrix

CODE = (".py", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".sh", ".toml", ".ini", ".cfg")
# A GPU waits meanwhile, so data is read only within limits.
_READ_WHOLE = 16 << 20
_READ_IN_ALL = 512 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 16 << 10

_ACTIVITY_FOLDER = "activity"
_ACTIVITY_VERSION = 1
_BEAT_SECONDS = 0.25
_AFTER_LAST_BEAT = 2 * 10**9  # nanoseconds; a killed command's tests outlive it a little
_ACTIVITY_KEPT = 3600 * 10**9


class CheckoutState(Struct, frozen=True):
    commit: str | None
    digest: str  # of the code alone
    checkout: Checkout
    listing: Listing


def state_folder(matrix: Matrix, name: str) -> Path:
    """A place in .gpumatrix, which this makes and hides from git."""
    with contextlib.suppress(OSError):
        matrix.state_dir.mkdir(exist_ok=True)
        ignore = matrix.state_dir / ".gitignore"
        if not ignore.exists():
            ignore.write_text("*\n")
    return matrix.state_dir / name


def read_state(matrix: Matrix, is_report: Callable[[Path], bool], *, untracked: bool = True) -> CheckoutState:
    """gpumatrix's own reports, which `is_report` tells, are no part of it."""
    listing = list_checkout(matrix)
    if not untracked and listing.commit:
        listing.untracked.clear()
    digester = _FileDigester(listing.top)
    files = {name: digester.describe(name) for name in listing.edited}
    files |= _untracked(matrix, listing, digester, is_report)
    files |= {name: SourceFile(digest=commit) for name, commit in listing.repositories.items()}
    code = [*listing.edited, *(name for name in listing.untracked if name.endswith(CODE))]
    root = matrix.root.resolve()
    names = [matrix.path.name, *(os.path.relpath(listing.top / name, root) for name in code)]
    digest = _digest(root, names, listing.commit or "")
    return CheckoutState(listing.commit, digest, Checkout(_checkout_id(matrix), files), listing)


def _untracked(
    matrix: Matrix, listing: Listing, digester: _FileDigester, is_report: Callable[[Path], bool]
) -> dict[str, SourceFile]:
    activities, found, needed = _read_activities(matrix), {}, set()
    for name in sorted(listing.untracked):
        path, is_code = listing.top / name, name.endswith(CODE)
        try:
            status = path.stat()
        except OSError:
            continue
        if not stat.S_ISREG(status.st_mode) or is_report(path):
            continue
        during = next((each for each in activities if each.covers(status.st_ctime_ns, surely=is_code)), None)
        needed.add(during)
        if is_code or (status.st_size and not during):  # an empty file is a lock, or the like
            found[name] = digester.describe(name)
        if during:
            found.setdefault(name, SourceFile()).written = True
    for activity in set(activities) - needed:
        if activity.last_beat < time.time_ns() - _ACTIVITY_KEPT:
            with contextlib.suppress(OSError):
                activity.file.unlink()
    # Code that appears beside other code is more likely somebody's work, saved while the tests ran.
    code = [name for name in (*listing.tracked, *found) if name.endswith(CODE)]
    sources = {"", *(os.path.dirname(name) for name in code if name not in found or not found[name].written)}
    for name in code:
        if name in found and os.path.dirname(name) in sources:
            found[name].written = False
    return found


class _FileDigester:
    def __init__(self, top: Path) -> None:
        self._top, self._left = top, _READ_IN_ALL

    def describe(self, name: str) -> SourceFile:
        path = self._top / name
        try:
            status = path.stat()
            size = status.st_size
            if not stat.S_ISREG(status.st_mode):
                return SourceFile(digest=_short(os.fsencode(os.readlink(path))))
            if name.endswith(CODE):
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
                sha256_of(root / file, digest)
    return digest.hexdigest()[:16]


class _Activity(Struct, frozen=True):
    """The time for which one command ran."""

    file: Path
    start: int
    last_beat: int
    ended: bool

    def covers(self, moment: int, *, surely: bool) -> bool:
        return self.start < moment <= self.last_beat + (0 if surely or self.ended else _AFTER_LAST_BEAT)


@contextlib.contextmanager
def record_activity(matrix: Matrix) -> Iterator[None]:
    """Records that a command is running. A checkout that cannot be written does without."""
    file, over = state_folder(matrix, _ACTIVITY_FOLDER) / f"{os.urandom(6).hex()}.json", threading.Event()
    start = 0

    def note(*, ended: bool) -> None:
        with contextlib.suppress(OSError), file.open("r+") as opened:  # in place, so that no reader finds it empty
            opened.write(json.dumps({"version": _ACTIVITY_VERSION, "start": start, "ended": int(ended)}))

    def beat() -> None:
        while not over.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(file)

    with contextlib.suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        file.touch()
        start = file.stat().st_mtime_ns
    note(ended=False)
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()
        note(ended=True)


def _read_activities(matrix: Matrix) -> list[_Activity]:
    activities = []
    for file in (matrix.state_dir / _ACTIVITY_FOLDER).glob("*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(file.read_bytes())
            if stored["version"] == _ACTIVITY_VERSION:
                activities.append(_Activity(file, int(stored["start"]), file.stat().st_mtime_ns, bool(stored["ended"])))
    return activities


def _checkout_id(matrix: Matrix) -> str | None:
    """From a file that is made once. A path will not do, since all of a pipeline's machines use the same."""
    try:
        status = state_folder(matrix, ".gitignore").stat()
    except OSError:
        return None
    return f"{status.st_ino:x}-{status.st_ctime_ns:x}"
