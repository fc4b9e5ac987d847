"""`gpumatrix clean`. With --all it would take other tests' images, so there it gets an engine of its own."""

import io
import os
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from gpumatrix.images.engine import CONTAINER_LABEL, OWNER_LABEL, PROJECT_LABEL, connect
from support.containers import write, write_wheel
from support.engine import require_engine
from support.project import Project, wait_for
from support.services import apptainer_env, require_service


def built_project(folder, runtime="docker", **env):
    folder.mkdir()
    project = Project(folder, "unused")
    project.env |= env
    project.write("data", uuid.uuid4().hex)
    project.write("Dockerfile", "FROM scratch\nCOPY data /data")
    project.matrix({"image": {"dockerfile": "Dockerfile", "network": "none"}})
    assert project.call("build", "--runtime", runtime).code == 0
    (tag,) = {path.stem for path in (project.root / ".gpumatrix/images").glob("[!.]*")}
    return project, f"gpumatrix:{tag}"


def tags(api):
    return {tag.rpartition("/")[2] for image in api.images() for tag in image["RepoTags"] or ()}


@pytest.fixture
def own_engine(monkeypatch):
    require_service("podman")
    if os.geteuid() != 0:
        pytest.skip("only root can start an engine")
    script = Path(__file__).parents[2] / ".ci/podman"
    with tempfile.TemporaryDirectory() as folder:  # Podman refuses a path as long as pytest's
        subprocess.run([script, "start", folder], check=True)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/podman.sock")
        yield
        subprocess.run([script, "stop", folder], check=True)


def test_it_takes_this_projects_and_nothing_else(tmp_path):
    base = require_engine()
    (mine, tag), (other, others_tag) = built_project(tmp_path / "mine"), built_project(tmp_path / "other")
    derived = f"derived-{uuid.uuid4().hex}:latest"
    with subprocess.Popen(["true"]) as dead, connect().client() as api:
        dead.wait()
        list(api.build(fileobj=io.BytesIO(f"FROM {tag}\nLABEL by=hand".encode()), tag=derived, rm=True))

        def container(project, pid):
            owner = f"{os.uname().nodename}:{pid}"
            labels = {CONTAINER_LABEL: "cell", PROJECT_LABEL: str(project.root), OWNER_LABEL: owner}
            return api.create_container(base, "never-started", labels=labels)["Id"]

        abandoned, living, strangers = container(mine, dead.pid), container(mine, os.getpid()), container(other, 1)
        try:
            listed = mine.call("clean", "--dry-run")
            assert f"would remove image {tag}" in listed.output and tag in tags(api)
            run = mine.call("clean")
            assert run.code == 0 and f"kept container {living[:12]}" in run.output, run
            assert {abandoned, living, strangers} & {c["Id"] for c in api.containers(all=True)} == {living, strangers}
            assert {tag, others_tag, derived, f"{base}:latest"} - tags(api) == {tag}
            assert mine.call("clean").output.endswith("Removed nothing.\n")

            user = api.create_container(others_tag, "the-users-own")["Id"]
            held = other.call("clean")
            api.remove_container(user)
            assert held.code == 0 and f"kept image {others_tag}" in held.output
            assert f"removed image {others_tag}" in other.call("clean").output
        finally:
            for name in (living, strangers):
                api.remove_container(name)
            api.remove_image(derived)


@pytest.mark.slow
def test_all_takes_every_projects_images_and_sif_files(own_engine, tmp_path, tmp_path_factory):
    store = tmp_path / "store"
    env = apptainer_env(os.environ["PATH"], tmp_path_factory) | {
        "GPUMATRIX_SIF_DIR": str(store),
        "TMPDIR": str(tmp_path),
    }
    (mine, _), (_, others_tag) = (built_project(tmp_path / name, "apptainer", **env) for name in ("mine", "other"))
    by_hand = write(store / "by-hand.sif", "")
    with connect().client() as api:
        api.tag(others_tag, "kept", "by-hand")
        assert mine.call("clean").output.endswith("Removed 2 images.\n")
        assert tags(api) == {others_tag, "kept:by-hand"} and len(list(store.glob("*.sif"))) == 2
        assert mine.call("clean", "--all", cwd=tmp_path).code == 0
        assert (tags(api), list(store.iterdir())) == ({"kept:by-hand"}, [by_hand])


def test_environments_go_once_no_test_runs_in_them(project, tmp_path):
    project.env["DOCKER_HOST"] = f"unix://{tmp_path}/absent.sock"
    project.write("requirements.txt", write_wheel(project.root, "pytest").name)
    project.matrix({"image": {"requirements": "requirements.txt"}})
    assert project.call("build").code == 0
    store = project.root / ".gpumatrix/environments"
    theirs = [write(store / "notes.txt", ""), write(project.root / ".gpumatrix/run/report.json", "")]
    (python,) = store.glob("*-*/bin/python")
    with subprocess.Popen([python, "-c", "input()"], stdin=subprocess.PIPE) as running:
        wait_for(lambda: str(python) in Path(f"/proc/{running.pid}/cmdline").read_text())
        assert "tests are running" in project.call("clean").output and python.exists()
        running.communicate(b"\n")
    assert project.call("clean").output.endswith("Removed 1 environment.\n")
    assert list(store.glob("[!.]*")) == theirs[:1] and theirs[1].exists()
