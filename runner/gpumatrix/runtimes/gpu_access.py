"""The ways to give a container its GPUs: NVIDIA's toolkit, CDI, or the device nodes and the driver's files."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpumatrix.errors import InfrastructureError
from gpumatrix.hardware.gpus import Gpu
from gpumatrix.images.architectures import for_compiler
from gpumatrix.images.engine import is_podman
from gpumatrix.images.image import Image
from gpumatrix.matrix.model import Mount
from gpumatrix.runtimes.interface import Launch

DEVICES = Path("/dev")
WSL = Path("/usr/lib/wsl")
PODMAN_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")  # which it does not tell
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "dxg")
_REFUSALS = (
    "could not select device driver",
    "unresolvable CDI devices",
    "invoking the NVIDIA Container Runtime Hook directly",
    # A rootless engine, unless the toolkit is set to no-cgroups.
    "failed to add device rules",
    "devices.allow",
    # A runtime that is still listed, and no longer installed.
    '"nvidia-container-runtime": executable file not found',
    "nvidia-container-runtime: no such file",
)
_DRIVER_FOLDER = "/gpumatrix/driver"
# A version is required: the toolkit's stubs, which only serve to link against, have none.
_DRIVER_LIBRARY = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-(?!container)[\w-]+)\.so\.[\d.]+")


@dataclass(frozen=True)
class GpuAccess:
    env: Mapping[str, str]
    requests: tuple[Mapping[str, Any], ...] = ()
    devices: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()  # the driver's files
    library_path: tuple[str, ...] = ()
    runtime: str = ""  # empty for the engine's default


# CUDA images ask for all GPUs, and get them where nvidia is the engine's default runtime.
_VOID = {"NVIDIA_VISIBLE_DEVICES": "void"}
NO_GPUS = GpuAccess({**_VOID, "CUDA_VISIBLE_DEVICES": ""})


def ways_to_pass(gpus: Sequence[Gpu], info: Mapping[str, Any], mounts: Sequence[Mount]) -> Iterator[GpuAccess]:
    """Best first. An engine that turns out to lack one way gets the next."""
    if not gpus:
        yield NO_GPUS
        return
    uuids = [gpu.uuid for gpu in gpus]
    # WSL and Jetson have one device for all their GPUs, so only CUDA can hide the others. Elsewhere the variable stays
    # unset, since much code takes it to hold numbers.
    is_one_device = any((DEVICES / name).exists() for name in ("dxg", "nvmap"))
    names, hiding = (["all"], {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}) if is_one_device else (uuids, {})
    has_runtime = "nvidia" in (info.get("Runtimes") or ())
    if (has_runtime or shutil.which("nvidia-container-runtime-hook")) and not is_podman(
        info
    ):  # which drops the request
        env = {"NVIDIA_VISIBLE_DEVICES": ",".join(names), **hiding}
        # Any further capability would replace the image's NVIDIA_DRIVER_CAPABILITIES.
        request = {"Driver": "nvidia", "DeviceIDs": names, "Capabilities": [["gpu"]]}
        # When systemd reloads, it takes away the devices that only the toolkit's hook knew of.
        has_own_nodes = all(gpu.minor is not None and gpu.parent is None for gpu in gpus)
        nodes = device_nodes(gpus) if has_own_nodes and info.get("CgroupDriver") == "systemd" else ()
        yield GpuAccess(env, (request,), nodes)
        if has_runtime:  # in the toolkit's cdi and csv modes its hook refuses, and only its runtime works
            yield GpuAccess(env, (), nodes, runtime="nvidia")
    if _in_cdi_specs(names, info):
        request = {"Driver": "cdi", "DeviceIDs": [f"nvidia.com/gpu={name}" for name in names]}
        yield GpuAccess({**_VOID, **hiding}, (request,))
    yield by_device_nodes(gpus, mounts)


def by_device_nodes(gpus: Sequence[Gpu], mounts: Sequence[Mount]) -> GpuAccess:
    visible = ",".join(gpu.uuid for gpu in gpus)
    files, library_path = _driver_mounts(mounts)
    if (DEVICES / "dxg").exists():  # WSL's libcuda only loads the real one from Windows' drivers
        files, library_path = (*files, Mount(WSL, str(WSL), read_only=True)), (*library_path, str(WSL / "lib"))
    return GpuAccess({**_VOID, "CUDA_VISIBLE_DEVICES": visible}, (), device_nodes(gpus), files, library_path)


def is_refusal(message: str) -> bool:
    """Whether the engine says that it lacks this way, so that the next may work."""
    return any(words in message for words in _REFUSALS)


def container_env(
    image: Image, image_env: Mapping[str, str], own: Mapping[str, str], gpus: GpuAccess
) -> dict[str, str]:
    """What to set on top of `image_env`."""
    # The image's own flags are what its code was compiled with.
    flags = for_compiler(image.env, image_env.get("CUDA_VERSION"))
    env = {name: value for name, value in flags.items() if not image_env.get(name)}
    env |= {**own, **gpus.env}
    if gpus.library_path:
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, [*gpus.library_path, image_env.get("LD_LIBRARY_PATH")]))
        env["PATH"] = f"{image_env.get('PATH') or _USUAL_PATH}:{_DRIVER_FOLDER}/bin"
    return env


def under_entrypoint(launch: Launch, command: Sequence[str], own: Iterable[str], gpus: GpuAccess) -> list[str]:
    """In the environment of the image's ENTRYPOINT, which may move a cache, but not take other GPUs or lose these."""
    kept = [name for name in own if name in launch.env or name.startswith("GPUMATRIX_")]
    return launch.image.activation.around(command, [*kept, *NO_GPUS.env], gpus.library_path)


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


