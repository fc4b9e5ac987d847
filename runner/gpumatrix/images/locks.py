"""`image.lock` as a build's input: the files that the lock's tool reads, and what the tool is to install of them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gpumatrix.checkout.files import files_for_build, package_files
from gpumatrix.errors import UsageError, did_you_mean
from gpumatrix.images.image import Files
from gpumatrix.images.requirements import RequirementsGatherer
from gpumatrix.matrix.image import ImageSpec, Lock
from gpumatrix.text import read_text, read_toml

_COPY = "lock"  # the folder within the build
_LARGEST_UNTRACKED = 1 << 20
_PYTHON_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg")


@dataclass
class LockInputs:
    """What one kind of lock needs."""

    manifests: list[Path] = field(default_factory=list)  # also those that are absent, and would count if they came
    copied: list[Path] = field(default_factory=list)  # local packages that the tool installs
    consulted: list[Path] = field(default_factory=list)  # the project's own, which the tool may build to check the lock
    written: dict[str, bytes | Path] = field(default_factory=dict)  # further files, by their name in the build
    content: str | None = None  # in place of the lock's own
    named: list[Path] = field(default_factory=list)  # what `written` was made from
    arguments: list[str] = field(default_factory=list)
    version: str | None = None  # of the tool, where the project insists on one
    variables: Mapping[str, str] = field(default_factory=dict)
    needs_git: bool = False
    builds_sources: bool = False
    resolves_project: bool = False  # it has pip install the project, with whatever that needs


@dataclass(frozen=True)
class LockFiles:
    addressed: Files
    others: Files
    order: Mapping[str, Any]  # for inside/install_lock.py
    inputs: LockInputs


def lock_files(spec: ImageSpec, lock: Lock, root: Path, cuda: str | None) -> LockFiles:
    inputs = _READERS[lock.tool](lock, spec, root)
    folder = lock.file.parent
    top = Path(os.path.commonpath([folder, *inputs.manifests, *inputs.copied, *inputs.consulted]))
    counted = [lock.file, *(path for path in inputs.manifests if path.is_file())]
    counted += [file for path in inputs.copied for file in (package_files(path) if path.is_dir() else [path])]
    sources = [
        path
        for package in inputs.consulted
        for path, is_tracked in files_for_build(package, package).items()
        if is_tracked or path.lstat().st_size <= _LARGEST_UNTRACKED
    ]

    def name(path: Path) -> str:
        return os.path.normpath(Path(_COPY, path.relative_to(top)))

    addressed: dict[str, bytes | Path] = {**{name(path): path.resolve() for path in counted}, **inputs.written}
    for package in filter(_takes_version_from_git, [*inputs.consulted, *inputs.copied]):
        # The copy has no history. A variable would also set the version of each dependency that is built.
        label = _at(read_toml(package / "pyproject.toml"), "project", "name") or "unknown"
        addressed[name(package / "PKG-INFO")] = f"Metadata-Version: 2.1\nName: {label}\nVersion: 0.0.0\n".encode()
    if inputs.content is not None:
        addressed[name(lock.file)] = inputs.content.encode()
    order = {
        "tool": lock.tool,
        "file": lock.file.name,
        "folder": name(folder),
        "from_root": os.path.relpath(folder, root),
        "environment": lock.environment or "default",
        "arguments": inputs.arguments,
        "version": inputs.version,
        "variables": inputs.variables,
        "python": spec.python,
        "cuda": cuda if lock.tool in ("pixi", "conda") else None,
    }
    return LockFiles(addressed, {name(path): path for path in sources if name(path) not in addressed}, order, inputs)


def _manifests_text(folder: Path) -> str:
    paths = (folder / name for name in _PYTHON_MANIFESTS)
    return "\n".join(read_text(path, "the project's settings") for path in paths if path.is_file())


def _takes_version_from_git(folder: Path) -> bool:
    return not (folder / "PKG-INFO").exists() and bool(re.search("setuptools.scm|hatch.vcs", _manifests_text(folder)))


def has_static_dependencies(folder: Path) -> bool:
    project = read_toml(folder / "pyproject.toml").get("project")
    return bool(project) and {"dependencies", "optional-dependencies"}.isdisjoint(_at(project, "dynamic") or ())


def metadata_files(folder: Path) -> Iterator[Path]:
    """Those from which a package's build backend is likely to take its dependencies."""
    yield from (folder / name for name in _PYTHON_MANIFESTS)
    if has_static_dependencies(folder):
        return
    named = set(re.findall(r"[\w./+-]+\.(?:txt|in|toml)\b", _manifests_text(folder)))
    yield from (path for name in sorted(named) if (path := _inside(folder, name)) and path.name != "CMakeLists.txt")
    yield from (path for pattern in ("*req*.txt", "req*/**/*.txt", "req*/**/*.in") for path in folder.glob(pattern))


