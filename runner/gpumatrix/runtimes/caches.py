"""The folders that outlive a container: models, pip's downloads, and where it finds the compilers' caches."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from gpumatrix.agent.compilers import COMPILERS, KEPT
from gpumatrix.errors import InfrastructureError
from gpumatrix.images.store import user_cache
from gpumatrix.matrix.model import Matrix, Mount
from gpumatrix.runtimes.scratch import scratch_folder

CACHE_FOLDER = "/gpumatrix/cache"

_BUILT_IN = {"HF_HOME": "huggingface", "TORCH_HOME": "torch"}
# pip refuses a cache whose top folder is another user's, so only what lies below that is shared.
_PIP_FOLDERS = ("http", "http-v2", "wheels")


@dataclass(frozen=True)
class CompilerFolders:
    """They have a folder for each compiler, which the package `caches` fills and keeps."""

    shared: Path
    keyed: Path  # the cell's own, for the caches that can go stale
    is_carried: bool = False  # under --cache
    has_agent: bool = True  # which takes away a cache that is not safe with the packages that it finds

    def variables(self, set_already: Container[str]) -> dict[str, str]:
        wanted = (each for each in COMPILERS if each.variable not in set_already and (self.has_agent or not each.needs))
        return {each.variable: str((self.keyed if each.key else self.shared) / each.folder) for each in wanted}


def usual_store() -> Path:
    return user_cache() / "gpumatrix" / "caches"


def cache_store(matrix: Matrix) -> Path:
    store = _usable(usual_store()) or matrix.state_dir / "caches"
    store.mkdir(mode=0o700, parents=True, exist_ok=True)
    return store


@contextmanager
def throwaway_caches(matrix: Matrix) -> Iterator[Path]:
    """Beside the lasting ones if possible, since an engine may not see this machine's temporary folder."""
    with ExitStack() as held:
        try:
            folder = held.enter_context(scratch_folder(cache_store(matrix)))
        except OSError:
            try:
                folder = held.enter_context(scratch_folder(Path(tempfile.gettempdir())))
            except OSError as error:
                raise InfrastructureError(f"cannot make a folder for caches: {error}. Set XDG_CACHE_HOME.") from error
        yield folder


def cache_mounts(
    matrix: Matrix, home: str, set_by_image: Container[str], other_user: str | None, compiled: CompilerFolders | None
) -> tuple[list[Mount], dict[str, str]]:
    """The mounts, with their folders made, and the variables that point at them. An image's own setting wins."""
    store = cache_store(matrix)
    if other_user:  # who could not write to the caller's
        store = store / "users" / quote(other_user, safe="")
    folders = {f"{CACHE_FOLDER}/{name}": store / name for var, name in _BUILT_IN.items() if var not in set_by_image}
    env = {var: f"{CACHE_FOLDER}/{name}" for var, name in _BUILT_IN.items() if var not in set_by_image}
    if "PIP_CACHE_DIR" not in set_by_image:
        env["PIP_CACHE_DIR"] = f"{CACHE_FOLDER}/pip"
        folders |= {f"{CACHE_FOLDER}/pip/{name}": store / "pip" / name for name in _PIP_FOLDERS}
    # The models alone: the folder above them also holds the caller's token.
    if "HF_HOME" in env and "HF_HUB_CACHE" not in set_by_image and not other_user and (hub := _usable(_hub_cache())):
        env["HF_HUB_CACHE"] = f"{CACHE_FOLDER}/huggingface-hub"
        folders[env["HF_HUB_CACHE"]] = hub
    if compiled:
        inside = replace(compiled, shared=Path(CACHE_FOLDER, "shared", KEPT), keyed=Path(CACHE_FOLDER, "keyed", KEPT))
        env |= inside.variables(set_by_image)
        folders |= {str(inside.shared): compiled.shared, str(inside.keyed): compiled.keyed}
        for path in compiled.variables(()).values() if other_user else ():
            os.chmod(path, 0o777)
    for path in matrix.caches:
        folders[home + path[1:] if path.startswith("~/") else path] = store / "named" / quote(path, safe="")
    store.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
        if other_user:
            folder.chmod(0o777)
    return [Mount(source, destination) for destination, source in folders.items()], env


def _hub_cache() -> Path:
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expanduser(named or Path(os.environ.get("HF_HOME") or user_cache() / "huggingface", "hub")))


def _usable(folder: Path) -> Path | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder.resolve() if os.access(folder, os.W_OK) else None
