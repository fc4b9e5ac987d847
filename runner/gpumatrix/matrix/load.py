"""Finds matrix.yaml, and reads it into the records of model.py."""

from __future__ import annotations

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from gpumatrix.errors import UsageError
from gpumatrix.matrix.document import Unreadable, line_of, read_document
from gpumatrix.matrix.groups import read_groups
from gpumatrix.matrix.keys import keys_of, read_keys
from gpumatrix.matrix.model import Matrix, target_names
from gpumatrix.matrix.targets import read_targets
from gpumatrix.matrix.values import MatrixFile, YamlMapping, YamlValue

FILE_NAME = "matrix.yaml"


def find_matrix(given: Path | None, start: Path) -> Path:
    """The file or folder that was given, else the nearest matrix.yaml in `start` or above it."""
    if given is not None:
        path = start / os.path.expanduser(given)
        if os.path.isdir(path):
            path /= FILE_NAME
        if not os.path.exists(path):
            raise UsageError(f"There is no matrix at {path}. Check the path given to --matrix.")
        return _absolute(path)
    start = start.resolve()
    folders = (start, *start.parents)
    for folder in folders:
        if os.path.isfile(folder / FILE_NAME):
            return folder / FILE_NAME
    near = next((path for folder in folders if os.path.isfile(path := folder / "matrix.yml")), None)
    fix = f"Rename {near}, or pass it to --matrix." if near else "Run `gpumatrix init`, or name one with --matrix."
    raise UsageError(f"There is no {FILE_NAME} in {start} or any folder above it. {fix}")


def load_matrix(path: Path) -> Matrix:
    """Raises UsageError with every mistake in the file."""
    file = MatrixFile(path)
    try:
        node = read_document(path)
    except OSError as error:
        raise UsageError(f"Cannot read the matrix {path}: {error.strerror}.") from None
    except Unreadable as error:
        file.add_mistake(error.line, "", str(error))
        raise file.error() from None
    matrix = YamlValue(node, "", line_of(node), file).read(_read_matrix)
    if matrix is None or file.mistakes:
        raise file.error()
    return matrix


def _absolute(path: Path) -> Path:
    # A matrix that is a symbolic link belongs to the folder that holds the link.
    return path.parent.resolve() / path.name


def _read_matrix(document: YamlValue) -> Matrix:
    _check_version(document)
    # `defaults` and `waivers` name targets and groups, so they wait until those names are known.
    top = read_keys(document, Matrix, postponed=("version", "defaults", "waivers"))

    def read_postponed(name: str) -> Any:
        return top.written[name].read(keys_of(Matrix)[name].kind) if name in top.written else None

    targets = read_targets(top.values.get("targets", {}), top.values.get("image"))
    document.file.names["target"] = target_names(draft.target for draft in targets.values())
    document.file.names["group"] = {name: [name] for name in top.values.get("groups", {})}
    groups = read_groups(top.values.get("groups", {}), read_postponed("defaults") or YamlMapping(), targets)
    if top.values.get("mount") is False and any(image.install for g in groups.values() for image in g.images.values()):
        top.written["mount"].reject(
            'with "image.install" the project\'s Python files come from the mounted checkout; remove one of the two'
        )
    settings = {field.name: top.values[field.name] for field in fields(Matrix) if field.name in top.values}
    settings["targets"] = {name: draft.target for name, draft in targets.items()}
    settings["groups"] = groups
    settings["waivers"] = read_postponed("waivers") or ()
    return Matrix(_absolute(document.file.path), **settings)


def _check_version(document: YamlValue) -> None:
    value = document.pairs("a mapping with the keys version, targets and groups").get("version")
    if value and (version := value.read(keys_of(Matrix)["version"].kind)) not in (None, "1", "1.0"):
        value.reject(f"this gpumatrix reads version 1, not {version}; write version: 1, or upgrade gpumatrix")
        raise document.file.error()  # the other keys of an unknown version are not ours to judge
