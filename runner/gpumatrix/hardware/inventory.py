"""Find out which GPUs this process may use."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Mapping

from gpumatrix.errors import InfrastructureError
from gpumatrix.hardware.model import Inventory

NVML_LIBRARY = "libnvidia-ml.so.1"
CONTROL_DEVICE = "/dev/nvidiactl"

# By NVML's status code.
FIXES = {
    4: "Give this user access to /dev/nvidia*: join the video group or, in a cluster's job, ask for a GPU.",
    8: "Check the GPU's power cables.",
    9: "Load the kernel module with `modprobe nvidia`, or reinstall the driver for the running kernel.",
    17: "Give this job or container access to /dev/nvidia*.",
    18: "The library and the kernel module are different versions, as after an upgrade: reboot.",
}
GENERAL_FIX = "See `nvidia-smi` and the Xid lines in `dmesg`; a reboot usually brings a GPU back."


def read_inventory(environ: Mapping[str, str]) -> Inventory:
    """Never raises for the machine's state: no driver is an empty inventory, and a faulty one is `broken`."""
    try:
        ctypes.CDLL(NVML_LIBRARY)
    except OSError as error:
        return Inventory(broken=_why_unloadable(str(error)))

    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return _read_open_driver(environ)
        finally:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        fix = FIXES.get(error.value, GENERAL_FIX)
        return Inventory(broken=f"the NVIDIA driver does not work (NVML: {str(error).rstrip('.')}). {fix}")


def _why_unloadable(error: str) -> str | None:
    if NVML_LIBRARY not in error or "no such file" not in error.lower():
        return f"the NVIDIA driver's library cannot be loaded ({error}). Reinstall the driver."
    if os.path.exists(CONTROL_DEVICE):
        return (
            f"{CONTROL_DEVICE} exists, but the NVIDIA driver's {NVML_LIBRARY} is not found. "
            "Install the driver's libraries, or add their folder to LD_LIBRARY_PATH."
        )
    return None


def _read_open_driver(environ: Mapping[str, str]) -> Inventory:
    import pynvml

    from gpumatrix.hardware.nvml import read_cards
    from gpumatrix.hardware.visibility import VARIABLE, visible_uuids

    driver, cuda = pynvml.nvmlSystemGetDriverVersion(), None
    with contextlib.suppress(pynvml.NVMLError):
        version = pynvml.nvmlSystemGetCudaDriverVersion()
        cuda = f"{version // 1000}.{version % 1000 // 10}"
    cards = read_cards()
    notes = tuple(card.problem for card in cards if card.problem)
    if cards and all(card.uuid is None for card in cards):
        fix = FIXES.get(cards[0].status or 0, GENERAL_FIX)
        return Inventory(driver=driver, cuda=cuda, broken=f"{'; '.join(notes)}. {fix}")
    try:
        visible = visible_uuids(cards, environ)
    except InfrastructureError as error:
        return Inventory(driver=driver, cuda=cuda, broken=str(error), notes=notes)

    present = [gpu for card in cards for gpu in card.gpus]
    if hidden := [gpu.name for gpu in present if gpu.uuid not in visible]:
        names = [
            name if hidden.count(name) == 1 else f"{hidden.count(name)} x {name}" for name in dict.fromkeys(hidden)
        ]
        notes += (f"{VARIABLE} hides {', '.join(names)}",)
    return Inventory(tuple(gpu for gpu in present if gpu.uuid in visible), driver, cuda, notes=notes)
