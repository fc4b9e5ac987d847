"""Where the files go that pytest was told to write, such as with --junitxml. The host writes them, after merging."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.selection import CellKey
from gpumatrix.runtimes.interface import Runtime


def junit_files(
    asked: Mapping[str, Collection[CellKey]], matrix: Matrix, runtime: Runtime | None, say: Callable[[str], None]
) -> dict[Path, Collection[CellKey]]:
    found = {}
    for path, cells in asked.items():
        if here := on_this_machine(matrix, runtime, path):
            found[here] = cells
        else:
            say(f"--junitxml names {path}, which is gone with the container; use junit.xml among the reports")
    return found


def on_this_machine(matrix: Matrix, runtime: Runtime | None, path: str) -> Path | None:
    """From a path as the tests see it. None for one that only their container has."""
    if not os.path.isabs(path) or runtime is None or runtime.name == "process":
        return matrix.root / path
    around = [mount for mount in matrix.mounts if Path(path).is_relative_to(mount.destination)]
    mount = max(around, key=lambda mount: len(mount.destination), default=None)
    return None if mount is None else mount.source / Path(path).relative_to(mount.destination)
