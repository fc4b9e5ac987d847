"""Picks the runtime."""

from __future__ import annotations

from collections.abc import Callable

from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.images.engine import EngineUnavailable, connect
from gpumatrix.matrix.model import Matrix, RuntimeName
from gpumatrix.runtimes.process import ProcessRuntime
from gpumatrix.runtimes.protocol import Runtime


def choose_runtime(name: RuntimeName, matrix: Matrix, python: str | None, say: Callable[[str], None]) -> Runtime:
    """Only `auto` falls back, and it says what it took."""
    if name == "docker" and python:
        raise UsageError(
            "--python names an interpreter on this machine, which the docker runtime cannot use. "
            "Leave it out, or use `--runtime process`."
        )
    if name == "process":
        return ProcessRuntime(matrix, python, say)
    if python:
        say("runtime: process, since --python was given")
        return ProcessRuntime(matrix, python, say)
    try:
        engine = connect()
    except EngineUnavailable as error:
        if name == "docker":
            raise InfrastructureError(f"{error.reason}.\n{error.fix}, or use `--runtime process`.") from error
        say(f"runtime: process, since {error.reason}")
        return ProcessRuntime(matrix, None, say)

    from gpumatrix.runtimes.docker import DockerRuntime

    if name == "auto":
        say(f"runtime: docker, since Docker Engine {engine.version} answers at {engine.address}")
    return DockerRuntime(matrix, engine)
