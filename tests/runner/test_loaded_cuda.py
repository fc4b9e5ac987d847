"""The CUDA version that the tests load is reported, and held against the one that the matrix states."""

import shutil

import pytest

from gpumatrix.agent.plugins.gpu_libraries import build_in, toolkit_build
from gpumatrix.verdict.cuda import CellCuda
from support.matrices import load_text

TWO_VERSIONS = {name: {"gpu": "hopper", "image": {"cuda": cuda}} for name, cuda in (("old", "12.8"), ("new", "13.0"))}


@pytest.fixture
def project(project):
    project.with_gpus("H100")
    project.env["PYTHONPATH"] += f":{project.root / 'site'}"
    return project


def install_torch(project, cuda):
    project.write("site/torch/__init__.py", "")
    project.write("site/torch/version.py", f"__version__ = '2.9.1'\ncuda = {cuda!r}\n")


def test_a_target_that_tests_a_version_is_incomplete_on_another_in_shards_and_merged(project):
    install_torch(project, "12.8")
    project.matrix({"targets": TWO_VERSIONS})
    project.suite("import torch\ndef test_a(): pass\ndef test_b(): pass")
    shards = [project.run("--shard", f"{n}/2", out=f"jobs/{n}") for n in (1, 2)]
    for run in (*shards, project.merge("jobs", "--all")):
        assert (run.code, run.statuses) == (3, {"old/unit": "passed", "new/unit": "incomplete"}), run
        cell = run.cells["new/unit"]
        assert (cell["stated_cuda"], cell["loaded_cuda"], run.findings("other-cuda")) == ("13.0", "12.8", {})
        assert cell["reason"] == (
            "the matrix states CUDA 13.0, but the tests loaded CUDA 12.8 (torch 2.9.1): "
            "install builds for CUDA 13.0, or correct image.cuda"
        )


def test_a_default_makes_no_noise_and_a_stated_version_and_a_change_show_in_the_summary(project):
    install_torch(project, "12.8")
    project.suite("import torch\ndef test_a(): stub_gpu.allocate(1)")
    first = project.run(out="first")
    assert (first.code, first.cell["loaded_cuda"], "CUDA" in first.output) == (0, "12.8", False), first
    install_torch(project, "12.6")
    project.matrix({"image": {"cuda": "13.0"}})
    run = project.run("--baseline", "first", "--strict")
    assert (run.code, "loaded CUDA: 12.8 -> 12.6" in run.output) == (0, True), run
    assert "states CUDA 13.0, but the tests loaded CUDA 12.6" in run.output


@pytest.mark.parametrize("group", [{"isolate": "test"}, {"commands": "python child.py"}], ids=["test", "command"])
def test_a_runtime_that_an_extension_maps_is_seen(project, group):
    (project.root / "cuda").mkdir()
    shutil.copy(project.fleet.folder / "libnvidia-ml.so.1", project.root / "cuda/libcudart.so.12.4.127")
    (project.root / "cuda/libcudart.so.12").symlink_to("libcudart.so.12.4.127")
    load = "ctypes.CDLL('cuda/libcudart.so.12')"
    wait = "while 'gpu_use' not in open('out/events.jsonl').read(): time.sleep(0.02)"
    project.write("child.py", f"import ctypes, time\n{load}\n{wait}")
    project.matrix({"targets": TWO_VERSIONS}, **group)
    project.suite(f"def test_first(): stub_gpu.allocate(1)\ndef test_last(): {load}")
    cell = project.run("--target", "old").cells["old/unit"]
    assert (cell["status"], cell["cuda_libraries"]) == ("incomplete", {"libcudart 12.4.127": "12.4"})


@pytest.mark.parametrize(
    ("path", "cuda"),
    [
        ("nvidia/cuda_runtime/lib/libcudart.so.12", "12.8"),
        ("nvidia/cu13/lib/libcudart.so.13", "13.1"),
        ("nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2", "11.8"),
        ("some.libs/libcudart-0123abcd.so.12.6.77", "12.6"),
        ("some.libs/libcudart.0123abcd.so.11.0", "11"),
        ("nvidia/cu13/lib/libnvrtc-builtins.so.13.0", None),
        ("cupy", "12"),
    ],
)
def test_the_version_of_a_file(tmp_path, path, cuda):
    wheels = "nvidia_cuda_runtime_cu12-12.8.90 nvidia_cuda_runtime-13.1.80 nvidia_cuda_nvrtc_cu11-11.8.89"
    for wheel in (*wheels.split(), "cupy_cuda12x-13.6.0"):
        (tmp_path / f"{wheel}.dist-info").mkdir()
    build = toolkit_build(str(tmp_path / path)) or build_in(str(tmp_path / path))
    assert (build and build.cuda) == cuda


@pytest.mark.parametrize(
    ("libraries", "differs"),
    [
        ({}, False),
        ({"cupy": "12"}, False),
        ({"cupy": "13"}, True),
        ({"torch": "12.10"}, True),
        ({"jax": "12", "libcudart": "12.9"}, True),
        ({"torch": "12.1", "libcudart": "11"}, False),
        ({"torch": "12.8", "libcudart": "12.1"}, True),
    ],
)
def test_which_libraries_decide(libraries, differs):
    assert bool(CellCuda("12.1", True, libraries).difference()) == differs


@pytest.mark.parametrize(
    ("other", "testing"),
    [
        ("{gpu: ada}", []),
        ("{gpu: none, image: {cuda: 12.8}}", []),
        ("{gpu: ada, image: {name: prebuilt}}", []),
        ("{gpu: ada, image: {cuda: 12.8}}", ["a", "b"]),
        ("{gpu: ada, image: {cuda: null}}", ["a"]),
        ("{gpu: ada, image: {cuda: [12.8, 13.0]}}", ["a", "b-cuda12.8", "b-cuda13.0"]),
    ],
)
def test_which_targets_exist_to_test_a_version(tmp_path, other, testing):
    text = (
        f"version: 1\nimage: {{cuda: 13.0}}\ntargets: {{a: {{gpu: hopper}}, b: {other}}}\ngroups: {{g: {{tests: t}}}}"
    )
    assert [name for name, target in load_text(tmp_path, text).targets.items() if target.tests_cuda] == testing