def _inside(folder: Path, name: str) -> Path | None:
    path = _join(folder, name)
    return path if path.is_relative_to(folder) and os.path.isfile(path) else None


def _at(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _join(folder: Path, name: str) -> Path:
    return Path(os.path.normpath(folder / name))


def _check(lock: Lock, what: str, chosen: Collection[str], known: Collection[str]) -> None:
    for name in chosen:
        if name in known:
            continue
        from packaging.utils import canonicalize_name  # slow to import

        if canonicalize_name(name) not in map(canonicalize_name, known):
            fix = f"Choose from {', '.join(sorted(known))}." if known else "Remove it."
            hint = did_you_mean(name, list(known))
            raise UsageError(f'image.lock: {lock.file.name} has no {what} "{name}". {fix}{hint}')


def _manifest_of(lock: Lock, *names: str) -> Path:
    for name in names:
        if (lock.file.parent / name).is_file():
            return lock.file.parent / name
    raise UsageError(f"image.lock: {lock.file} has no {' or '.join(names)} beside it. Name the project's own lock.")


def _add_local(inputs: LockInputs, lock: Lock, path: Path, *, installs: bool) -> None:
    """A package on disk. The tool either installs a copy of it, or only checks the lock against it."""
    if not path.exists():
        raise UsageError(f"{lock.file} names {path}, which does not exist. Check it out, or lock again.")
    if installs:
        inputs.copied.append(path)
        return
    inputs.manifests += metadata_files(path)
    project = read_toml(path / "pyproject.toml").get("project", {})
    if not has_static_dependencies(path) or (lock.tool == "pixi" and project.get("dynamic")):
        inputs.consulted.append(path)


def _is_project(path: Path, lock: Lock, spec: ImageSpec, root: Path) -> bool:
    return path in (lock.file.parent, *(install.folder for install in spec.install)) or root.is_relative_to(path)


def _extras(lock: Lock, spec: ImageSpec, folders: Collection[Path]) -> list[str]:
    """`install` resolves nothing, so the extras of its packages in these folders are the lock's to install."""
    for install in spec.install:
        if install.extras and install.folder not in folders:
            raise UsageError(
                f'image.install cannot add the extra "{install.extras[0]}" to {lock.file.name}, which decides what is '
                "installed. Remove it there, and choose its packages in image.lock."
            )
    theirs = [extra for install in spec.install for extra in install.extras]
    return list(dict.fromkeys([*lock.extras, *theirs]))


def _uv(lock: Lock, spec: ImageSpec, root: Path) -> LockInputs:
    folder, locked = lock.file.parent, read_toml(lock.file)
    manifest = read_toml(_manifest_of(lock, "pyproject.toml"))
    inputs = LockInputs([folder / name for name in ("pyproject.toml", "uv.toml", ".python-version")])
    members: dict[Path, Mapping[str, Any]] = {}
    for package in locked.get("package", ()):
        source = package.get("source", {})
        place = next((source[kind] for kind in ("editable", "virtual", "directory", "path") if kind in source), None)
        inputs.needs_git |= "git" in source
        if place is None:
            inputs.builds_sources |= not package.get("wheels")
            if (registry := source.get("registry")) and not re.match(r"/|\w+://", registry):  # a folder of wheels
                _add_local(inputs, lock, _join(folder, registry), installs=True)
        elif not os.path.isabs(place):
            path = _join(folder, place)
            is_member = path == folder or package["name"] in (_at(locked, "manifest", "members") or ())
            is_own = is_member or "virtual" in source or _is_project(path, lock, spec, root)
            _add_local(inputs, lock, path, installs=not is_own)
            if is_member:
                members[path] = package
            elif is_own:
                inputs.arguments.append(f"--no-install-package={package['name']}")
    # A member that the lock has yet to hear of makes it stale.
    patterns = [each for each in _at(manifest, "tool", "uv", "workspace", "members") or () if not os.path.isabs(each)]
    inputs.manifests += [
        _join(folder, str(path)) for each in patterns for path in folder.glob(f"{each}/pyproject.toml")
    ]
    chosen = [path for path in members if path == folder or any(each.folder == path for each in spec.install)]
    if chosen and chosen != [folder]:
        inputs.arguments += [f"--package={members[path]['name']}" for path in chosen]
    described = [_at(members[path], "metadata") or {} for path in chosen or members]
    projects = [manifest, *(read_toml(path / "pyproject.toml") for path in chosen or members)]
    groups = {name for each in projects for name in each.get("dependency-groups", ())}
    _check(lock, "group", lock.groups, groups.union(*(each.get("requires-dev", ()) for each in described)))
    extras = {name for each in projects for name in _at(each, "project", "optional-dependencies") or ()}
    extras = extras.union(*(each.get("provides-extras", ()) for each in described))
    _check(lock, "extra", wanted := _extras(lock, spec, chosen), extras)
    inputs.arguments += [*(f"--group={name}" for name in lock.groups), *(f"--extra={name}" for name in wanted)]
    version = read_toml(folder / "uv.toml").get("required-version") or _at(manifest, "tool", "uv", "required-version")
    inputs.version = version and re.sub(r"^(?=\d)", "==", version)
    return inputs


def _poetry(lock: Lock, spec: ImageSpec, root: Path) -> LockInputs:
    folder, locked = lock.file.parent, read_toml(lock.file)
    manifest = read_toml(_manifest_of(lock, "pyproject.toml"))
    settings = _at(manifest, "tool", "poetry") or {}
    inputs = LockInputs([folder / "pyproject.toml", folder / "poetry.toml"], version=settings.get("requires-poetry"))
    local = []
    for package in locked.get("package", ()):
        kind = _at(package, "source", "type")
        inputs.builds_sources |= not any(each["file"].endswith(".whl") for each in package.get("files", ()))
        if kind in ("directory", "file") and not os.path.isabs(package["source"]["url"]):
            local.append(_join(folder, package["source"]["url"]))
    # Poetry leaves out all folders or none.
    leaves_out = all(_is_project(path, lock, spec, root) for path in local if path.is_dir())
    for path in local:
        _add_local(inputs, lock, path, installs=not (leaves_out and path.is_dir()))
    groups = {"main", *settings.get("group", ()), *manifest.get("dependency-groups", ())}
    _check(lock, "group", lock.groups, groups | ({"dev"} if "dev-dependencies" in settings else set()))
    extras = {*settings.get("extras", ()), *(_at(manifest, "project", "optional-dependencies") or ())}
    _check(lock, "extra", wanted := _extras(lock, spec, [folder]), extras)
    inputs.arguments = [*(f"--with={name}" for name in lock.groups), *(f"--extras={name}" for name in wanted)]
    inputs.arguments += ["--no-directory"] * leaves_out
    return inputs


def _pylock(lock: Lock, spec: ImageSpec, root: Path) -> LockInputs:
    folder, locked, inputs = lock.file.parent, read_toml(lock.file), LockInputs()
    _check(lock, "group", lock.groups, [*locked.get("dependency-groups", ()), *locked.get("default-groups", ())])
    _check(lock, "extra", extras := _extras(lock, spec, [folder]), locked.get("extras", ()))
    own = []
    for index, package in enumerate(locked.get("packages", ())):
        inputs.needs_git |= "vcs" in package
        files = [package.get("directory"), package.get("archive"), package.get("sdist"), *package.get("wheels", ())]
        paths = [_join(folder, each["path"]) for each in files if _at(each, "path") and not os.path.isabs(each["path"])]
        if any(_is_project(path, lock, spec, root) for path in paths):
            own.append(index)
            continue
        inputs.builds_sources |= not package.get("wheels")
        for path in paths:
            _add_local(inputs, lock, path, installs=True)
    head, *tables = re.split(r"(?m)^(?=\[\[packages\]\])", read_text(lock.file, "image.lock"))
    kept = [table for index, table in enumerate(tables) if index not in own]
    # As defaults, since uv's --group would leave out the lock's own defaults.
    groups = json.dumps([*locked.get("default-groups", ()), *lock.groups])
    head = f"default-groups = {groups}\n" + re.sub(r"(?m)^default-groups\s*=\s*\[[^\]]*\]", "", head)
    inputs.content = "packages = []\n" * bool(own and not kept) + head + "".join(kept)
    inputs.arguments = [f"--extra={name}" for name in extras]
    return inputs


def _pixi(lock: Lock, spec: ImageSpec, root: Path) -> LockInputs:
    folder, file = lock.file.parent, _manifest_of(lock, "pixi.toml", "pyproject.toml")
    _extras(lock, spec, [])
    if spec.python:
        raise UsageError("image.python cannot go with pixi.lock, which names a Python. Choose with `environment`.")
    manifest = read_toml(file) if file.name == "pixi.toml" else _at(read_toml(file), "tool", "pixi") or {}
    _check(lock, "environment", [lock.environment or "default"], {"default", *manifest.get("environments", ())})
    inputs = LockInputs([file, folder / ".pixi" / "config.toml"])
    workspace = manifest.get("workspace") or manifest.get("project") or {}
    inputs.version = re.sub(r"^(?=\d)", "==", workspace.get("requires-pixi", "")) or None
    maps = workspace.get("conda-pypi-map") or {}
    named = [*_activation_scripts(manifest), *(maps.values() if isinstance(maps, dict) else ())]
    inputs.manifests += [
        _join(folder, name) for name in named if isinstance(name, str) and not re.match(r"/|\w+:", name)
    ]
    text = read_text(lock.file, "image.lock")  # not parsed, since a large one would take seconds
    inputs.needs_git = "git+" in text
    inputs.builds_sources = bool(re.search(r"(?m)^- pypi: (?!\S+\.whl$)\S+://", text))
    for place, rest in re.findall(r"(?m)^- (?:pypi|conda): (?!/|\S+://)(\S+)\n((?: .*\n)*)", text):
        path = _join(folder, place.strip("'\""))
        is_own = _is_project(path, lock, spec, root)
        _add_local(inputs, lock, path, installs=not is_own)
        if is_own and (name := re.search(r"(?m)^  name: (\S+)", rest)):
            inputs.arguments.append(f"--skip={name[1]}")
    # Conda packages that pixi builds from a folder, whose backend it asks in order to check the lock.
    for package, place in dict.fromkeys(re.findall(r"(?m)^- conda_source: ([\w.-]+)\S* @ (?!/|\S+://)(.+)", text)):
        path = _join(folder, place)
        is_own = _is_project(path, lock, spec, root)
        _add_local(inputs, lock, path, installs=not is_own)
        if is_own:
            inputs.manifests.append(path / "pixi.toml")
            inputs.consulted.append(path)
            inputs.arguments.append(f"--skip={package}")
    return inputs


def _activation_scripts(table: Mapping[str, Any]) -> Iterator[str]:
    """The workspace, each feature and each target may have some."""
    yield from _at(table, "activation", "scripts") or ()
    for inner in (*table.get("feature", {}).values(), *table.get("target", {}).values()):
        yield from _activation_scripts(inner)


def _conda(lock: Lock, spec: ImageSpec, root: Path) -> LockInputs:
    text = read_text(lock.file, "image.lock")
    try:
        described = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise UsageError(f"Cannot read {lock.file}: {' '.join(str(error).split())}. Correct it.") from None
    if lock.file.name.endswith(("-lock.yml", "-lock.yaml")) and _at(described, "package"):  # conda-lock's
        return LockInputs(needs_git="git+" in text)
    if not isinstance(_at(described, "dependencies"), list):
        raise UsageError(f"image.lock: {lock.file} lists no `dependencies`. Name a conda environment file.")
    # Among them are micromamba's selectors, such as {sel(linux): nccl}.
    packages = [each for each in described["dependencies"] if not (isinstance(each, dict) and "pip" in each)]
    sections = [_at(each, "pip") or [] for each in described["dependencies"]]
    if not all(isinstance(each, list) and all(isinstance(line, str) for line in each) for each in sections):
        raise UsageError(f"{lock.file}: expected `pip` as a list of requirements. Correct it.")
    lines = [line for each in sections for line in each]
    if spec.python:
        packages = [each for each in packages if not re.match(r"(\S+::)?python(?![\w.-])", str(each))]
        packages.append(f"python={spec.python}")
    # Not left to micromamba, since the pip section may name files, and the project itself.
    own = []

    def is_left_out(path: Path) -> bool:
        own.append(_is_project(path, lock, spec, root))
        return own[-1]

    gatherer = RequirementsGatherer(lock.file.parent.resolve(), is_left_out)
    section = gatherer.rewrite("\n".join(lines), lock.file, (lock.file.resolve(),)).encode()
    files = {**gatherer.files, "requirements.txt": section} if lines else {}
    environment = {"channels": described.get("channels") or ["conda-forge"], "dependencies": packages}
    if lines and not any(re.match(r"(\S+::)?pip(?![\w.-])", str(each)) for each in packages):
        packages.append("pip")
    variables = described.get("variables") or {}
    if not isinstance(variables, dict) or not all(name.isidentifier() for name in variables):
        raise UsageError(f"{lock.file}: expected `variables` as a mapping such as {{NAME: value}}. Correct it.")
    return LockInputs(
        written={f"pip-section/{name}": source for name, source in files.items()},
        named=list(gatherer.names),
        content=json.dumps(environment, indent=1),
        variables={name: str(value) for name, value in variables.items()},
        needs_git=any(isinstance(source, bytes) and b"git+" in source for source in files.values()),
        builds_sources=bool(lines),
        resolves_project=any(own) or any(install.extras for install in spec.install),
    )


_READERS = {"uv": _uv, "poetry": _poetry, "pylock": _pylock, "pixi": _pixi, "conda": _conda}


def holds_dependencies(spec: ImageSpec, root: Path) -> bool:
    """Whether a lock has all that the project needs. A conda environment file with `-e .` leaves some to pip."""
    return spec.lock is not None and not (spec.lock.tool == "conda" and _conda(spec.lock, spec, root).resolves_project)


def lock_paths(spec: ImageSpec, lock: Lock, root: Path) -> list[Path]:
    """The files and folders whose change may change what is installed."""
    inputs = _READERS[lock.tool](lock, spec, root)
    return [lock.file, *inputs.manifests, *inputs.copied, *inputs.named]
