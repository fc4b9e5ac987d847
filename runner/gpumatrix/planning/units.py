"""Groups tests into the smallest pieces that may move between shards and workers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from gpumatrix.matrix.model import Split
from gpumatrix.planning.tests import Test


def units(tests: Sequence[Test], chosen: Iterable[int], split: Split) -> list[list[int]]:
    """Places in `tests`. Units, and the tests within each, keep pytest's order."""
    whole = {(test.entry, test.function) for test in tests if test.whole}
    leader: dict[int, int] = {}
    first_with: dict[Hashable, int] = {}

    def find(place: int) -> int:
        while leader[place] != place:
            leader[place] = leader[leader[place]]
            place = leader[place]
        return place

    for place in chosen:
        leader[place] = place
        for bond in _bonds(tests[place], split, whole):
            one, other = find(first_with.setdefault(bond, place)), find(place)
            leader[max(one, other)] = min(one, other)
    grouped: dict[int, list[int]] = {}
    for place in leader:
        grouped.setdefault(find(place), []).append(place)
    return list(grouped.values())


def _bonds(test: Test, split: Split, whole: set[tuple[int, str]]) -> list[Hashable]:
    bonds: list[Hashable] = []
    if split == "file":
        bonds.append((test.entry, "file", test.file))
    elif split == "class" and test.function.count("::") > 1:
        bonds.append((test.entry, "class", *test.function.split("::")[:2]))
    if whole and (test.entry, test.function) in whole:
        bonds.append((test.entry, "function", test.function))
    if test.together is not None:
        bonds.append((test.entry, "group", test.together))
    if test.chain is not None:
        bonds.append((test.entry, "chain", test.chain))
    return bonds
