"""Gathers the warnings of all cells and shards, each kind once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gpumatrix.events.types import WarningEvent
from gpumatrix.verdict.cells import JudgedCell
from gpumatrix.verdict.model import WarningKind

_EXAMPLES = 5


def gather_warnings(cells: Sequence[JudgedCell]) -> tuple[WarningKind, ...]:
    """Those that most tests raised come first."""
    texts: dict[str, WarningEvent] = {}
    places: defaultdict[str, dict[tuple[str, str], None]] = defaultdict(dict)
    tests: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for judged in cells:
        logged = [event for part in judged.merged.parts for event in part.warnings] if judged.merged else []
        for event in logged:
            texts.setdefault(event.key, event)
            if event.on_import:
                places[event.key][judged.cell.key] = None
        for test in judged.merged.tests if judged.merged and logged else ():
            for key in test.attempts[-1].warned if test.attempts else ():
                places[key][judged.cell.key] = tests[key][test.planned.id] = None
    kinds = [
        WarningKind(
            event.category,
            event.message,
            event.place,
            targets=tuple(dict.fromkeys(target for target, _ in places[key])),
            cells=tuple(places[key]),
            tests=len(tests[key]),
            examples=tuple(tests[key])[:_EXAMPLES],
        )
        for key, event in texts.items()
        if key in places
    ]
    return tuple(sorted(kinds, key=lambda kind: (not kind.category, -kind.tests)))
