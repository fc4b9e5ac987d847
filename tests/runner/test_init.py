"""`gpumatrix init`, on miniature projects of the usual shapes."""

import platform
import subprocess

import pytest
import yaml

from gpumatrix.cli import main
from gpumatrix.images.architectures import DEFAULT_CUDA
from gpumatrix.matrix.load import load_matrix
from support.fleet import Fleet

TEST = "def test_a(): pass\n"
SUBDIR = f"linux-{platform.machine().replace('x86_64', '64')}"
PACKAGE = """
build-system = {requires = ["hatchling"], build-backend = "hatchling.build"}
[project]
name = "tiles"
version = "1"
"""


@pytest.fixture
def bare(project):
    (project.root / "matrix.yaml").unlink()
    return project


@pytest.fixture
def init(bare, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def call(files):
        for name, text in files.items():
            bare.write(name, text)
        assert main(["init", "--matrix", str(bare.root)]) == 0
        load_matrix(bare.root / "matrix.yaml")
        return yaml.safe_load((bare.root / "matrix.yaml").read_text())

    return call


def test_from_init_to_a_report_through_nox(bare):
    bare.write("pyproject.toml", PACKAGE)
    bare.write("src/tiles/__init__.py", "SIZE = 4\n")
    bare.write("tests/test_tiles.py", "import tiles\ndef test_size(): assert tiles.SIZE == 4\n")
    bare.write("examples/test_demo.py", TEST)
    finished = bare.call("init")
    assert "Test files in no group: 1." in finished.output
    assert len(bare.lines("matrix.yaml")) < 25
    finished = bare.call("--", "--runtime", "process", "--out", "out", program="nox")
    assert finished.code == 0, finished
    assert finished.outcomes == {"test_size": "passed"}
    assert finished.statuses["hopper/tests"] == "unavailable"


def test_the_targets_and_cuda_fit_this_machine(bare):
    bare.env.pop("CUDA_VISIBLE_DEVICES")
    bare.env |= Fleet(bare.root.parent / "fleet", ["L4", "H100", "H200"], driver="560.35.03", cuda="12.6").env
    bare.write("tests/test_a.py", TEST)
    bare.write("Dockerfile", "FROM nvidia/cuda:13.0.2-devel-ubuntu24.04\n")
    bare.write("requirements.txt", "")
    assert bare.call("init").code == 0
    written = yaml.safe_load((bare.root / "matrix.yaml").read_text())
    assert written["targets"] == {"ada": {"gpu": "ada"}, "hopper": {"gpu": "hopper"}}
    assert written["image"]["cuda"] == "12.6.3"
    assert bare.run("--all", "--python", "python").code == 0


def test_it_overwrites_nothing(bare):
    bare.write("tests/test_a.py", TEST)
    noxfile = bare.write("noxfile.py", "import nox\n")
    assert "    gpumatrix.nox.sessions()\n" in bare.call("init").output
    matrix = bare.write("matrix.yaml", "mine")
    finished = bare.call("init")
    assert finished.code == 2
    assert "--print" in finished.output
    assert yaml.safe_load(bare.call("init", "--print").output)["groups"] == {"tests": {"tests": "tests"}}
    assert (noxfile.read_text(), matrix.read_text()) == ("import nox\n", "mine")


@pytest.mark.parametrize(
    ("files", "words"),
    [({"tiles.py": ""}, "is named test_*.py"), ({"pyproject.toml": "[project", "test_a.py": TEST}, "pyproject.toml")],
)
def test_a_project_that_cannot_be_read_gets_no_files(bare, files, words):
    for name, text in files.items():
        bare.write(name, text)
    finished = bare.call("init")
    assert finished.code == 2
    assert words in finished.output
    assert {path.name for path in bare.root.iterdir()} == set(files)


@pytest.mark.parametrize(
    ("files", "groups"),
    [
        (["test/ops/test_a.py", "third_party/x/tests/test_b.py"], {"tests": {"tests": "test"}}),
        (
            ["src/tiles/tests/test_a.py", "test_b.py"],
            {"tiles": {"tests": "src/tiles/tests"}, "top-level": {"tests": "test_b.py"}},
        ),
        (["my checks/a_test.py"], {"my-checks": {"tests": "my checks"}}),
        (["tests/test_a.py", "setup.py", "addon/setup.py", "addon/tests/test_b.py"], {"tests": {"tests": "tests"}}),
    ],
)
def test_folders_of_tests(init, files, groups):
    assert init(dict.fromkeys(files, TEST))["groups"] == groups


@pytest.mark.parametrize(
    ("name", "text", "group"),
    [
        ("pyproject.toml", '[tool.pytest.ini_options]\ntestpaths = ["qa/", "gone"]', {"tests": "qa"}),
        ("tox.ini", "[pytest]\npython_files = check_*.py", {"tests": "qa"}),
        (
            "testing/pytest.ini",
            "[pytest]\naddopts = --pyargs tiles.tests",
            {"workdir": "testing", "args": "--no-header"},
        ),
        (
            "pixi.toml",
            'feature.a.tasks = {tests = {cmd = "pytest -v -m fast qa/check_a.py"}}',
            {"tests": "qa/check_a.py"},
        ),
        ("pyproject.toml", 'tool.pixi.tasks.test = "python -m pytest qa"', {"tests": "qa"}),
        ("pixi.toml", 'tasks.test = {cmd = ["pytest", "qa"], cwd = "below"}', {"tests": "tests"}),
        ("pixi.toml", 'tasks.test = "pytest --plugins-own tests qa"', {"tests": "tests"}),
    ],
)
def test_pytests_settings_choose_the_tests(init, name, text, group):
    assert list(init({name: text, "qa/check_a.py": TEST, "tests/test_a.py": TEST})["groups"].values()) == [group]


@pytest.mark.parametrize(
    ("files", "image"),
    [
        ({"pyproject.toml": "[tool.ruff]"}, {}),
        ({"pyproject.toml": PACKAGE + "[tool.poetry]\npackage-mode = false"}, {}),
        ({"pyproject.toml": PACKAGE + "optional-dependencies = {cuda = [], rocm = []}"}, {"install": ".[cuda]"}),
        (
            {"setup.py": "setup(install_requires=['a[b]', 'cupy-cuda12x'], python_requires='<3.12')"},
            {"cuda": "12.9.1", "python": "3.11", "install": True},
        ),
        ({"pyproject.toml": PACKAGE, "csrc/add.cu": ""}, {"flavor": "devel", "install": True}),
        ({"pyproject.toml": PACKAGE + 'requires-python = ">=3.9"'}, {"install": True}),
        ({"pyproject.toml": PACKAGE + 'requires-python = "<3.12"'}, {"python": "3.11", "install": True}),
        ({"python/pyproject.toml": PACKAGE}, {"install": "python"}),
        (
            {"pyproject.toml": PACKAGE + "optional-dependencies = {dev = [], test = [], cu12 = [], cu13 = []}"},
            {"install": ".[test,cu13]"},
        ),
        ({"pyproject.toml": PACKAGE + "[dependency-groups]\ntest = []"}, {"install": {"options": "--group test"}}),
        (
            {"setup.py": "def more(): return {'dev': ['a']}\nsetup(extras_require=more(), cmdclass={'test': Run})"},
            {"install": ".[dev]"},
        ),
        (
            dict.fromkeys(["requirements/common.txt", "requirements/rocm.txt", "requirements/test.txt"], ""),
            {"requirements": ["requirements/common.txt", "requirements/test.txt"]},
        ),
        ({"tests/requirements.txt": "cupy-cuda12x"}, {"cuda": "12.9.1", "requirements": "tests/requirements.txt"}),
        (
            {"pyproject.toml": PACKAGE, "docker/Dockerfile": "FROM nvidia/cuda:12.4.1-devel-ubuntu22.04"},
            {"cuda": "12.4.1", "install": True},
        ),
        ({"Dockerfile": "FROM team/base\nRUN pip install pytest"}, {"cuda": None, "dockerfile": "Dockerfile"}),
    ],
)
def test_what_the_tests_need(init, files, image):
    expected = {key: value for key, value in {"cuda": "13.0.3", **image}.items() if value}
    assert init({**files, "tests/test_a.py": TEST})["image"] == expected


def test_requirements_that_name_the_project_go_into_the_image_without_it(init, bare):
    files = {
        "setup.py": "",
        "requirements/common.txt": "numpy",
        "requirements/own.txt": "-e .[fast]  # itself\ntorch",
        "requirements/test.txt": "-r common.txt\n-r own.txt\npytest",
    }
    written = init({**files, "tests/test_a.py": TEST})
    assert "defaults" not in written
    assert written["image"]["install"] == ".[fast]"
    assert written["image"]["requirements"] == ["requirements/common.txt", "requirements-gpumatrix.txt"]
    assert bare.lines("requirements-gpumatrix.txt") == ["-r requirements/common.txt", "torch", "pytest"]


@pytest.mark.parametrize(
    "files",
    [
        {"src/tiles/__init__.py": "", "tests/test_a.py": f"import tiles\n{TEST}"},
        {"tiles/test_utils.py": "def helper(): pass", "tests/test_a.py": TEST},
        {"pytest.ini": "[pytest]\ntestpaths = tests docs", "docs/index.md": "", "tests/test_a.py": TEST},
        {"tests/pytest.ini": "[pytest]\npython_files = check_*.py", "tests/check_a.py": TEST},
    ],
    ids=["src with no packaging", "helpers named like tests", "testpaths with no tests", "settings in tests"],
)
def test_the_first_run_is_green(init, bare, files):
    init(files)
    finished = bare.run("--runtime", "process")
    assert (finished.code, finished.outcomes) == (0, {"test_a": "passed"}), finished


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"Pipfile": ""}, "Pipfile. List what the tests need"),
        ({"pyproject.toml": "tool.poetry.group.dev = {}"}, "tool.poetry.group in pyproject.toml. Run `poetry lock`"),
        ({"conda-lock.yml": ""}, "conda-lock.yml. Name it in `image.lock`"),
        ({"pixi.toml": ""}, "pixi.toml. Run `pixi lock`"),
        ({"uv.lock": "<<<<<<< HEAD"}, "uv.lock: Invalid statement"),
        ({"poetry.lock": "package = 3"}, "poetry.lock is not as poetry writes it."),
        ({"environment.yml": "dependencies: ["}, "environment.yml is not as conda writes it."),
        ({"pixi.lock": "environments: {default: {packages: {osx-64: []}}}"}, "has no environment for linux-"),
    ],
)
def test_lists_that_are_not_read_are_named(init, capsys, files, said):
    assert "lock" not in init({**files, "tests/test_a.py": TEST})["image"]
    assert said in capsys.readouterr().out.rpartition("\nNot read: ")[2]


