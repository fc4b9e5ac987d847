"""`image.lock`: the lock's own tool installs it, and what is wrong with it gets a message with the fix."""

import hashlib
import shutil
import subprocess
import sys
import textwrap
import uuid

import pytest
import yaml

from gpumatrix.changed_since import Triggers
from gpumatrix.errors import UsageError
from gpumatrix.images.locks import lock_files
from gpumatrix.images.recipe import make_recipe
from gpumatrix.matrix.load import load_matrix
from support.containers import write_wheel
from support.services import use_lock_tools

SEEN = """
    import importlib.metadata
    def test_environment():
        found = {f"{d.name.lower()}=={d.version}" for d in importlib.metadata.distributions()}
        Path("seen").write_text("\\n".join(sorted(found)))
"""
BACKEND = '[build-system]\nrequires = ["flit_core"]\nbuild-backend = "flit_core.buildapi"\n'


def image(project, **keys):
    matrix = yaml.safe_load((project.root / "matrix.yaml").read_text())
    matrix["image"] = {**matrix.get("image", {}), **keys}
    project.write("matrix.yaml", yaml.safe_dump(matrix))


def package(project, folder, name, dependencies=(), more=""):
    head = f'[project]\nname = "{name}"\nversion = "1"\ndescription = ""\nrequires-python = ">=3.10"\n'
    project.write(
        f"{folder}/pyproject.toml", f"{head}dependencies = {[*dependencies]}\n{textwrap.dedent(more)}{BACKEND}"
    )
    project.write(f"{folder}/src/{name}/__init__.py", "value = 1\n")


def tool(project, *command):
    use_lock_tools(project)
    subprocess.run(command, cwd=project.root, env=project.env, check=True)


def seen(project, *arguments):
    run = project.run(*arguments)
    assert run.code == 0, run
    return set(project.lines("seen")), run


def recipe(project):
    matrix = load_matrix(project.root / "matrix.yaml")
    return make_recipe(matrix.targets["cpu"], matrix.groups["unit"].images["cpu"], matrix.root)


def selects(project, file):
    return not Triggers(load_matrix(project.root / "matrix.yaml")).untouched_by([file])


def workspace(project):
    more = """
        optional-dependencies = {fast = ["iniconfig==2.0.0"], slow = ["wrapt"]}
        [dependency-groups]
        test = ["pluggy==1.5.0"]
        [tool.uv]
        workspace = {members = ["packages/*"]}
        sources = {vendored = {path = "vendor/vendored"}}
    """
    package(project, ".", "demo", ["six==1.15.0", "vendored"], more)
    package(project, "packages/member", "member", ["idna==3.6"])
    package(project, "vendor/vendored", "vendored")
    tool(project, "uv", "lock", "--quiet")


@pytest.mark.slow
@pytest.mark.parametrize("anywhere", ["process", "docker", "podman"], indirect=True)
def test_a_workspace_with_groups_and_extras_and_no_pytest(anywhere):
    anywhere.patience = 300
    workspace(anywhere)
    anywhere.write("vendor/vendored/new", uuid.uuid4().hex)  # so that the engine has no such image yet
    anywhere.suite(SEEN + "    def test_live(): import demo, member; assert member.value == 2\n")
    anywhere.write("packages/member/src/member/__init__.py", "value = 2\n")
    image(anywhere, lock={"file": "uv.lock", "groups": "test", "extras": "fast"}, install=[".", "packages/member"])
    found, run = seen(anywhere)
    assert {"six==1.15.0", "idna==3.6", "iniconfig==2.0.0", "pluggy==1.5.0", "vendored==1", "member==1"} <= found
    assert {name.partition("==")[0] for name in found}.isdisjoint({"pip", "wrapt", "gpumatrix", "uv"})
    assert "uv.lock brings no pytest" in run.output

    package(anywhere, "packages/member", "member", ["idna==3.7"])
    run = anywhere.run()
    assert run.code == 3 and "uv.lock is out of date. Run `uv lock`" in run.cell["reason"], run


@pytest.mark.slow
def test_a_project_that_takes_its_version_from_git_and_its_dependencies_from_a_file(anywhere):
    anywhere.patience = 300
    anywhere.write(
        "pyproject.toml",
        """
        build-system.requires = ["setuptools", "setuptools-scm"]
        project = {name = "demo", dynamic = ["version", "dependencies"], requires-python = ">=3.10"}
        tool = {setuptools_scm = {}, setuptools.dynamic.dependencies.file = "requirements.txt"}
        """,
    )
    anywhere.write("requirements.txt", "six==1.15.0")
    anywhere.write("src/demo/__init__.py", "")
    tool(anywhere, "env", "SETUPTOOLS_SCM_PRETEND_VERSION=1.2", "uv", "lock", "--quiet")
    anywhere.suite(SEEN)
    image(anywhere, lock="uv.lock", install=True)
    assert {"six==1.15.0", "demo==0.0.0"} <= seen(anywhere)[0]
    anywhere.write("requirements.txt", "six==1.16.0")
    assert "uv.lock is out of date" in anywhere.run().cell["reason"]


