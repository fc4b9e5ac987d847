"""The checkout's files at one moment, by their content."""

from __future__ import annotations

import hashlib
import os
import stat
import time

from gpumatrix.checkout.digests import sha256_of
from gpumatrix.checkout.state import CODE, CheckoutState
from gpumatrix.matrix.model import Matrix

UNSTEADY = "unsteady"  # for a file that changed while the tests ran; it equals no digest


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


class Snapshot:
    """Those that git does not ignore, without reports and what tests have written. Paths are from the matrix."""

    def __init__(self, matrix: Matrix, state: CheckoutState) -> None:
        listing, loose = state.listing, state.checkout.files
        self._root, self.top, self.commit = matrix.root.resolve(), listing.top, state.commit
        # Other runs' logs, and the like, are absent there.
        own = (name for name in listing.untracked if name in loose)
        names = [*listing.tracked, *(name for name in own if name.endswith(CODE) or not loose[name].written)]
        paths = (os.path.relpath(listing.top / name, self._root) for name in names if "__pycache__/" not in name)
        self.taken = time.time()
        self._signs = {path: sign for path in paths if (sign := self._sign(path))}
        self.digests = {path: digest for path in self._signs if (digest := self._digest(path))}

    def source(self, path: str) -> bytes | None:
        """None if it is no longer as it was. A file that git ignores is taken as it is, or as empty."""
        try:
            content = (self._root / path).read_bytes()
        except OSError:
            return None if path in self.digests else b""
        return content if self.digests.get(path) in (None, digest_of(content)) else None

    def at_the_end(self) -> dict[str, str]:
        return {
            path: digest if self._sign(path) == self._signs[path] else UNSTEADY for path, digest in self.digests.items()
        }

    def _sign(self, path: str) -> tuple[int, ...] | None:
        try:
            status = os.lstat(self._root / path)
            target = os.stat(self._root / path) if os.path.exists(self._root / path) else status
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, target.st_size, target.st_ctime_ns

    def _digest(self, path: str) -> str | None:
        """A link to a file goes by that file's content."""
        try:
            if not os.path.isfile(self._root / path):
                return digest_of(os.fsencode(os.readlink(self._root / path)))
            digest = sha256_of(self._root / path)
            is_program = os.stat(self._root / path).st_mode & stat.S_IXUSR and not path.endswith(".py")
        except OSError:  # a submodule, whose files are listed too
            return None
        return digest.hexdigest()[:20] + "x" * bool(is_program)
