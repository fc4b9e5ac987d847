"""Where the files go that pytest was told to write, as with --junitxml. The host writes them, for all workers."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.selection import CellKey
from gpumatrix.runtimes.interface import Runtime


@dataclass(frozen=True)
class PytestFiles:
    matrix: Matrix
    runtime: Runtime | None
    junit: Mapping[str, Collection[CellKey]]  # the paths of --junitxml as the tests see them, with their cells

    def locate(self, path: str) -> Path | None:
        """From a path as the tests see it to this machine's. None for one that only their container has."""
        if not os.path.isabs(path) or self.runtime is None or self.runtime.name == "process":
            return self.matrix.root / path
        around = [mount for mount in self.matrix.mounts if Path(path).is_relative_to(mount.destination)]
        mount = max(around, key=lambda mount: len(mount.destination), default=None)
        return None if mount is None else mount.source / Path(path).relative_to(mount.destination)
