"""Which GPUs suit a target or a test, and why none does."""

from __future__ import annotations

from collections.abc import Sequence

from gpumatrix.hardware.model import Gpu, Inventory
from gpumatrix.matrix.gpu_spec import GpuSpec


def matching(spec: GpuSpec, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(gpu for gpu in gpus if spec.accepts(gpu.capability, gpu.memory_mib, gpu.name, gpu.parent is not None))


def largest_set(gpus: Sequence[Gpu]) -> int:
    """How many of these one test can get at once. A process that has a MIG slice can use no other GPU."""
    return sum(gpu.parent is None for gpu in gpus) or min(len(gpus), 1)


def pick(gpus: Sequence[Gpu], count: int) -> tuple[Gpu, ...] | None:
    """The first `count` that can work together, of one model where there are enough."""
    if count > largest_set(gpus):
        return None
    if count <= 1:
        return tuple(gpus[:count])
    cards = [gpu for gpu in gpus if gpu.parent is None]
    models: dict[tuple[str, tuple[int, int]], list[Gpu]] = {}
    for card in cards:
        alike = models.setdefault((card.name, card.capability), [])
        alike.append(card)
        # The set that fills first reaches least far down the order of preference.
        if len(alike) == count:
            return tuple(alike)
    return tuple(cards[:count])


def why_unavailable(spec: GpuSpec, count: int, inventory: Inventory) -> str:
    """One line on why this machine cannot give a test `count` such GPUs."""
    need = _need(spec, count)
    if inventory.broken:
        return f"{need}; {inventory.broken}"
    if suitable := matching(spec, inventory.gpus):
        most = largest_set(suitable)
        reason = f"needs {count} GPUs, and this machine has {most} that {'matches' if most == 1 else 'match'}"
        if len(suitable) > most:
            reason += " (MIG slices cannot be combined)"
    elif inventory.gpus:
        kinds = dict.fromkeys(_describe(gpu, spec) for gpu in inventory.gpus)
        reason = f"{need}; this machine has {', '.join(kinds)}"
    elif inventory.driver is None:
        reason = f"{need}; this machine has no NVIDIA driver"
    else:
        reason = f"{need}; this machine has no {'usable ' if inventory.notes else ''}GPU"
    return "; ".join((reason, *inventory.notes))


def _need(spec: GpuSpec, count: int) -> str:
    if spec == GpuSpec():
        return "needs a GPU" if count == 1 else f"needs {count} GPUs"
    return f"needs {spec.describe()}" if count == 1 else f"needs {count} GPUs, each with {spec.describe()}"


def _describe(gpu: Gpu, spec: GpuSpec) -> str:
    # Rounded down, so that a card that falls just short does not read as enough.
    memory = f", {gpu.memory_mib * 2**20 // 10**8 / 10:g} GB" if spec.memory_bounds else ""
    return f"{gpu.capability_text} ({gpu.name}{memory})"
