"""Works out a container's user and folders, and makes on the host what the engine would make as root."""

from __future__ import annotations

import getpass
import io
import os
import socket
import tarfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpumatrix.errors import InfrastructureError
from gpumatrix.images.engine import Engine
from gpumatrix.matrix.model import Matrix, Mount
from gpumatrix.runtimes.caches import CACHE_FOLDER, cache_mounts
from gpumatrix.runtimes.checkout import checkout_mounts
from gpumatrix.runtimes.docker_request import Setting

AGENT_FOLDER = "/gpumatrix/agent"

_HOME = "/gpumatrix/home"
_CLOCK_SLACK = 2  # file times are coarser than the clock


@dataclass(frozen=True)
class Caller:
    uid: int
    gid: int
    name: str
    groups: tuple[int, ...] = ()

    @classmethod
    def current(cls) -> Caller:
        try:
            name = getpass.getuser()
        except (KeyError, OSError):
            name = "user"
        return cls(os.getuid(), os.getgid(), name, tuple(os.getgroups()))


def make_setting(
    matrix: Matrix, engine: Engine, caller: Caller, user: str | None, image_env: Mapping[str, str], agent: Path
) -> Setting:
    rootless = engine.has_security_option("rootless")
    # A rootless engine's root is the caller, and the caller's own id would be a stranger there.
    own = "0:0" if rootless else f"{caller.uid}:{caller.gid}"
    who = (user or own).partition(":")[0]
    is_root = who in ("root", "0")
    is_caller = who == own.partition(":")[0]
    home = image_env.get("HOME", "/root") if is_root else _HOME
    name = "root" if is_root else caller.name if is_caller else who

    for mount in matrix.mounts:
        if not mount.source.exists():
            raise InfrastructureError(f"`mounts` names {mount.source}, which does not exist. Make it, or correct it.")
    workdir, project = checkout_mounts(matrix)
    other_user = None if is_root or is_caller else who
    caches, env = cache_mounts(matrix.caches, home, image_env, other_user, matrix.state_dir / "caches")
    by_place = {mount.destination: mount for mount in (*caches, *project, *matrix.mounts)}
    mounts = (*by_place.values(), Mount(agent, AGENT_FOLDER, read_only=True))
    _make_mount_points(mounts)

    return Setting(
        user=user or own,
        mounts=mounts,
        env={**env, "HOME": home, "USER": name, "LOGNAME": name},
        workdir=workdir,
        groups=caller.groups if is_caller and not rootless else (),
        hand_back=_hand_back(mounts, caller) if is_root and caller.uid != 0 and not rootless else None,
        image_env=image_env,
        shm_bytes=max(2**30, int(engine.info.get("MemTotal", 0)) // 2),
        remapped=engine.has_security_option("userns"),
        owner=f"{socket.gethostname()}:{os.getpid()}",
    )


def private_folders(setting: Setting) -> bytes | None:
    """A tar file of HOME and the folders above the caches, which the engine would make for root alone."""
    uid = setting.user.partition(":")[0]
    if uid in ("root", "0"):
        return None
    places = [PurePosixPath(mount.destination) for mount in setting.mounts]
    above = {parent for place in places for parent in place.parents} | {PurePosixPath(_HOME)}
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for folder in sorted(above):
            ours = folder.is_relative_to(_HOME) or folder.is_relative_to(CACHE_FOLDER)
            if ours and not any(folder.is_relative_to(place) for place in places):
                entry = tarfile.TarInfo(str(folder.relative_to("/")))
                entry.type, entry.mtime = tarfile.DIRTYPE, int(time.time())
                entry.uid, entry.mode = (int(uid), 0o755) if uid.isdigit() else (0, 0o777)
                archive.addfile(entry)
    return stream.getvalue()


def _make_mount_points(mounts: Sequence[Mount]) -> None:
    for inner in mounts:
        place = PurePosixPath(inner.destination)
        around = [mount for mount in mounts if PurePosixPath(mount.destination) in place.parents]
        if not around:
            continue
        outer = max(around, key=lambda mount: len(mount.destination))
        point = outer.source / place.relative_to(outer.destination)
        if os.path.lexists(point):
            continue
        if outer.read_only:
            raise InfrastructureError(f"cannot mount {place} inside the read-only {outer.destination}. Make {point}.")
        point.parent.mkdir(parents=True, exist_ok=True)
        if inner.source.is_dir():
            point.mkdir(exist_ok=True)
        else:
            point.touch()


def _hand_back(mounts: Sequence[Mount], caller: Caller) -> dict[str, object]:
    folders = [m.destination for m in mounts if not m.read_only and m.source.stat().st_uid == caller.uid]
    return {
        "uid": caller.uid,
        "gid": caller.gid,
        "since": time.time() - _CLOCK_SLACK,
        "folders": folders,
        "skip": [mount.destination for mount in mounts],
    }
