"""Lists the project's files: those beside the matrix, and all in its checkout that the commit does not account for."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.checkout.git import git, top_of_checkout, untracked_files
from gpumatrix.checkout.pytest_settings import configured_from
from gpumatrix.matrix.model import Matrix

_NEVER_THE_PROJECT = frozenset({"__pycache__", "node_modules", "site-packages"})
_BUILT = frozenset({"build", "dist"})
_MOST_FILES = 200_000
_SUBMODULE = "160000 "  # as a file's mode
# What tools leave about. A hidden folder is some tool's cache.
_LITTER = re.compile(
    r"(^|/)(\.[^/]*|__pycache__|node_modules|gpumatrix-(logs|coverage|jobs)|[^/]*\.egg-info)/"
    r"|(^|/)(\.coverage(\.[^/]*)?|\.DS_Store|\.nfs\w+|\.[^/]*\.(sw[a-p]|tmp)|nohup\.out|slurm-[^/]*\.out)$"
    r"|(~|\.pyc|\.log)$"
)
_MARKS_A_TOOLS_FOLDER = ("/pyvenv.cfg", "/conda-meta/history", "/CACHEDIR.TAG")


@dataclass
class Listing:
    """Names are relative to `top`."""

    top: Path
    commit: str | None
    tracked: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)
    untracked: list[str] = field(default_factory=list)
    repositories: dict[str, str] = field(default_factory=dict)  # those within, if not at the commit that it records


def commit_of(folder: Path) -> str | None:
    head = git(folder, "rev-parse", "HEAD")
    return head[0].strip() if head else None


def beside_matrix(matrix: Matrix) -> list[str]:
    tracked = git(matrix.root, "ls-files", "-z")
    return tracked + untracked_files(matrix.root) if tracked else walk(matrix.root)


def list_checkout(matrix: Matrix) -> Listing:
    named = _around_the_tests(matrix)
    top = top_of_checkout(matrix.root)
    commit = commit_of(top) if top else None
    listing = Listing(top or named, commit)
    if commit:
        _add_repository(listing, "")
    # The project may lie, ignored, in a checkout of something else.
    inside = os.path.join(os.path.relpath(named, listing.top), "")
    if not any(inside.startswith(("./", "../")) or name.startswith(inside) for name in listing.tracked):
        listing = Listing(named, None, untracked=_not_ignored(named, walk(named, built=())))
    tools = tuple(
        name.removesuffix(m) + "/" for name in listing.untracked for m in _MARKS_A_TOOLS_FOLDER if name.endswith(m)
    )
    listing.untracked = [name for name in listing.untracked if not name.startswith(tools) and not _LITTER.search(name)]
    return listing


def walk(root: Path, built: Collection[str] = _BUILT) -> list[str]:
    """`built` names folders to leave out at any depth. At the top, those of a build always are."""
    found: list[str] = []
    for folder, folders, files in os.walk(root):
        is_top = folder == str(root)
        if (("pyvenv.cfg" in files or "conda-meta" in folders) and not is_top) or len(found) > _MOST_FILES:
            folders.clear()
            continue
        left_out = {*_NEVER_THE_PROJECT, *(_BUILT if is_top else built)}
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in left_out)
        prefix = "" if is_top else os.path.relpath(folder, root)
        found += [os.path.join(prefix, name) for name in files]
    return found


def _around_the_tests(matrix: Matrix) -> Path:
    """The folder that holds the matrix and all that it names by a relative path."""
    names = {group.workdir for group in matrix.groups.values()}
    names |= {name for g in matrix.groups.values() for entry in g.entries for name in (entry.workdir, *entry.tests)}
    above = [os.path.normpath(matrix.root / name) for name in names if name.startswith("..")]
    return Path(os.path.commonpath([matrix.root, *above])).resolve()


def _add_repository(listing: Listing, prefix: str) -> None:
    folder = listing.top / prefix
    within = {}
    for line in git(folder, "ls-files", "-z", "--stage") or ():
        facts, _, name = line.partition("\t")
        listing.tracked.append(prefix + name)
        if facts.startswith(_SUBMODULE):
            within[f"{prefix}{name}/"] = facts.split()[1]
    edited = git(folder, "diff", "-z", "--name-only", "--no-renames", "--ignore-submodules=dirty", "HEAD", "--") or ()
    listing.edited += [prefix + name for name in edited]
    for name in git(folder, "ls-files", "-z", "--others", "--exclude-standard") or ():
        if not name.endswith("/"):
            listing.untracked.append(prefix + name)
        elif not _LITTER.search(name):  # a repository that is no submodule
            within[prefix + name] = ""
    for name, recorded in within.items():
        commit = commit_of(listing.top / name) if os.path.exists(listing.top / name / ".git") else None
        if commit != recorded or name[:-1] in listing.edited:
            listing.repositories[name[:-1]] = commit or "absent"
        if commit:
            _add_repository(listing, name)


def _not_ignored(top: Path, names: list[str]) -> list[str]:
    if not (top / ".gitignore").is_file():
        return names
    from pathspec import GitIgnoreSpec

    try:
        rules = GitIgnoreSpec.from_lines((top / ".gitignore").read_text("utf-8", "surrogateescape").splitlines())
    except (OSError, ValueError):
        return names
    return [name for name in names if not rules.match_file(name)]


def project_top(matrix: Matrix) -> Path:
    return Path(os.path.commonpath([configured_from(matrix.root), *named_paths(matrix), *_installed(matrix)]))


def named_paths(matrix: Matrix) -> set[Path]:
    """The groups' tests and working folders that are on this machine."""
    names = {group.workdir for group in matrix.groups.values()}
    for entry in (entry for group in matrix.groups.values() for entry in group.entries):
        names |= {entry.workdir, *(test.partition("::")[0].partition("*")[0] for test in entry.tests)}
    paths = {Path(os.path.normpath(matrix.root / name)) for name in names if not os.path.isabs(name)}
    return {path for path in paths if os.path.lexists(path)}


def _installed(matrix: Matrix) -> set[Path]:
    specs = (spec for group in matrix.groups.values() for spec in group.images.values())
    return {spec.install.folder for spec in specs if spec.install}
