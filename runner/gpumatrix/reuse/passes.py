"""Looks up a cell's test files in its records, and finds for each the passes that hold, or why it must run."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpumatrix.events.types import Attempt, Outcome, Reused
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.selection import Choice
from gpumatrix.reports.wording import duration
from gpumatrix.reuse.changes import Changes
from gpumatrix.reuse.records import FileRecord, Pack
from gpumatrix.reuse.settings import first_difference
from gpumatrix.reuse.snapshot import Snapshot
from gpumatrix.reuse.store import Store

File = tuple[str | None, str]  # its entry's name, and its path
Case = tuple[str, str]  # function, and the digest of its parameters
Check = Callable[[Pack, FileRecord], str | None]  # a further reason against a record
_CLOCK_SLACK = 3600.0


class Situation(NamedTuple):
    """What a run is about to test."""

    matrix: Matrix
    choice: Choice
    snapshot: Snapshot
    settings: dict[str, str]
    only: list[str] | None  # the paths that narrow its collection
    expressions: tuple[str, str] = ("", "")  # of -k and -m


class Passes:
    def __init__(self, store: Store, now: Situation) -> None:
        self._store, self._now = store, now
        self.packs = store.packs(now.choice.key)
        self._changes: dict[int, Changes] = {}
        self._records: dict[File, list[tuple[Pack, FileRecord]]] = defaultdict(list)
        for pack in self.packs:
            for record in pack.files:
                self._records[record.entry, record.file].append((pack, record))

    def changes_since(self, pack: Pack) -> Changes:
        if id(pack) not in self._changes:
            now = self._now
            self._changes[id(pack)] = Changes(pack, now.snapshot, now.matrix, now.choice, self._store.source)
        return self._changes[id(pack)]

    def find(
        self, file: File, cases: Mapping[Case, str | None], check: Check, packs: Sequence[Pack] | None = None
    ) -> dict[Case, Attempt] | str:
        """An attempt for each case, or else why the file runs. Shards leave a record for each part of a file.

        A case whose values look different in each process goes by the id that `cases` has for it.
        """
        by_id = {name: case for case, name in cases.items()}
        records = [pair for pair in self._records.get(file, ()) if packs is None or any(pair[0] is p for p in packs)]
        if any(record.missed for _, record in records):
            return "reuse has missed a failure in it"
        found: dict[Case, Attempt] = {}
        why = None
        for pack, record in records:
            if not record.tests:
                return why or record.refusal
            if against := self.unlike(pack) or check(pack, record) or self.changes_since(pack).reason_for(record):
                why = why or against
                continue
            reused = Reused(pack.commit, pack.time)
            # A conftest may skip some tests unless -k or -m asks for them.
            is_alike = pack.expressions == self._now.expressions
            for test in (test for test in record.tests if is_alike or test.attempt.outcome is not Outcome.SKIPPED):
                case = test.function, test.case
                case = case if case in cases else by_id.get(test.id, case)
                found.setdefault(case, replace(test.attempt, reused=reused))
            if found.keys() >= cases.keys():
                return found
        return why or ("some of its tests have no pass yet" if records else "it has no record")

    def unlike(self, pack: Pack) -> str | None:
        if pack.only is not None and pack.only != self._now.only:
            return "it passed with other files collected"
        return first_difference(pack.settings, self._now.settings)

    def too_old(self, pack: Pack) -> str | None:
        most = self._now.choice.group.reuse or 0.0
        return None if -_CLOCK_SLACK < time.time() - pack.time <= most else f"its pass is older than {_span(most)}"


def _span(seconds: float) -> str:
    return f"{seconds / 86400:g} days" if seconds >= 2 * 86400 else duration(seconds)