def test_several_packages_are_installed_in_order_with_their_tests(init):
    files = {
        "libs/app/pyproject.toml": PACKAGE.replace("tiles", "app") + 'dependencies = ["Tiles>=1"]',
        "libs/app/tests/test_a.py": TEST,
        "libs/app/tests/sample/setup.py": "",
        "libs/tiles/pyproject.toml": PACKAGE + "optional-dependencies = {test = [], test-cu12 = [], test-cu13 = []}",
        "tests/test_b.py": TEST,
    }
    written = init(files)
    assert written["image"]["install"] == ["libs/tiles[test,test-cu13]", "libs/app"]
    assert [group["tests"] for group in written["groups"].values()] == ["libs/app/tests", "tests"]


def test_a_package_that_is_not_installed_is_named(init, capsys):
    written = init({"pyproject.toml": PACKAGE, "kernels/setup.py": "setup()", "tests/test_a.py": TEST})
    assert written["image"]["install"] is True
    assert "\nNot installed: kernels." in capsys.readouterr().out


def test_in_the_folder_of_tests_it_points_to_the_top(bare):
    bare.write("pyproject.toml", PACKAGE)
    finished = bare.call("init", cwd=bare.write("tests/test_a.py", TEST).parent)
    assert (finished.code, f"top folder, {bare.root}." in finished.output) == (2, True)


