"""Which of the user's folders a container needs, so that pytest finds there what it would find here."""

from __future__ import annotations

import os
from pathlib import Path

from gpumatrix.errors import InfrastructureError
from gpumatrix.matrix.model import Matrix, Mount
from gpumatrix.planning.survey import PYTEST_FILES, PYTESTS_OWN
from gpumatrix.runtimes.links import link_targets, place_inside

PROJECT_FOLDER = "/workspace"


def checkout_mounts(matrix: Matrix) -> tuple[str, list[Mount]]:
    """Where the matrix's folder is in the container (empty if it is not mounted), and the mounts."""
    if matrix.mount is False:
        return "", []
    top = project_top(matrix)
    if matrix.mount is True:
        project = Mount(top, PROJECT_FOLDER)
    elif top == matrix.root or any(mount.source == top for mount in matrix.mounts):
        project = Mount(matrix.root, str(matrix.mount))
    else:
        raise InfrastructureError(
            f"the tests or pytest's settings are in {top}, and `mount` shows only {matrix.root}.\n"
            "Remove `mount`, or add that folder to `mounts`."
        )
    tested = {path for path in _named_paths(matrix) if path != matrix.root or _tests_everything(matrix)}
    return place_inside(project, matrix.root), [project, *link_targets(tested, project)]


def project_top(matrix: Matrix) -> Path:
    return Path(os.path.commonpath([_configured_from(matrix.root), *_named_paths(matrix), *_installed(matrix)]))


def _named_paths(matrix: Matrix) -> set[Path]:
    """The groups' tests and working folders that are on this machine."""
    names = {group.workdir for group in matrix.groups.values()}
    for entry in (entry for group in matrix.groups.values() for entry in group.entries):
        names |= {entry.workdir, *(test.partition("::")[0].partition("*")[0] for test in entry.tests)}
    paths = {Path(os.path.normpath(matrix.root / name)) for name in names if not os.path.isabs(name)}
    return {path for path in paths if os.path.lexists(path)}


def _installed(matrix: Matrix) -> set[Path]:
    specs = (spec for group in matrix.groups.values() for spec in group.images.values())
    return {spec.install.folder for spec in specs if spec.install}


def _configured_from(root: Path) -> Path:
    """The nearest folder with pytest's settings, within the repository and below the home folder."""
    for folder in (root, *root.parents):
        if folder != root and (folder == Path.home() or len(folder.parts) < 3):
            break
        if any(_configures_pytest(folder / name) for name in PYTEST_FILES):
            return folder
        if (folder / ".git").exists():
            return folder if (folder / "conftest.py").exists() else root
    return root


def _configures_pytest(file: Path) -> bool:
    try:
        text = file.read_bytes()
    except OSError:
        return False
    return file.name in PYTESTS_OWN or any(f"[{section}]".encode() in text for section in PYTEST_FILES[file.name])


def _tests_everything(matrix: Matrix) -> bool:
    entries = [entry for group in matrix.groups.values() for entry in group.entries]
    return any(not entry.tests or "." in entry.tests for entry in entries)
