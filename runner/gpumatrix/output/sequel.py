"""The journal of a run that follows another in its folder."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from gpumatrix.events.outcome import Outcome
from gpumatrix.execution.journal import FileJournal
from gpumatrix.output.earlier import cannot_resume
from gpumatrix.output.failed import Memory
from gpumatrix.output.folder import LOGS
from gpumatrix.planning.selection import CellKey
from gpumatrix.planning.tests import Test
from gpumatrix.verdict.agreement import package_difference
from gpumatrix.verdict.runs import Run


class SequelJournal(FileJournal):
    def follow(self, resumed: Sequence[Run], memory: Memory) -> None:
        """`memory` has the logs that were kept from earlier runs."""
        self._installed = {key: part.installed for run in resumed for key, part in run.parts.items() if part.installed}
        self._kept = {(cell, t.entry, t.id): t.files for cell, tests in memory.items() for t in tests if t.files}

    def record(self, cell: CellKey, kind: str, fields: dict[str, Any]) -> None:
        is_comparable = kind == "packages" and cell in self._installed
        if is_comparable and (what := package_difference(self._installed[cell], fields)):
            raise cannot_resume(self._folder, f"{'/'.join(cell)} would run different {what}")
        super().record(cell, kind, fields)

    def test_finished(
        self, cell: CellKey, worker: int, test: Test, outcome: Outcome, final: bool, fields: dict[str, Any]
    ) -> None:
        if self._kept:
            entries = self._cells[cell][1].group.entries
            key = cell, entries[test.entry].name if entries else None, self._masker.text(test.id)
            self._remove(self._kept.pop(key, []))
        super().test_finished(cell, worker, test, outcome, final, fields)

    def _remove(self, names: Sequence[str]) -> None:
        for path in (self._folder / name for name in names):
            with contextlib.suppress(OSError):
                if path.resolve().is_relative_to((self._folder / LOGS).resolve()):
                    path.unlink()
                    path.parent.rmdir()