def test_a_torch_extension_is_built_on_the_tests_own_torch(init, bare):
    setup = "from torch.utils.cpp_extension import CUDAExtension\n"
    image = init({"setup.py": setup, "tests/test_a.py": TEST})["image"]
    assert image["install"] == {"options": "--no-build-isolation"}
    assert "torch" in bare.lines(image["requirements"])


def test_an_application_gets_its_dependencies_and_is_not_installed(init, bare):
    pyproject = """
        project = {name = "my-study", dependencies = ["numpy"], optional-dependencies = {io = ["h5py", "my-study[io]"]}}
        [dependency-groups]
        dev = ["pytest", {include-group = "plots"}, "My_Study[io]"]
        plots = ["matplotlib"]
        docs = ["sphinx"]
    """
    image = init({"pyproject.toml": pyproject, "tests/test_a.py": TEST})["image"]
    assert "install" not in image
    assert bare.lines(image["requirements"]) == ["numpy", "pytest", "matplotlib", "h5py"]


def uv_lock(*tables, packages=(), top="", source="editable"):
    """Of the project `tiles`. Each table is one of its own, with one package in each of its lists."""
    text = f'version = 1\n{top}\n[[package]]\nname = "tiles"\nsource = {{{source} = "."}}\n'
    for table, lists in zip(("dev-dependencies", "optional-dependencies"), tables, strict=False):
        text += "".join(f'{table}.{name} = [{{name = "{need}"}}]\n' for name, need in lists.items())
    for name, version in packages:
        text += f'[[package]]\nname = "{name}"\nversion = "{version}"\nsource = {{registry = "index"}}\n'
    return text


