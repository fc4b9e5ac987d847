"""Reads the environments that a lock file or a conda environment file offers for tests. No tool is run."""

from __future__ import annotations

import platform
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from gpumatrix.adopt.dependencies import FOR_TESTS, ONLY_FOR_TESTS, name_of, words_of
from gpumatrix.checkout.pytest_settings import section
from gpumatrix.errors import UsageError
from gpumatrix.matrix.image import Lock, LockTool
from gpumatrix.matrix.nvidia import cuda_release
from gpumatrix.text import read_text, read_toml

_CUDA_NAME = re.compile(r"(?<![a-z])cu(?:da)?[-_]?(1[1-9])(?:[-_.]?(\d)|x)?(?!\d)")
_CUDA_PACKAGE = re.compile(r"nvidia-cuda-runtime(-cu\d+)?|cuda-?toolkit|cuda-version|pytorch-cuda")
_PINNED = re.compile(r"(?:^|[\s=])(?<![<>!]=)(1[1-9](?:\.\d+)?)")
_BESIDE_CUDA = {*ONLY_FOR_TESTS, "torch", "pytorch", "jax", "gpu"}  # as in `test-cu13`

Versions = Sequence[tuple[str, str]]  # each package's name, and its version or a specifier


@dataclass(frozen=True)
class Environment:
    """One thing that `image.lock` could name."""

    tool: LockTool
    file: str
    packages: Versions
    has_pytest: bool
    keys: Mapping[str, Any] = field(default_factory=dict)  # groups, extras or environment
    variant: str = ""  # the names that tell it from the file's other environments
    folders: Sequence[str] | None = None  # the local packages that the tool installs; None if it leaves that open
    extras_by_folder: Mapping[str, Sequence[str]] = field(default_factory=dict)  # that pip is to install
    python: str = ""  # a specifier
    compiled: Sequence[str] = ()  # the packages that are built within it
    unused: Sequence[str] = ()  # the file's other groups, extras or environments
    notes: Sequence[str] = ()

    @property
    def label(self) -> str:
        return f"{self.variant} in {self.file}" if self.variant else self.file

    @property
    def cuda(self) -> str | None:
        """Such as "12.8", or "12" where only that is known. None if there is none, or if it depends on the Python."""
        found = {cuda for name, version in self.packages if (cuda := _runtime_cuda(name, version))}
        found = found or {cuda for name, _ in self.packages if (cuda := cuda_in_name(name))}  # such as cupy-cuda12x
        if named := cuda_in_name(self.variant) or cuda_in_name(posixpath.basename(self.file)):
            found = {named, *(version for version in found if version.startswith(f"{named}."))}
        return max(found, key=lambda v: (cuda_release(v), v)) if len({v[:2] for v in found}) == 1 else None

    @property
    def is_for_cpu(self) -> bool:
        names = words_of(f"{self.variant} {posixpath.basename(self.file)}")
        return "cpu" in names or not (self.cuda or names & {"cuda", "gpu"})


def cuda_in_name(name: str) -> str | None:
    found = _CUDA_NAME.search(name.lower())
    return ".".join(filter(None, found.groups())) if found else None


def _runtime_cuda(name: str, version: str) -> str | None:
    if _CUDA_PACKAGE.fullmatch(name) and (pinned := _PINNED.search(version)):
        return pinned[1]
    return cuda_in_name(version.partition("+")[2])


def read_environments(root: Path, file: str, tool: LockTool) -> list[Environment]:
    try:
        return list(_READERS[tool](root, file))
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise UsageError(f"{root / file} is not as {tool} writes it. Correct it, or make it again.") from None


def locked_cuda(lock: Lock) -> str | None:
    """The CUDA that the packages of `image.lock` are built for, where the file tells."""
    offered = read_environments(lock.file.parent, lock.file.name, lock.tool)
    if lock.tool == "pixi":
        offered = [other for other in offered if other.variant == (lock.environment or "default")]
    else:
        offered = [replace(other, variant=" ".join([*lock.groups, *lock.extras])) for other in offered]
    return offered[0].cuda if offered and not offered[0].is_for_cpu else None


@dataclass(frozen=True)
class _Part:
    """A dependency group or an extra."""

    key: str  # "groups" or "extras"
    name: str


