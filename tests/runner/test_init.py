"""`gpumatrix init`, on miniature projects of the usual shapes."""

import pytest
import yaml

from gpumatrix.cli import main
from gpumatrix.matrix.load import load_matrix
from support.fleet import Fleet

TEST = "def test_a(): pass\n"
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
        (["tests/test_a.py", "addon/setup.py", "addon/tests/test_b.py"], {"tests": {"tests": "tests"}}),
    ],
)
def test_folders_of_tests(init, files, groups):
    assert init(dict.fromkeys(files, TEST))["groups"] == groups


@pytest.mark.parametrize(
    ("name", "text", "group"),
    [
        ("pyproject.toml", '[tool.pytest.ini_options]\ntestpaths = ["qa/", "gone"]', {"tests": "qa"}),
        ("tox.ini", "[pytest]\npython_files = check_*.py", {"tests": "qa"}),
        ("testing/pytest.ini", "[pytest]\naddopts = --pyargs tiles.tests", {"workdir": "testing", "args": "-v"}),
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


def test_lists_that_are_not_read_are_named(init, capsys):
    init({"environment.yml": "", "pyproject.toml": "tool.poetry.group.dev = {}", "tests/test_a.py": TEST})
    assert "\nNot read: environment.yml, tool.poetry.group in pyproject.toml." in capsys.readouterr().out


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
