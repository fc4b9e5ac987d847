"""The three ways to give a container its GPUs, as data."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpumatrix.hardware.model import Gpu
from gpumatrix.images.engine import is_podman
from gpumatrix.images.model import Image
from gpumatrix.matrix.model import Mount
from gpumatrix.runtimes.driver_files import DRIVER_FOLDER, driver_mounts

DEVICES = Path("/dev")
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")


@dataclass(frozen=True)
class GpuAccess:
    env: Mapping[str, str]
    requests: tuple[Mapping[str, Any], ...] = ()
    devices: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()  # the driver's files, under DRIVER_FOLDER
    library_path: tuple[str, ...] = ()


# CUDA images ask for all GPUs, and get them where nvidia is the engine's default runtime.
_VOID = {"NVIDIA_VISIBLE_DEVICES": "void"}
NO_GPUS = GpuAccess({**_VOID, "CUDA_VISIBLE_DEVICES": ""})


def ways_to_pass(gpus: Sequence[Gpu], info: Mapping[str, Any], mounts: Sequence[Mount]) -> Iterator[GpuAccess]:
    """Best first. An engine that turns out to lack one way gets the next."""
    if not gpus:
        yield NO_GPUS
        return
    uuids = [gpu.uuid for gpu in gpus]
    has_toolkit = "nvidia" in (info.get("Runtimes") or ()) or shutil.which("nvidia-container-runtime-hook")
    if has_toolkit and not is_podman(info):  # which drops such a request in silence
        # Any further capability would replace the image's NVIDIA_DRIVER_CAPABILITIES.
        request = {"Driver": "nvidia", "DeviceIDs": uuids, "Capabilities": [["gpu"]]}
        # When systemd reloads, it takes away the devices that only the toolkit's hook knew of.
        has_own_nodes = all(gpu.minor is not None and gpu.parent is None for gpu in gpus)
        nodes = device_nodes(gpus) if has_own_nodes and info.get("CgroupDriver") == "systemd" else ()
        yield GpuAccess({"NVIDIA_VISIBLE_DEVICES": ",".join(uuids)}, (request,), nodes)
    if _in_cdi_specs(uuids, info):
        yield GpuAccess(_VOID, ({"Driver": "cdi", "DeviceIDs": [f"nvidia.com/gpu={uuid}" for uuid in uuids]},))
    yield by_device_nodes(gpus, mounts)


def by_device_nodes(gpus: Sequence[Gpu], mounts: Sequence[Mount]) -> GpuAccess:
    visible = ",".join(gpu.uuid for gpu in gpus)
    return GpuAccess({**_VOID, "CUDA_VISIBLE_DEVICES": visible}, (), device_nodes(gpus), *driver_mounts(mounts))


def container_env(
    image: Image, image_env: Mapping[str, str], own: Mapping[str, str], gpus: GpuAccess
) -> dict[str, str]:
    """What to set on top of `image_env`."""
    # The image's own flags are what its code was compiled with.
    env = {name: value for name, value in image.env.items() if not image_env.get(name)}
    env |= {**own, **gpus.env}
    if gpus.library_path:
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, [*gpus.library_path, image_env.get("LD_LIBRARY_PATH")]))
        env["PATH"] = f"{image_env.get('PATH') or _USUAL_PATH}:{DRIVER_FOLDER}/bin"
    return env


def device_nodes(gpus: Sequence[Gpu]) -> tuple[str, ...]:
    if (DEVICES / "nvidiactl").exists() and not (DEVICES / "nvidia-uvm").exists():
        # After a boot, CUDA's first use makes that node in this way, which it cannot do from a container.
        with suppress(OSError):
            subprocess.run(["nvidia-modprobe", "-u", "-c=0"], stdin=subprocess.DEVNULL, capture_output=True)
    nodes = [DEVICES / name for name in _SHARED_NODES]
    for gpu in gpus:
        nodes += sorted(DEVICES.glob("nvidia[0-9]*")) if gpu.minor is None else [DEVICES / f"nvidia{gpu.minor}"]
        if gpu.parent:
            nodes += sorted(DEVICES.glob("nvidia-caps/*"))
    return tuple(str(node) for node in dict.fromkeys(nodes) if node.exists())


def _in_cdi_specs(uuids: Sequence[str], info: Mapping[str, Any]) -> bool:
    known = [str(device.get("ID")) for device in info.get("DiscoveredDevices") or ()]
    for folder in info.get("CDISpecDirs") or ():
        for spec in Path(folder).glob("*"):
            with suppress(OSError):
                text = spec.read_text(errors="replace")
                known += [f"nvidia.com/gpu={name}" for name in re.findall(r"name\"?:\s*[\"']?([\w-]+)", text)]
    return all(f"nvidia.com/gpu={uuid}" in known for uuid in uuids)
