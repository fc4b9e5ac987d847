"""Reads what a project's tests need installed. None of the project's code is run."""

from __future__ import annotations

import ast
import os
import platform
import posixpath
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from gpumatrix.adopt.suites import TEST_FOLDERS, is_auxiliary
from gpumatrix.checkout.pytest_settings import section
from gpumatrix.text import read_text

ONLY_FOR_TESTS = ("test", "tests", "testing")
FOR_TESTS = (*ONLY_FOR_TESTS, "ci", "dev", "develop", "development")
_PYTHONS = ("3.12", "3.13", "3.11", "3.14", "3.10", "3.9")  # first the one of the base image
_FOR_RUNNING = ("", "base", "common", "main", "runtime", "cuda", "gpu")
_UNREAD_FILES = ("Pipfile", "pdm.lock")
# The tables of pyproject.toml that only this tool installs, from its lock.
_TOOLS_TABLES = {
    "uv": ("tool.uv.sources", "tool.uv.workspace"),
    "poetry": ("tool.poetry.group", "tool.poetry.dev-dependencies"),
    "pixi": ("tool.pixi",),
}
_CUDA_BASE = re.compile(
    r"(?:nvidia/cuda:|pytorch/pytorch:\S*cuda|^\s*ARG\s+CUDA_VERSION=\W?)(\d+\.\d+(?:\.\d+)?)", re.M
)
_CUDA_MAJOR = re.compile(r"(?:[-+/]cu|-cuda)(1[1-9])(?:\d|x|\b)")
_ITSELF = re.compile(r"""(?:-e\s*|--editable[=\s]+)?["']?(?:file:)?\.\.?/?(?:\[(?P<extras>[^\]]*)\])?["']?""")
_INCLUDE = re.compile(r"(?P<option>-[rc]|--requirement|--constraint)[=\s]*(?P<path>[^\s:]+)")


@dataclass(frozen=True)
class Package:
    """What pip would install from the project."""

    folder: str
    name: str
    extras: Collection[str]
    groups: Collection[str]  # its dependency groups
    dependencies: str  # as text, to look for names in
    requires_python: str
    build_needs: Sequence[str]
    builds_on_torch: bool
    installable: bool  # or else its pyproject.toml only lists dependencies, as for an application


@dataclass(frozen=True)
class Dockerfile:
    path: str
    cuda: str | None
    has_pytest: bool


def name_of(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])


def words_of(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))


def find_packages(root: Path, files: Sequence[str]) -> list[Package]:
    """The one in the top folder, if any, and those below it."""
    folders = {posixpath.dirname(f) for f in files if re.fullmatch(r"([^/]+/){1,2}(pyproject\.toml|setup\.py)", f)}
    below = [folder for folder in sorted(folders) if not (is_auxiliary(folder) or words_of(folder) & {*TEST_FOLDERS})]
    return [package for folder in (".", *below) if (package := package_in(root, folder))]


def in_build_order(packages: Sequence[Package]) -> list[Package]:
    """Each after those that it needs."""
    by_folder, needs = {package.folder: package for package in packages}, {}
    for package in packages:
        named = set(map(name_of, [*re.findall(r"[\w.-]+", package.dependencies), *package.build_needs]))
        needs[package.folder] = [other.folder for other in packages if other.name in named - {package.name}]
    try:
        return [by_folder[folder] for folder in TopologicalSorter(needs).static_order()]
    except CycleError:
        return list(packages)


