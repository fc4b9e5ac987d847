"""Leases a set of GPUs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpumatrix.hardware.matching import pick
from gpumatrix.hardware.model import Gpu


def take_all_or_none(
    gpus: Sequence[Gpu], count: int, lease: Callable[[str], bool], release: Callable[[str], None]
) -> tuple[tuple[Gpu, ...] | None, list[Gpu]]:
    """The set, and the GPUs that others hold. No part is kept, or two runs might each hold what the other awaits."""
    held_by_others: list[Gpu] = []
    while chosen := pick([gpu for gpu in gpus if gpu not in held_by_others], count):
        got = [gpu for gpu in chosen if lease(gpu.uuid)]
        if len(got) == count:
            return chosen, held_by_others
        for gpu in got:
            release(gpu.uuid)
        held_by_others += [gpu for gpu in chosen if gpu not in got]
    return None, held_by_others


def waiting_for(gpu: Gpu, holder: str) -> str:
    return f"waiting for {gpu.name} ({gpu.uuid}), which is held by {holder}"
