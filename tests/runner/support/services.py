"""Apptainer, Podman, Slurm and the lock tools as .ci provides them, and a registry. Tests use no others."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from gpumatrix.images.engine import connect
from support.containers import eventually, write
from support.engine import require_engine
from support.libraries import lacking


def require_service(name: str) -> str:
    """What `.ci/NAME start` gave. Skips without it, but fails in CI."""
    variable = f"GPUMATRIX_TEST_{name.upper()}"
    if not os.environ.get(variable):
        lacking(f'no {name}: run `eval "$(sudo .ci/{name} start DIR)"`')
    return os.environ[variable]


def folder_of_all_workers(tmp_path_factory) -> Path:
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


def apptainer_env(path: str, tmp_path_factory) -> dict[str, str]:
    """All tests keep their images in one folder, so that the base is converted once."""
    return {
        "PATH": os.pathsep.join([require_service("apptainer"), path]),
        "GPUMATRIX_SIF_DIR": str(folder_of_all_workers(tmp_path_factory) / "sif"),
    }


def use_lock_tools(project) -> None:
    """Puts uv, Poetry, pixi and micromamba on its PATH."""
    tools = require_service("locks")
    if not project.env["PATH"].startswith(tools):
        project.env["PATH"] = os.pathsep.join([tools, project.env["PATH"]])
    if bundle := os.environ.get("SSL_CERT_FILE"):  # which micromamba does not read
        project.env.setdefault("MAMBA_SSL_VERIFY", bundle)


def python_312() -> str:
    """Or a later one."""
    if sys.version_info >= (3, 12):
        return sys.executable
    return os.path.join(os.path.dirname(require_service("locks")), "conda", "bin", "python")


def use_podman(monkeypatch) -> str:
    """Points DOCKER_HOST at Podman, and returns the base image, which it copies there."""
    base, address, docker = require_engine(), require_service("podman"), connect()
    monkeypatch.setenv("DOCKER_HOST", address)
    with docker.client() as source, connect().client() as podman:
        if not any(base in tag for image in podman.images() for tag in image["RepoTags"] or ()):
            list(podman.load_image(source.get_image(base)))
    return base


@contextmanager
def local_registry(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}}}}}\nhttp: {{addr: '127.0.0.1:{port}'}}"
    command = ["docker-registry", "serve", write(folder / "registry.yml", settings)]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(listens)
            yield f"127.0.0.1:{port}/team/ci"
        finally:
            server.kill()
