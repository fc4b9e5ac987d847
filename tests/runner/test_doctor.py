"""`gpumatrix doctor`, on stub drivers and a real engine."""

import collections
import json
import re
import shutil
import subprocess

import pytest

from gpumatrix.adopt.doctor import check_disks
from gpumatrix.hardware.leases import Leases
from support.fleet import Fleet


@pytest.fixture(autouse=True)
def leases(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUMATRIX_LEASE_DIR", str(tmp_path / "leases"))


def doctor(project, *flags):
    """The exit code, and each check as one line."""
    project.suite("def test_a(): pass")
    process = project.start("doctor", "--json", *flags, stderr=subprocess.DEVNULL)
    finished = project.finish(process)
    checks = json.loads(finished.output)["checks"]
    assert all(check["fix"] for check in checks if check["status"] != "ok"), finished
    return finished.code, "\n".join("{status} {subject}: {text} -> {fix}".format(**check) for check in checks)


def test_a_healthy_machine_runs_a_kernel(project):
    project.with_gpus("H100", "H100")
    project.suite("def test_a(): pass")
    finished = project.call("doctor")
    assert finished.code == 0, finished
    assert "driver: 580.95.05, for CUDA up to 13.0: 2 x NVIDIA H100" in finished.output
    assert "target hopper: a process ran a kernel on NVIDIA H100 80GB HBM3, NVIDIA H100" in finished.output
    assert not (project.root / ".gpumatrix" / "run").exists()


def test_a_container_is_tried_once_its_image_is_there(in_docker):
    fleet = in_docker.with_gpus("H100")
    in_docker.matrix({"image": {"name": in_docker.base_image + ":absent"}})
    assert "warning target hopper: no container was tried" in doctor(in_docker)[1]
    in_docker.matrix()
    assert "ok target hopper: a container ran a kernel" in doctor(in_docker, "--build")[1]
    fleet.cuda_shows([])
    code, said = doctor(in_docker)
    assert code == 3
    assert "problem target hopper: the container " in said
    assert "NVIDIA Container Toolkit" in said


def test_the_driver_is_held_against_each_targets_cuda(project):
    project.with_gpus("H100")
    project.env |= Fleet(project.root.parent / "old", ["H100"], driver="550.54.15", cuda="12.4").env
    versions = {"old": "12.1", "minor": "12.8", "major": "13.0"}
    project.matrix({"targets": {name: {"gpu": "hopper", "image": {"cuda": cuda}} for name, cuda in versions.items()}})
    code, said = doctor(project)
    assert code == 3
    assert "ok target old: the driver supports CUDA 12.1.1" in said
    assert "warning target minor: it uses CUDA 12.8.1, and the driver supports up to 12.4" in said
    assert "problem target major: it uses CUDA 13.0.3" in said
    assert 'Update the driver to 580 or later, or give the target `image: {cuda: "12.4.1"}`' in said


def on_driver_570(project, card):
    project.with_gpus(card)
    project.env |= Fleet(project.root.parent / "old", [card], driver="570.86.15", cuda="12.8").env


@pytest.mark.parametrize(
    ("card", "has_toolkit", "line"),
    [
        ("H100", True, r"ok target any: CUDA 13.0.\d runs on this driver through the toolkit's forward compatibility"),
        ("H100", False, "problem target any: it uses CUDA 13.0.* Toolkit would also run it on this driver."),
        ("RTX5090", True, "problem target any: it uses CUDA 13.0.* packages built for that.$"),
    ],
)
def test_a_data_centre_gpu_runs_a_newer_cuda_under_the_toolkit(in_docker, card, has_toolkit, line):
    on_driver_570(in_docker, card)
    if has_toolkit:
        hook = in_docker.write("bin/nvidia-container-runtime-hook", "")
        hook.chmod(0o755)
        in_docker.env["PATH"] += f":{hook.parent}"
    in_docker.matrix({"image": {"cuda": "13.0"}, "targets": {"any": {"gpu": "any"}}})
    assert re.search(f"(?m)^{line}", said := doctor(in_docker)[1]), said


@pytest.mark.parametrize(
    ("key", "name", "text"),
    [
        ("requirements", "requirements.txt", "torch==2.9.1+cu130"),
        ("requirements", "requirements.txt", "torch"),
        ("lock", "environment.yml", "dependencies: [cuda-version=13.0]"),
    ],
)
def test_the_driver_is_held_against_the_cuda_that_packages_bring(project, key, name, text):
    on_driver_570(project, "H100")
    project.write(name, text)
    project.matrix({"image": {key: name}})
    code, said = doctor(project)
    assert code == 3
    assert re.search("problem target hopper: .* is for CUDA 13.* -> Update the driver to 580", said)
    project.matrix({"image": {"cuda": "12.8", key: name}})
    assert doctor(project)[0] == (0 if text == "torch" else 3)


def test_the_driver_is_held_against_the_torch_of_the_given_python(project):
    on_driver_570(project, "H100")
    project.write("site/torch/__init__.py", "raise SystemExit")
    project.write("site/torch/version.py", "__version__ = '2.11.0'\ncuda = '13.0'")
    project.env["PYTHONPATH"] += f":{project.root}/site"
    code, said = doctor(project, "--python", "python")
    assert (code, "problem target hopper: torch 2.11.0 is for CUDA 13.0, and" in said) == (3, True), said


def test_a_group_that_the_lock_lacks(project):
    project.write("pylock.toml", 'dependency-groups = ["test"]')
    project.matrix({"image": {"lock": {"file": "pylock.toml", "groups": "gone"}}})
    code, said = doctor(project)
    assert (code, 'pylock.toml has no group "gone" -> Choose from test.' in said) == (2, True), said


def test_a_lock_that_the_matrix_ignores(project):
    project.write("ci/environment.yml", "dependencies: [pytest]")
    code, said = doctor(project)
    assert code == 0
    assert re.search("warning lock: the matrix ignores ci/environment.yml, .* Add `lock: ci/environment.yml`", said)
    project.matrix({"image": {"lock": "ci/environment.yml"}})
    assert "ignores" not in doctor(project)[1]


def test_a_gpu_that_cuda_does_not_show(project):
    project.with_gpus("H100", "H100").cuda_shows([0])
    code, said = doctor(project)
    assert code == 3
    assert "problem target hopper: " in said


def test_a_broken_driver(project):
    project.with_gpus("H100").break_driver()
    code, said = doctor(project)
    assert code == 3
    assert "problem driver: the NVIDIA driver does not work" in said
    assert "-> The library and the kernel module are different versions" in said


def test_an_absent_gpu_is_a_problem_only_if_it_is_needed(project):
    project.matrix({"targets": {"ada": {"gpu": "ada"}, "cpu": {"gpu": "none"}}})
    assert doctor(project)[0] == 0
    code, said = doctor(project, "--target", "ada")
    assert code == 3
    assert "problem target ada: needs compute capability 8.9" in said


def test_a_gpu_that_another_run_holds_is_left_alone(project):
    fleet = project.with_gpus("H100")
    other = Leases(project.env.get("GPUMATRIX_LEASE_DIR"))
    assert other.acquire(fleet.uuids[0], "a long run")
    code, said = doctor(project)
    other.close()
    assert code == 0
    assert "warning target hopper: no GPU was tried" in said
    assert "a long run" in said


def test_an_engine_that_does_not_answer(project):
    project.env["DOCKER_HOST"] = f"unix://{project.root}/no.sock"
    code, said = doctor(project, "--runtime", "docker")
    assert code == 3
    assert "problem engine: no Docker engine answers" in said


def test_folders_that_cannot_be_written(project):
    project.with_gpus("H100")
    project.write(".gpumatrix", "a file in the folder's place")
    project.env["GPUMATRIX_LEASE_DIR"] = str(project.root / ".gpumatrix")
    code, said = doctor(project)
    assert code == 3
    assert "problem permissions: cannot write to" in said
    assert "problem permissions: cannot keep GPU leases" in said


@pytest.mark.parametrize(("gigabytes", "status"), [(0.5, "problem"), (5, "warning"), (50, "ok")])
def test_free_space(tmp_path, monkeypatch, gigabytes, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(gigabytes * 10**9))
    assert {check.status for check in check_disks(tmp_path, None)} == {status}


def test_mistakes_in_the_matrix_do_not_stop_the_other_checks(project):
    project.matrix(tests="tests/gone", secrets="NO_SUCH_TOKEN")
    code, said = doctor(project)
    assert code == 2
    assert 'problem matrix: group "unit" names tests/gone' in said
    assert "warning matrix: the secret NO_SUCH_TOKEN is not set" in said
    project.matrix(timeout="soon")
    code, said = doctor(project)
    assert code == 2
    assert "groups.unit.timeout" in said
    assert " disk: " in said
    (project.root / "matrix.yaml").unlink()
    project.env["DOCKER_HOST"] = f"unix://{project.root}/no.sock"
    code, said = doctor(project)
    assert code == 0
    assert "Run `gpumatrix init`." in said
