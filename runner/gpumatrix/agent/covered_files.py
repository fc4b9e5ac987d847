"""Names measured files so that another machine can find them: by their path from the project, and their content."""

from __future__ import annotations

import hashlib
from typing import Callable

from .untouched import os

_AGENT = os.path.dirname(os.path.realpath(__file__))


def digest_of(path: str) -> str | None:
    """None where there is no file to read."""
    digest = hashlib.sha256()
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            for _ in range(0, os.fstat(descriptor).st_size, 1 << 20):
                digest.update(os.read(descriptor, 1 << 20))
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
    return digest.hexdigest()[:16]


def from_root(path: str, root: str) -> str:
    """Relative to the project if it lies there, and else absolute."""
    path = os.path.abspath(path)
    return os.path.relpath(path, root) if (path + os.sep).startswith(os.path.join(root, "")) else path


class FileNames:
    def __init__(self, root: str, scratch: str, alias: Callable[[str], str]) -> None:
        self._root, self._workdir, self._alias = root, os.getcwd(), alias
        self._hidden = [os.path.realpath(scratch) + os.sep]
        if not _AGENT.startswith(root + os.sep):
            self._hidden.append(_AGENT + os.sep)
        self._found: dict[str, tuple[str, str] | None] = {}

    def of(self, measured: str) -> tuple[str, str] | None:
        """The name and digest; None for a file that is gone already, temporary, or the agent's own."""
        if measured not in self._found:
            path = self._alias(os.path.normpath(os.path.join(self._workdir, measured)))
            digest = None if path.startswith(tuple(self._hidden)) else digest_of(path)
            self._found[measured] = None if digest is None else (from_root(path, self._root), digest)
        return self._found[measured]
