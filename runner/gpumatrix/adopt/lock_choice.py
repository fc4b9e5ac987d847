"""Finds a project's lock files and conda environment files, and chooses the environment to test in."""

from __future__ import annotations

import platform
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from gpumatrix.adopt.dependencies import FOR_TESTS, words_of
from gpumatrix.adopt.environments import Environment, read_environments
from gpumatrix.adopt.matrix_text import without_blanks
from gpumatrix.adopt.suites import PACKAGE_FILES, TEST_FOLDERS, is_auxiliary
from gpumatrix.errors import UsageError
from gpumatrix.matrix.image import LockTool, lock_tool
from gpumatrix.matrix.nvidia import cuda_release

_CONDA_WORDS = {"environment", "environments", "env", "envs", "conda", "requirements"}
_NOT_FOR_TESTS = {
    *("doc", "docs", "rtd", "readthedocs", "binder", "example", "examples", "benchmarks", "lint", "recipe", "recipes"),
    *("osx", "mac", "macos", "win", "windows", "rocm", "xpu", "ppc64le", "workflows"),
}
_OF_OTHER_MACHINES = {"x86_64": {"aarch64", "arm64"}, "aarch64": {"x86", "amd64"}}
_CONDA_FOLDERS = ("ci", ".ci", ".github", "scripts", "tools", "docker")  # auxiliary, yet the usual places


@dataclass(frozen=True)
class LockChoice:
    environments: Sequence[Environment]  # the best first
    unread: Sequence[str]  # why, for each file

    @property
    def taken(self) -> Environment | None:
        return next(iter(self.environments), None)

    @property
    def for_cpu(self) -> Environment | None:
        """The one to use without a GPU, where the project keeps one apart."""
        taken = self.taken
        if taken is None or taken.is_for_cpu:
            return None
        alike = (other for other in self.environments if (other.tool, other.has_pytest) == (taken.tool, True))
        folder = posixpath.dirname(taken.file)
        return next((other for other in alike if other.is_for_cpu and posixpath.dirname(other.file) == folder), None)


def lock_setting(environment: Environment) -> object:
    """The value of `image.lock`."""
    keys = without_blanks(environment.keys)
    return {"file": environment.file, **keys} if keys else environment.file


def choose_lock(root: Path, files: Sequence[str], cuda: str) -> LockChoice:
    """`cuda` is the newest that will do."""
    environments, unread = [], []
    for file in files:
        if (tool := lock_tool(Path(file))) and _may_be_for_tests(file, tool):
            try:
                environments += read_environments(root, file, tool)
            except UsageError as error:
                unread.append(str(error))
    packages = tuple(f"{posixpath.dirname(file)}/" for file in files if posixpath.basename(file) in PACKAGE_FILES)
    return LockChoice(sorted(environments, key=lambda one: _rank(one, packages, cuda)), unread)


def _may_be_for_tests(file: str, tool: LockTool) -> bool:
    words, folders = words_of(file), file.split("/")[:-1]
    if words & {*_NOT_FOR_TESTS, *_OF_OTHER_MACHINES.get(platform.machine(), ())}:
        return False
    if set(folders[:-1]) & set(TEST_FOLDERS):  # a test's data
        return False
    if tool == "conda":
        is_named = words & _CONDA_WORDS and "lock" not in words
        return bool(is_named) and (not is_auxiliary(file) or folders[:1] in ([name] for name in _CONDA_FOLDERS))
    return len(folders) <= 2 and not is_auxiliary(file)


def _rank(environment: Environment, packages: tuple[str, ...], cuda: str) -> tuple[object, ...]:
    names = words_of(f"{environment.variant} {posixpath.basename(environment.file)}")
    return (
        environment.file.startswith(packages),  # that of one package among several
        not environment.has_pytest,
        get_args(LockTool).index(environment.tool),
        _misfit(environment, cuda),
        min((FOR_TESTS.index(name) for name in names if name in FOR_TESTS), default=len(FOR_TESTS)),
        environment.file.count("/"),
        environment.variant != "default",
        len(environment.label),
    )


def _misfit(environment: Environment, cuda: str) -> tuple[int, ...]:
    """Best is the newest major version that `cuda` allows, and in it the nearest release that is no newer."""
    if environment.is_for_cpu:
        return (3,)
    if environment.cuda is None:
        return (1,)
    (major, minor), most = cuda_release(environment.cuda), cuda_release(cuda)
    if major > most[0]:
        return 2, major, minor
    return (0, -major, 1, minor) if (major, minor) > most else (0, -major, 0, -minor)