def test_what_counts_for_the_address_and_selects_groups(project):
    workspace(project)
    project.matrix(paths="/src/")
    image(project, lock="uv.lock")
    files = {
        "uv.lock": True,
        "pyproject.toml": True,
        "uv.toml": True,
        "packages/member/pyproject.toml": True,
        "packages/new/pyproject.toml": True,
        "vendor/vendored/src/vendored/__init__.py": True,
        "packages/member/src/member/__init__.py": False,
        "Makefile": False,
    }
    for file, counts in files.items():
        before = recipe(project).address
        project.write(file, "\n".join([*project.lines(file), "# edited"]))
        assert (recipe(project).address != before, selects(project, file)) == (counts, counts), file


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"requirements": "uv.lock"}, 'write "lock: uv.lock"'),
        ({"requirements": "env.yml"}, 'write "lock: env.yml"'),
        ({"lock": "pyproject.toml"}, 'goes in "requirements"'),
        ({"lock": {"file": "uv.lock", "groups": "tests"}}, 'no group "tests". Choose from test'),
        ({"lock": {"file": "uv.lock", "extras": "cu13"}}, 'no extra "cu13". Remove it'),
        ({"lock": {"file": "poetry.lock", "groups": "gpu"}}, 'no group "gpu". Choose from main, test'),
        ({"lock": {"file": "uv.lock", "environment": "gpu"}}, "choose with groups and extras"),
        ({"lock": {"file": "pixi.lock", "environment": "gpu"}}, 'no environment "gpu". Choose from default'),
        ({"lock": "pixi.lock", "python": "3.12"}, "Choose with `environment`"),
        ({"lock": "pixi.lock", "install": ".[test]"}, 'cannot add the extra "test" to pixi.lock'),
        ({"lock": "env.yml"}, "lists no `dependencies`"),
        ({"lock": "alone/uv.lock"}, "no pyproject.toml beside it"),
    ],
)
def test_mistakes(project, keys, message):
    package(project, ".", "demo", more="[dependency-groups]\ntest = []\n")
    for name in ("uv.lock", "poetry.lock", "pixi.lock", "env.yml", "alone/uv.lock"):
        project.write(name, "")
    image(project, **keys)
    with pytest.raises(UsageError, match=message):
        recipe(project)


@pytest.mark.slow
def test_a_pylock_without_the_project_that_it_names(anywhere):
    anywhere.patience = 300
    workspace(anywhere)
    tool(anywhere, "uv", "export", "--quiet", "--format=pylock.toml", "--output-file=pylock.toml")
    anywhere.suite(SEEN)
    image(anywhere, lock="pylock.toml")
    found, _ = seen(anywhere)
    assert {"six==1.15.0", "vendored==1"} <= found and "demo==1" not in found


@pytest.mark.slow
def test_a_pylock_with_groups_and_extras(project):
    markers = {"always": "'default' in dependency_groups", "one": "'a' in dependency_groups", "two": "'b' in extras"}
    text = 'lock-version = "1.0"\ncreated-by = "hand"\ndefault-groups = ["default"]\n'
    text += 'dependency-groups = ["a", "c"]\nextras = ["b"]\n'
    for name, marker in {**markers, "never": "'c' in dependency_groups"}.items():
        wheel = write_wheel(project.root / "wheels", name)
        digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
        text += f'[[packages]]\nname = "{name}"\nversion = "1.0"\nmarker = "{marker}"\n'
        text += f'wheels = [{{path = "wheels/{wheel.name}", hashes = {{sha256 = "{digest}"}}}}]\n'
    project.write("pylock.ci.toml", text)
    project.suite(SEEN)
    image(project, lock={"file": "pylock.ci.toml", "groups": "A", "extras": "b"})
    assert {name for name in seen(project)[0] if name.endswith("==1.0")} == {f"{name}==1.0" for name in markers}


@pytest.mark.slow
def test_poetry_with_an_optional_group_and_then_a_stale_lock(anywhere):
    anywhere.patience = 300
    more = """
        optional-dependencies = {fast = ["idna==3.6"]}
        [tool.poetry.group.gpu]
        optional = true
        dependencies = {iniconfig = "2.0.0"}
    """
    package(anywhere, ".", "demo", ["six==1.15.0"], more)
    tool(anywhere, "poetry", "lock", "--quiet")
    anywhere.suite(SEEN)
    image(anywhere, lock={"file": "poetry.lock", "groups": "gpu"}, install=".[fast]")
    assert {"six==1.15.0", "idna==3.6", "iniconfig==2.0.0", "demo==1"} <= seen(anywhere)[0]
    package(anywhere, ".", "demo", ["six==1.16.0"], more)
    assert "poetry.lock is out of date. Run `poetry lock`" in anywhere.run().cell["reason"]


