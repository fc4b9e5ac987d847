"""What coverage has seen, handed out in pieces that hold only the news. The host uses this too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .protocol import Message

# The agent reads these, after the tests' variables and coverage's plugins have had their say. The host applies them.
REPORT_OPTIONS = tuple(
    "run:source run:relative_files report:exclude_lines report:partial_branches report:partial_branches_always "  # noqa: SIM905
    "report:include report:omit report:contexts report:precision report:show_missing report:skip_covered "
    "report:skip_empty report:sort html:title html:skip_covered html:skip_empty html:show_contexts "
    "xml:package_depth json:pretty_print json:show_contexts".split()
)


class Covered:
    """A piece has `files`, each name with its digest and coverage plugin, and `hits` by context and name.

    A hit is a line's number or, where branches are measured, the two numbers of a jump.
    """

    def __init__(self) -> None:
        self._known: dict[str, list[str]] = {}
        self._seen: dict[tuple[str, str], set[Any]] = defaultdict(set)
        self._files: dict[str, list[str]] = {}
        self._hits: dict[str, dict[str, list[Any]]] = {}

    def add_file(self, name: str, digest: str, plugin: str = "") -> None:
        known = self._known.get(name)
        if known is None or known[0] != digest or (plugin and not known[1]):
            self._known[name] = self._files[name] = [digest, plugin]

    def add_hits(self, context: str, name: str, hits: Iterable[Any]) -> None:
        new = set(hits)
        if "|" not in context:  # a test's own context never comes again, so remembering it would only cost memory
            new -= self._seen[context, name]
            self._seen[context, name] |= new
        if new:
            self._hits.setdefault(context, {}).setdefault(name, []).extend(new)

    def take(self) -> Message | None:
        files, hits = self._files, self._hits
        self._files, self._hits = {}, {}
        return {"files": files, "hits": hits} if files or hits else None
