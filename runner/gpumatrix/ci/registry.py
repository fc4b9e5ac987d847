"""Logs one job in to the matrix's registry, and leaves nothing on a runner that other jobs share."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Matrix

USER, PASSWORD = "GPUMATRIX_REGISTRY_USER", "GPUMATRIX_REGISTRY_PASSWORD"
_DOCKER_HUB = "https://index.docker.io/v1/"


def hosts_of(specs: Iterable[ImageSpec]) -> list[str]:
    firsts = {spec.registry.partition("/")[0] for spec in specs if spec.registry and not spec.name}
    is_host = {name for name in firsts - {"docker.io"} if "." in name or ":" in name or name == "localhost"}
    return sorted({name if name in is_host else _DOCKER_HUB for name in firsts})


@contextlib.contextmanager
def logged_in(matrix: Matrix) -> Iterator[None]:
    """With no password among the variables, whatever login the runner has stays in use."""
    ours = os.environ.pop(USER, ""), os.environ.pop(PASSWORD, "")
    gitlab = os.environ.get("CI_REGISTRY_USER", ""), os.environ.get("CI_REGISTRY_PASSWORD", "")
    logins = {}
    for host in hosts_of(spec for group in matrix.groups.values() for spec in group.images.values()):
        user, password = gitlab if host == os.environ.get("CI_REGISTRY") else ours
        if password:
            logins[host] = {"auth": base64.b64encode(f"{user}:{password}".encode()).decode()}
    if not logins:
        yield
        return
    theirs = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker").absolute()
    with tempfile.TemporaryDirectory(prefix="gpumatrix-login-") as folder:
        config: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            for path in theirs.iterdir():
                if path.name != "config.json":
                    Path(folder, path.name).symlink_to(path)  # contexts and plugins
            config = dict(json.loads((theirs / "config.json").read_bytes()))
        # A credential store would win over the file, so it keeps only the other registries.
        store = config.pop("credsStore", None)
        helpers = {**dict.fromkeys(config.get("auths", ()) if store else (), store), **config.get("credHelpers", {})}
        config["credHelpers"] = {host: helper for host, helper in helpers.items() if host not in logins}
        config["auths"] = {**config.get("auths", {}), **logins}
        Path(folder, "config.json").write_text(json.dumps(config))
        os.environ["DOCKER_CONFIG"] = folder
        try:
            yield
        finally:
            os.environ["DOCKER_CONFIG"] = str(theirs)
