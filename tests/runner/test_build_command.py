"""Images, as `build` and `run` show them."""

import io
import re
import uuid

import pytest

from gpumatrix.images.engine import connect

FAMILIES = {"ada": {"gpu": "ada"}, "hopper": {"gpu": "hopper"}}


def logs_of(project, finished):
    names = dict.fromkeys(re.findall(r"\(log: (\S+)\)", finished.output))
    return [(project.root / name).read_text() for name in names]


@pytest.mark.slow
def test_build_needs_no_gpu_and_repeats_nothing(in_docker):
    image = {"base": in_docker.base_image, "network": "host", "run": f"echo flags=$CUDAARCHS {uuid.uuid4()}"}
    in_docker.matrix({"targets": FAMILIES, "image": image})
    first = in_docker.call("build")
    ada, hopper = logs_of(in_docker, first)
    assert (first.code, "flags=89" in ada, "flags=90" in hopper, "flags=" in first.output) == (0, True, True, False)
    tags = re.findall(r"^\w+: (\S+) \(built\)", first.output, re.MULTILINE)
    in_docker.suite("def test_edited(): pass")
    assert re.findall(r"^\w+: (\S+) \(present\)", in_docker.call("build").output, re.MULTILINE) == tags
    assert len(set(tags)) == 2
    assert in_docker.call("build", "--push").code == 2


def test_a_failed_build_spoils_only_its_own_target(in_docker):
    targets = {"bad": {"gpu": "none", "image": {"run": "echo no such compiler; exit 9"}}, "good": {"gpu": "none"}}
    in_docker.matrix({"targets": targets})
    in_docker.suite("def test_ok(): pass")
    run = in_docker.run()
    assert (run.code, run.statuses) == (3, {"bad/unit": "incomplete", "good/unit": "passed"})
    assert "no such compiler" in run.cells["bad/unit"]["detail"]
    assert ("Step 1/" in logs_of(in_docker, run)[0], "Step 1/" in run.output) == (True, False)
    assert run.cells["good/unit"]["image_digest"].startswith("sha256:")
    assert in_docker.call("build").code == 3

    again = in_docker.run("--image", f"bad={run.cells['good/unit']['image']}")
    assert (again.code, "--image bad=" in again.report["results"][0]["repro"]) == (0, True)


def test_an_image_without_pytest_says_so(in_docker):
    in_docker.suite("def test_ok(): pass")
    run = in_docker.run("--image", in_docker.base_image)
    assert (run.code, "pytest is not installed" in run.cell["reason"]) == (1, True)


@pytest.mark.slow
def test_the_flags_suit_the_nvcc_of_the_base(in_docker):
    with connect().client() as api:
        text = f"FROM {in_docker.base_image}\nENV CUDA_VERSION=12.8.1"
        list(api.build(fileobj=io.BytesIO(text.encode()), tag="gpumatrix-test-cuda", rm=True))
    image = {
        "base": "gpumatrix-test-cuda",
        "network": "host",
        "run": 'test "$TORCH_CUDA_ARCH_LIST $CUDAARCHS" = "10.0 100"',
    }
    in_docker.matrix({"image": image, "targets": {"blackwell": {"gpu": "blackwell"}}})
    build = in_docker.call("build")
    assert build.code == 0, build
