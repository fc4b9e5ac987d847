"""Asks git about a checkout."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path


def top_of_checkout(folder: Path) -> Path | None:
    top = git(folder, "rev-parse", "--show-toplevel")
    return Path(top[0].removesuffix("\n")) if top else None


def git(root: Path, *arguments: str) -> list[str] | None:
    """Its output, split at NULs; None if it failed."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments], cwd=root, capture_output=True, stdin=subprocess.DEVNULL
        )
    except OSError:
        return None
    return None if done.returncode else [name for name in os.fsdecode(done.stdout).split("\0") if name]


def untracked_files(folder: Path) -> list[str]:
    """Those that git does not ignore, less hidden ones at the top and virtual environments."""
    files = git(folder, "ls-files", "-z", "--others", "--exclude-standard") or []
    environments = tuple(file.removesuffix("pyvenv.cfg") for file in files if file.endswith("/pyvenv.cfg"))
    return [file for file in files if not file.startswith((".", *environments))]
