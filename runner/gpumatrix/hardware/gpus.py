"""GPUs as plain records: which of them suit a target or a test, which to take, and why none will do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpumatrix.matrix.gpu_spec import GpuSpec


@dataclass(frozen=True)
class Gpu:
    """A card, or one MIG slice of a card."""

    uuid: str
    name: str
    capability: tuple[int, int]
    memory_mib: int
    minor: int | None = None  # the N of /dev/nvidiaN
    parent: str | None = None  # the card's UUID, for a MIG slice
    one_process: bool = False  # its compute mode is EXCLUSIVE_PROCESS, so a second process gets no context

    @property
    def capability_text(self) -> str:
        return "{}.{}".format(*self.capability)


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda: str | None = None  # the newest CUDA that the driver supports
    broken: str | None = None  # what is wrong with a driver that is there but does not work
    notes: tuple[str, ...] = ()  # why a card is left out: hidden, lost, closed, or in MIG mode with no slice


@dataclass(frozen=True)
class GpuProcess:
    pid: int  # as the host numbers it
    memory_mib: int
    # (host pid, pid in its innermost namespace) of the process and then of each ancestor; empty where it cannot be seen
    lineage: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Usage:
    """One look at a GPU."""

    lost: str | None = None  # why the GPU no longer answers
    free_mib: int | None = None  # None where it is not known
    processes: tuple[GpuProcess, ...] = ()
    busy: float | None = None  # the share of the last moments in which a kernel ran; a MIG slice does not say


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
