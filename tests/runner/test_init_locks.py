"""`init` and then `run` give exactly the packages that the project's own uv, Poetry, pixi or micromamba installs."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass

import pytest
import yaml

from support.services import use_lock_tools

SIX = "1.16.0"  # not the newest
PYTHON = "{}.{}".format(*sys.version_info)
PACKAGE = """
[build-system]
requires = ["flit-core"]
build-backend = "flit_core.buildapi"
[project]
name = "{name}"
version = "1"
description = ""
requires-python = ">=3.10"
"""
TILES = PACKAGE.format(name="tiles")
PACKAGES = """
import glob, json, os
from importlib import metadata

def installed():
    records = glob.glob(os.path.join(os.environ.get("CONDA_PREFIX", ""), "conda-meta", "*.json"))
    return {
        "python": {found.metadata["Name"].lower(): found.version for found in metadata.distributions()},
        "conda": sorted(map(os.path.basename, records)),
    }

if __name__ == "__main__":
    with open("expected.json", "w") as file:
        json.dump(installed(), file)
"""
SUITE = f"""
import json, six, tiles
from packages import installed

def test_packages():
    assert (six.__version__, tiles.SIZE) == ("{SIX}", 4)
    with open("expected.json") as file:
        assert installed() == json.load(file)
"""


@dataclass
class Kind:
    files: dict
    lock: str | None  # the commands that its developers use
    install: str
    python: str


UV = f"""{TILES}
dependencies = ["six=={SIX}"]
optional-dependencies = {{cu12 = ["idna==3.6"], cu13 = ["idna==3.7"]}}
[dependency-groups]
dev = ["mdurl"]
test = ["pytest"]
docs = ["zipp"]
[tool.uv]
conflicts = [[{{extra = "cu12"}}, {{extra = "cu13"}}]]
"""
WORKSPACE = f"""{TILES}
dependencies = ["base"]
[tool.uv]
workspace.members = ["libs/*"]
sources.base.workspace = true
"""
POETRY = f"""{TILES}
dependencies = ["six=={SIX}"]
[tool.poetry.group]
dev.dependencies.mdurl = "*"
test = {{optional = true, dependencies.pytest = "*"}}
docs = {{optional = true, dependencies.zipp = "*"}}
"""
PIXI = f"""{TILES}
[tool.pixi]
workspace.channels = ["conda-forge"]
workspace.platforms = ["linux-{platform.machine().replace("x86_64", "64")}"]
workspace.conda-pypi-map = {{}}
dependencies = {{python = "{PYTHON}.*", six = "=={SIX}"}}
pypi-dependencies.tiles = {{path = ".", editable = true}}
feature.test.dependencies.pytest = "*"
environments.test = ["test"]
"""
CONDA = f"""
channels: [conda-forge]
dependencies: [python={PYTHON}, six={SIX}, pytest, pip, {{pip: [idna==3.7, -e .]}}]
"""
KINDS = {
    "uv": Kind({"pyproject.toml": UV}, "uv lock", "uv sync --group test --extra cu13", ".venv/bin/python"),
    "uv workspace": Kind(
        {
            "pyproject.toml": WORKSPACE,
            "libs/base/pyproject.toml": PACKAGE.format(name="base")
            + f'dependencies = ["six=={SIX}"]\n[dependency-groups]\ntest = ["pytest"]',
            "libs/base/base.py": "",
        },
        "uv lock",
        "uv sync --all-packages --group test",
        ".venv/bin/python",
    ),
    "poetry": Kind({"pyproject.toml": POETRY}, "poetry lock", "poetry install --with test", "poetry run python"),
    "pixi": Kind({"pyproject.toml": PIXI}, "pixi lock", "pixi install -e test", "pixi run -e test python"),
    "conda": Kind(
        {"pyproject.toml": TILES + 'dependencies = ["six", "mdurl"]', "environment.yml": CONDA},
        None,
        "micromamba create --yes --prefix $PWD/../env --file environment.yml",
        "micromamba run --prefix $PWD/../env python",
    ),
}


def shell(project, command):
    done = subprocess.run(command, shell=True, cwd=project.root, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def make(project, kind, tmp_path_factory):
    """With a matrix from `init`. Only a lock keeps `six` old, where the tool has one."""
    (project.root / "matrix.yaml").unlink()
    shared = tmp_path_factory.getbasetemp() / "lock-tools"
    use_lock_tools(project)
    project.env = {key: value for key, value in project.env.items() if key not in ("VIRTUAL_ENV", "CONDA_PREFIX")} | {
        "XDG_CACHE_HOME": str(shared),
        "MAMBA_ROOT_PREFIX": str(shared / "mamba"),
        "MAMBA_REGISTER_ENVS": "false",
        "POETRY_KEYRING_ENABLED": "false",
    }
    sources = {"src/tiles/__init__.py": "SIZE = 4", "tests/packages.py": PACKAGES, "tests/test_packages.py": SUITE}
    for name, text in {**sources, **kind.files}.items():
        project.write(name, text)
    if kind.lock:
        shell(project, kind.lock)
        for name, text in kind.files.items():
            project.write(name, text.replace(f"=={SIX}", f">={SIX}"))
        shell(project, kind.lock)
    finished = project.call("init")
    assert (finished.code, "\nTook " in finished.output) == (0, True), finished


def all_but_uv_slow(*names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != "uv")) for name in names]


@pytest.mark.parametrize("runtime", ["project", pytest.param("in_docker", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", all_but_uv_slow(*KINDS))
def test_the_packages_are_those_of_the_projects_own_tool(request, tmp_path_factory, kind, runtime):
    project, kind = request.getfixturevalue(runtime), KINDS[kind]
    project.patience = 600
    make(project, kind, tmp_path_factory)
    shell(project, f"{kind.install} && {kind.python} tests/packages.py")
    expected = json.loads((project.root / "expected.json").read_text())["python"]
    assert (expected["six"], expected["tiles"], "zipp" in expected) == (SIX, "1", False)
    if project.base_image:
        matrix = yaml.safe_load((project.root / "matrix.yaml").read_text())
        matrix["image"] |= {"base": project.base_image, "network": "host"}
        project.write("matrix.yaml", yaml.safe_dump(matrix))
    finished = project.run("--runtime", "docker" if project.base_image else "process")
    assert finished.code == 0, finished
    assert finished.outcomes == {"test_packages": "passed"}


@pytest.mark.parametrize("tool", all_but_uv_slow("uv", "poetry", "pixi"))
def test_doctor_finds_a_stale_lock_and_leaves_it_as_it_is(project, tmp_path_factory, tool):
    make(project, KINDS[tool], tmp_path_factory)
    lock, manifest = project.root / f"{tool}.lock", project.root / "pyproject.toml"
    assert f"ok       lock: {lock.name} is up to date\n" in project.call("doctor", "--runtime", "process").output
    before = lock.read_bytes()
    manifest.write_text(manifest.read_text().replace(f">={SIX}", f">{SIX}"))
    finished = project.call("doctor", "--runtime", "process")
    assert finished.code == 3
    assert f"problem  lock: {lock.name} is out of date\n         fix: Run `{tool} lock`" in finished.output
    assert lock.read_bytes() == before


def test_doctor_says_that_it_could_not_check_a_lock(project):
    project.write("pyproject.toml", "")
    project.write("pixi.lock", "")
    project.matrix({"image": {"lock": "pixi.lock"}})
    project.env["PATH"] = os.defpath
    assert "warning  lock: pixi.lock was not checked, since pixi " in project.call("doctor").output
