"""What a GPU library was built for, read from its files. Importing it would be slow, and might start CUDA."""

from __future__ import annotations

import os
import re
import sys
import types
from typing import NamedTuple

from .clipping import read_file
from .packages import in_folders

# With a file that is mapped into each process that has imported it.
LIBRARIES = {"torch": r"_C\.[^/]*so", "jaxlib": r"[^/]*\.so", "cupy": r"_core/[^/]*\.so"}


class Build(NamedTuple):
    name: str
    cuda: int | None  # the major version; None for a build without CUDA


def imported() -> list[str]:
    """The folders of those that this process has imported. A test may have put anything in their place."""
    modules = [sys.modules.get(name) for name in LIBRARIES]
    files = [vars(module).get("__file__") for module in modules if type(module) is types.ModuleType]
    return [file.rpartition("/")[0] for file in files if isinstance(file, str)]


def build_in(folder: str) -> Build | None:
    """None where its files do not say."""
    parent, library = os.path.split(folder)
    if library == "torch":
        source = read_file(os.path.join(folder, "version.py"))
        version = re.search(r"^__version__\b.*= *['\"](.+)['\"]", source, re.MULTILINE)
        cuda = re.search(r"^cuda\b.*= *(?:None|['\"](\d+))", source, re.MULTILINE)
        return Build(f"torch {version[1]}", int(cuda[1]) if cuda[1] else None) if version and cuda else None
    beside = in_folders([parent])
    named = {"jaxlib": r"jax-cuda(\d+)-(?:plugin|pjrt)", "cupy": r"cupy-cuda(\d\d)\w+"}.get(library)
    if named is None:
        return None
    builds = [Build(f"{name} {beside[name]}", int(found[1])) for name in beside if (found := re.fullmatch(named, name))]
    if not builds and library == "jaxlib" and "cuda" not in beside.get("jaxlib", "cuda"):
        return Build(f"jaxlib {beside['jaxlib']}", None)
    return min(builds, key=lambda build: build.cuda or 0, default=None)
