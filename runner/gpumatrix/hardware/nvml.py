"""NVML's cards as plain records. Importing this module imports pynvml, which takes a while."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

import pynvml

from gpumatrix.hardware.gpus import Gpu

MIB = 2**20


@dataclass(frozen=True)
class Card:
    """A physical card, and what can run work on it: itself, its MIG slices, or nothing."""

    uuid: str | None  # None for a card that does not answer
    gpus: tuple[Gpu, ...] = ()
    problem: str | None = None  # why it has no GPUs
    status: int | None = None  # NVML's, for a card that does not answer
    handles: dict[str, object] = field(default_factory=dict)  # by GPU UUID, valid while NVML is open


def read_cards() -> list[Card]:
    """Every card in NVML's order. It goes by index because a look-up by UUID can fail when any card is lost."""
    cards = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            cards.append(_read_card(index))
        except pynvml.NVMLError as error:
            cards.append(Card(None, problem=f"GPU {index} does not answer ({error})", status=error.value))
    return cards


def _read_card(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid, name = _uuid(handle), pynvml.nvmlDeviceGetName(handle)
    capability, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle), _minor(handle)
    parent = uuid if _in_mig_mode(handle) else None
    pieces = _slices(handle) if parent else [handle]
    if not pieces:
        return Card(uuid, problem=f"GPU {index} ({name}) is in MIG mode and has no slice")
    gpus, handles = [], {}
    for piece in pieces:
        own_uuid, own_name = _uuid(piece), pynvml.nvmlDeviceGetName(piece)
        if (mode := _compute_mode(piece)) != pynvml.NVML_COMPUTEMODE_PROHIBITED:
            one_process = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
            gpus.append(Gpu(own_uuid, own_name, capability, _total_mib(piece), minor, parent, one_process))
            handles[own_uuid] = piece
    problem = None if gpus else f"GPU {index} ({name}) is in the compute mode PROHIBITED"
    return Card(uuid, tuple(gpus), problem, handles=handles)


def _uuid(handle: object) -> str:
    """As CUDA_VISIBLE_DEVICES takes it. Jetson Orin's comes without the prefix."""
    uuid: str = pynvml.nvmlDeviceGetUUID(handle)
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def _compute_mode(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetComputeMode(handle))
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return int(pynvml.NVML_COMPUTEMODE_DEFAULT)  # not every device or slice has a mode to tell


def _minor(handle: object) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetMinorNumber(handle))
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):  # WSL has no /dev/nvidiaN
        return None


def _in_mig_mode(handle: object) -> bool:
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(handle)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return False
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _slices(handle: object) -> list[object]:
    found = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            found.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
        except (pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):  # empty, or another job's
            continue
    return found


def _total_mib(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total) // MIB
    except pynvml.NVMLError_NotSupported:  # it shares the system's RAM, as GB10 does
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