def pixi_lock(platform=SUBDIR, **environments):
    def entry(name):
        return {"pypi": "./"} if name == "." else {"conda": f"https://example.invalid/{name}-h0.conda"}

    return yaml.safe_dump(
        {
            "platforms": [{"name": platform, "subdir": SUBDIR}],
            "environments": {
                name.replace("_", "-"): {"packages": {platform: list(map(entry, packages.split()))}}
                for name, packages in environments.items()
            },
        }
    )


def conda(*packages):
    return yaml.safe_dump({"channels": ["conda-forge"], "dependencies": list(packages)})


TORCHES = [("torch", "2.9.1+cpu"), ("torch", "2.9.1+cu128"), ("torch", "2.9.1+cu130")]
FOR_EACH_CUDA = uv_lock({"dev": "pytest"}, {"cpu": "torch", "cu128": "torch", "cu130": "torch"}, packages=TORCHES)
POETRY_LOCK = '[extras]\ncuda12 = ["cupy-cuda12x"]\nplots = ["matplotlib"]\n[metadata]\npython-versions = "~3.11"'
LOCKED = {
    "uv's default group": ({"uv.lock": uv_lock({"dev": "pytest"}, {"dev": "pytest"})}, {"lock": "uv.lock"}),
    "a group for tests": (
        {"uv.lock": uv_lock({"dev": "ruff", "docs": "sphinx", "test": "pytest"})},
        {"lock": {"file": "uv.lock", "groups": "test"}},
    ),
    "pytest under another name": (
        {"uv.lock": uv_lock({"dev": "ruff"}, {"all": "numpy", "checks": "pytest-cov"})},
        {"lock": {"file": "uv.lock", "extras": "checks"}},
    ),
    "default groups of its own": (
        {
            "uv.lock": uv_lock({"dev": "pytest", "docs": "sphinx"}),
            "pyproject.toml": PACKAGE + '[tool.uv]\ndefault-groups = ["docs"]',
        },
        {"lock": {"file": "uv.lock", "groups": "dev"}},
    ),
    "an extra for each CUDA": ({"uv.lock": FOR_EACH_CUDA}, {"lock": {"file": "uv.lock", "extras": "cu130"}}),
    "the CUDA of the locked wheels": (
        {"uv.lock": uv_lock(packages=[("nvidia-cuda-runtime-cu12", "12.8.90"), ("helper-cu13", "1")])},
        {"cuda": "12.8.1", "lock": "uv.lock"},
    ),
    "dependencies that are compiled": (
        {
            "uv.lock": uv_lock({}, {"cuda": "flash-attn"}, packages=[("flash-attn", "2.8")]),
            "pyproject.toml": PACKAGE + '[tool.uv]\nno-build-isolation-package = ["flash_attn"]',
        },
        {"flavor": "devel", "lock": {"file": "uv.lock", "extras": "cuda"}},
    ),
    "an application": ({"uv.lock": uv_lock(source="virtual")}, {"lock": "uv.lock", "install": None}),
    "a workspace": (
        {
            "uv.lock": uv_lock(top='manifest.members = ["a", "tiles"]')
            + '[[package]]\nname = "a"\nsource = {editable = "libs/a"}\ndev-dependencies.test = [{name = "pytest"}]',
            "pyproject.toml": PACKAGE + 'dependencies = ["a"]',
            "libs/a/pyproject.toml": PACKAGE.replace("tiles", "a"),
        },
        {"lock": {"file": "uv.lock", "groups": "test"}, "install": ["libs/a", "."]},
    ),
    "pytest beside the lock": (
        {"uv.lock": uv_lock(), "requirements.txt": "numpy", "requirements-test.txt": "pytest"},
        {"lock": "uv.lock", "requirements": "requirements-test.txt"},
    ),
    "Poetry's optional group": (
        {
            "poetry.lock": POETRY_LOCK,
            "pyproject.toml": PACKAGE + '[tool.poetry.group]\ntest = {optional = true, dependencies.pytest = "*"}',
        },
        {"cuda": "12.9.1", "python": "3.11", "lock": {"file": "poetry.lock", "groups": "test", "extras": "cuda12"}},
    ),
    "Poetry with no package": (
        {
            "poetry.lock": 'metadata.python-versions = "^3.10"',
            "pyproject.toml": '[tool.poetry]\npackage-mode = false\ngroup.test.dependencies.pytest = "*"',
        },
        {"lock": "poetry.lock", "install": None},
    ),
    "pixi's environment for tests on a GPU": (
        {
            "pixi.lock": pixi_lock(
                "p1",
                default="python-3.12 .",
                dev_cuda="pytest-9 cuda-version-12.9 .",
                tests="pytest-9 .",
                tests_cuda="pytest-9 cuda-version-12.9 .",
                tests_cuda_py311="pytest-9 cuda-version-12.9 .",
            )
        },
        {"cuda": "12.9.1", "lock": {"file": "pixi.lock", "environment": "tests-cuda"}},
    ),
    "pixi without the project": ({"pixi.lock": pixi_lock(default="pytest-9")}, {"lock": "pixi.lock", "install": None}),
    "a pylock.toml for tests": (
        {"pylock.toml": 'packages = [{name = "six"}]', "pylock.test.toml": 'packages = [{name = "pytest"}]'},
        {"lock": "pylock.test.toml"},
    ),
    "a pylock.toml with groups": (
        {"pylock.toml": """packages = [{name = "pytest", marker = "'test' in dependency_groups"}]"""},
        {"lock": {"file": "pylock.toml", "groups": "test"}},
    ),
    "a conda file for each CUDA and machine": (
        {
            f"conda/environments/all_cuda-{cuda.replace('.', '')}_{machine}.yaml": conda(
                "pytest", "hatchling >=1", f"cuda-version={cuda}"
            )
            for cuda in ("12.9", "13.3")
            for machine in ("aarch64", "x86_64")
        },
        {
            "cuda": "13.3.0",
            "lock": f"conda/environments/all_cuda-133_{platform.machine()}.yaml",
            "install": {"options": "--no-build-isolation"},
        },
    ),
    "conda files that are not for tests": (
        {
            "environment.yml": conda("numpy"),
            "ci/environment.yml": conda("cuda-version>=12", {"pip": ["pytest", "-e ..[fast]"]}),
            "docs/environment.yml": conda("pytest"),
            "ci/env-osx.yml": conda("pytest"),
            "env.yaml": "DEBUG: 1",
        },
        {"lock": "ci/environment.yml", "install": ".[fast]"},
    ),
}


