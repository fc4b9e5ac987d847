"""`gpumatrix audit`: the test files that no group names, told from the matrix and the files' names alone."""

from __future__ import annotations

import json
import posixpath
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path

from gpumatrix.checkout.files import list_checkout
from gpumatrix.checkout.pytest_settings import pytest_settings, settings_by_folder
from gpumatrix.errors import ExitCode, UsageError
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.survey import Survey
from gpumatrix.reports.escaping import one_line
from gpumatrix.reports.stream import SafeStream
from gpumatrix.text import read_text
from gpumatrix.verdict.model import FindingKind
from gpumatrix.verdict.waivers import covering


@dataclass(frozen=True)
class Audit:
    test_files: int
    unnamed: list[str]
    waived: dict[str, str]  # unnamed too, with the waiver's reason
    only_optional: list[str]
    empty_paths: dict[str, list[str]]  # items of `tests` that hold no test file, by group


def audit_files(matrix: Matrix, files: Sequence[str]) -> Audit:
    survey = Survey(matrix, files, settings_by_folder(matrix))
    named = survey.groups_by_file()
    # One for some targets or groups says nothing of a file that runs nowhere.
    waivers = [waiver for waiver in matrix.waivers if not (waiver.targets or waiver.groups)]
    excuses = {file: covering(waivers, date.today(), file, None, None) for file, groups in named.items() if not groups}
    known = set(files)
    empty = {
        group.name: [
            test
            for entry in group.entries
            if "--pyargs" not in entry.args
            for test in entry.tests
            if not survey.holds_tests(test) and posixpath.normpath(test.partition("::")[0]) not in known
        ]
        for group in matrix.groups.values()
    }
    return Audit(
        len(named),
        [file for file, waiver in excuses.items() if waiver is None],
        {file: waiver.reason for file, waiver in excuses.items() if waiver},
        [file for file, groups in named.items() if groups and all(matrix.groups[name].optional for name in groups)],
        {group: list(dict.fromkeys(paths)) for group, paths in empty.items() if paths},
    )


def project_files(matrix: Matrix) -> list[str]:
    return [file for file in list_checkout(matrix).beside_matrix if (matrix.root / file).exists()]


def audit(matrix: Matrix, listing: Path | None, *, as_json: bool, strict: bool) -> ExitCode:
    found = audit_files(matrix, project_files(matrix) if listing is None else _listed(listing))
    if not found.test_files:
        patterns = " or ".join(pytest_settings(matrix.root).python_files)
        fix = "List one path on each line" if listing else "If the tests are elsewhere, list them with --files"
        raise UsageError(f"No file in {listing or matrix.root} is named {patterns}. {fix}.")
    text = _json(found) if as_json else "\n".join(_lines(found))
    SafeStream(sys.stdout).write(text + "\n")
    return ExitCode.INCOMPLETE if strict and found.unnamed else ExitCode.GREEN


def _listed(listing: Path) -> list[str]:
    text = read_text(Path("/dev/stdin") if str(listing) == "-" else listing, "the list of files")
    return [posixpath.normpath(line.strip().replace("\\", "/")) for line in text.split("\n") if line.strip()]


def _json(found: Audit) -> str:
    findings = [
        {"kind": FindingKind.NO_GROUP.value, "test": file, "detail": "no group names this file"}
        for file in found.unnamed
    ]
    facts = {key: value for key, value in asdict(found).items() if key != "unnamed"}
    return json.dumps({"version": 1, "audit": findings, **facts}, indent=1)


def _lines(found: Audit) -> Iterator[str]:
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