def package_in(root: Path, folder: str) -> Package | None:
    pyproject, script = root / folder / "pyproject.toml", root / folder / "setup.py"
    project, build = (section(pyproject, name) or {} for name in ("project", "build-system"))
    poetry = section(pyproject, "tool.poetry") or {}
    if not (script.is_file() or build or project.get("name") or poetry.get("name")):
        return None
    code = read_text(script, "the project's setup.py") if script.is_file() else ""
    extras = {
        *(section(pyproject, "project.optional-dependencies") or ()),
        *(section(pyproject, "tool.setuptools.dynamic.optional-dependencies") or ()),
        *(section(pyproject, "tool.poetry.extras") or ()),
        *(section(root / folder / "setup.cfg", "options.extras_require") or ()),
        *(_keys_in(code) if "extras_require" in code else ()),
    }
    requires = build.get("requires")
    options = section(root / folder / "setup.cfg", "options") or {}
    needed = re.search(r"install_requires\s*=\s*\[.*?\]\s*[,)]", code, re.DOTALL)
    python = re.search(r"""python_requires\s*=\s*["']([^"']*)""", code)
    is_packaged = poetry.get("package-mode") is not False
    return Package(
        folder,
        name_of(str(project.get("name") or poetry.get("name") or posixpath.basename(folder))),
        extras,
        list(section(pyproject, "dependency-groups") or ()),
        str(project.get("dependencies") or options.get("install_requires") or (needed[0] if needed else "")),
        str(project.get("requires-python") or options.get("python_requires") or (python[1] if python else "")),
        [str(need) for need in requires] if isinstance(requires, list) else [],
        re.search(r"^\s*(from|import) torch\b", code, re.MULTILINE) is not None and "cpp_extension" in code,
        is_packaged
        and bool(code or build or section(pyproject, "tool.setuptools") or (root / folder / "src").is_dir()),
    )


def listed_in(pyproject: Path, cuda_major: int) -> list[str]:
    """The dependencies, with those for tests."""
    project, groups = (section(pyproject, table) or {} for table in ("project", "dependency-groups"))
    extras = section(pyproject, "project.optional-dependencies") or {}
    # pip would look for the project's own name in an index, and test a release in place of the checkout.
    own_name = "[-_.]+".join(map(re.escape, re.split(r"[-_.]+", str(project.get("name")))))
    found = []
    lists = [project.get("dependencies")]
    lists += [table[name] for table in (extras, groups) for name in for_tests(table, cuda_major)]
    for items in lists:
        for item in _items(items):
            more = []
            if isinstance(item, dict):
                more = [groups.get(str(item.get("include-group")))]
            elif own := re.match(rf"(?i){own_name}\s*\[([^\]]*)\]", str(item)):
                more = [extras.get(name) for name in own[1].replace(",", " ").split()]
            else:
                found.append(str(item))
            lists += [other for other in more if other not in lists]
    return found