def _in_cdi_specs(names: Sequence[str], info: Mapping[str, Any]) -> bool:
    known = [str(device.get("ID")) for device in info.get("DiscoveredDevices") or ()]
    version = [int(number) for number in re.findall(r"\d+", str(info.get("ServerVersion")))]
    podman_takes_cdi = is_podman(info) and version >= [5, 4]  # an older one drops the request in silence
    for folder in PODMAN_CDI_FOLDERS if podman_takes_cdi else info.get("CDISpecDirs") or ():
        for spec in Path(folder).glob("*"):
            with suppress(OSError):
                text = spec.read_text(errors="replace")
                known += [f"nvidia.com/gpu={name}" for name in re.findall(r"name\"?:\s*[\"']?([\w-]+)", text)]
    return all(f"nvidia.com/gpu={name}" in known for name in names)


def _driver_mounts(mounts: Sequence[Mount]) -> tuple[tuple[Mount, ...], tuple[str, ...]]:
    """The mounts and the library path that give a container the libraries that a process here would load."""
    libraries: dict[str, Path] = {}
    for folder in _library_folders():
        with suppress(OSError):
            for name in sorted(filter(_DRIVER_LIBRARY.fullmatch, os.listdir(folder))):
                if _is_64_bit(Path(folder, name)):
                    libraries.setdefault(name, Path(folder, name))
    if "libcuda.so.1" not in libraries:
        raise InfrastructureError(
            "libcuda.so.1 was not found to pass into the container.\n"
            "Put the driver's folder on LD_LIBRARY_PATH or, for Docker, install the NVIDIA Container Toolkit."
        )
    in_place = {name: seen for name, path in libraries.items() if (seen := _mounted_folder(path, mounts))}
    files = {f"lib/{name}": path for name, path in libraries.items() if name not in in_place}
    if "libcuda.so.1" not in in_place:
        files["lib/libcuda.so"] = libraries["libcuda.so.1"]  # for code that links with -lcuda as it runs
    if program := shutil.which("nvidia-smi"):
        files["bin/nvidia-smi"] = Path(program)
    return (
        tuple(Mount(path.resolve(), f"{_DRIVER_FOLDER}/{name}", read_only=True) for name, path in files.items()),
        (f"{_DRIVER_FOLDER}/lib", *dict.fromkeys(in_place.values())),
    )


def _mounted_folder(library: Path, mounts: Sequence[Mount]) -> str | None:
    """Where `mounts` shows the library already. The system's own folder would displace the image's C library."""
    folder = library.parent.resolve()
    if library.resolve().parent != folder or (folder / "libc.so.6").exists():
        return None
    for mount in mounts:
        if folder.is_relative_to(mount.source.resolve()):
            return str(Path(mount.destination, folder.relative_to(mount.source.resolve())))
    return None


def _library_folders() -> list[str]:
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    with suppress(OSError):
        listing = subprocess.run([shutil.which("ldconfig") or "/sbin/ldconfig", "-p"], capture_output=True).stdout
        paths = re.findall(r"=> (.+)", os.fsdecode(listing))
        folders += [os.path.dirname(path) for path in paths if _DRIVER_LIBRARY.fullmatch(os.path.basename(path))]
    # Container platforms put the driver here.
    return list(dict.fromkeys(filter(None, [*folders, "/usr/local/nvidia/lib64"])))


def _is_64_bit(library: Path) -> bool:
    try:
        with library.open("rb") as stream:
            return stream.read(5) == b"\x7fELF\x02"
    except OSError:
        return False