@dataclass
class _Parts:
    has_pytest: dict[_Part, bool] = field(default_factory=dict)
    default: list[_Part] = field(default_factory=list)
    conflicts: list[set[_Part]] = field(default_factory=list)

    def add(self, key: str, name: str, packages: Iterable[str]) -> None:
        part = _Part(key, name)
        self.has_pytest[part] = self.has_pytest.get(part, False) or _any_pytest(packages)

    def environments(self, plain: Environment) -> Iterator[Environment]:
        """One for each CUDA that has an extra or a group, with what the tests need."""
        variants: dict[str, list[_Part]] = {}
        for part in self.has_pytest:
            cuda = cuda_in_name(part.name)
            if cuda and words_of(_CUDA_NAME.sub("", part.name)) <= _BESIDE_CUDA:
                variants.setdefault(cuda, []).append(part)
        if not variants:
            variants["gpu"] = [part for part in self.has_pytest if part.name in ("cuda", "gpu")][:1]
        if cpu := [part for part in self.has_pytest if words_of(part.name) - _BESIDE_CUDA == {"cpu"}]:
            variants["cpu"] = cpu
        for parts in variants.values():
            yield self._environment(plain, parts)

    def _environment(self, plain: Environment, variant: Sequence[_Part]) -> Environment:
        kind = next((kind for kind in ONLY_FOR_TESTS if any(part.name == kind for part in self.has_pytest)), None)
        wanted = [*(part for part in self.has_pytest if part.name == kind), *variant]
        if not (plain.has_pytest or any(map(self.has_pytest.get, [*self.default, *wanted]))):
            others = [part for part, has_pytest in self.has_pytest.items() if has_pytest]
            wanted += sorted(others, key=lambda part: (part.name not in FOR_TESTS, part.key != "groups"))[:1]
        chosen, notes = list(self.default), []
        for part in (part for part in wanted if part not in self.default):
            rivals = [other for other in chosen if any({part, other} <= conflict for conflict in self.conflicts)]
            if rivals:
                notes.append(f"Left out: {part.name} in {plain.file}, since it conflicts with {rivals[0].name}.")
            else:
                chosen.append(part)
        added = chosen[len(self.default) :]
        return replace(
            plain,
            has_pytest=plain.has_pytest or any(map(self.has_pytest.get, chosen)),
            keys={key: [part.name for part in added if part.key == key] for key in ("groups", "extras")},
            variant=" and ".join(dict.fromkeys(part.name for part in variant if part in chosen)),
            unused=list(dict.fromkeys(part.name for part in self.has_pytest if part not in chosen)),
            notes=notes,
        )


def _any_pytest(names: Iterable[str]) -> bool:
    """A plugin brings pytest with it."""
    return any(name_of(name).partition("-")[0] == "pytest" for name in names)


def _beside(file: str, paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(posixpath.normpath(posixpath.join(posixpath.dirname(file), path)) for path in paths))


def _versions(packages: Iterable[Mapping[str, Any]]) -> Versions:
    return [(name_of(package["name"]), package.get("version", "")) for package in packages]


def _uv(root: Path, file: str) -> Iterator[Environment]:
    lock, pyproject = read_toml(root / file), (root / file).with_name("pyproject.toml")
    settings, manifest, packages = section(pyproject, "tool.uv") or {}, lock.get("manifest", {}), lock["package"]
    members = [
        package
        for package in packages
        if package["name"] in manifest.get("members", ()) or "." in package["source"].values()
    ]
    parts = _Parts()
    for key, table in (
        ("groups", "dev-dependencies"),
        ("groups", "dependency-groups"),
        ("extras", "optional-dependencies"),
    ):
        for owner in (*members, manifest):
            for name, needs in owner.get(table, {}).items():
                parts.add(key, name, (need["name"] for need in needs))
    default = settings.get("default-groups", ["dev"])
    default = default if default == "all" else list(map(name_of, default))
    parts.default = [p for p in parts.has_pytest if p.key == "groups" and (default == "all" or p.name in default)]
    parts.conflicts = [
        {_Part(f"{key}s", item[key]) for item in conflict for key in ("group", "extra") if key in item}
        for conflict in lock.get("conflicts", ())
    ]
    locked = {package["name"] for package in packages} - {member["name"] for member in members}
    yield from parts.environments(
        Environment(
            "uv",
            file,
            _versions(packages),
            _any_pytest(need["name"] for member in members for need in member.get("dependencies", ())),
            folders=_beside(file, (m["source"]["editable"] for m in members if "editable" in m["source"])),
            python=lock.get("requires-python", ""),
            compiled=[name for name in map(name_of, settings.get("no-build-isolation-package", ())) if name in locked],
        )
    )


