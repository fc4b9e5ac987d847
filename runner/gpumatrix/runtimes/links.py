"""Mounts what the tests' links point at. pytest passes over a dangling link in silence."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpumatrix.matrix.model import Mount

_THE_IMAGES_OWN = ("/bin", "/dev", "/etc", "/lib", "/proc", "/sbin", "/sys", "/usr")


def place_inside(project: Mount, path: Path) -> str:
    return posixpath.normpath(posixpath.join(project.destination, os.path.relpath(path, project.source)))


def link_targets(tested: Iterable[Path], project: Mount) -> Iterator[Mount]:
    """For the links under these paths that leave the project."""
    for link in sorted({link for path in tested for link in _links_under(path)}):
        source = link.resolve()
        place = posixpath.normpath(posixpath.join(place_inside(project, link.parent), os.readlink(link)))
        is_shown = source.is_relative_to(project.source.resolve()) and Path(place).is_relative_to(project.destination)
        is_the_images = any(Path(place).is_relative_to(own) for own in _THE_IMAGES_OWN)
        if source.exists() and not (is_shown or is_the_images or Path(project.destination).is_relative_to(place)):
            yield Mount(source, place)


def _links_under(path: Path) -> Iterator[Path]:
    """Only those that pytest would collect: Python files, and folders that hold some."""
    candidates = [path]
    for folder, folders, files in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".") and "pyvenv.cfg" not in files]
        candidates += [Path(folder, name) for name in (*folders, *files) if name in folders or name.endswith(".py")]
    return (link for link in candidates if link.is_symlink() and (link.is_file() or _has_python(link)))


def _has_python(folder: Path) -> bool:
    return any(folder.glob("*.py")) or any(folder.glob("*/*.py"))
