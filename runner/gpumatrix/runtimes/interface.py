"""What every runtime offers: make an image, and start the agent in it on given GPUs."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.hardware.gpus import Gpu
from gpumatrix.images.engine import EngineUnavailable, connect
from gpumatrix.images.image import Image
from gpumatrix.matrix.model import ImageSpec, Matrix, RuntimeName, Target


@dataclass(frozen=True)
class Launch:
    image: Image
    gpus: tuple[Gpu, ...]  # the container sees exactly these
    label: str  # names the cell, for people who list containers
    user: str | None = None
    memory_limit: int | None = None
    disposable: bool = False  # the group runs commands, and what they install must not outlive the container
    sanitized: bool = False  # its tests run under compute-sanitizer
    keyed_caches: Path | None = None  # the cell's folder for the caches that can go stale


@dataclass(frozen=True)
class Ending:
    exit_code: int | None  # None if it vanished
    out_of_memory: bool = False
    detail: str = ""  # the end of the agent's stderr, or what the engine said


class Container(Protocol):
    """A running agent. It starts in the project's root. `read`, `write` and `stop` may run in three threads."""

    @property
    def host_pid(self) -> int | None:
        """A process on this machine from which all of the container's processes descend."""

    def write(self, data: bytes) -> None:
        """Send to the agent's stdin. Writing to a dead agent is no error: `read` tells of its end."""

    def read(self) -> bytes:
        """Wait for some of the agent's stdout. Empty once it has ended."""

    def stop(self, grace: float) -> Ending:
        """Close stdin, wait up to `grace` seconds, kill what is left and remove it. Safe to repeat; never raises."""


class Runtime(Protocol):
    matrix: Matrix

    @property
    def name(self) -> str: ...

    def prepare(self, target: Target, spec: ImageSpec, log: Callable[[str], None], *, push: bool = False) -> Image:
        """Find, pull or build the image, giving each line of output to `log`. Raises GpumatrixError."""

    def cancel(self) -> None:
        """From another thread: end a `prepare` that is under way."""

    def start(self, launch: Launch) -> Container:
        """Start the agent. Raises InfrastructureError."""

    def shell(self, launch: Launch, script: str, env: Mapping[str, str]) -> int:
        """Run a bash script on the caller's terminal, in the container that `start` would make."""


def choose_runtime(name: RuntimeName, matrix: Matrix, python: str | None, say: Callable[[str], None]) -> Runtime:
    """Only `auto` falls back, and it says what it took."""
    if name in ("docker", "apptainer") and python:
        raise UsageError(
            f"--python names an interpreter on this machine, which the {name} runtime cannot use. "
            "Leave it out, or use `--runtime process`."
        )
    if name == "process":
        return _process(matrix, python, say)
    if python:
        say("runtime: process, since --python was given")
        return _process(matrix, python, say)
    if name == "apptainer":
        return _apptainer(matrix)
    if name == "auto" and _names_a_sif_file(matrix) and has_apptainer():
        say("runtime: apptainer, since the matrix names a .sif file")
        return _apptainer(matrix)
    try:
        engine = connect()
    except EngineUnavailable as error:
        if name == "docker":
            raise InfrastructureError(f"{error.reason}.\n{error.fix}, or use `--runtime process`.") from error
        if has_apptainer():
            say(f"runtime: apptainer, since {error.reason}")
            return _apptainer(matrix)
        say(f"runtime: process, since {error.reason}")
        return _process(matrix, None, say)

    from gpumatrix.runtimes.docker import DockerRuntime

    if name == "auto":
        say(f"runtime: docker, since {engine.product} {engine.version} answers at {engine.address}")
    return DockerRuntime(matrix, engine)


def has_apptainer() -> bool:
    return shutil.which("apptainer") is not None


def _process(matrix: Matrix, python: str | None, say: Callable[[str], None]) -> Runtime:
    from gpumatrix.runtimes.process import ProcessRuntime

    return ProcessRuntime(matrix, python, say)


def _apptainer(matrix: Matrix) -> Runtime:
    if not has_apptainer():
        raise InfrastructureError(
            "the `apptainer` command is not on PATH.\n"
            "Install it, load it (often `module load apptainer`), or choose another --runtime."
        )
    from gpumatrix.runtimes.apptainer import ApptainerRuntime

    return ApptainerRuntime(matrix)


def _names_a_sif_file(matrix: Matrix) -> bool:
    return any((spec.name or "").endswith(".sif") for group in matrix.groups.values() for spec in group.images.values())
