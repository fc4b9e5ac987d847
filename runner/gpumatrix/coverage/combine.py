"""Combines every run's pieces of coverage into one data file, under one set of settings, and notes what is lacking."""

from __future__ import annotations

import ast
import functools
import itertools
import operator
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import msgspec
from coverage import CoverageData
from coverage.files import GlobMatcher, prep_patterns

from gpumatrix.agent.plugins.coverage_data import REPORT_OPTIONS, digest_of
from gpumatrix.checkout.files import walk
from gpumatrix.checkout.git import top_of_checkout
from gpumatrix.coverage.pieces import Piece, unpack
from gpumatrix.verdict.runs import RunPart

_INSTALLED = "-packages/"
_NOT_HERE = (
    "is not in this checkout as it was measured: report from a checkout of the same code, "
    "or if a build makes the file, add it to coverage's `omit`"
)
_NEEDS_PLUGIN = "needs a coverage plugin, which gpumatrix does not load: run `coverage report` on the data file"
_TOO_NEW = "is not Python that this interpreter reads: run gpumatrix on the tests' version of Python"


@dataclass(frozen=True)
class CombinedSettings:
    """What all the measured pytest sessions asked for, taken together."""

    workdir: str
    options: dict[str, Any]
    python: tuple[int, ...]  # the newest that ran
    branch: bool
    is_mixed: bool  # some measured branches, and others did not
    fail_under: float
    reports: tuple[str, ...]
    places: tuple[tuple[str, str], ...]  # where the user wants each kind of file, as the tests see it
    append: bool
    not_on_fail: bool


class _SessionSettings(msgspec.Struct):
    """As the agent tells it, for each entry that measured."""

    workdir: str
    python: tuple[int, int]
    branch: bool
    fail_under: float
    reports: list[str]
    places: dict[str, str]
    append: bool
    not_on_fail: bool
    options: dict[str, list[str] | str | int | bool | None]


def _sessions_of(part: RunPart) -> list[_SessionSettings]:
    sessions = part.plan.coverage if part.plan and part.plan.coverage is not None else []
    return msgspec.convert(sessions, list[_SessionSettings])


def combined_settings(parts: Sequence[RunPart]) -> CombinedSettings:
    """The first session says how to report. Every report that any asks for is written, and the strictest judges."""
    sessions = [session for part in parts for session in _sessions_of(part)]
    first = sessions[0]
    options: dict[str, Any] = {name: first.options[name] for name in REPORT_OPTIONS}
    sources: list[Any] = [each.options["run:source"] or () for each in sessions if each.workdir == first.workdir]
    options["run:source"] = sorted({source for listed in sources for source in listed})
    return CombinedSettings(
        first.workdir,
        options,
        max(session.python for session in sessions),
        all(session.branch for session in sessions),
        any(session.branch != first.branch for session in sessions),
        max(session.fail_under for session in sessions),
        tuple(dict.fromkeys(kind for session in sessions for kind in session.reports)),
        tuple(dict.fromkeys(place for session in sessions for place in session.places.items())),
        any(session.append for session in sessions),
        all(session.not_on_fail for session in sessions),
    )