def unread_lists(root: Path, files: Collection[str]) -> Iterator[str]:
    """The places where other tools keep dependencies that no lock file holds, each with the fix."""
    pyproject = root / "pyproject.toml"
    lists = {tool: [t for t in tables if section(pyproject, t)] for tool, tables in _TOOLS_TABLES.items()}
    if (section(pyproject, "tool.poetry") or {}).get("package-mode") is False:
        lists["poetry"] += ["tool.poetry.dependencies"] * bool(section(pyproject, "tool.poetry.dependencies"))
    lists["uv"] += ["tool.uv.dev-dependencies"] * ("dev-dependencies" in (section(pyproject, "tool.uv") or ()))
    for tool, tables in lists.items():
        lock = f"{tool}.lock"
        if lock in files:
            continue
        if (root / lock).exists():
            yield f"{lock}, which git ignores. Commit it, and name it in `image.lock`."
        elif f"{tool}.toml" in files and tool == "pixi":
            yield f"pixi.toml. Run `pixi lock`, and name {lock} in `image.lock`."
        elif tables:
            yield f"{', '.join(tables)} in pyproject.toml. Run `{tool} lock`, and name {lock} in `image.lock`."
    if "conda-lock.yml" in files:
        yield "conda-lock.yml. Name it in `image.lock` to get its very versions."
    others = [file for file in _UNREAD_FILES if file in files]
    others += ["tool.pdm.dev-dependencies in pyproject.toml"] * bool(section(pyproject, "tool.pdm.dev-dependencies"))
    if others:
        yield f"{', '.join(others)}. List what the tests need from there in `image.requirements`."


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _keys_in(code: str) -> set[str]:
    """`extras_require` is often computed, so any key of a dictionary may be an extra."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    keys = [
        key
        for node in nodes
        if isinstance(node, ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if not (isinstance(value, ast.Name) and value.id[0].isupper() and not value.id.isupper())  # a `cmdclass`
    ]
    keys += [node.slice for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)]
    return {key.value for key in keys if isinstance(key, ast.Constant) and isinstance(key.value, str)}


def for_tests(names: Collection[str], cuda_major: int | None) -> list[str]:
    """Among extras or dependency groups: the one for tests, and the one for this CUDA."""
    tests = [kind for kind in FOR_TESTS if kind in names or f"{kind}-cu{cuda_major}" in names]
    tests = [name for kind in tests[:1] for name in (kind, f"{kind}-cu{cuda_major}") if name in names]
    kinds = (f"cu{cuda_major}", f"cuda{cuda_major}", f"cuda{cuda_major}x", "cuda", "gpu")
    cuda = [name for name in kinds if name in names]
    return tests + cuda[:1]


def find_requirements(files: Sequence[str], suites: Collection[str]) -> tuple[list[str], list[str]]:
    """Those to run the project, and those for its tests."""
    kinds: dict[str, str] = {}
    for file in sorted((file for file in files if file.endswith(".txt")), key=len):
        folder = posixpath.dirname(file)
        words = re.split(r"[-_./]", file.removesuffix(".txt").lower())
        if folder in (*TEST_FOLDERS, *suites) and posixpath.basename(file) == "requirements.txt":
            kinds.setdefault("test", file)
        elif "requirements" in words and folder in ("", "requirements"):
            kinds.setdefault("-".join(word for word in words if word != "requirements"), file)
    tests = [kinds[kind] for kind in FOR_TESTS if kind in kinds]
    return [kinds[kind] for kind in _FOR_RUNNING if kind in kinds], tests[:1]


def find_dockerfile(root: Path, files: Sequence[str]) -> Dockerfile | None:
    """The one that is most likely meant for tests on NVIDIA GPUs."""
    found = []
    for file in files:
        words = words_of(file)
        usual = words <= {"dockerfile", "docker", "ci", "test", "tests", "dev", "devcontainer", "cuda", "gpu"}
        if "dockerfile" in words and usual and (root / file).is_file():
            text = re.sub(r"(?m)^\s*#.*", "", read_text(root / file, "a Dockerfile"))
            base = _CUDA_BASE.search(text)
            found.append(Dockerfile(file, base[1] if base else None, re.search(r"\bpytest\b", text) is not None))
    return max(found, key=lambda one: (one.cuda is not None, one.has_pytest, -len(one.path)), default=None)


def python_for(requires_python: str) -> str | None:
    """None if both the base image's Python and gpumatrix's own will do."""
    try:
        allowed = SpecifierSet(requires_python)
    except InvalidSpecifier:
        return None
    fitting = [version for version in _PYTHONS if f"{version}.99" in allowed]
    return None if _PYTHONS[0] in fitting and platform.python_version() in allowed else next(iter(fitting), None)


def cuda_major_in(requirements: str) -> str | None:
    """From names such as cupy-cuda12x and torch==2.8.0+cu128, if they agree."""
    majors = set(_CUDA_MAJOR.findall(re.sub(r"(?m)(^|\s)#.*", "", requirements)))
    return majors.pop() if len(majors) == 1 else None


@dataclass
class SplitRequirements:
    others: list[str] = field(default_factory=list)  # lines, for a file in the project's top folder
    extras: list[str] = field(default_factory=list)


def without_the_project(root: Path, file: str, parents: tuple[str, ...] = ()) -> SplitRequirements | None:
    """Takes out `-e .`, which `image.install` stands for. None if neither the file nor one that it includes has it."""
    if file in parents or not (root / file).is_file():
        return None
    split, found = SplitRequirements(), False
    text = re.sub(r"(?m)(^|\s)#.*", "", read_text(root / file, "requirements")).replace("\\\n", " ")
    for line in filter(None, map(str.strip, text.split("\n"))):
        if itself := _ITSELF.fullmatch(line):
            found = True
            split.extras += (itself["extras"] or "").replace(",", " ").split()
        elif include := _INCLUDE.fullmatch(line):
            path = os.path.normpath(os.path.join(os.path.dirname(file), include["path"]))
            inner = without_the_project(root, path, (*parents, file))
            found = found or inner is not None
            split.others += inner.others if inner else [f"{include['option']} {path}"]
            split.extras += inner.extras if inner else []
        else:
            split.others.append(line)
    return split if found else None
