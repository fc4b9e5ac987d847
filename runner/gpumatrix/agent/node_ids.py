"""Relates the names of tests. The host uses this too, so it does not import pytest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

Name = Sequence[str]  # function, case, id


def is_within(node_id: str, wanted: str) -> bool:
    """Whether a test is, or lies under, a folder, file, class or function."""
    return wanted == "." or node_id == wanted or (node_id.startswith(wanted) and node_id[len(wanted)] in "/:[")


def in_both(ones: Sequence[str], others: Sequence[str]) -> list[str]:
    """The names of the tests that lie within a name of each list."""
    return [a if is_within(a, b) else b for a in ones for b in others if is_within(a, b) or is_within(b, a)]


def match(theirs: Sequence[Name], mine: Sequence[Name], *, by_position: bool = True) -> list[int | None]:
    """For each test that another process collected, the place of the same test in this collection."""
    by_case = {(function, case): place for place, (function, case, _) in enumerate(mine)}
    places = [by_case.get((function, case)) for function, case, _ in theirs]
    if None not in places:
        return places
    # The rest have values that differ from process to process: go by id, or else by position.
    claimed = set(places)
    by_id = {name[2]: place for place, name in enumerate(mine) if place not in claimed}
    places = [by_id.pop(name[2], None) if place is None else place for name, place in zip(theirs, places)]
    spare: dict[str, list[int]] = defaultdict(list)
    for unclaimed in by_id.values():
        spare[mine[unclaimed][0]].append(unclaimed)
    unmatched: dict[str, list[int]] = defaultdict(list)
    for index, place in enumerate(places):
        if place is None:
            unmatched[theirs[index][0]].append(index)
    for function, indices in unmatched.items():
        if by_position and len(indices) == len(spare[function]):
            for index, place in zip(indices, spare[function]):
                places[index] = place
    return places
