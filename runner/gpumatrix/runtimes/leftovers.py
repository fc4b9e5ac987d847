"""For `clean`: finds what the runtimes have left. Nothing counts by its place alone: it must bear gpumatrix's mark."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.agent.processes import everyone, read_proc
from gpumatrix.images.engine import CONTAINER_LABEL, IMAGE_LABEL, OWNER_LABEL, PROJECT_LABEL, owner_is_dead
from gpumatrix.images.store import is_held, sif_store, venv_store
from gpumatrix.matrix.model import Matrix
from gpumatrix.runtimes.scratch import abandoned_in, remove_tree

if TYPE_CHECKING:
    from docker import APIClient

_ENVIRONMENT = re.compile(r"[0-9a-f]{24}(?=$|-[0-9a-f]{6}$|\.lock$)")
_SIF = re.compile(r"[0-9a-f]{24}(-\w+)?\.sif")
_BEING_MADE = "a run is making it"


@dataclass(frozen=True)
class Leftover:
    kind: str
    name: str
    remove: Callable[[], object]
    in_use: str | None = None  # why it must stay
    entry: str | None = None  # its name among the `ProjectImages`


def containers(api: APIClient, root: Path | None) -> Iterator[Leftover]:
    """Those of the project at `root`, or else of all."""
    for found in api.containers(all=True, filters={"label": CONTAINER_LABEL}):
        labels = found["Labels"]
        if OWNER_LABEL in labels and (root is None or labels.get(PROJECT_LABEL) == str(root)):
            is_over = found["State"] in ("exited", "dead") or owner_is_dead(labels[OWNER_LABEL])
            remove = partial(api.remove_container, found["Id"], v=True, force=True)
            name = f"{found['Id'][:12]} ({labels[CONTAINER_LABEL]})"
            yield Leftover("container", name, remove, None if is_over else "its run goes on")


def images(api: APIClient, only: Container[str] | None) -> Iterator[Leftover]:
    """By tag. An image that somebody built on one of ours inherits the label, but has no such tag."""
    for found in api.images(filters={"label": IMAGE_LABEL}):
        for reference in found.get("RepoTags") or ():
            tag = reference.rpartition(":")[2]
            if tag.partition("-")[0] == found["Labels"][IMAGE_LABEL] and (only is None or tag in only):
                yield Leftover("image", reference, partial(api.remove_image, reference), entry=tag)


def sif_files(only: Container[str] | None) -> Iterator[Leftover]:
    store = sif_store()
    for name in sorted({f"{path.name.partition('.')[0]}.sif" for path in store.glob("*.sif*")}):
        if _SIF.fullmatch(name) and (only is None or name in only):
            file = store / name
            parts = [file, Path(f"{file}.lock"), file.with_suffix(".source"), *store.glob(f"{file.stem}.*.part")]
            yield Leftover("image", str(file), partial(_remove, parts), _BEING_MADE if is_held(file) else None, name)


def environments(matrix: Matrix) -> Iterator[Leftover]:
    store = venv_store(matrix)
    by_digest: dict[str, list[Path]] = {}
    for path in sorted(store.glob("*")):
        if digest := _ENVIRONMENT.match(path.name):
            by_digest.setdefault(digest[0], []).append(path)
    # One environment may lie on another, so any that runs keeps them all.
    running = any(read_proc(f"/proc/{pid}/cmdline").startswith(f"{matrix.state_dir}{os.sep}") for pid in everyone())
    for name, paths in by_digest.items():
        in_use = _BEING_MADE if is_held(store / name) else "tests are running" if running else None
        yield Leftover("environment", str(store / name), partial(_remove, paths), in_use)
    for folder in list(abandoned_in(matrix.state_dir / "overlays")):
        yield Leftover("environment", str(folder), partial(_remove, [folder]))


def scratch_folders() -> Iterator[Leftover]:
    for folder in list(abandoned_in(Path(tempfile.gettempdir()))):
        yield Leftover("container", str(folder), partial(_remove, [folder]))


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            remove_tree(path)
            if path.exists():
                path.rmdir()  # for the error
        else:
            path.unlink(missing_ok=True)
