"""What this machine has, as plain records."""

from __future__ import annotations

from dataclasses import dataclass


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
