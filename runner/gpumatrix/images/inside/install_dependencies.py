"""Installs what the project's packages depend on, and not the packages. images/project.py writes its one argument.

Each package's build backend names its dependencies. The installer then gets a wheel with nothing but those names, and
so settles extras, markers and the packages' need of each other as it would for the real ones.
"""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from .install_environment import has_pytest
from .install_project import build_variables, pip_options
from .tools import PIP, Failure, pip_install, run, trust_what_pip_trusts, uv_install

_IN_A_WHEEL = ("METADATA", "WHEEL", "RECORD")


def read_metadata(package: Mapping[str, Any], scratch: Path) -> dict[str, Any]:
    folder, report = Path(package["folder"]), scratch / "report.json"
    flags = ["--dry-run", "--no-deps", "--ignore-installed", "--report", str(report)]
    # Less those that name more to install, which even a dry run would download.
    words, more = pip_options(folder, package), ("--group", "--requirement", "-r")
    options = [word for at, word in enumerate(words) if not (word.startswith(more) or (at and words[at - 1] in more))]
    pip_install([*flags, *options, "."], folder, env=build_variables(folder))
    return dict(json.loads(report.read_bytes())["install"][0]["metadata"])


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def write_empty_wheel(known: Mapping[str, Any], own: set[str], scratch: Path) -> Path:
    stem = f"{normal(known['name'])}-{known['version']}"
    lines = ["Metadata-Version: 2.1", f"Name: {known['name']}", f"Version: {known['version']}"]
    lines += [f"Provides-Extra: {extra}" for extra in known.get("provides_extra", ())]
    for requirement in known.get("requires_dist", ()):
        named = re.match(r"([\w.-]+)\s*(\[.*?\])?", requirement)
        if named and normal(named[1]) in own:  # the checkout's, whatever version or place it is asked for by
            requirement = named[0] + "".join(requirement.partition(";")[1:])
        lines.append(f"Requires-Dist: {requirement}")
    with zipfile.ZipFile(scratch / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "".join(f"{stem}.dist-info/{name},,\n" for name in _IN_A_WHEEL))
    return scratch / f"{stem}-py3-none-any.whl"


def install(order: Mapping[str, Any], scratch: Path) -> None:
    packages = [package for package in order["packages"] if "--no-deps" not in package["options"]]
    wants_groups = any(word.startswith("--group") for package in order["packages"] for word in package["options"])
    oldest = (25, 1) if wants_groups else (22, 2)
    if tuple(map(int, re.findall(r"\d+", metadata.version("pip"))[:2])) < oldest:
        pip_install(["pip>={}.{}".format(*oldest)])
    described = [read_metadata(package, scratch) for package in order["packages"]]
    own = {normal(known["name"]) for known in described}
    wheels = []
    for index, known in enumerate(described):
        package = order["packages"][index]
        wheel = write_empty_wheel(known if package in packages else {**known, "requires_dist": ()}, own, scratch)
        wheels.append(f"{wheel}[{','.join(package['extras'])}]" if package["extras"] else str(wheel))
    with_options = [package for package in packages if package["options"]]
    if with_options or any(known.get("requires_dist") for known in described):
        for package in with_options or packages[:1]:
            arguments, folder = [*package["options"], *wheels], Path(package["folder"])
            if not uv_install(arguments, " ".join(package["options"]), folder):
                pip_install(arguments, folder)
        run([*PIP, "uninstall", "--quiet", "--yes", *sorted(own)])
    if not has_pytest(sys.executable):
        pip_install(["pytest"])


def main(order_file: str) -> None:
    order = json.loads(Path(order_file).read_bytes())
    os.environ.update(order["env"])
    trust_what_pip_trusts()
    with tempfile.TemporaryDirectory() as scratch:
        install(order, Path(scratch))


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except Failure:
        sys.exit(1)
