"""Writes down what the scheduler does: to the event log, the per-test logs and the progress display."""

from __future__ import annotations

import base64
import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpumatrix.agent.clipping import clip
from gpumatrix.causes.classify import Causes
from gpumatrix.coverage.pieces import Packer
from gpumatrix.events.log import EventLog, cannot_write
from gpumatrix.events.secrets import Masker
from gpumatrix.events.types import RED, Outcome
from gpumatrix.execution.jobs import entry_names
from gpumatrix.output.folder import LOGS
from gpumatrix.planning.selection import CellKey, Choice
from gpumatrix.planning.shards import Plan
from gpumatrix.planning.tests import Test
from gpumatrix.reports.escaping import readable
from gpumatrix.reports.progress import Progress

# The per-test log has more. These keep the memory of a run with thousands of failures flat.
_IN_EVENTS = {"message": 4096, "traceback": 8192, "output": 4096}
# Every other field is masked. These hold gpumatrix's own words, which a short secret would spoil, or are masked apart.
_NOT_MASKED = {"status", "cause", "gpus", "might", "collection", "digest", "identity", "python", "packages"}
_NOT_MASKED |= {"entries", "tests", "visited", "coverage", "files"}


class FileJournal:
    def __init__(
        self, folder: Path, log: EventLog, choices: Sequence[Choice], progress: Progress, causes: Causes, masker: Masker
    ) -> None:
        self._folder, self._log, self._progress, self._causes, self._masker = folder, log, progress, causes, masker
        self._cells = {choice.key: (number, choice, choice.label) for number, choice in enumerate(choices)}
        self._advised: set[str] = set()
        self._packers: dict[CellKey, Packer] = {}
        self.patterns: set[str] = set()  # what the suites call a test file
        self.junit: dict[str, set[CellKey]] = {}  # where pytest was told to write its own, and by which cells

    def say(self, text: str) -> None:
        self._progress.say(self._masker.text(text))

    def record(self, cell: CellKey, kind: str, fields: dict[str, Any]) -> None:
        number, choice, label = self._cells[cell]
        if kind == "covered":
            if data := self._packers.setdefault(cell, Packer(self._masker.text)).pack(fields):
                self._log.add(kind, {"cell": number, "data": data})
            return
        if kind == "finished" and cell in self._packers:
            fields = {**fields, "pieces": self._packers[cell].count}
        self._log.add(kind, {"cell": number, **self._masked(fields)})
        if kind == "started":
            self._progress.cell_started(label, None, setting_up=bool(choice.group.setup))
        elif kind == "set-up":
            self._progress.cell_started(label, None)
        elif kind == "finished":
            self._progress.cell_finished(label, fields["seconds"])
        elif kind == "problem":
            self.say(f"[{label}] {fields['reason']}")

    def planned(self, cell: CellKey, plan: Plan, to_run: int, fields: dict[str, Any]) -> None:
        _, choice, label = self._cells[cell]
        self.patterns.update(fields.pop("patterns"))
        for path in fields.pop("junit"):
            self.junit.setdefault(path, set()).add(cell)
        mask = self._masker.text
        for options in (session["options"] for session in fields.get("coverage", ())):
            options["html:title"] = mask(options["html:title"])  # coverage expands variables in it
        tests = [self._row(test, shard) for test, shard in zip(plan.tests, plan.shards, strict=True)]
        digests = {"collection": plan.collection_digest, "digest": plan.digest}
        fields["by_value"] = sorted({test.function for test in plan.tests if test.family})
        self.record(cell, "plan", {"entries": entry_names(choice.group), **digests, "tests": tests, **fields})
        self._progress.cell_started(label, to_run)

    def revised(self, cell: CellKey, new: Sequence[Test], shard: int, gone: Sequence[int], growth: int) -> None:
        _, choice, label = self._cells[cell]
        tests = [self._row(test, shard) for test in new]
        self.record(cell, "cases", {"entries": entry_names(choice.group), "tests": tests, "gone": gone})
        self._progress.cell_grew(label, growth)

    def _row(self, test: Test, shard: int) -> list[object]:
        mask = self._masker.text
        return [test.entry, mask(test.id), test.case, shard, *_unless_evident(mask(test.function), test.id)]

    def test_started(self, cell: CellKey, worker: int, test: Test) -> None:
        self._progress.test_started(self._cells[cell][2], worker, self._masker.text(test.id))

    def test_finished(
        self, cell: CellKey, worker: int, test: Test, outcome: Outcome, final: bool, fields: dict[str, Any]
    ) -> None:
        number, choice, label = self._cells[cell]
        name = self._masker.text(test.id)
        fields = self._masked(fields)
        if outcome in RED or "output" in fields:
            fields["log"] = self._write_log(_stem(choice, test.entry, name), name, outcome, fields)
        if "files" in fields:
            fields["files"] = self._write_files(_stem(choice, test.entry, name), fields["files"])
        if outcome not in RED:
            fields.pop("output", None)
        for key, limit in _IN_EVENTS.items():
            if key in fields:
                fields[key] = clip(fields[key], limit)
        cause = fields.get("cause")
        if cause is not None and cause not in self._advised:
            self._advised.add(cause)
            self._log.add("advice", {"cause": cause, "text": self._causes.advice(cause)})
        self._log.add("attempt", {"cell": number, "outcome": outcome.value, "worker": worker, **fields})
        self._progress.test_finished(label, worker, name, outcome, final)

    def _masked(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value if key in _NOT_MASKED else self._masker.data(value) for key, value in fields.items()}

    def _write_log(self, stem: str, name: str, outcome: Outcome, fields: dict[str, Any]) -> str:
        """One file for each test, with its attempts in turn."""
        parts = [f"===== {name}: {outcome.value}", *(fields.get(key) for key in _IN_EVENTS)]
        return self._append(f"{stem}.log", (readable("\n\n".join(filter(None, parts))) + "\n\n").encode())

    def _write_files(self, stem: str, files: dict[str, str]) -> list[str]:
        """One folder for each attempt."""
        folder = next(name for turn in itertools.count(1) if not (self._folder / (name := f"{stem}-{turn}")).exists())
        written: list[str] = []
        for name, packed in files.items():
            safe = re.sub(r"[^\w.=+-]+|^\.", "_", self._masker.text(name), flags=re.ASCII)[-100:]
            safe = f"{len(written)}-{safe}" if (self._folder / folder / safe).exists() else safe
            content = self._masker.text(base64.b64decode(packed).decode("utf-8", "surrogateescape"))
            written.append(self._append(f"{folder}/{safe}", content.encode("utf-8", "surrogateescape")))
        return written

    def _append(self, relative: str, content: bytes) -> str:
        path = self._folder / relative
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(content)
        except OSError as error:
            raise cannot_write(path, error) from None
        return relative


def _stem(choice: Choice, entry: int, name: str) -> str:
    """CI systems refuse most characters of an id in a path."""
    digest = hashlib.sha256(f"{entry} {name}".encode("utf-8", "backslashreplace")).hexdigest()[:8]
    words = re.sub(r"[^A-Za-z0-9_]+", "-", name.rpartition("::")[2] or name).strip("-")[:40]
    return f"{LOGS}/{choice.target.name}-{choice.group.name}/{words}-{digest}"


def _unless_evident(function: str, node_id: str) -> tuple[str, ...]:
    return () if node_id.partition("[")[0] == function else (function,)
