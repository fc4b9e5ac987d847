"""Gets each cell's image, once for all the cells that share it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from gpumatrix.errors import GpumatrixError
from gpumatrix.images.model import Image
from gpumatrix.planning.selection import Choice
from gpumatrix.runtimes.protocol import Runtime


def prepare_images(
    runtime: Runtime, choices: Sequence[Choice], log: Callable[[str, str], None], *, push: bool = False
) -> Iterator[tuple[Choice, Image | GpumatrixError]]:
    """In the cells' order. An image that cannot be had spoils only its own cells."""
    known: dict[str, Image | GpumatrixError] = {}
    for choice in choices:
        target, spec = choice.target, choice.group.images[choice.target.name]
        key = repr((target.name, spec))
        if key not in known:
            try:
                known[key] = runtime.prepare(target, spec, functools.partial(log, target.name), push=push)
            except GpumatrixError as error:
                known[key] = error
        yield choice, known[key]
