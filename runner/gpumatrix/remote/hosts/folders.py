"""Describes a folder's files by content, so that the two ends of a link can find where their folders differ."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.checkout.digests import sha256_of
from gpumatrix.reports.files import write_atomically

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

LINK = "link"  # as a kind; any other is a file's mode
Files = Mapping[str, str]  # by name: the kind, a space, and a digest or a link's target

_VERSION = 1
_BUCKETS = 256
# A file that has changed more lately may change again without getting another time.
_SETTLED_NS, _SETTLED_IN_WHOLE_SECONDS_NS = 50 * 10**6, 2 * 10**9


class Index:
    """Remembers each file's digest for as long as its size and times stay the same."""

    def __init__(self, top: Path, path: Path) -> None:
        self.top, self._path = top, path
        self.known: dict[str, tuple[str, str]] = {}  # by name: its size and times, and then its description
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(path.read_bytes())
            if stored["version"] == _VERSION:
                self.known = {name: (stamp, text) for name, (stamp, text) in stored["files"].items()}

    def describe(self, names: Iterable[str]) -> dict[str, str]:
        """Those that are files or links. It forgets all others."""
        top, now, before, found = os.path.join(self.top, ""), time.time_ns(), self.known, {}
        for name in names:
            try:
                status = os.lstat(top + name)
                stamp, changed = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}", status.st_ctime_ns
                if name in before and before[name][0] == stamp:
                    found[name] = before[name]
                elif text := self._read(top + name, status.st_mode):
                    is_settled = now - changed > (_SETTLED_NS if changed % 10**9 else _SETTLED_IN_WHOLE_SECONDS_NS)
                    found[name] = stamp * is_settled, text
            except (FileNotFoundError, NotADirectoryError):
                continue
        self.known = found
        if found != before:
            with contextlib.suppress(OSError):
                self.save()
        return {name: text for name, (_, text) in found.items()}

    def save(self) -> None:
        write_atomically(self._path, [json.dumps({"version": _VERSION, "files": self.known}, separators=(",", ":"))])

    def _read(self, path: str, mode: int) -> str | None:
        if stat.S_ISLNK(mode):
            target = os.readlink(path)
            if os.path.isabs(target) and Path(target).is_relative_to(self.top):  # the copy lies elsewhere
                target = os.path.relpath(target, os.path.dirname(path))
            return f"{LINK} {target}"
        if not stat.S_ISREG(mode):
            return None
        return f"{mode & 0o777:o} {sha256_of(path).hexdigest()[:20]}"


def in_buckets(files: Files) -> list[dict[str, str]]:
    """Only the buckets that differ have to be compared name by name."""
    buckets: list[dict[str, str]] = [{} for _ in range(_BUCKETS)]
    for name, text in files.items():
        buckets[zlib.crc32(name.encode("utf-8", "surrogateescape")) % _BUCKETS][name] = text
    return buckets


def digest_of(bucket: Files) -> str:
    return hashlib.sha256(json.dumps(bucket, sort_keys=True).encode()).hexdigest()[:16]


def all_files(top: Path) -> list[str]:
    start = len(os.path.join(top, ""))
    return [os.path.join(parent, name)[start:] for parent, _, names in os.walk(top) for name in names]


class IgnoreFiles:
    """The .gitignore files under a folder, for where there is no git to ask."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._rules: dict[str, GitIgnoreSpec | None] = {}

    def ignores(self, name: str) -> bool:
        """A folder's name ends in a slash."""
        starts = [0, *(at + 1 for at, character in enumerate(name[:-1]) if character == "/")]
        for start in reversed(starts):
            rules = self._rules_in(name[:start])
            if rules and (verdict := rules.check_file(name[start:]).include) is not None:
                return verdict
        return False

    def _rules_in(self, folder: str) -> GitIgnoreSpec | None:
        if folder not in self._rules:
            self._rules[folder] = None
            with contextlib.suppress(OSError, ValueError):
                lines = (self._top / folder / ".gitignore").read_text("utf-8", "surrogateescape").splitlines()
                from pathspec import GitIgnoreSpec

                self._rules[folder] = GitIgnoreSpec.from_lines(lines)
        return self._rules[folder]
