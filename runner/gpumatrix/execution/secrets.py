"""Keeps secrets out of all that is shown or stored."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from gpumatrix.execution.spellings import Search, cut_off, spellings, whole
from gpumatrix.matrix.model import Matrix

MASK = "***"


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        found = [spelling for secret in sorted(set(secrets)) if secret.strip() for spelling in spellings(secret)]
        self._spellings = sorted(found, key=len, reverse=True)  # one may lie within another
        self._whole = [whole(spelling) for spelling in self._spellings]

    @cached_property
    def _cut_off(self) -> list[Search]:
        return [part for spelling in self._spellings for part in cut_off(spelling)]

    def text(self, text: str) -> str:
        for search in self._whole:
            text = search.replace(text, MASK)
        for search in self._cut_off if self._whole and "..." in text else ():
            text = search.replace(text, MASK)
        return text

    def data(self, value: Any) -> Any:
        if not self._whole:
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        return value


def masker_for(matrix: Matrix) -> Masker:
    return Masker(os.environ.get(name, "") for name in matrix.secrets)
