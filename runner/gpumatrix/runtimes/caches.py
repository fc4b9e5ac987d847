"""The folders that outlive a container: models, compiled kernels and pip's downloads.

Some caches go stale when the code changes. Each cell gets its own of those, with a key for what they were made from.
The key is taken away while the cache is in use, and written when the run ends. So a cache is not trusted after a run
that was killed, or during which the code was edited. A cache that stays empty needs no key, and costs no time.
"""

from __future__ import annotations

import fcntl
import functools
import hashlib
import itertools
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from gpumatrix.agent.plugins.gpu_libraries import KEYED, KeyedCache
from gpumatrix.checkout.code_files import CodeFiles, UnknownCode, importable_folders, read_code_files
from gpumatrix.checkout.files import project_top
from gpumatrix.checkout.git import top_of_checkout
from gpumatrix.errors import InfrastructureError
from gpumatrix.images.image import Image
from gpumatrix.images.store import user_cache
from gpumatrix.matrix.model import Group, Matrix, Mount
from gpumatrix.runtimes.caller import variables_without_secrets
from gpumatrix.runtimes.interface import Runtime
from gpumatrix.runtimes.scratch import remove_tree, scratch_folder

CACHE_FOLDER = "/gpumatrix/cache"

_BUILT_IN = {
    "HF_HOME": "huggingface",
    "TORCH_HOME": "torch",
    "TRITON_CACHE_DIR": "triton",
    "CUDA_CACHE_PATH": "cuda",
}
# pip refuses a cache whose top folder is another user's, so only what lies below that is shared.
_PIP_FOLDERS = ("http", "http-v2", "wheels")

_KEY_VERSION = 1
_UNUSED_SECONDS = 14 * 24 * 3600
# These tell one terminal or job from the next, and nothing about the code.
_SESSION_VARIABLE = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|DOCKER_CONFIG"
    r"|(TERM|TMUX|SSH_|XDG_SESSION|DBUS_|VSCODE_|CI_|GITHUB_|RUNNER_|GITLAB_|BUILDKITE|SLURM).*"
)

_ReadCode = Callable[[Path, tuple[Path, ...]], CodeFiles]


def cache_store(matrix: Matrix) -> Path:
    store = _usable(user_cache() / "gpumatrix" / "caches") or matrix.state_dir / "caches"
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
    matrix: Matrix, home: str, set_by_image: Container[str], other_user: str | None, keyed: Path | None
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
    for cache in KEYED:
        if keyed and cache.variable not in set_by_image:
            env[cache.variable] = f"{CACHE_FOLDER}/{cache.folder}"
            folders[env[cache.variable]] = keyed / cache.folder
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


@dataclass(frozen=True)
class _CellCaches:
    place: Path  # holds the keys, which tests do not see
    group: Group
    image: Image
    since: float

    @property
    def folder(self) -> Path:
        return self.place / "caches"


class KeyedCaches:
    """Gives each cell a folder for the caches that can go stale, and empties those whose key has changed."""

    def __init__(self, runtime: Runtime) -> None:
        self._matrix = runtime.matrix
        self._on_this_machine = runtime.name == "process"
        self._cells: dict[str, _CellCaches] = {}
        self._held = ExitStack()
        self._guard = threading.Lock()

    def folder_for(self, cell: str, group: Group, image: Image) -> Path:
        """Ask as the cell starts, since the code may have changed while it waited."""
        with self._guard:
            if cell not in self._cells:
                try:
                    self._cells[cell] = self._open(self._take_place(cell), group, image)
                except OSError:  # a folder that cannot be written or locked
                    place = self._held.enter_context(throwaway_caches(self._matrix))
                    self._cells[cell] = self._open(place, group, image)
            return self._cells[cell].folder

    def close(self) -> None:
        read = functools.cache(read_code_files)
        with self._guard, self._held:
            for caches in self._cells.values():
                for cache in KEYED:
                    with suppress(OSError):
                        if _has_files(caches.folder / cache.folder) and (key := self._key(caches, cache, read)):
                            (caches.place / f"{cache.folder}.key").write_text(key)

    def _take_place(self, cell: str) -> Path:
        """Runs of one cell at the same time get one each."""
        store = cache_store(self._matrix) / "keyed"
        store.mkdir(exist_ok=True)
        if not self._cells:
            _remove_unused(store)
        name = _digest([str(self._matrix.path), cell, self._on_this_machine])
        places = (store / f"{name}-{number}" for number in itertools.count())
        return next(place for place in places if _lock(place, self._held))

    def _open(self, place: Path, group: Group, image: Image) -> _CellCaches:
        caches, read = _CellCaches(place, group, image, time.time()), functools.cache(read_code_files)
        for cache in KEYED:
            folder, key = caches.folder / cache.folder, place / f"{cache.folder}.key"
            is_fresh = key.exists() and key.read_text(errors="replace") == self._key(caches, cache, read)
            key.unlink(missing_ok=True)
            if not is_fresh and folder.exists() and any(folder.iterdir()):
                # Moved first, since another user's files cannot be removed.
                remove_tree(folder.rename(place / f"stale-{os.urandom(4).hex()}"))
            folder.mkdir(parents=True, exist_ok=True)
        return caches

    def _key(self, caches: _CellCaches, cache: KeyedCache, read: _ReadCode) -> str | None:
        group, image = caches.group, caches.image
        if group.setup or group.commands:  # which may install anything
            return None
        top = project_top(self._matrix)
        try:
            code = read(top_of_checkout(top) or top, self._code_elsewhere(caches))
        except UnknownCode:
            return None
        if code.last_change > caches.since:
            return None
        files = sorted(item for item in code.stamps.items() if cache.follows_python or not item[0].endswith(".py"))
        inherited = variables_without_secrets(self._matrix) if self._on_this_machine else {}
        variables = sorted(item for item in inherited.items() if not _SESSION_VARIABLE.fullmatch(item[0]))
        settings = [image.reference, image.digest, image.env, group.env, group.entries, group.user, variables]
        return f"{_KEY_VERSION} {_digest([settings, files])}\n"

    def _code_elsewhere(self, caches: _CellCaches) -> tuple[Path, ...]:
        """What the image's digest does not cover."""
        if not self._on_this_machine:
            return tuple(mount.source for mount in self._matrix.mounts)
        named = (
            self._matrix.root / entry.workdir / folder
            for entry in caches.group.entries
            for folder in entry.env.get("PYTHONPATH", "").split(os.pathsep)
        )
        return (*importable_folders(caches.image.reference), *named)


def _lock(place: Path, held: ExitStack) -> bool:
    place.mkdir(exist_ok=True)
    with ExitStack() as stack, suppress(BlockingIOError):
        fcntl.flock(stack.enter_context((place / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.utime(place)
        held.push(stack.pop_all())
        return True
    return False


def _remove_unused(store: Path) -> None:
    """Such as those of a checkout that is gone."""
    for place in store.iterdir():
        with suppress(OSError), ExitStack() as held:
            if time.time() - place.stat().st_mtime > _UNUSED_SECONDS and _lock(place, held):
                remove_tree(place.rename(store / f"stale-{os.urandom(4).hex()}"))


def _has_files(folder: Path) -> bool:
    return any(files for _, _, files in os.walk(folder))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