def _poetry(root: Path, file: str) -> Iterator[Environment]:
    lock, pyproject = read_toml(root / file), (root / file).with_name("pyproject.toml")
    settings, project = (section(pyproject, table) or {} for table in ("tool.poetry", "project"))
    groups = settings.get("group", {})
    parts = _Parts()
    for name, needs in (section(pyproject, "dependency-groups") or {}).items():
        parts.add("groups", name, (need for need in needs if isinstance(need, str)))
    if "dev-dependencies" in settings:
        parts.add("groups", "dev", settings["dev-dependencies"])
    for name, group in groups.items():
        parts.add("groups", name, group.get("dependencies", ()))
    parts.default = [part for part in parts.has_pytest if not groups.get(part.name, {}).get("optional")]
    for name, needs in lock.get("extras", {}).items():
        parts.add("extras", name, needs)
    needs = settings.get("dependencies", {}).items()
    always = [name for name, need in needs if not (isinstance(need, dict) and need.get("optional"))]
    yield from parts.environments(
        Environment(
            "poetry",
            file,
            _versions(lock.get("package", ())),
            _any_pytest([*always, *project.get("dependencies", ())]),
            folders=_beside(file, ["."] * (settings.get("package-mode") is not False)),
            python=_specifier(lock["metadata"].get("python-versions", "")),
        )
    )


def _specifier(constraint: str) -> str:
    """Poetry's ways to name versions of Python, as pip writes them."""
    constraint = re.sub(r"^(?:~(3\.\d+)[\d.]*|(3\.\d+)(?:\.\*)?)$", r"==\1\2.*", constraint.strip())
    return constraint.replace("^", ">=")


def _pylock(root: Path, file: str) -> Iterator[Environment]:
    lock = read_toml(root / file)
    packages, parts, always = lock["packages"], _Parts(), []
    for package in packages:
        asked = re.findall(r"""["']([^"']+)["'] in (?:dependency_)?(groups|extras)""", package.get("marker", ""))
        always += [package["name"]] * (not asked)
        for name, key in asked:
            parts.add(key, name, [package["name"]])
    parts.default = [_Part("groups", name) for name in lock.get("default-groups", ())]
    yield from parts.environments(
        Environment(
            "pylock",
            file,
            _versions(packages),
            _any_pytest(always),
            folders=_beside(file, (p["directory"]["path"] for p in packages if "directory" in p)) or None,
            python=lock.get("requires-python", ""),
        )
    )


def _load_yaml(path: Path) -> Any:
    # A pixi.lock has megabytes.
    return yaml.load(read_text(path, "a list of dependencies"), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _pixi(root: Path, file: str) -> Iterator[Environment]:
    lock = _load_yaml(root / file)
    here = f"linux-{platform.machine().replace('x86_64', '64')}"
    platforms = [here, *(other["name"] for other in lock.get("platforms", ()) if other.get("subdir") == here)]
    found = False
    for name, environment in lock["environments"].items():
        entries = next(filter(None, map(environment["packages"].get, platforms)), ())
        packages, folders = [], []
        for entry in entries:
            place = str(entry.get("conda") or entry.get("pypi") or entry["conda_source"]).rpartition(" @ ")[2]
            archive = unquote(posixpath.basename(place))
            if conda := re.fullmatch(r"(.+)-([^-]+)-[^-]+\.(?:conda|tar\.bz2)", archive):
                packages.append((name_of(conda[1]), conda[2]))
            elif pypi := re.fullmatch(r"(.+?)-(\d[^-]*)(?:-.+\.whl|\.tar\.gz|\.zip)", archive):
                packages.append((name_of(pypi[1]), pypi[2]))
            elif "://" not in place:
                folders.append(place)
        if entries:
            found = True
            has_pytest = _any_pytest(package for package, _ in packages)
            keys = {"environment": name} if name != "default" else {}
            unused = [other for other in lock["environments"] if other != name]
            yield Environment("pixi", file, packages, has_pytest, keys, name, _beside(file, folders), unused=unused)
    if not found:
        raise UsageError(f"{root / file} has no environment for {here}. Run `pixi workspace platform add {here}`.")


def _conda(root: Path, file: str) -> Iterator[Environment]:
    content = _load_yaml(root / file)
    if not (isinstance(content, dict) and isinstance(content.get("dependencies"), list)):
        return
    items = content["dependencies"]
    lines = [item.rpartition("::")[2] for item in items if isinstance(item, str)]
    lines += [str(line) for item in items if isinstance(item, dict) for line in item.get("pip") or ()]
    local = [re.fullmatch(r"(?:-e\s*|--editable[=\s]+)?(\.[^\s\[]*)(?:\[(.*)\])?", line) for line in lines]
    packages = [(name_of(line), re.sub(r"^[\w.-]*", "", line)) for line in lines if line[:1].isalnum()]
    extras = {_beside(file, [found[1]])[0]: re.findall(r"[\w.-]+", found[2] or "") for found in local if found}
    has_pytest = _any_pytest(name for name, _ in packages) or any({*names} & {*FOR_TESTS} for names in extras.values())
    yield Environment("conda", file, packages, has_pytest, folders=list(extras) or None, extras_by_folder=extras)


_READERS: dict[LockTool, Callable[[Path, str], Iterator[Environment]]] = {
    "uv": _uv,
    "poetry": _poetry,
    "pixi": _pixi,
    "pylock": _pylock,
    "conda": _conda,
}
