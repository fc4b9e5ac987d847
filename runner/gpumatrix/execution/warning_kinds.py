"""Logs each kind of warning once for a cell, so that a test's attempt need only name it."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Iterable

from gpumatrix.agent.protocol import RaisedWarning
from gpumatrix.events.types import WarningEvent

_MOST_KINDS = 200
_VARYING = re.compile(r"0x[0-9a-f]+|\d+")
_FURTHER = ("", f"Warnings beyond the first {_MOST_KINDS} kinds were not kept.", "")


class WarningKinds:
    """Warnings from one line are of one kind if they differ only in their numbers."""

    def __init__(self, mask: Callable[[str], str], log: Callable[[WarningEvent], None]) -> None:
        self._mask, self._log = mask, log
        self._logged: set[str] = set()
        self._key = functools.lru_cache(1024)(self._find_key)

    def add(self, raised: Iterable[RaisedWarning], *, on_import: bool = False) -> tuple[str, ...]:
        """Returns their keys, which are alike in every shard."""
        keys: dict[str, None] = {}
        for warning in raised:
            if (key := self._key(*warning)) not in self._logged and len(self._logged) >= _MOST_KINDS:
                key, warning = self._key(*_FURTHER), _FURTHER
            if key not in self._logged:
                self._logged.add(key)
                self._log(WarningEvent(key, *warning, on_import))
            keys[key] = None
        return tuple(keys)

    def _find_key(self, category: str, message: str, place: str) -> str:
        kind = category, _VARYING.sub("0", self._mask(message)), self._mask(place)
        return hashlib.sha256(ascii(kind).encode()).hexdigest()[:10]