@pytest.mark.parametrize("kind", LOCKED)
def test_the_environment_of_a_lock(init, kind):
    files, image = LOCKED[kind]
    expected = {key: value for key, value in {"cuda": DEFAULT_CUDA[0], "install": True, **image}.items() if value}
    assert init({"pyproject.toml": PACKAGE, **files, "tests/test_a.py": TEST})["image"] == expected


def test_it_says_what_it_took_and_what_it_left(init, capsys):
    files = {"uv.lock": FOR_EACH_CUDA, "environment.yml": conda("pytest"), "requirements.txt": "", "test_a.py": TEST}
    written = init({**files, "Dockerfile": "RUN pip install pytest"})
    said = (
        "\nTook cu130 in uv.lock, for CUDA 13.0.\nLeft: cpu, cu128 in uv.lock; environment.yml; requirements.txt; Dock"
    )
    assert said in capsys.readouterr().out
    assert written["targets"]["cpu"]["image"] == {"lock": {"file": "uv.lock", "extras": "cpu"}}


def test_a_group_that_conflicts_with_a_default_one_is_left_out(init, capsys):
    lock = uv_lock({"dev": "pytest", "cu130": "torch"}, top='conflicts = [[{group = "dev"}, {group = "cu130"}]]')
    assert init({"uv.lock": lock, "test_a.py": TEST})["image"]["lock"] == "uv.lock"
    assert "Left out: cu130 in uv.lock, since it conflicts with dev." in capsys.readouterr().out


