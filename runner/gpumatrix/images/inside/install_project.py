"""Installs the project's packages from this folder, and then keeps of the installed copy only what the build made.

Its one argument is a JSON file, which images/project.py writes. All else is left to live_project.py, which takes it
from the checkout.
"""

from __future__ import annotations

import hashlib
import importlib.machinery
import importlib.util
import json
import os
import re
import shutil
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from .tools import PIP, Failure, pip_install

FORMAT = 1
MODULE = "_gpumatrix_project"
_CODE = (".py", *importlib.machinery.EXTENSION_SUFFIXES)

Digests = dict[PurePosixPath, str]


def build_variables(folder: Path) -> dict[str, str]:
    env = dict(os.environ)
    manifests = [folder / name for name in ("pyproject.toml", "setup.py", "setup.cfg")]
    settings = b"".join(path.read_bytes() for path in manifests if path.is_file())
    if re.search(b"setuptools.scm|hatch.vcs", settings):  # they would ask git, whose history is not here
        env.setdefault("SETUPTOOLS_SCM_PRETEND_VERSION", "0.0.0")
    return env


def pip_options(folder: Path, package: Mapping[str, Any]) -> list[str]:
    # Without `wheel`, a pip before 23.1 runs `setup.py install`, which leaves no record of where the project came from.
    is_legacy = not ((folder / "pyproject.toml").exists() or importlib.util.find_spec("wheel"))
    return ["--use-pep517"] * is_legacy + list(package["options"])


def install(folder: Path, package: Mapping[str, Any], resolves: bool) -> None:
    # A locked environment may have no pip of its own.
    pip = [sys.executable, "-u", os.environ["GPUMATRIX_PIP"]] if "GPUMATRIX_PIP" in os.environ else PIP
    extras = f"[{','.join(package['extras'])}]" if package["extras"] else ""
    arguments = [*pip_options(folder, package), *["--no-deps"] * (not resolves), f".{extras}"]
    pip_install(arguments, folder, pip, build_variables(folder))


def installed_files(folder: Path) -> tuple[Path, list[PurePosixPath]]:
    for site in dict.fromkeys(map(sysconfig.get_path, ("platlib", "purelib"))):
        for found in metadata.distributions(path=[site]):
            origin = json.loads(found.read_text("direct_url.json") or "{}").get("url", "")
            if origin.startswith("file:") and Path(unquote(urlsplit(origin).path)).resolve() == folder.resolve():
                files = [PurePosixPath(file) for file in found.files or ()]
                return Path(site), [file for file in files if file.parts[0] != ".." and file.suffix != ".pyc"]
    sys.exit("error: pip did not install the project into this Python. Check image.install.options.")


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def by_unit(files: list[PurePosixPath]) -> dict[PurePosixPath, list[PurePosixPath]]:
    """A unit is an outermost package, or a module that is in none. Other projects may share the folders above it."""
    packages = {file.parent for file in files if file.name == "__init__.py"}
    units = defaultdict(list)
    for file in files:
        unit = next((parent for parent in reversed(file.parents) if parent in packages), file)
        if (unit != file or file.name.endswith(_CODE)) and all(part.isidentifier() for part in unit.parent.parts):
            units[unit].append(file)
    return units


def source_of(unit: PurePosixPath, installed: Digests, sources: Digests) -> PurePosixPath | None:
    """Where the build took it from: of the places with its name or its files, the one with most of them unchanged."""

    def likeness(place: PurePosixPath) -> tuple[int, bool, int]:
        same = sum(sources.get(place / file.relative_to(unit)) == mark for file, mark in installed.items())
        return same, place.parts[-len(unit.parts) :] == unit.parts, -len(place.parts)

    if unit in installed:
        places = {file for file in sources if file.name == unit.name and file.suffix == ".py"}
        return max((place for place in places if any(likeness(place)[:2])), key=likeness, default=None)
    places = {file.parent for file in sources if file.name == "__init__.py" or file.parent.name == unit.name}
    return max((place for place in places if likeness(place)[0] or place.name == unit.name), key=likeness, default=None)


def copy_key(file: PurePosixPath, mark: str) -> str:
    """What a copy shares with its original. Any file but a module must have kept its name too."""
    return mark if file.suffix == ".py" else f"{mark} {file.name}"


def describe(site: Path, unit: PurePosixPath, files: list[PurePosixPath], sources: Digests) -> dict[str, Any]:
    """Removes the files that the checkout has, so that no stale copy is left to import."""
    installed = {file: digest(site / file) for file in files}
    source = source_of(unit, installed, sources)
    origins: dict[str, PurePosixPath | None] = {}
    for file, mark in sources.items():
        origins[copy_key(file, mark)] = None if copy_key(file, mark) in origins or ".so" in file.suffixes else file
    built, moved = [], {}
    for file, mark in installed.items():
        inside = file.relative_to(unit)
        theirs = sources.get(source / inside) if source else None
        origin = origins.get(copy_key(file, mark))
        if theirs is None and source and origin and (site / file).stat().st_size:
            moved[str(inside)] = str(origin)
        elif theirs is None or (theirs != mark and file.suffix != ".py"):
            built.append(str(inside))
            continue
        (site / file).unlink()
        for cached in (site / file).parent.glob(f"__pycache__/{file.stem}.*.pyc"):
            cached.unlink()
    # As Cython and mypyc do, the build may have compiled modules that are also in the checkout.
    twins = [source / f"{name.partition('.')[0]}.py" for name in built if source and name.endswith(".so")]
    compiled_from = {str(twin): sources[twin] for twin in twins if twin in sources}
    return {
        "installed": str(unit),
        "source": source and str(source),
        "built": built,
        "moved": moved,
        "compiled_from": compiled_from,
    }


def main(order_file: str) -> None:
    order = json.loads(Path(order_file).read_bytes())
    top = Path.cwd()
    # Before the build, which makes copies of them.
    sources = {PurePosixPath(path.relative_to(top)): digest(path) for path in top.rglob("*") if path.is_file()}
    os.environ.update(order["env"])
    for package in order["packages"]:
        install(top / package["folder"], package, order["resolves"])
    units = []
    for package in order["packages"]:
        site, files = installed_files(top / package["folder"])
        units += [describe(site, unit, inside, sources) for unit, inside in by_unit(files).items()]
    manifest = {"version": FORMAT, "root": order["root"], "checkout": order["checkout"], "units": units}
    (site / f"{MODULE}.json").write_text(json.dumps(manifest))
    shutil.copy(Path(__file__).with_name("live_project.py"), site / f"{MODULE}.py")
    # Last of all, so that its finder comes before that of an editable install below this environment.
    (site / f"zzz{MODULE}.pth").write_text(f"import {MODULE}; {MODULE}.activate()\n")


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except Failure:
        sys.exit(1)
