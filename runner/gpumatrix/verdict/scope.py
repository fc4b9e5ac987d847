"""Which of a cell's tests a run asked for, and whether several runs together asked for all."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from gpumatrix.agent.node_ids import is_within
from gpumatrix.events.shapes import Scope
from gpumatrix.verdict.runs import Part, Run

EVERYTHING = "."


def scope_of(run: Run) -> Scope:
    if "scope" in run.header:
        return msgspec.convert(run.header["scope"], Scope)
    return Scope([] if run.header["filtered"] else [EVERYTHING])


def collects(scope: Scope, entry: str | None, name: str) -> bool:
    """Whether all the tests within that name were collected, though pytest may then have deselected some."""
    return not scope.one_case and _has_entry(scope, entry) and any(is_within(name, asked) for asked in scope.within)


def cover(planned: Sequence[Part], names: Sequence[str]) -> bool:
    """Whether every test within those names is in the plan of one of them."""
    if any(not part.run.header["filtered"] or part.listing["commands"] for part in planned):
        return True
    scopes = [(part, scope_of(part.run)) for part in planned]
    for entry in {entry for part in planned if part.plan for entry in part.plan["entries"]}:
        seen = {test.id for part, scope in scopes if _has_entry(scope, entry) for test in part.tests}
        for name in names:
            is_one_test = name in seen and "::" in name
            if not is_one_test and not any(_lacks_nothing(part, scope, entry, name, seen) for part, scope in scopes):
                return False
    return bool(planned)


def _has_entry(scope: Scope, entry: str | None) -> bool:
    return not scope.entries or entry in scope.entries


def _lacks_nothing(part: Part, scope: Scope, entry: str | None, name: str, seen: set[str]) -> bool:
    left_out = part.left_out if scope.deselects else ()
    is_made_up_for = all(test in seen for test in left_out if is_within(test, name))
    return not scope.failed and collects(scope, entry, name) and is_made_up_for
