"""An image that is ready to run, the files that go into a build, and the content address that names the result."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gpumatrix.checkout.digests import sha256_of
from gpumatrix.errors import UsageError
from gpumatrix.images.entrypoint import Activation

REFRESH_LABEL = "gpumatrix.refresh"

Origin = Literal["built", "pulled", "present"]
Files = Mapping[str, bytes | Path]  # by their name in the build: the content, or where it lies


@dataclass(frozen=True)
class Image:
    reference: str  # a tag, a .sif file, or an interpreter's path in the process runtime
    digest: str | None  # the engine's id, the file's, or a virtual environment's content address
    origin: Origin
    address: str | None = None  # the content address of its recipe or else its layers, the same on every machine
    network: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)  # the architecture flags, where no layer holds them
    below: tuple[str, ...] = ()  # in the process runtime: the interpreters whose packages it sees too, nearest first
    home: Path | None = None  # in the process runtime: where inside/install_environment.py has left its commands
    activation: Activation = field(default_factory=Activation)  # from its ENTRYPOINT


def content_address(settings: object, files: Files) -> str:
    """Depends on names, bytes and the executable bit: not on times, owners or where the checkout lies."""
    described = {name: _describe(source) for name, source in files.items()}
    return hashlib.sha256(json.dumps([settings, described], sort_keys=True).encode()).hexdigest()[:24]


def new_refresh() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(2).hex()}"


def refresh_of(config: Mapping[str, Any] | None) -> str | None:
    """The refresh that made the image with this configuration."""
    return ((config or {}).get("Labels") or {}).get(REFRESH_LABEL) or None


def shared_address(address: str, registry: str | None, config: Mapping[str, Any] | None) -> str:
    """Machines that share a registry can tell an image from the one that a refresh has put in its place."""
    return f"{address}+{refresh}" if registry and (refresh := refresh_of(config)) else address


def identity(image: Image, runtime: str) -> str:
    """What an image holds, as text that is alike wherever the same image is."""
    if runtime == "process":
        prefixes = [Path(python).parent.parent for python in (image.reference, *image.below)]
        records = ("lib/python*/*-packages/*.dist-info", "conda-meta/*.json")
        installed = (path.name for prefix in prefixes for pattern in records for path in prefix.glob(pattern))
        return content_address(sorted(installed), {})
    return image.address or image.digest or image.reference


def address_of(inspected: Mapping[str, Any]) -> str:
    """For an image that has no recipe. Its id will not do, since that depends on the engine's kind of store."""
    env = (inspected.get("Config") or {}).get("Env") or ()
    return content_address([inspected["RootFS"].get("Layers"), sorted(env)], {})


def inside_scripts(*modules: str) -> Files:
    """As the package `inside`."""
    folder = Path(__file__).with_name("inside")
    return {f"inside/{name}.py": (folder / f"{name}.py").read_bytes() for name in ("__init__", *modules)}


def write_files(files: Files, folder: Path) -> None:
    for name, source in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, bytes):
            path.write_bytes(source)
        else:
            shutil.copy(source, path, follow_symlinks=False)


def _describe(source: bytes | Path) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    try:
        mode = source.lstat().st_mode
        if stat.S_ISLNK(mode):
            return f"link to {os.readlink(source)}"
        if not stat.S_ISREG(mode):
            return "folder" if stat.S_ISDIR(mode) else "special"
        digest = sha256_of(source)
    except OSError as error:
        raise UsageError(f"cannot read {source}, which the image is built from: {error.strerror}.") from error
    return digest.hexdigest() + (" executable" if mode & stat.S_IXUSR else "")