class _SourceFinder:
    """Finds on this machine the files that were measured elsewhere. Only the same content will do."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._found: dict[tuple[str, str], str] = {}
        self._digest_of = functools.cache(digest_of)

    def find(self, name: str, digest: str) -> str | None:
        """An installed copy counts as its original, and the copies in several environments as one file."""
        key = name.rpartition(_INSTALLED)[2], digest
        if key not in self._found:
            same = next((path for path in self._candidates(name) if self._digest_of(str(path)) == digest), None)
            if same is None:
                return None
            self._found[key] = os.path.realpath(same)
        return self._found[key]

    def _candidates(self, name: str) -> Iterator[Path]:
        if os.path.isabs(name) or _INSTALLED in name:
            theirs = PurePath(name.rpartition(_INSTALLED)[2]).parts
            shared = {path: _common_end(path.parts, theirs) for path in self._by_name.get(PurePath(name).name, ())}
            least = 2 if name.endswith("/__init__.py") else 1  # these are often alike
            alike = [path for path, count in shared.items() if count >= least]
            yield from sorted(alike, key=lambda path: (-shared[path], len(path.parts), path))
        yield self._root / name

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found, top = defaultdict(list), top_of_checkout(self._root) or self._root
        for file in walk(top):
            found[os.path.basename(file)].append(top / file)
        return found


def _common_end(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, reversed(one), reversed(other)))))


class Combiner:
    """The current folder must be the tests' own, since coverage's patterns start there."""

    def __init__(self, path: Path, settings: CombinedSettings, root: Path) -> None:
        self._settings, self._root, self._sources = settings, root, _SourceFinder(root)
        self._data = CoverageData(str(path))
        self._add_hits({})  # says which kind of data it is
        self._plugins: dict[str, str] = {}  # for every file
        self._not_found: set[str] = set()
        self._damaged: dict[tuple[str, tuple[int, int]], str | None] = {}
        self._include, self._omit = (
            GlobMatcher(prep_patterns(patterns)) if (patterns := settings.options[name]) else None
            for name in ("report:include", "report:omit")
        )

    def add_parts(self, parts: Sequence[RunPart]) -> None:
        """In order of time, since a job that was run again answers for its earlier try."""
        for part in parts:
            job = f"{part.listing.target}/{part.listing.group}", part.shard
            if not self._add_part(part):
                self._damaged[job] = part.run.name
            elif part.finished and self._damaged.get(job) != part.run.name:
                self._damaged[job] = None
        self._data.touch_files(list(self._plugins))
        self._data.add_file_tracers({file: plugin for file, plugin in self._plugins.items() if plugin})

    def _add_part(self, part: RunPart) -> bool:
        is_whole = bool(_sessions_of(part)) and (not part.finished or part.finished.pieces == len(part.covered))
        kinds = {session.branch for session in _sessions_of(part)}
        files: dict[str, str | None] = {}
        for packed in part.covered:
            piece = next(filter(None, (unpack(packed, branch) for branch in kinds)), None)
            if piece is None:
                is_whole = False
            else:
                files |= {name: self._locate(name, *facts) for name, facts in piece.files.items()}
                self._add_piece(piece, files)
        return is_whole

    def _locate(self, name: str, digest: str, plugin: str) -> str | None:
        path = self._sources.find(name, digest)
        if path is None:
            if self._is_reported(os.path.normpath(self._root / name)):
                self._not_found.add(name)
            return None
        if self._settings.options["run:relative_files"]:
            path = path.removeprefix(os.path.join(os.getcwd(), ""))
        self._plugins[path] = plugin or self._plugins.get(path, "")
        return path

    def _add_piece(self, piece: Piece[Any], files: dict[str, str | None]) -> None:
        for context, by_name in piece.hits.items():
            by_file: dict[str, list[Any]] = {}
            for name, hits in by_name.items():
                if file := files.get(name):
                    by_file.setdefault(file, []).extend(hits)
            self._data.set_context(context)
            self._add_hits(by_file)

    def _add_hits(self, hits: dict[str, list[Any]]) -> None:
        if self._settings.branch:
            self._data.add_arcs(hits)
        else:
            self._data.add_lines({file: set(_lines(found)) for file, found in hits.items()})

    def _is_reported(self, path: str) -> bool:
        return (not self._include or self._include.match(path)) and not (self._omit and self._omit.match(path))

    @property
    def reportable(self) -> list[str]:
        return [file for file, plugin in self._plugins.items() if not plugin]

    def gaps(self) -> Iterator[str]:
        """Why the total may not be the true one."""
        for (cell, _), folder in self._damaged.items():
            if folder is not None:
                yield f"the coverage of {cell} in {folder} is absent or damaged: run that job again with --cov"
        if self._settings.is_mixed:
            yield "some groups measured branches and others did not, so only lines count: give all --cov-branch"
        wanted = [file for file in self._plugins if self._is_reported(os.path.abspath(file))]
        # A file that no Python could read is left out without a word, as under pytest-cov.
        is_older = sys.version_info[:2] < self._settings.python
        too_new = [file for file in wanted if is_older and file.endswith(".py") and not _parses(file)]
        foreign = [file for file in wanted if self._plugins[file]]
        for files, trouble in ((sorted(self._not_found), _NOT_HERE), (foreign, _NEEDS_PLUGIN), (too_new, _TOO_NEW)):
            if files:
                more = f" (like {len(files) - 1:,} more)" * (len(files) > 1)
                yield f"{files[0].removeprefix(f'{self._root}/')}{more} {trouble}"


def _lines(hits: list[Any]) -> Iterator[int]:
    for hit in hits:
        yield from (hit,) if type(hit) is int else (line for line in hit if line > 0)


def _parses(file: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(Path(file).read_bytes())
    except (SyntaxError, ValueError):
        return False
    return True
