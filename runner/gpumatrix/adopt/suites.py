"""Finds a project's test suites."""

from __future__ import annotations

import contextlib
import posixpath
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpumatrix.adopt.matrix_text import name_from, without_blanks
from gpumatrix.checkout.pytest_settings import PYTEST_FILES, PytestSettings, pytest_settings, settings_in
from gpumatrix.planning.command_lines import read_arguments
from gpumatrix.planning.group_files import is_test_file

TEST_FOLDERS = ("tests", "test", "testing", "unit_tests", "unittests")
PACKAGE_FILES = ("pyproject.toml", "setup.py")
_AUXILIARY = frozenset(
    {"3rdparty", "third_party", "thirdparty", "third-party", "vendor", "_vendor", "extern", "external"}
    | {"docs", "doc", "examples", "benchmarks", "benchmark", "scripts", "tools", "docker", "ci"}
)
_MOST_GROUPS = 8
_HAS_TESTS = re.compile(rb"(?m)^\s*(async )?def test|^class \w*Test|^class .*TestCase|import \*")
_SAYS_HOW_TO_TEST = re.compile(
    r"^((tests?/)?(\.?pytest\.\w+|[\w-]*requirements[\w/-]*\.(txt|in))|(pyproject|pixi)\.toml|setup\.(py|cfg)|tox\.ini"
    r"|noxfile\.py|Makefile|environment[\w-]*\.ya?ml|\.github/workflows/.*|\.gitlab-ci\.yml|\.buildkite/.*\.ya?ml|ci/.*\.sh)$"
)
_USES_XDIST = re.compile(
    rb"""(?m)^[^#\n]*(pytest[-_]xdist|--numprocesses|(pytest|addopts)\b.*[ "']-n["', =]*(auto|logical|[2-9]|1\d))"""
)

Groups = dict[str, dict[str, Any]]


def is_auxiliary(file: str) -> bool:
    """Whether it is not the project's own code or tests."""
    top = file.partition("/")[0]
    return top in _AUXILIARY or top.startswith(".")


def find_groups(root: Path, files: Sequence[str], installed: Sequence[str] = ()) -> Groups:
    """What plain pytest would run, where the project says; else its own and the `installed` packages' tests."""
    configured = {posixpath.dirname(file) or "." for file in files if posixpath.basename(file) in PYTEST_FILES}
    for folder in sorted(configured, key=lambda folder: folder != "."):
        settings = settings_in(root / folder) if folder in (".", *TEST_FOLDERS) else None
        if settings and (groups := _configured(root, files, folder, settings)):
            return groups
    patterns = pytest_settings(root).python_files
    tests = [file for file in files if is_test_file(file, patterns)]
    folders = {posixpath.dirname(file) for file in files if posixpath.basename(file) in PACKAGE_FILES}
    projects = tuple(f"{folder}/" for folder in folders.difference(installed))
    own = [file for file in tests if not is_auxiliary(file)] or tests
    own = [file for file in own if not file.startswith(projects) or file.startswith(TEST_FOLDERS)] or own
    # A package's test_utils.py may hold only helpers, and a group with no test is incomplete.
    own = [file for file in own if _has_tests(root / file)] or own
    return _named(sorted({_suite_of(file) for file in own}))


def sign_of_xdist(root: Path, files: Sequence[str]) -> str | None:
    """A file which shows that the tests already run side by side."""
    for file in sorted(filter(_SAYS_HOW_TO_TEST.search, files), key=lambda file: file.count("/")):
        with contextlib.suppress(OSError):
            if _USES_XDIST.search((root / file).read_bytes()):
                return file
    return None


def _has_tests(file: Path) -> bool:
    try:
        return file.parent.name in ("test", "tests") or bool(_HAS_TESTS.search(file.read_bytes()))
    except OSError:
        return True


def _configured(root: Path, files: Sequence[str], folder: str, settings: PytestSettings) -> Groups:
    workdir = None if folder == "." else folder
    if any(argument.option is None for argument in read_arguments(settings.addopts)):
        # `addopts` names the tests, and a group must give pytest something.
        return {"tests": without_blanks({"workdir": workdir, "args": "--no-header"})}
    if "--pyargs" in settings.addopts and settings.testpaths:
        args = shlex.join(["--pyargs", *settings.testpaths])
        return {"tests": without_blanks({"workdir": workdir, "args": args})}
    paths = [posixpath.normpath(posixpath.join(folder, path)) for path in settings.testpaths]
    paths = [path for path in paths if "*" in path or (root / path).exists()]
    tests = [file for file in files if is_test_file(file, settings.python_files)]
    if all("*" in path or path == "." or any(f"{file}/".startswith(f"{path}/") for file in tests) for path in paths):
        return _named(paths)
    # One is there for doctests, or is empty, and alone it would make a cell incomplete.
    return {"tests": without_blanks({"tests": paths})}


def _suite_of(file: str) -> str:
    *folders, _ = file.split("/")
    depth = next((place + 1 for place, name in enumerate(folders) if name in TEST_FOLDERS), 1)
    return "/".join(folders[:depth]) or file


def _named(paths: Sequence[str]) -> Groups:
    if len(paths) > _MOST_GROUPS:
        paths = sorted({path.partition("/")[0] for path in paths})
    paths = [path for path in paths if not any(path.startswith(f"{other}/") for other in paths)]
    groups: Groups = {}
    for path in (path for path in paths if not path.endswith(".py")):
        distinctive = [part for part in path.split("/") if part not in (*TEST_FOLDERS, "src")]
        groups[name_from("-".join(distinctive[-2:]), groups, "tests")] = {"tests": path}
    if loose := [path for path in paths if path.endswith(".py")]:
        groups[name_from("top-level" * bool(groups), groups, "tests")] = without_blanks({"tests": loose})
    return groups
