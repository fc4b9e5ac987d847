"""The connection to a Docker Engine. The SDK is slow to import, so that waits until there is an engine to call."""

from __future__ import annotations

import json
import os
import shutil
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpumatrix.errors import InfrastructureError
from gpumatrix.images.entrypoint import LONGEST_SCRIPT

if TYPE_CHECKING:
    from docker import APIClient

DEFAULT_SOCKET = Path("/var/run/docker.sock")
IMAGE_LABEL = "gpumatrix.image"
CONTAINER_LABEL = "gpumatrix.container"
OWNER_LABEL = "gpumatrix.owner"
PROJECT_LABEL = "gpumatrix.project"

TRANSFER_SECONDS = 3600  # a large layer is sent or unpacked without a word
_GREETING_SECONDS = 10
_CALL_SECONDS = 120


class EngineUnavailable(InfrastructureError):
    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(f"{reason}.\n{fix}.")
        self.reason = reason
        self.fix = fix


@dataclass(frozen=True)
class Engine:
    address: str
    info: Mapping[str, Any]  # the engine's answer to GET /info
    settings: Mapping[str, Any]  # how the SDK reaches it

    @property
    def version(self) -> str:
        return str(self.info.get("ServerVersion", "?"))

    @property
    def product(self) -> str:
        return "Podman" if is_podman(self.info) else "Docker Engine"

    def has_security_option(self, name: str) -> bool:
        return any(f"name={name}" in option.split(",") for option in self.info.get("SecurityOptions") or ())

    def client(self, timeout: int = _CALL_SECONDS) -> APIClient:
        from docker import APIClient

        return APIClient(timeout=timeout, **self.settings)

    def command_line(self, purpose: str) -> list[str]:
        """The engine's own program. `docker` finds the same engine from the same settings."""
        if is_podman(self.info) and (program := shutil.which("podman")):
            return [program, "--url", self.address]
        if program := shutil.which("docker"):
            return [program]
        raise InfrastructureError(f"{purpose} needs the `docker` command, which is not on PATH. Install Docker's CLI.")

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        from requests import ConnectionError as Unreachable

        try:
            yield
        except Unreachable as error:
            raise InfrastructureError(
                f"cannot {what}: the Docker engine at {self.address} no longer answers ({explain(error)}). Restart it."
            ) from error
        except engine_errors() as error:
            raise InfrastructureError(f"cannot {what}: {explain(error)}") from error


def is_podman(info: Mapping[str, Any]) -> bool:
    return "BuildahVersion" in info


def connect() -> Engine:
    address = os.environ.get("DOCKER_HOST")
    context = None if address else _chosen_context()
    if not (address or context or DEFAULT_SOCKET.exists()):
        raise EngineUnavailable("no Docker engine is set up here", "Install and start Docker, or set DOCKER_HOST")

    from docker import APIClient, ContextAPI
    from docker.utils import kwargs_from_env

    address = address or (f"the Docker context {context!r}" if context else f"unix://{DEFAULT_SOCKET}")
    try:
        settings: dict[str, Any] = {"base_url": address, **kwargs_from_env()}
        if context:
            found = ContextAPI.get_context(context)
            if found is None:
                raise EngineUnavailable(f"{address} does not exist", "Choose one with `docker context use`")
            address = str(found.Host)
            settings = {"base_url": address, "tls": found.TLSConfig or False}
        settings["use_ssh_client"] = address.startswith("ssh://")
        with APIClient(version="auto", timeout=_GREETING_SECONDS, **settings) as api:
            return Engine(address, api.info(), {**settings, "version": api.api_version})
    except engine_errors() as error:
        cause = explain(error)
        fix = "Join the `docker` group" if "Permission denied" in cause else "Start it, correct DOCKER_HOST"
        raise EngineUnavailable(f"no Docker engine answers at {address} ({cause})", fix) from error


def inspect_image(api: APIClient, reference: str) -> dict[str, Any]:
    return dict(api.inspect_image(reference))  # type: ignore[no-untyped-call]


def read_in_image(api: APIClient, image: str, paths: Sequence[str]) -> str:
    """The start of the first of these files that the image has, from a container that is never started."""
    import io
    import tarfile

    from docker.errors import NotFound

    container = api.create_container(image, entrypoint=["-"], labels={OWNER_LABEL: this_owner()})["Id"]
    try:
        for path in paths:
            with suppress(NotFound):
                blocks, about = api.get_archive(container, path)
                content = b"".join(blocks)
                if target := about["linkTarget"]:
                    content = b"".join(api.get_archive(container, target)[0])
                with tarfile.open(fileobj=io.BytesIO(content)) as archive:
                    if (entry := archive.next()) and entry.isfile() and (file := archive.extractfile(entry)):
                        return file.read(LONGEST_SCRIPT).decode(errors="replace")
        return ""
    finally:
        api.remove_container(container, v=True, force=True)


def engine_errors() -> tuple[type[Exception], ...]:
    """All that a call can raise: a stream that breaks off gives urllib3's error, and a garbled one a ValueError."""
    from docker.errors import DockerException
    from urllib3.exceptions import HTTPError

    return DockerException, OSError, HTTPError, ValueError


def hang_up(stream: Any) -> None:
    """Ends a streamed answer, even while another thread waits on it."""
    with suppress(AttributeError, *engine_errors()):
        stream.close()


def explain(error: BaseException) -> str:
    """The engine's own words, or the root cause, on one line."""
    if explanation := getattr(error, "explanation", None):
        return " ".join(str(explanation).split())
    while cause := error.__cause__ or error.__context__:
        error = cause
    return " ".join(str(getattr(error, "strerror", None) or error).split())


def _chosen_context() -> str | None:
    name = os.environ.get("DOCKER_CONTEXT")
    if not name:
        folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
        try:
            name = json.loads(Path(folder, "config.json").read_bytes()).get("currentContext")
        except (OSError, ValueError, AttributeError):
            return None
    return None if name == "default" else name


def this_owner() -> str:
    """This run, as a container's OWNER_LABEL."""
    return f"{socket.gethostname()}:{os.getpid()}"


def owner_is_dead(owner: str) -> bool:
    """Of a run on another machine nothing is known."""
    host, _, pid = owner.rpartition(":")
    if host == socket.gethostname() and pid.isdigit():
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
