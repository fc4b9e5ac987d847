"""The project under test as a build's input: the files that it gets, and those of them whose change rebuilds it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from gpumatrix.checkout.files import files_for_build, package_files
from gpumatrix.images.image import Files
from gpumatrix.matrix.image import Install
from gpumatrix.text import read_text

# Names within the build.
INSTALL_SCRIPT = "install/install_project.py"
INSTALL_SETTINGS = "install/order.json"
SOURCES = "project"

_INSIDE = Path(__file__).with_name("inside")
_C_FAMILY = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".inc", ".inl")
_NATIVE = (*_C_FAMILY, ".ptx", ".pyx", ".pxd", ".rs")
# Tests write files too, so of those that git does not track only these rebuild.
_SOURCE = (*_NATIVE, ".py", ".toml", ".cfg", ".in", ".cmake", ".build", ".sh", "CMakeLists.txt", "Makefile")
_TEMPLATES = (".j2", ".jinja", ".jinja2", ".tmpl", ".tpl", ".template", ".pxi", ".proto", ".fbs")
_BUILD_FILES = ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "CMakeLists.txt", "meson.build")
_REPORTS = (".xml", ".html", ".json", ".lcov", ".log")  # which pytest's settings name in the same files
_LARGEST_UNTRACKED = 1 << 20
_NEVER_READ = ("*.md", "*.rst", "test_*.py", "*_test.py", "conftest.py")
_NEVER_READ_AT_TOP = (".*", "noxfile.py", "matrix.y*ml", "test/", "tests/", "doc/", "docs/", "examples/", "benchmarks/")
_BUILD_FOLDERS = ("csrc", "cmake", "third_party", "3rdparty")


@dataclass(frozen=True)
class ProjectFiles:
    addressed: Files  # they go into the content address
    others: Files  # the build may read them, but the tests get them from the checkout
    is_compiled: bool


def project_files(install: Install, root: Path, env: Mapping[str, str], *, at_root: bool = False) -> ProjectFiles:
    """With `at_root` the tests will find the matrix's folder where it is now, and else where it is mounted."""
    from pathspec import PathSpec

    top = Path(os.path.commonpath([install.folder, root]))
    rules = PathSpec.from_lines("gitignore", list(rebuild_rules(install, "")))
    named = {path for pattern in install.inputs for path in _matches(install.folder, pattern)}
    mentioned = _words_in_build_files(install.folder)
    addressed: dict[str, bytes | Path] = {}
    others: dict[str, bytes | Path] = {}
    for path, is_tracked in (files_for_build(top, install.folder) | dict.fromkeys(named, True)).items():
        inside = os.path.relpath(path, install.folder)
        counts = inside.endswith(_NATIVE) if inside.startswith("../") else rules.match_file(inside)
        name = f"{SOURCES}/{path.relative_to(top)}"
        if path in named or (counts and (is_tracked or name.endswith(_SOURCE + _TEMPLATES) or path.name in mentioned)):
            addressed[name] = path
        elif is_tracked or path.lstat().st_size <= _LARGEST_UNTRACKED:
            others[name] = path
    settings = {
        "folder": os.path.relpath(install.folder, top),
        "extras": install.extras,
        "options": install.options,
        "env": dict(env),
        "checkout": os.path.relpath(top, root),
        "root": str(root) if at_root else None,
        "packages": _live_packages(install.folder),  # so that a new one rebuilds
    }
    scripts = {f"install/{name}": (_INSIDE / name).read_bytes() for name in ("install_project.py", "live_project.py")}
    is_compiled = any(name.endswith(_NATIVE) for name in addressed)
    return ProjectFiles(
        {**addressed, **scripts, INSTALL_SETTINGS: json.dumps(settings, sort_keys=True).encode()}, others, is_compiled
    )


def rebuild_rules(install: Install, start: str) -> Iterator[str]:
    """As gitignore patterns, where `start` leads to the project's folder. What is not known to be harmless counts."""
    yield from (f"*{suffix}" for suffix in _NATIVE)
    yield f"{start}/**"
    yield from (f"!{start}/**/{pattern}" for pattern in _NEVER_READ)
    yield from (f"!{start}/{pattern}" for pattern in _NEVER_READ_AT_TOP)
    yield from (
        f"!{start}/{package}/**/*.{kind}" for package in _live_packages(install.folder) for kind in ("py", "pyi")
    )
    yield from (f"{start}/{pattern}" for pattern in install.inputs)


def _words_in_build_files(folder: Path) -> set[str]:
    """Among them are the names of the files that it reads."""
    texts = ((folder / name).read_text(errors="replace") for name in _BUILD_FILES if (folder / name).is_file())
    return {word for text in texts for word in re.findall(r"[\w.+-]+", text) if not word.endswith(_REPORTS)}


def _live_packages(folder: Path) -> list[str]:
    """Those that the build only copies. It may run one that setup.py imports."""
    script = read_text(folder / "setup.py", "the project's") if (folder / "setup.py").is_file() else ""
    imported = set(re.findall(r"(?m)^\s*(?:from|import)\s+(\w+)", script))
    flat = {file.parent for file in folder.glob("*/__init__.py")}
    nested = {file.parent for file in folder.glob("*/*/__init__.py") if file.parent.parent not in flat}
    names = (package.relative_to(folder) for package in flat | nested)
    return sorted(
        str(name)
        for name in names
        if all(part.isidentifier() for part in name.parts)
        and {*name.parts}.isdisjoint({*imported, *_BUILD_FOLDERS, "build", "test", "tests"})
    )


def _matches(folder: Path, pattern: str) -> Iterator[Path]:
    for name in glob(pattern, root_dir=folder, recursive=True):
        path = Path(os.path.normpath(folder / name))
        yield from package_files(path) if path.is_dir() else [path]
