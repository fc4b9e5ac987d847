"""Finds the test files that no group names, from the matrix and the files' names alone."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from gpumatrix.checkout.files import list_checkout
from gpumatrix.checkout.pytest_settings import settings_by_folder
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.group_files import Survey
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
    optional = {
        name
        for name, group in matrix.groups.items()
        if group.optional or all(matrix.targets[target].optional for target in group.targets)
    }
    return Audit(
        len(named),
        [file for file, waiver in excuses.items() if waiver is None],
        {file: waiver.reason for file, waiver in excuses.items() if waiver},
        [file for file, groups in named.items() if groups and optional.issuperset(groups)],
        {group: list(dict.fromkeys(paths)) for group, paths in empty.items() if paths},
    )


def project_files(matrix: Matrix) -> list[str]:
    return [file for file in list_checkout(matrix).beside_matrix if (matrix.root / file).exists()]
