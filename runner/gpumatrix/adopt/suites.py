"""Finds a project's test suites."""

from __future__ import annotations

import contextlib
import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpumatrix.adopt.matrix_text import name_from, without_blanks
from gpumatrix.checkout.pytest_settings import PYTEST_FILES, PytestSettings, pytest_settings, section, settings_in
from gpumatrix.planning.command_lines import calls_in, pytest_arguments, read_arguments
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
    """What its pixi task or plain pytest runs, where the project says; else its own and the `installed` ones' tests."""
    paths = _paths_in_pixi_task(root)
    if paths and (groups := _configured(root, files, ".", replace(pytest_settings(root), testpaths=paths))):
        return groups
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


def _paths_in_pixi_task(root: Path) -> tuple[str, ...]:
    """Those that `pixi run test` or `pixi run tests` gives to pytest."""
    file, top = (root / "pixi.toml", "") if (root / "pixi.toml").is_file() else (root / "pyproject.toml", "tool.pixi.")
    tables = [f"{top}tasks", *(f"{top}feature.{name}.tasks" for name in section(file, f"{top}feature") or ())]
    for task in ((section(file, table) or {}).get(name) for table in tables for name in ("test", "tests")):
        command = task.get("cmd") if isinstance(task, dict) and "cwd" not in task else task
        calls = calls_in(" ".join(map(str, command)) if isinstance(command, list) else str(command))
        if len(calls) == 1 and calls[0].literal and (words := pytest_arguments(calls[0].words)):
            arguments = list(read_arguments(words))
            # The word after a plugin's option may be a path too, and then the others are not all.
            if all(argument.sure or not (root / argument.words[-1]).exists() for argument in arguments):
                return tuple(argument.words[0] for argument in arguments if argument.option is None)
    return ()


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
