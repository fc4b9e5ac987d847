"""Gets each cell's image, once for all the cells that share it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from gpumatrix.errors import GpumatrixError
from gpumatrix.events.secrets import masker_for
from gpumatrix.images.image import Image
from gpumatrix.planning.selection import Choice
from gpumatrix.runtimes.interface import Runtime


def prepare_images(
    runtime: Runtime, choices: Sequence[Choice], log: Callable[[str, str], None], *, push: bool = False
) -> Iterator[tuple[Choice, Image | GpumatrixError]]:
    """In the cells' order. An image that cannot be had spoils only its own cells."""
    mask = masker_for(runtime.matrix).text  # a build on this machine has the caller's variables

    def say(target: str, line: str) -> None:
        log(target, mask(line))

    known: dict[str, Image | GpumatrixError] = {}
    for choice in choices:
        target, spec = choice.target, choice.group.images[choice.target.name]
        key = repr((target.name, spec))
        if key not in known:
            try:
                known[key] = runtime.prepare(target, spec, functools.partial(say, target.name), push=push)
            except GpumatrixError as error:
                error.args = (mask(str(error)),)
                known[key] = error
        yield choice, known[key]
