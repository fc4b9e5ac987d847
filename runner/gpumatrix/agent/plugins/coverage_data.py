"""What coverage has measured, in pieces that hold only what is new, under names that another machine can find."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Callable

from ..processes import AGENT_FOLDER
from ..protocol import CoveragePiece, Hit
from ..unpatched import os

# The agent reads these, after the tests' variables and coverage's plugins have had their say. The host applies them.
REPORT_OPTIONS = tuple(
    "run:source run:relative_files report:exclude_lines report:partial_branches report:partial_branches_always "  # noqa: SIM905
    "report:include report:omit report:contexts report:precision report:show_missing report:skip_covered "
    "report:skip_empty report:sort html:title html:skip_covered html:skip_empty html:show_contexts "
    "xml:package_depth json:pretty_print json:show_contexts".split()
)


class NewCoverage:
    def __init__(self) -> None:
        self._known: dict[str, tuple[str, str]] = {}
        self._seen: dict[tuple[str, str], set[Hit]] = defaultdict(set)
        self._files: dict[str, tuple[str, str]] = {}
        self._hits: dict[str, dict[str, list[Hit]]] = {}

    def add_file(self, name: str, digest: str, plugin: str = "") -> None:
        known = self._known.get(name)
        if known is None or known[0] != digest or (plugin and not known[1]):
            self._known[name] = self._files[name] = digest, plugin

    def add_hits(self, context: str, name: str, hits: Iterable[Hit]) -> None:
        new = set(hits)
        if "|" not in context:  # a test's own context never comes again, so remembering it would only cost memory
            new -= self._seen[context, name]
            self._seen[context, name] |= new
        if new:
            self._hits.setdefault(context, {}).setdefault(name, []).extend(new)

    def take(self) -> CoveragePiece | None:
        files, hits = self._files, self._hits
        self._files, self._hits = {}, {}
        return {"files": files, "hits": hits} if files or hits else None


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
        if not (agent := os.path.realpath(AGENT_FOLDER)).startswith(root + os.sep):
            self._hidden.append(agent + os.sep)
        self._found: dict[str, tuple[str, str] | None] = {}

    def of(self, measured: str) -> tuple[str, str] | None:
        """The name and digest; None for a file that is gone already, temporary, or the agent's own."""
        if measured not in self._found:
            path = self._alias(os.path.normpath(os.path.join(self._workdir, measured)))
            digest = None if path.startswith(tuple(self._hidden)) else digest_of(path)
            self._found[measured] = None if digest is None else (from_root(path, self._root), digest)
        return self._found[measured]
