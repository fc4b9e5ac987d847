"""Images, as `build` and `run` show them."""

import re
import uuid

import pytest

FAMILIES = {"ada": {"gpu": "ada"}, "hopper": {"gpu": "hopper"}}


@pytest.mark.slow
def test_build_needs_no_gpu_and_repeats_nothing(in_docker):
    image = {"base": in_docker.base_image, "network": "host", "run": f"echo flags=$CUDAARCHS {uuid.uuid4()}"}
    in_docker.matrix({"targets": FAMILIES, "image": image})
    first = in_docker.call("build")
    assert (first.code, "[ada] flags=89" in first.output, "[hopper] flags=90" in first.output) == (0, True, True)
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
    assert run.cells["good/unit"]["image_digest"].startswith("sha256:")
    assert in_docker.call("build").code == 3

    again = in_docker.run("--image", f"bad={run.cells['good/unit']['image']}")
    assert (again.code, "--image bad=" in again.report["results"][0]["repro"]) == (0, True)


def test_an_image_without_pytest_says_so(in_docker):
    in_docker.suite("def test_ok(): pass")
    run = in_docker.run("--image", in_docker.base_image)
    assert (run.code, "pytest is not installed" in run.cell["reason"]) == (1, True)
