"""What a target means to a compiler, and which base image can build for it."""

from __future__ import annotations

from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Target

# The first is the release that PyPI's torch is built with; the second still builds for the GPUs that it dropped.
DEFAULT_CUDA = ("13.0.2", "12.9.1")
_PLAIN_BASE = "ubuntu:24.04"


def architecture_flags(target: Target, cuda: str | None) -> dict[str, str]:
    capabilities = target.gpu.architectures(cuda) if target.gpu else ()
    if not capabilities:
        return {}
    return {
        "TORCH_CUDA_ARCH_LIST": ";".join(f"{major}.{minor}" for major, minor in capabilities),
        "CUDAARCHS": ";".join(f"{major}{minor}" for major, minor in capabilities),
    }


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