@pytest.mark.slow
def test_a_pixi_environment_is_activated_and_leaves_the_project_to_install(anywhere):
    anywhere.patience = 400
    more = """
        [tool.pixi.workspace]
        channels = ["conda-forge"]
        platforms = ["linux-64"]
        conda-pypi-map = {conda-forge = "map.json"}
        [tool.pixi]
        system-requirements = {cuda = "12"}
        dependencies = {python = "3.12.*"}
        pypi-dependencies = {demo = {path = ".", editable = true}}
        environments = {gpu = ["gpu"]}
        feature.gpu.activation = {scripts = ["activate.sh"], env = {DATA = "$PIXI_PROJECT_ROOT/tests"}}
    """
    package(anywhere, ".", "demo", ["six==1.15.0"], more)
    anywhere.write("map.json", "{}")
    anywhere.write("activate.sh", "echo noise; export FROM_SCRIPT=$CONDA_PREFIX")
    anywhere.env["CONDA_OVERRIDE_CUDA"] = "12"
    tool(anywhere, "pixi", "lock", "--quiet")
    del anywhere.env["CONDA_OVERRIDE_CUDA"]
    anywhere.suite(
        SEEN
        + """
    def test_activated():
        assert os.path.samefile(os.environ["FROM_SCRIPT"], sys.base_prefix) and sys.version_info[:2] == (3, 12)
        assert os.path.samefile(os.environ["DATA"], "tests")
    """
    )
    image(anywhere, lock={"file": "pixi.lock", "environment": "gpu"})
    found, _ = seen(anywhere)
    assert "six==1.15.0" in found and "demo==1" not in found
    image(anywhere, install=True)
    assert seen(anywhere)[0] == found | {"demo==1"}
    package(anywhere, ".", "demo", ["six==1.16.0"], more)
    assert "pixi.lock is out of date. Run `pixi lock`" in anywhere.run().cell["reason"]


@pytest.mark.slow
def test_a_conda_environment_is_activated_also_for_commands(anywhere):
    anywhere.patience = 400
    package(anywhere, ".", "demo")
    anywhere.write("ci/pip.txt", "idna==3.6")
    anywhere.write(
        "ci/environment.yml",
        """
        channels: [conda-forge]
        dependencies: [python=3.12, pytest, {sel(linux): libxml2}, {sel(win): no-such}, {pip: [-r pip.txt, -e ..]}]
        variables: {WORD: it's $HOME}
        """,
    )
    anywhere.suite(
        SEEN
        + """
    def test_activated():
        import six
        assert os.environ["WORD"] == "it's $HOME" and os.environ["CONDA_PREFIX"] in os.environ["XML_CATALOG_FILES"]
        assert ctypes.CDLL(f"{sys.prefix}/lib/libz.so.1") and Path(sys.prefix, "include/sqlite3.h").is_file()
        assert Path(sys.prefix, "conda-meta").is_dir()
    """
    )
    anywhere.matrix(setup='test -n "$WORD" && pip install six', user="root")
    image(anywhere, lock="ci/environment.yml")
    found, _ = seen(anywhere)
    assert "idna==3.6" in found and "demo==1" not in found
    assert not list(anywhere.root.glob(".gpumatrix/environments/*/gpumatrix/env/lib/*/site-packages/six.py"))


@pytest.mark.slow
def test_an_absent_tool_is_fetched_outside_the_environment(project):
    workspace(project)
    project.suite(SEEN)
    image(project, lock="uv.lock")
    folders = [path for path in project.env["PATH"].split(":") if not shutil.which("uv", path=path)]
    project.env["PATH"] = ":".join(folders)
    found, _ = seen(project)
    assert "six==1.15.0" in found and not any(name.startswith("uv==") for name in found)
    assert list(project.root.parent.glob(f"cache/gpumatrix/tools/uv-*{sys.implementation.cache_tag}*/bin/uv"))


def test_a_pixi_manifest_in_toml_1_1_that_builds_the_project_as_a_conda_package(project):
    package(project, ".", "demo")
    project.write("pixi.toml", 'workspace.requires-pixi = ">=0.73"\nenvironments.tests = {\n features = [],\n}')
    project.write("pixi.lock", "packages:\n- conda_source: demo[0a1b] @ .\n- conda_source: demo[2c3d] @ .\n")
    image(project, lock={"file": "pixi.lock", "environment": "tests"})
    spec = load_matrix(project.root / "matrix.yaml").groups["unit"].images["cpu"]
    files = lock_files(spec, spec.lock, project.root, None)
    assert (files.order["version"], files.order["arguments"]) == (">=0.73", ["--skip=demo"])
    assert "lock/src/demo/__init__.py" in files.others
