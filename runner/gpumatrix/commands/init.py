"""`gpumatrix init`: reads the project, and writes the files that are not there yet."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from gpumatrix.errors import ExitCode, InfrastructureError, UsageError

SUMMARY = "write a first matrix and noxfile for the project in this folder"
EXAMPLES = {"init": "it overwrites nothing"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--print", action="store_true", help="print the matrix, and write nothing")


def main(options: argparse.Namespace) -> ExitCode:
    from gpumatrix.adopt.audit import audit_files, project_files
    from gpumatrix.adopt.first_matrix import EXTRA_REQUIREMENTS, make_draft
    from gpumatrix.checkout.pytest_settings import pytest_settings
    from gpumatrix.hardware.inventory import read_inventory
    from gpumatrix.matrix.load import FILE_NAME, load_matrix
    from gpumatrix.matrix.model import Matrix
    from gpumatrix.reports.stream import SafeStream, say, say_on_stderr

    path = _new_matrix_path(options.matrix, may_exist=options.print)
    root = path.parent.resolve()
    files = project_files(Matrix(root / path.name, {}, {}))
    inventory = read_inventory(os.environ)
    draft = make_draft(root, files, inventory)
    if not draft.groups:
        patterns = " or ".join(pytest_settings(root).python_files)
        raise UsageError(f"No file in {root} is named {patterns}. Run `gpumatrix init` in the project's top folder.")
    if options.print:
        SafeStream(sys.stdout).write(draft.text)
        for note in draft.notes:
            say_on_stderr(note)
        if draft.packages:
            say_on_stderr(f"{EXTRA_REQUIREMENTS} must list {', '.join(draft.packages)}.")
        return ExitCode.GREEN

    lines = [draft.text]
    if draft.packages:
        wrote = _create(root / EXTRA_REQUIREMENTS, "".join(f"{package}\n" for package in draft.packages))
        lines.append(f"Wrote {EXTRA_REQUIREMENTS}." if wrote else f"{EXTRA_REQUIREMENTS} exists, and is left as it is.")
    if not _create(path, draft.text):
        raise UsageError(f"{path} appeared while init was reading the project, and is left as it is.")
    lines += [f"Wrote {path}.", *_write_noxfile(root, path.name), *draft.notes]
    if inventory.broken:
        lines.append(f"No GPU was seen: {inventory.broken}")
    flag = "" if path == Path(FILE_NAME) else f" --matrix {shlex.quote(str(path))}"
    if unnamed := audit_files(load_matrix(path), files).unnamed:
        lines.append(f"Test files in no group: {len(unnamed)}. `gpumatrix audit{flag}` lists them.")
    lines.append(f"Next: `gpumatrix doctor{flag}` checks this machine, and `gpumatrix run{flag}` runs the tests.")
    say("\n".join(lines))
    return ExitCode.GREEN


def _new_matrix_path(given: Path | None, *, may_exist: bool) -> Path:
    from gpumatrix.adopt.suites import PACKAGE_FILES, TEST_FOLDERS
    from gpumatrix.matrix.load import FILE_NAME

    path = Path(os.path.expanduser(given or FILE_NAME))
    path = path / FILE_NAME if path.is_dir() else path
    root = path.parent.resolve()
    if not root.is_dir():
        raise UsageError(f"There is no folder {root}. Check the path given to --matrix.")
    if os.path.lexists(path) and not may_exist:
        raise UsageError(f"{path} exists, and init overwrites nothing. `gpumatrix init --print` shows a new one.")
    if given is None and root.name in TEST_FOLDERS and any((root.parent / name).is_file() for name in PACKAGE_FILES):
        raise UsageError(f"This is a folder of tests. Run `gpumatrix init` in the project's top folder, {root.parent}.")
    return path


def _write_noxfile(root: Path, matrix: str) -> Iterator[str]:
    """Yields what to tell the user."""
    from gpumatrix.matrix.load import FILE_NAME
    from gpumatrix.text import read_text

    lines = ["import gpumatrix.nox", "", f"gpumatrix.nox.sessions({repr(matrix) * (matrix != FILE_NAME)})"]
    noxfile = root / "noxfile.py"
    if _create(noxfile, "".join(f"{line}\n" for line in lines)):
        yield "Wrote noxfile.py."
    elif not noxfile.is_file() or "gpumatrix" not in read_text(noxfile, "the noxfile"):
        yield "noxfile.py exists, and is left as it is. For the matrix's sessions, add these lines to it:\n"
        yield from (f"    {line}".rstrip() for line in [*lines, ""])


def _create(path: Path, text: str) -> bool:
    """False if something is there already."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    except OSError as error:
        raise InfrastructureError(
            f"Cannot write {path}: {error.strerror}. `gpumatrix init --print` shows the matrix."
        ) from None
    return True
