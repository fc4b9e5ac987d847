"""A container, as the body of the Engine API's POST /containers/create."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpumatrix.images.engine import CONTAINER_LABEL
from gpumatrix.matrix.model import Mount
from gpumatrix.runtimes.gpu_access import GpuAccess, container_env
from gpumatrix.runtimes.protocol import Launch

OWNER_LABEL = "gpumatrix.owner"
PROJECT_LABEL = "gpumatrix.project"
HAND_BACK_VARIABLE = "GPUMATRIX_HAND_BACK"  # read by agent/ownership.py


@dataclass(frozen=True)
class Setting:
    """Where and as whom a container runs, all worked out."""

    user: str
    mounts: tuple[Mount, ...]
    env: Mapping[str, str]
    workdir: str = ""  # empty for the image's own
    groups: tuple[int, ...] = ()
    hand_back: Mapping[str, object] | None = None
    image_env: Mapping[str, str] = field(default_factory=dict)
    shm_bytes: int = 2**30
    remapped: bool = False  # the engine shifts user ids, under which the caller could not write the checkout
    labelled: bool = False  # the engine uses SELinux, which would keep the container from the checkout and the GPUs
    project: str = ""


def owner_is_dead(owner: str) -> bool:
    """Of a run on another machine nothing is known."""
    host, _, pid = owner.rpartition(":")
    if host == socket.gethostname() and pid.isdigit():
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def container_request(launch: Launch, setting: Setting, gpus: GpuAccess, command: Sequence[str]) -> dict[str, Any]:
    env = container_env(launch.image, setting.image_env, setting.env, gpus)
    if setting.hand_back:
        env[HAND_BACK_VARIABLE] = json.dumps(setting.hand_back)
    host: dict[str, Any] = {
        "AutoRemove": True,
        "Init": True,
        "ShmSize": setting.shm_bytes,
        "NetworkMode": launch.image.network or "default",
        "LogConfig": {"Type": "none"},  # the stream carries tests' output, secrets and all
        "GroupAdd": [str(group) for group in setting.groups],
        "Mounts": [
            {"Type": "bind", "Source": str(mount.source), "Target": mount.destination, "ReadOnly": mount.read_only}
            for mount in (*setting.mounts, *gpus.mounts)
        ],
        "Devices": [{"PathOnHost": node, "PathInContainer": node, "CgroupPermissions": "rw"} for node in gpus.devices],
        "DeviceRequests": list(gpus.requests),
    }
    if launch.memory_limit is not None:
        host["Memory"] = host["MemorySwap"] = launch.memory_limit
    if setting.remapped:
        host["UsernsMode"] = "host"
    if setting.labelled:
        host["SecurityOpt"] = ["label=disable"]
    return {
        "Image": launch.image.digest or launch.image.reference,
        "Entrypoint": list(command[:1]),
        "Cmd": list(command[1:]),
        "User": setting.user,
        "WorkingDir": setting.workdir,
        "Env": [f"{name}={value}" for name, value in env.items()],
        "Labels": {
            CONTAINER_LABEL: launch.label,
            OWNER_LABEL: f"{socket.gethostname()}:{os.getpid()}",
            PROJECT_LABEL: setting.project,
        },
        "Healthcheck": {"Test": ["NONE"]},
        # When the host dies its connection closes, then stdin; the agent exits, and the engine removes the container.
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "AttachStdout": True,
        "AttachStderr": True,
        "Tty": False,
        "HostConfig": host,
    }
