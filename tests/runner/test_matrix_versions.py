"""Lists in an image make several targets of one."""

import sys

import pytest

from support.matrices import load_text, matrix_text, mistakes_in

AXES = """
version: 1
image: {cuda: ["12.8", "13.0"]}
targets:
  hopper: {gpu: hopper, image: {python: [3.10, 3.12], args: {TORCH_VERSION: ["2.9+cu", "2.10"], FIXED: 1}}}
  ada: {gpu: ada}
  pinned: {gpu: ada, image: {cuda: ["12.4"]}}
  ngc: {gpu: ada, image: {name: ["nvcr.io/nvidia/pytorch:25.01-py3", "nvcr.io/nvidia/pytorch:25.06-py3"]}}
groups:
  all: {tests: t}
  some: {tests: t, targets: [ada, hopper-cuda13.0-py3.10-torch2.10]}
waivers: {test: t, reason: r, targets: ada}
"""


def test_each_combination_is_a_target_named_for_it(tmp_path):
    matrix = load_text(tmp_path, AXES)
    hoppers = [
        f"hopper-cuda{c}-py{p}-torch{t}" for c in ("12.8", "13.0") for p in ("3.10", "3.12") for t in ("2.9_cu", "2.10")
    ]
    adas = ["ada-cuda12.8", "ada-cuda13.0"]
    assert list(matrix.targets) == [*hoppers, *adas, "pinned", "ngc-25.01_py3", "ngc-25.06_py3"]
    image = matrix.groups["all"].images["hopper-cuda12.8-py3.10-torch2.9_cu"]
    assert (image.cuda, image.python, image.args) == ("12.8.1", "3.10", {"TORCH_VERSION": "2.9+cu", "FIXED": "1"})
    assert matrix.groups["some"].targets == (*adas, "hopper-cuda13.0-py3.10-torch2.10")
    assert matrix.waivers[0].targets == tuple(adas)


def test_exclude_leaves_out_combinations_also_those_that_could_not_be_built(tmp_path):
    text = """
version: 1
image: {cuda: [12.4, 13.0], args: {V: [1, 2, 3]}, exclude: [{cuda: 13.0, args: {V: [1, 2]}}]}
targets:
  ada: {gpu: ada}
  blackwell: {gpu: blackwell, image: {exclude: {cuda: 12.4}}}
groups: {g: {tests: t}}
"""
    adas = ["ada-cuda12.4-v1", "ada-cuda12.4-v2", "ada-cuda12.4-v3", "ada-cuda13.0-v3"]
    assert list(load_text(tmp_path, text).targets) == [*adas, "blackwell-cuda13.0-v3"]


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"target": "gpu: blackwell, image: {cuda: [12.4, 13.0]}"}, 'CUDA 12.4.1 cannot build for target "t"'),
        ({"target": "gpu: any, image: {cuda: []}"}, "at least one value"),
        ({"target": "gpu: any, image: {python: [3.1, 3.12]}"}, "python[0]: expected a Python version"),
        ({"target": "gpu: any, image: {args: {A: [a/b, a_b]}}"}, '"t-aa_b", which is taken'),
        ({"target": f"gpu: any, image: {{args: {{A: [{'x' * 70}, y]}}}}"}, "is too long"),
        ({"top": f"image: {{args: {{{', '.join(f'A{i}: [1, 2]' for i in range(60))}}}}}"}, "the limit is 100"),
        ({"top": "image: {cuda: [12.8, 13.0]}", "group": "tests: t, image: {cuda: 12.4}"}, 'overrides "cuda"'),
        ({"group": "tests: t, image: {cuda: [12.8, 13.0]}"}, "not a list"),
        ({"top": "image: {cuda: [12.8, 13.0], exclude: {cuda: 12.4}}"}, "no combination of the lists"),
        ({"top": "image: {cuda: [12.8, 13.0], exclude: {cuda: [12.8, 13.0]}}"}, "leaves none of its versions"),
        ({"top": "image: {cuda: [12.8, 13.0], exclude: {cdua: 12.8}}"}, 'Did you mean "cuda"'),
        ({"top": "image: {cuda: [12.8, 13.0], exclude: [{}]}"}, "not an empty one"),
        ({"top": "image: {cuda: [12.8, 13.0], exclude: [cuda12.8]}"}, "expected a mapping such as"),
        ({"group": "tests: t, image: {exclude: {cuda: 12.8}}"}, "only targets vary"),
    ],
)
def test_a_mistake_in_an_axis(tmp_path, parts, said):
    (mistake,) = mistakes_in(tmp_path, matrix_text(**parts))
    assert said in mistake


def test_the_written_name_selects_them_all_and_a_process_passes_for_no_cuda_version(project):
    project.with_gpus("H100")
    project.suite("def test_a(): pass")
    targets = {"hopper": {"gpu": "hopper", "image": {"cuda": ["12.8", "13.0"]}}, "cpu": {"gpu": "none"}}
    project.matrix({"targets": targets})
    run = project.run("--target", "hopper")
    assert run.statuses == {
        "hopper-cuda12.8/unit": "incomplete",
        "hopper-cuda13.0/unit": "incomplete",
        "cpu/unit": "deselected",
    }
    assert "Use `--runtime docker`" in run.cells["hopper-cuda12.8/unit"]["reason"]
    assert "one of hopper-cuda12.8, hopper-cuda13.0" in project.run("--image", "hopper=some/image").output
    assert "test(hopper-cuda13.0-unit)" in listed_by_nox(project, "hopper")


def listed_by_nox(project, tag):
    project.write("noxfile.py", "import gpumatrix.nox\ngpumatrix.nox.sessions()\n")
    return project.call("--list", "--json", "-t", tag, program="nox").output


@pytest.mark.slow
def test_each_target_gets_its_own_image(in_docker):
    steps = f"""
        FROM {in_docker.base_image}
        RUN python3 -m venv /venv && /venv/bin/pip install pytest
        ENV PATH=/venv/bin:$PATH
        ARG LIB_VERSION
        RUN echo $LIB_VERSION > /version
    """
    in_docker.write("Dockerfile", steps)
    in_docker.matrix({"image": {"dockerfile": "Dockerfile", "network": "host", "args": {"LIB_VERSION": [1, 2]}}})
    in_docker.suite("def test_a(): assert Path('/version').read_text().strip() == '2'")
    assert in_docker.run().statuses == {"cpu-lib1/unit": "failed", "cpu-lib2/unit": "passed"}


@pytest.mark.parametrize(
    "image", [{"name": ["a:1", "a:2"]}, {"args": {"V": [1, 2]}, "run": "echo $V", "install": True}]
)
def test_a_process_passes_for_no_image_or_argument_that_it_leaves_out(project, image):
    project.write("pyproject.toml", "")
    project.matrix({"image": image})
    assert ["cannot apply" in cell["reason"] for cell in project.run().cells.values()] == [True, True]


@pytest.mark.slow
def test_no_cell_runs_on_another_python_than_its_name_says(project):
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    project.matrix({"image": {"python": [ours, "3.99"]}})
    project.suite("def test_a(): pass")
    for flags in ([], ["--python", "python"]):
        run = project.run(*flags)
        assert run.statuses == {f"cpu-py{ours}/unit": "passed", "cpu-py3.99/unit": "incomplete"}, run