def test_a_lock_that_git_ignores_is_named(init, bare, capsys):
    bare.write("tests/test_a.py", TEST)
    for words in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *words], cwd=bare.root, check=True)
    assert "lock" not in init({"uv.lock": uv_lock(), ".gitignore": "uv.lock"})["image"]
    assert "Not read: uv.lock, which git ignores." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("lock", "image", "warns"),
    [
        (FOR_EACH_CUDA, {"cuda": "12.8.1", "lock": {"file": "uv.lock", "extras": "cu128"}}, False),
        (uv_lock(packages=[("nvidia-cuda-runtime", "13.0.96")]), {"cuda": DEFAULT_CUDA[0], "lock": "uv.lock"}, True),
    ],
    ids=["a choice", "no choice"],
)
def test_a_lock_on_an_older_driver(bare, lock, image, warns):
    bare.env.pop("CUDA_VISIBLE_DEVICES")
    bare.env |= Fleet(bare.root.parent / "fleet", ["H100"], driver="570.86.15", cuda="12.8").env
    bare.write("tests/test_a.py", TEST)
    bare.write("uv.lock", lock)
    assert ("CUDA 13.0, which uv.lock needs, is newer than this driver's 12.8." in bare.call("init").output) == warns
    assert yaml.safe_load((bare.root / "matrix.yaml").read_text())["image"] == image


@pytest.mark.parametrize(
    ("file", "text", "workers"),
    [
        ("pytest.ini", "[pytest]\naddopts = -q -n auto\n", "auto"),
        ("requirements-test.txt", "pytest\npytest-xdist>=3\n", "auto"),
        ("ci/test.sh", "python -m pytest tests -n4\n", "auto"),
        ("requirements-test.txt", "pytest\n# pytest-xdist\n", None),
        ("Makefile", "test:\n\tmpirun -n 2 pytest tests -n 0\n", None),
    ],
)
def test_a_suite_that_uses_xdist_gets_several_workers(init, file, text, workers):
    assert init({"tests/test_a.py": TEST, file: text}).get("defaults", {}).get("workers") == workers
