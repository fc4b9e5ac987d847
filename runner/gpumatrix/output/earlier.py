"""Keeps the reports of the last few runs under .gpumatrix, since the next run replaces those in its folder.

They are hard links where possible, which cost no space until then. The event log stays out, so that no merge can take
a kept run for one of its shards.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import msgspec

from gpumatrix.checkout.state import state_folder
from gpumatrix.events.secrets import masker_for
from gpumatrix.matrix.model import Matrix
from gpumatrix.output import folder
from gpumatrix.reports.files import PAGE, REPORT_FILES, write_atomically
from gpumatrix.reports.stream import is_ci
from gpumatrix.reports.wording import verdict_sentence
from gpumatrix.verdict.model import Verdict

MOST_BYTES = 500 * 10**6
_MOST_RUNS, _MOST_ROUNDS = 10, 5  # counted apart, or a few minutes of --watch would push out the night's run
_STORE, _INDEX, _VERSION = "earlier", "run.json", 1
_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")
_ABANDONED_SECONDS = 3600


class Listing(msgspec.Struct):
    """What is stored of a run beside its reports."""

    version: int
    time: float
    command: str
    summary: str
    size: int
    is_round: bool
    out: str  # where it was written


def kept_runs(state_dir: Path) -> dict[Path, Listing]:
    """By folder, the latest first."""
    runs = {}
    for index in (state_dir / _STORE).glob(f"*/{_INDEX}"):
        with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError):
            run = msgspec.convert(json.loads(index.read_bytes()), Listing)
            if run.version == _VERSION and _NAME.fullmatch(index.parent.name):
                runs[index.parent] = run
    return dict(sorted(runs.items(), key=lambda item: item[1].time, reverse=True))


def page_of(place: Path, run: Listing) -> Path:
    """The one in the run's own folder while that is there, since none of its logs is missing."""
    with contextlib.suppress(OSError):
        own, kept = Path(run.out, PAGE).stat(), (place / PAGE).stat()
        if (own.st_size, own.st_mtime_ns) == (kept.st_size, kept.st_mtime_ns):
            return Path(run.out, PAGE)
    return place / PAGE


def keep(matrix: Matrix, out: Path, verdict: Verdict, *, is_round: bool = False) -> None:
    """Only a convenience, so a checkout that cannot be written does without."""
    if is_ci(os.environ) and not out.resolve().is_relative_to(matrix.state_dir.resolve()):
        return  # a job's own folder is kept by its CI system
    place = state_folder(matrix, _STORE) / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    command = shlex.join(["gpumatrix", *map(masker_for(matrix).text, sys.argv[1:])])
    try:
        place.mkdir(parents=True)
        size = _link_files(out, place)
        run = Listing(_VERSION, time.time(), command, verdict_sentence(verdict), size, is_round, str(out.resolve()))
        write_atomically(place / _INDEX, [json.dumps(msgspec.structs.asdict(run))])
        _drop_oldest(matrix.state_dir)
    except OSError:
        shutil.rmtree(place, ignore_errors=True)


def _link_files(out: Path, place: Path) -> int:
    """Returns their size. Past the limit, the largest logs are left out."""
    reports = [out / name for name in REPORT_FILES]
    others = sorted((path.lstat().st_size, path) for path in folder.logs_and_coverage(out) if not path.is_symlink())
    total, made = 0, {place}
    for size, path in [*((path.stat().st_size, path) for path in reports), *others]:
        if total + size > MOST_BYTES and path.name != PAGE:
            continue
        total += size
        copy = place / path.relative_to(out)
        if copy.parent not in made:
            copy.parent.mkdir(parents=True, exist_ok=True)
            made.add(copy.parent)
        try:
            os.link(path, copy)
        except OSError:  # another file system
            shutil.copy2(path, copy)
    return total


def _drop_oldest(state_dir: Path) -> None:
    counts, total = Counter[bool](), 0
    for place, run in kept_runs(state_dir).items():
        counts[run.is_round] += 1
        fits = counts[run.is_round] <= (_MOST_ROUNDS if run.is_round else _MOST_RUNS) and total + run.size <= MOST_BYTES
        if fits or not total:
            total += run.size
        else:
            remove(place)
    for place in (state_dir / _STORE).iterdir():  # of a command that was killed half way
        if _NAME.fullmatch(place.name) and not (place / _INDEX).exists():
            with contextlib.suppress(OSError):
                if time.time() - place.stat().st_mtime > _ABANDONED_SECONDS:
                    remove(place)


def remove(place: Path) -> None:
    (place / _INDEX).unlink(missing_ok=True)
    shutil.rmtree(place, ignore_errors=True)
