"""The worktree in which commits are tried, and what each commit needs there besides its own files.

It lies in the user's cache, since within their checkout pytest would find today's settings above an old commit. Its
path is the same each time, so that a host sends and builds little again.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from gpumatrix.bisection.repository import Repository
from gpumatrix.checkout.files import named_inputs, paths_in_groups
from gpumatrix.checkout.git import SUBMODULE
from gpumatrix.checkout.state import state_folder
from gpumatrix.errors import UsageError
from gpumatrix.images.requirements import RequirementsGatherer
from gpumatrix.images.store import user_cache
from gpumatrix.matrix.load import load_matrix
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.selection import Selection, select
from gpumatrix.runtimes.scratch import remove_tree
from gpumatrix.signals import stop_signals
from gpumatrix.text import read_toml

_SHARED_STATE = ("environments", "images", "builds")  # so that nothing is built twice, and `clean` finds all of it
_PLACEHOLDER = re.compile(r"\.git\w+|\.keep|README(\.\w+)?")
_SOURCE_FOLDERS = (".", "src", "python", "lib")
_NO_LIBRARY = ("test", "tests", "benchmarks", "examples", "docs", "scripts", "tools")


class Unusable(Exception):
    """A commit cannot be tried. Its text says why."""


@contextlib.contextmanager
def worktree_of(users: Repository, matrix: Matrix, say: Callable[[str], None]) -> Iterator[Worktree]:
    store = user_cache().resolve() / "gpumatrix" / "bisect" / hashlib.sha256(os.fsencode(users.top)).hexdigest()[:12]
    store.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{store}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another bisect of this checkout")
            fcntl.flock(lock, fcntl.LOCK_EX)
        worktree = Worktree(users, matrix, store, lock.fileno())
        worktree.remove()  # what a killed search left
        try:
            users.do("worktree", "add", "--detach", "--no-checkout", worktree.git.top, "HEAD")
            yield worktree
        finally:
            with stop_signals():
                worktree.remove()


class Worktree:
    def __init__(self, users: Repository, matrix: Matrix, store: Path, lock: int) -> None:
        self.users, self._matrix, self._store, self.lock = users, matrix, store, lock
        self.git = Repository(self._place_of(users.top))
        self.matrix_file = self._place_of(matrix.path)
        self.is_sent = False  # to a host
        self.borrows_matrix = False
        self._lent = {*_inputs(matrix), *(p for p in paths_in_groups(matrix) if not p.is_relative_to(users.top))}
        self._mounted = {mount.source for mount in matrix.mounts}
        self._copied_folders: list[str] = []
        # By their folders, relative to the matrix's.
        self.packages = dict(self._packages())
        self.distributions = {canonicalize_name(name) for name in (*self.packages, *_project_names(matrix))}
        for folder in self.packages.values():  # a build writes these, and the package may not import without them
            self._lent |= {(matrix.root / folder).resolve() / name for name in ("_version.py", "version.py")}

    def remove(self) -> None:
        """Not with `git worktree prune`, which would also forget a worktree of the user's on an absent disk."""
        remove_tree(self._store)
        self.users.ask("worktree", "remove", "--force", "--force", self.git.top)

    def lend(self, path: Path) -> bool:
        """Gives every commit this file of the user's, if git does not track it."""
        self._lent.add(path)
        return path.is_file() and self._is_only_the_users(path)

    def check_out(self, commit: str, selection: Selection, newest: str, *, is_end: bool) -> None:
        """A commit without the cell gets a later matrix, but only if one of the two ends needs that too."""
        kept = [word for name in (".gpumatrix", *self._copied_folders) for word in ("-e", name)]
        _switch(self.git, commit, kept)
        _check_out_submodules(self.git, self.users)
        for path in sorted(self._lent | self._mounted):
            if path != self._matrix.path and self._is_only_the_users(path):
                self._bring(path)
        if not self._has_cell(selection):
            self.borrows_matrix |= is_end
            if not (self.borrows_matrix and self._borrow_matrix(commit, newest, selection)):
                raise Unusable("has no matrix with this target and group that fits its files")
        state = self.matrix_file.parent / ".gpumatrix"
        if not state.exists():
            state.mkdir()
            for name in _SHARED_STATE:
                state_folder(self._matrix, name).mkdir(exist_ok=True)
                (state / name).symlink_to(self._matrix.state_dir / name)

    def _place_of(self, path: Path) -> Path:
        """The folders above the checkout are there too, for a matrix that names `../data`."""
        return self._store / path.relative_to(path.anchor)

    def _has_cell(self, selection: Selection) -> bool:
        if not self.matrix_file.is_file():
            return False
        try:
            matrix = load_matrix(self.matrix_file)
        except UsageError as error:
            raise Unusable(f"has a mistake in its matrix: {error}".replace(f"{self.git.top}/", "")) from None
        try:
            return bool(select(matrix, selection))
        except UsageError:
            return False

    def _borrow_matrix(self, commit: str, newest: str, selection: Selection) -> bool:
        """The earliest that will do, so that the commit which adds it changes nothing. The user's own comes last."""
        inputs = [path for path in named_inputs(self._matrix) if path.is_relative_to(self.users.top)]
        lacking = [path for path in inputs if path == self._matrix.path or not self._place_of(path).exists()]
        for source in [*self.users.commits("--reverse", f"{commit}..{newest}", "--", str(self._matrix.path)), None]:
            for path in filter(self._make_room_for, lacking):
                stored = source and self.users.ask("cat-file", "blob", f"{source}:{path.relative_to(self.users.top)}")
                if stored is not None:
                    self._place_of(path).write_bytes(os.fsencode(stored))
                elif source is None:
                    shutil.copy(path, self._place_of(path))
            with contextlib.suppress(Unusable):
                if self._has_cell(selection):
                    return True
        return False

    def _is_only_the_users(self, path: Path) -> bool:
        if not path.exists() or self.users.top.is_relative_to(path):
            return False
        if not path.is_relative_to(self.users.top):
            return True
        # Within a submodule, only that knows what it tracks.
        tracked = Repository(path.parent).ask("ls-files", "-z", "--", path.name) or ""
        return all(_PLACEHOLDER.fullmatch(os.path.basename(name)) for name in tracked.split("\0")[:-1])

    def _bring(self, path: Path) -> None:
        """Data to mount may be large, so it is linked unless a host needs it. A container cannot follow other links."""
        place, is_inside = self._place_of(path), path.is_relative_to(self.users.top)
        is_link = not is_inside or (path in self._mounted and not (self.is_sent and not self._is_ignored(path)))
        has_own = place.is_file() or (place.is_dir() and any(not _PLACEHOLDER.fullmatch(n) for n in os.listdir(place)))
        is_version_of_absent_package = path.name.endswith("version.py") and not place.parent.exists()
        if has_own or is_version_of_absent_package or not self._make_room_for(path):
            return
        if is_link:
            place.symlink_to(path)
        elif path.is_dir():
            shutil.copytree(path, place, ignore_dangling_symlinks=True)
            self._copied_folders.append("/" + re.sub(r"([*?[\\])", r"\\\1", str(path.relative_to(self.users.top))))
        else:
            shutil.copy(path, place)

    def _is_ignored(self, path: Path) -> bool:
        return not self.users.names("ls-files", "--others", "--exclude-standard", "--", path)

    def _make_room_for(self, path: Path) -> bool:
        """False if its place lies behind a link, which may lead to the user's own files."""
        place = self._place_of(path)
        if not place.parent.resolve().is_relative_to(self._store):
            return False
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.is_dir() and not place.is_symlink():
            remove_tree(place)
        place.unlink(missing_ok=True)
        return True

    def _packages(self) -> Iterator[tuple[str, str]]:
        tracked = {self.users.top / name for name in self.users.names("ls-files") if name.endswith("/__init__.py")}
        homes = {(base / name).resolve() for base in (self.users.top, self._matrix.root) for name in _SOURCE_FOLDERS}
        for folder in sorted(file.parent for file in tracked if file.parents[1] / file.name not in tracked):
            if folder.parent in homes and folder.name.isidentifier() and folder.name not in _NO_LIBRARY:
                yield folder.name, os.path.relpath(folder, self._matrix.root)


