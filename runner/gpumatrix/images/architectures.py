"""What a target means to a compiler, and which base image can build for it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Target
from gpumatrix.matrix.nvidia import can_build

# The first is the release that PyPI's torch is built with; the second still builds for the GPUs that it dropped.
DEFAULT_CUDA = ("13.0.3", "12.9.1")
_PLAIN_BASE = "ubuntu:24.04"


def architecture_flags(target: Target, cuda: str | None) -> dict[str, str]:
    gpu = target.gpu
    if gpu is None or not (capabilities := gpu.architectures(cuda)):
        return {}
    names = ";".join(f"{major}.{minor}" + "a" * ((major, minor) in gpu.specific) for major, minor in capabilities)
    return {"TORCH_CUDA_ARCH_LIST": names, "CUDAARCHS": names.replace(".", "")}


def for_compiler(variables: Mapping[str, str], cuda: str | None) -> dict[str, str]:
    """With the architecture flags cut to what this release of nvcc knows, since it fails on any other."""

    def is_known(name: str) -> bool:
        found = re.match(r"(\d+)\.?(\d)(?!\d)", name)
        return not (found and cuda and re.match(r"\d+\.\d", cuda)) or can_build(cuda, (int(found[1]), int(found[2])))

    flags = {name: value for name, value in variables.items() if name.endswith(("TORCH_CUDA_ARCH_LIST", "CUDAARCHS"))}
    # With none left, nvcc's own error says more than a build for the wrong GPU would.
    return {
        **variables,
        **{name: ";".join(filter(is_known, value.split(";"))) or value for name, value in flags.items()},
    }


def flags_on_this_machine(target: Target, spec: ImageSpec) -> dict[str, str]:
    """For a build outside a container: the caller's own flags, or else those that the caller's nvcc can build."""
    flags = architecture_flags(target, spec.cuda)
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")  # in the order in which torch looks
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    flags = flags and for_compiler(flags, _release_of(nvcc))
    return {name: os.environ.get(name) or value for name, value in flags.items()}


@cache
def _release_of(nvcc: str) -> str | None:
    with suppress(OSError):
        said = subprocess.run([nvcc, "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
        if found := re.search(rb"release (\d+\.\d+)", said):
            return found[1].decode()
    return None


def cuda_version(target: Target, spec: ImageSpec) -> str | None:
    """None where the image has no CUDA, or brings one of its own."""
    if spec.cuda or spec.base or target.gpu is None:
        return spec.cuda
    return next((cuda for cuda in DEFAULT_CUDA if target.gpu.architectures(cuda)), DEFAULT_CUDA[0])


def base_image(target: Target, spec: ImageSpec) -> str:
    cuda = cuda_version(target, spec)
    if spec.base or cuda is None:
        return spec.base or _PLAIN_BASE
    ubuntu = "24.04" if tuple(map(int, cuda.split("."))) >= (12, 5, 1) else "22.04"
    return f"nvidia/cuda:{cuda}-{spec.flavor}-ubuntu{ubuntu}"
