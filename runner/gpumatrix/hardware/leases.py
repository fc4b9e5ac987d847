"""Leases that keep two runs on one machine off the same GPU.

A lease is an flock on a file named for the GPU, so the kernel ends it when its holder dies. Any user can write to the
folder, so nothing in it is trusted: links are refused, and a holder's text is cleaned before it is shown.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import pwd
import stat
import threading
from pathlib import Path
from urllib.parse import quote

from gpumatrix.errors import InfrastructureError

VARIABLE = "GPUMATRIX_LEASE_DIR"
SHARED_MODE = 0o1777
HOLDER_LIMIT = 300

# Every open lease file of this process. A fork shares their locks until it closes its copies.
_descriptors: set[int] = set()
_guard = threading.RLock()


def _close_inherited() -> None:
    while _descriptors:
        with contextlib.suppress(OSError):
            os.close(_descriptors.pop())
    _guard.release()


os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_close_inherited)


def default_directory() -> Path:
    """The same for every user. /run/lock comes first: /tmp is cleaned by age, and private to many services and jobs."""
    with contextlib.suppress(OSError):
        if stat.S_IMODE(os.stat("/run/lock").st_mode) == SHARED_MODE and os.access("/run/lock", os.W_OK):
            return Path("/run/lock/gpumatrix")
    return Path("/tmp/gpumatrix-leases")


class Leases:
    """The GPUs that one run holds. Nothing touches the disk until the first is asked for."""

    def __init__(self, directory: Path | None = None) -> None:
        chosen = directory or os.environ.get(VARIABLE)
        self.directory = Path(chosen).absolute() if chosen else default_directory()
        self._may_be_link = bool(chosen)
        self._held: dict[str, int] = {}
        self._pid = os.getpid()

    def acquire(self, uuid: str, purpose: str) -> bool:
        """Take the GPU if nobody else has it, without waiting. Taking it again only changes the purpose."""
        with _guard:
            if uuid not in self._own():
                descriptor = self._open(uuid)
                if not self._lock(descriptor, fcntl.LOCK_EX):
                    _close(descriptor)
                    return False
                self._held[uuid] = descriptor
            _write(self._held[uuid], f"pid {os.getpid()} of user {_user()} ({purpose[: HOLDER_LIMIT // 2]})")
            return True

    def release(self, uuid: str) -> None:
        with _guard:
            descriptor = self._own().pop(uuid, None)
            if descriptor is not None:
                _write(descriptor, "")
                _close(descriptor)

    def holder(self, uuid: str) -> str:
        """Who has the GPU, as one printable line; "nobody" if it is free."""
        with _guard:
            descriptor = self._open(uuid)
            try:
                if self._lock(descriptor, fcntl.LOCK_SH):
                    return "nobody"
                text = os.pread(descriptor, 4 * HOLDER_LIMIT, 0).decode(errors="replace")
            finally:
                _close(descriptor)
        printable = "".join(character if character.isprintable() else " " for character in text)
        return " ".join(printable.split())[:HOLDER_LIMIT] or "another process"

    def close(self) -> None:
        for uuid in list(self._held):
            self.release(uuid)

    def _own(self) -> dict[str, int]:
        if self._pid != os.getpid():
            self._pid, self._held = os.getpid(), {}
        return self._held

    def _open(self, uuid: str) -> int:
        try:
            folder = self._open_directory()
            try:
                descriptor = _open_shared(quote(uuid, safe=""), folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise self._unusable(error) from None
        _descriptors.add(descriptor)
        return descriptor

    def _open_directory(self) -> int:
        try:
            self.directory.mkdir(parents=True)
            created = True
        except FileExistsError:
            created = False
        folder = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY | (0 if self._may_be_link else os.O_NOFOLLOW))
        if created:
            with contextlib.suppress(OSError):  # some file systems have no modes
                os.fchmod(folder, SHARED_MODE)
        return folder

    def _lock(self, descriptor: int, kind: int) -> bool:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise self._unusable(error) from None
        return True

    def _unusable(self, error: OSError) -> InfrastructureError:
        return InfrastructureError(
            f"cannot keep GPU leases in {self.directory}: {error}. Make it a folder that every user can write to "
            f"(mode 1777) and that holds no links, or set {VARIABLE} to one for every run on this machine."
        )


def _open_shared(name: str, folder: int) -> int:
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    # fs.protected_regular refuses a plain O_CREAT on another user's file in a sticky folder.
    try:
        descriptor = os.open(name, flags | os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
    except FileExistsError:
        try:
            descriptor = os.open(name, flags | os.O_RDWR, dir_fd=folder)
        except PermissionError:  # reading is enough for a lock, though not for saying who holds it
            descriptor = os.open(name, flags | os.O_RDONLY, dir_fd=folder)
    else:
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, 0o666)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a plain file", name)
    return descriptor


def _write(descriptor: int, text: str) -> None:
    """The lock is the lease and the text a courtesy, so a full disk or a read-only file costs only the text."""
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, text.encode(errors="replace"), 0)


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    # A child between fork and exec still shares the lock, so closing alone may not end it.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
