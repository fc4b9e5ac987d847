"""Which CUDA versions suit a driver and its GPUs."""

from __future__ import annotations

from collections.abc import Sequence

from gpumatrix.matrix.nvidia import CUDA_TAGS, can_build


def newest_cuda(driver_cuda: str, capabilities: Sequence[tuple[int, int]], major: int | None = None) -> str | None:
    """The newest base image that this driver runs, and that builds for these GPUs."""
    fitting = [
        tag
        for tag in CUDA_TAGS.values()
        if release(tag) <= release(driver_cuda)
        and major in (None, release(tag)[0])
        and all(can_build(tag, capability) for capability in capabilities)
    ]
    return max(fitting, key=release, default=None)


def release(cuda: str) -> tuple[int, ...]:
    return tuple(map(int, cuda.split(".")[:2]))