def _inputs(matrix: Matrix) -> Iterator[Path]:
    """What the images are built from, beyond the code."""
    yield from named_inputs(matrix)
    for spec in (spec for group in matrix.groups.values() for spec in group.images.values()):
        gatherer = RequirementsGatherer(matrix.root)
        for path in spec.requirements:
            gatherer.include(path, "image.requirements", ())
        yield from gatherer.names
        yield from (install.folder for install in spec.install)
        yield from filter(None, [spec.context])
        if spec.name and spec.name.endswith(".sif"):
            yield Path(spec.name)


def _project_names(matrix: Matrix) -> Iterator[str]:
    specs = (spec for group in matrix.groups.values() for spec in group.images.values())
    for folder in {matrix.root, *(install.folder for spec in specs for install in spec.install)}:
        yield str(read_toml(folder / "pyproject.toml").get("project", {}).get("name", ""))


def _switch(git: Repository, commit: str, kept: Collection[str] = ()) -> None:
    """What an earlier commit's tests or builds left must go."""
    git.do("checkout", "--quiet", "--force", "--detach", commit)
    git.do("clean", "-ffdxq", *kept)


def _check_out_submodules(git: Repository, users: Repository) -> None:
    """From the user's copies. `git submodule update` would download each again, and write to their settings."""
    for line in git.names("ls-files", "--stage"):
        if not line.startswith(SUBMODULE):
            continue
        commit, name = line.split()[1], line.partition("\t")[2]
        removed = users.top / users.do("rev-parse", "--git-path", f"modules/{name}").strip()
        source = Repository(users.top / name if (users.top / name / ".git").exists() else removed)
        if not source.top.exists():  # the user does without it too
            continue
        module = Repository(git.top / name)
        if not (module.top / ".git").exists():
            git.do("clone", "--quiet", "--shared", "--no-checkout", source.top, module.top)
        if module.ask("cat-file", "-e", f"{commit}^{{commit}}") is None:
            origin = (source.ask("config", "remote.origin.url") or "").strip()
            if all(module.ask("fetch", "--quiet", "--", place, commit) is None for place in (source.top, origin)):
                raise Unusable(f"needs commit {commit[:10]} of the submodule {name}, which cannot be fetched")
        _switch(module, commit)
        _check_out_submodules(module, source)
