"""`gpumatrix audit`: lists the test files that no group names."""

from __future__ import annotations

import argparse
import json
import posixpath
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.cli import flags
from gpumatrix.errors import ExitCode, UsageError

if TYPE_CHECKING:
    from gpumatrix.adopt.audit import Audit

SUMMARY = "list the test files that no group names; this needs no GPU and no image"
EXAMPLES = {"audit --strict": "fail if a test file is in no group"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    text = "the project's files, one path on each line; - for standard input (default: those beside the matrix)"
    parser.add_argument("--files", type=flags.path, metavar="LIST", help=text)
    parser.add_argument("--strict", action="store_true", help="exit 3 if a file is in no group, and has no waiver")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> ExitCode:
    from gpumatrix.adopt.audit import audit_files, project_files
    from gpumatrix.checkout.pytest_settings import pytest_settings
    from gpumatrix.cli.to_request import to_request
    from gpumatrix.reports.stream import SafeStream

    matrix, listing = to_request(options).load_matrix(), options.files
    found = audit_files(matrix, project_files(matrix) if listing is None else _read_file_list(listing))
    if not found.test_files:
        patterns = " or ".join(pytest_settings(matrix.root).python_files)
        fix = "List one path on each line" if listing else "If the tests are elsewhere, list them with --files"
        raise UsageError(f"No file in {listing or matrix.root} is named {patterns}. {fix}.")
    text = _as_json(found) if options.json else "\n".join(_as_lines(found))
    SafeStream(sys.stdout).write(text + "\n")
    return ExitCode.INCOMPLETE if options.strict and found.unnamed else ExitCode.GREEN


def _read_file_list(listing: Path) -> list[str]:
    from gpumatrix.text import read_text

    text = read_text(Path("/dev/stdin") if str(listing) == "-" else listing, "the list of files")
    return [posixpath.normpath(line.strip().replace("\\", "/")) for line in text.split("\n") if line.strip()]


def _as_json(found: Audit) -> str:
    from gpumatrix.verdict.model import FindingKind

    findings = [
        {"kind": FindingKind.NO_GROUP.value, "test": file, "detail": "no group names this file"}
        for file in found.unnamed
    ]
    facts = {key: value for key, value in asdict(found).items() if key != "unnamed"}
    return json.dumps({"version": 1, "audit": findings, **facts}, indent=1)


def _as_lines(found: Audit) -> Iterator[str]:
    from gpumatrix.reports.escaping import one_line

    if found.unnamed:
        yield "No group names these test files. Add each to a group, or give it a waiver:"
        yield from (f"  {one_line(file)}" for file in found.unnamed)
        yield ""
    if found.empty_paths:
        yield "These paths hold none of the test files:"
        yield from (f"  {group}: {one_line(path)}" for group, paths in found.empty_paths.items() for path in paths)
        yield ""
    yield (
        f"Test files: {found.test_files:,}. In no group: {len(found.unnamed):,}. Waived: {len(found.waived):,}. "
        f"Only in optional groups: {len(found.only_optional):,}."
    )
