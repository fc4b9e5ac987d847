"""Finds on this machine the files that were measured elsewhere. Only the same content will do."""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath

from gpumatrix.agent.coverage_data import digest_of

_INSTALLED = "-packages/"


class Sources:
    def __init__(self, root: Path, checkout: Callable[[], Iterable[Path]]) -> None:
        self._root, self._checkout = root, checkout
        self._found: dict[tuple[str, str], str] = {}
        self._digest_of = functools.cache(digest_of)

    def find(self, name: str, digest: str) -> str | None:
        """An installed copy counts as its original, and the copies in several environments as one file."""
        key = name.rpartition(_INSTALLED)[2], digest
        if key not in self._found:
            same = next((path for path in self._candidates(name) if self._digest_of(str(path)) == digest), None)
            if same is None:
                return None
            self._found[key] = os.path.realpath(same)
        return self._found[key]

    def _candidates(self, name: str) -> Iterator[Path]:
        if os.path.isabs(name) or _INSTALLED in name:
            theirs = PurePath(name.rpartition(_INSTALLED)[2]).parts
            shared = {path: _common_end(path.parts, theirs) for path in self._by_name.get(PurePath(name).name, ())}
            least = 2 if name.endswith("/__init__.py") else 1  # these are often alike
            alike = [path for path, count in shared.items() if count >= least]
            yield from sorted(alike, key=lambda path: (-shared[path], len(path.parts), path))
        yield self._root / name

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in self._checkout():
            found[path.name].append(path)
        return found


def _common_end(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, reversed(one), reversed(other)))))
