"""Finds the NVIDIA driver's files on this machine, for a container that no toolkit gives them to."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpumatrix.errors import InfrastructureError
from gpumatrix.matrix.model import Mount

DRIVER_FOLDER = "/gpumatrix/driver"

# A version is required: the toolkit's stubs, which only serve to link against, have none.
_DRIVER_LIBRARY = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-(?!container)[\w-]+)\.so\.[\d.]+")


def driver_mounts(mounts: Sequence[Mount]) -> tuple[tuple[Mount, ...], tuple[str, ...]]:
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
        tuple(Mount(path.resolve(), f"{DRIVER_FOLDER}/{name}", read_only=True) for name, path in files.items()),
        (f"{DRIVER_FOLDER}/lib", *dict.fromkeys(in_place.values())),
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
