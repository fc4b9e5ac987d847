"""Pieces of coverage as the event log holds them: compressed, which also gives each a checksum."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Callable
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from gpumatrix.agent.plugins.coverage_data import NewCoverage
from gpumatrix.agent.protocol import CoveragePiece
from gpumatrix.events.json_files import NOT_JSON, WRONG_SHAPE, decode

_MOST_BYTES = 1 << 28
_Line = Annotated[int, msgspec.Meta(ge=0, lt=1 << 24)]
_End = Annotated[int, msgspec.Meta(gt=-(1 << 24), lt=1 << 24)]  # below 0, a way into or out of a function
Hit = TypeVar("Hit")


class Piece(msgspec.Struct, Generic[Hit]):
    files: dict[str, tuple[str, str]]  # digest and coverage plugin, by name
    hits: dict[str, dict[str, list[Hit]]]  # by context and name


class Packer:
    """For one cell, whose workers cover much the same."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask
        self._covered = NewCoverage()
        self.count = 0

    def pack(self, piece: CoveragePiece) -> str | None:
        """None if it holds nothing new."""
        for name, (digest, plugin) in piece["files"].items():
            self._covered.add_file(name, digest, plugin)
        for context, files in piece["hits"].items():
            for name, hits in files.items():
                hashable = [hit if isinstance(hit, int) else tuple(hit) for hit in hits]
                self._covered.add_hits(self._mask(context), name, hashable)
        new = self._covered.take()
        if new is None:
            return None
        self.count += 1
        return base64.b64encode(zlib.compress(json.dumps(new, separators=(",", ":")).encode(), 3)).decode()


def unpack(packed: str, branch: bool) -> Piece[Any] | None:
    """None if it is damaged, or of the other kind."""
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_BYTES)
        piece: Piece[Any] = decode(text, Piece[tuple[_End, _End]] if branch else Piece[_Line])
    except (*NOT_JSON, WRONG_SHAPE, ValueError, zlib.error):
        return None
    return piece
