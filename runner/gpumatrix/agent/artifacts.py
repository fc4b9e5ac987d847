"""Files that a test writes for keeping. They travel to the host with its result."""

from __future__ import annotations

import binascii
import shutil
import stat

from .protocol import Message
from .unpatched import os

VARIABLE = "GPUMATRIX_ARTIFACTS"
FOLDER = "artifacts"
_MOST_BYTES = 32 << 20
_MOST_FILES = 100


def set_aside(slot_folder: str) -> Message:
    """In the worker, so that the next test finds the folder empty."""
    folder = f"{slot_folder}/{FOLDER}"
    try:
        if not os.listdir(folder):
            return {}
        name = f"{FOLDER}-{os.urandom(4).hex()}"
        os.rename(folder, f"{slot_folder}/{name}")
    except OSError:  # the test removed it
        name = ""
    os.makedirs(folder, exist_ok=True)
    return {"artifacts": name} if name else {}


def pack(folder: str) -> Message:
    """In the supervisor: the plain files by relative name, and the names of those past the limits."""
    files: dict[str, str] = {}
    left_out = []
    room = _MOST_BYTES
    for parent, _, names in os.walk(folder):
        for path in sorted(os.path.join(parent, name) for name in names):
            content = _read(path, room) if len(files) < _MOST_FILES else None
            if content is None:
                left_out.append(os.path.relpath(path, folder))
            else:
                room -= len(content)
                files[os.path.relpath(path, folder)] = binascii.b2a_base64(content, newline=False).decode()
    shutil.rmtree(folder, ignore_errors=True)
    packed: Message = {"files": files} if files else {}
    if left_out:
        limits = f"only plain files are kept, up to {_MOST_FILES} and {_MOST_BYTES >> 20} MiB for each test"
        packed["remark"] = f"{left_out[0]}{f' and {len(left_out) - 1} more' * (len(left_out) > 1)} left out: {limits}"
    return packed


def _read(path: str, most: int) -> bytes | None:
    try:
        status = os.lstat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > most:
            return None
        with open(path, "rb") as file:
            return file.read(most)
    except OSError:
        return None
