"""Asks a lock's own tool whether the lock still fits the project. Nothing is written or installed."""

from __future__ import annotations

import re
import subprocess

from gpumatrix.errors import InfrastructureError
from gpumatrix.matrix.image import Lock

_TIMEOUT_SECONDS = 120
# pylock.toml and conda's files record no list that they were made from.
CHECKS = {
    "uv": ("uv", "lock", "--check"),
    "poetry": ("poetry", "--no-interaction", "check", "--lock"),
    "pixi": ("pixi", "lock", "--check", "--dry-run"),
}
_STALE = re.compile(r"needs to be updated|changed significantly|would be updated")


def is_stale(lock: Lock) -> bool:
    """Raises InfrastructureError, with the reason, if the tool cannot tell."""
    try:
        done = subprocess.run(
            CHECKS[lock.tool],
            cwd=lock.file.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise InfrastructureError(f"{lock.tool} cannot be run here ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"{lock.tool} gave no answer in {_TIMEOUT_SECONDS} seconds") from None
    if done.returncode and not _STALE.search(done.stderr):
        complaint = done.stderr[max(done.stderr.lower().find("error"), 0) :]
        said = " ".join(complaint.partition("╭")[0].split())  # pixi goes on to draw the place
        raise InfrastructureError(f"{lock.tool} says: {said[:300]}")
    return bool(done.returncode)
