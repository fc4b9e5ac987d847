"""`--changed-since`: the groups that a change leaves out."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from gpumatrix.checkout.triggers import Triggers
from gpumatrix.errors import UsageError
from gpumatrix.git import git, top_of_checkout
from gpumatrix.matrix.model import Matrix

_SUBMODULE = "160000"  # as a file's mode


class _CannotTell(Exception):
    pass


def left_out_since(matrix: Matrix, ref: str, say: Callable[[str], None]) -> dict[str, str]:
    """The reason for each group. Where git cannot tell, none is left out."""
    try:
        changed = _changed_files(matrix.root, ref)
        untouched = Triggers(matrix).untouched_by(changed)
    except (_CannotTell, UsageError) as error:
        say(f"every group runs, since the changes from {ref} cannot be told: {error}")
        return {}
    files = f"{len(changed):,} file{'s' * (len(changed) != 1)}"
    say(f"{files} changed since {ref}, which leaves out {len(untouched):,} of {len(matrix.groups):,} groups")
    return dict.fromkeys(untouched, f"nothing in its paths has changed since {ref}")


def _changed_files(root: Path, ref: str) -> list[str]:
    """From the merge base to the files as they are now, relative to `root`. A rename changes both of its names."""
    top = top_of_checkout(root)
    if top is None:
        raise _CannotTell(f"git is not installed, or does not take {root} for a checkout")
    commit = git(top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    base = commit and git(top, "merge-base", commit[0].strip(), "HEAD")
    if not base:
        why = "it shares no commit with HEAD" if commit else "git knows no such commit"
        if git(top, "rev-parse", "--is-shallow-repository") == ["true\n"]:
            why += ", and this clone is shallow; `git fetch --unshallow` gets the rest"
        raise _CannotTell(why)
    raw = git(top, "diff", "-z", "--raw", "--no-renames", "--ignore-submodules=none", base[0].strip(), "--")
    untracked = git(top, "ls-files", "-z", "--others", "--exclude-standard")
    if raw is None or untracked is None:
        raise _CannotTell("`git diff` failed")
    tracked = raw[1::2]
    for modes, name in zip(raw[::2], tracked, strict=True):
        if _SUBMODULE in modes.lstrip(":").split()[:2] and not os.path.exists(top / name / ".git"):
            raise _CannotTell(f"the submodule {name} has changed, and is not checked out")
    names = [name for name in (*tracked, *untracked) if ".gpumatrix" not in name.split("/")]
    # A submodule changes as one name, which stands for all that it holds.
    for module in [name for name in names if os.path.isdir(top / name) and not os.path.islink(top / name)]:
        held = git(top / module, "ls-files", "-z", "--recurse-submodules") or ()
        names += [os.path.join(module, name) for name in (".git", *held)]
    return [os.path.relpath(top / name, root) for name in dict.fromkeys(names)]
