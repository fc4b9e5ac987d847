"""Which CUDA the tests' packages are built for, as far as that can be told without installing or importing them."""

from __future__ import annotations

import subprocess
from contextlib import suppress
from pathlib import Path

from gpumatrix.adopt.dependencies import cuda_major_in
from gpumatrix.adopt.environments import locked_cuda
from gpumatrix.agent.plugins.gpu_libraries import build_in
from gpumatrix.errors import UsageError
from gpumatrix.images.environment import wanted
from gpumatrix.images.requirements import gather_requirements
from gpumatrix.images.torch_index import default_wheels
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.nvidia import dotted
from gpumatrix.runtimes.process import check_interpreter

DEFAULT_TORCH = "torch's default wheel"
_FIND_TORCH = "import importlib.util; print(*importlib.util.find_spec('torch').submodule_search_locations)"

Found = tuple[str, str | None]  # what brings it, and the version


def cuda_of_packages(spec: ImageSpec, root: Path) -> Found:
    with suppress(UsageError):  # the checks of the matrix report an unreadable file
        if spec.lock:
            return spec.lock.file.name, locked_cuda(spec.lock)
        texts = [
            text.decode() for text in gather_requirements(spec.requirements, root).values() if isinstance(text, bytes)
        ]
        if major := cuda_major_in("\n".join(texts)):
            return "a requirement", major
        # `cuda` chooses the wheel, and an image of the project's own may have torch already.
        if not (spec.cuda or spec.base or spec.dockerfile or spec.name):
            wheels, _ = default_wheels(spec, wanted(spec, root))
            return DEFAULT_TORCH, dotted(min(wheels)) if wheels else None
    return "", None


def cuda_of_torch_in(python: str) -> Found:
    with suppress(UsageError):  # the check of the runtime reports a wrong interpreter
        command = [check_interpreter(python), "-c", _FIND_TORCH]
        done = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if not done.returncode and (build := build_in(done.stdout.strip())):
            return build.name, build.cuda
    return "", None
