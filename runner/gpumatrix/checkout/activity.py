"""When gpumatrix was at work in this checkout, which tells the files that tests wrote from everybody else's.

Each command keeps a small file under .gpumatrix fresh while it runs. All times are the file system's own.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.matrix.model import Matrix
from gpumatrix.output.folder import state_folder

_FOLDER = "activity"
_VERSION = 1
_BEAT_SECONDS = 0.25
_AFTER_LAST_BEAT = 2 * 10**9  # nanoseconds; a killed command's tests outlive it a little
_KEPT_ANYWAY = 3600 * 10**9


@dataclass(frozen=True)
class Spell:
    file: Path
    start: int
    last_beat: int
    ended: bool

    def holds(self, moment: int, *, surely: bool) -> bool:
        return self.start < moment <= self.last_beat + (0 if surely or self.ended else _AFTER_LAST_BEAT)


@contextlib.contextmanager
def at_work(matrix: Matrix) -> Iterator[None]:
    """A checkout that cannot be written does without."""
    file, over = state_folder(matrix, _FOLDER) / f"{os.urandom(6).hex()}.json", threading.Event()
    start = 0

    def note(*, ended: bool) -> None:
        with contextlib.suppress(OSError), file.open("r+") as opened:  # in place, so that no reader finds it empty
            opened.write(json.dumps({"version": _VERSION, "start": start, "ended": int(ended)}))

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


def spells_in(matrix: Matrix) -> list[Spell]:
    spells = []
    for file in (matrix.state_dir / _FOLDER).glob("*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(file.read_bytes())
            if stored["version"] == _VERSION:
                spells.append(Spell(file, int(stored["start"]), file.stat().st_mtime_ns, bool(stored["ended"])))
    return spells


def forget(spells: Iterable[Spell]) -> None:
    for spell in spells:
        if spell.last_beat < time.time_ns() - _KEPT_ANYWAY:
            with contextlib.suppress(OSError):
                spell.file.unlink()


def checkout_id(matrix: Matrix) -> str | None:
    """From a file that is made once. A path will not do, since all of a pipeline's machines use the same."""
    try:
        status = state_folder(matrix, ".gitignore").stat()
    except OSError:
        return None
    return f"{status.st_ino:x}-{status.st_ctime_ns:x}"
