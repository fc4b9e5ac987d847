"""Compares the files of an earlier run with today's, and names the change that concerns each of its test files."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

from gpumatrix.agent.compilers import COMPILERS
from gpumatrix.changed_since import takes_any
from gpumatrix.checkout.imports import joined_by_imports
from gpumatrix.checkout.pytest_settings import PYTEST_FILES
from gpumatrix.images.project import NATIVE
from gpumatrix.images.recipe import input_rules
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.group_files import is_test_file, named_paths
from gpumatrix.planning.selection import Choice
from gpumatrix.reuse.modules import WHOLE, module_of
from gpumatrix.reuse.names import Code, Impact
from gpumatrix.reuse.outline import Outline
from gpumatrix.reuse.records import FileRecord, Pack, Trace
from gpumatrix.reuse.settings import runs_unseen_code
from gpumatrix.reuse.snapshot import UNSTEADY, Snapshot

T = TypeVar("T")
# These concern only the tests that read them. Any other file that no test was seen to read concerns all.
_PROSE = re.compile(
    r"(.*/)?((docs?|\.github|\.gitlab|\.buildkite|\.devcontainer|\.vscode)/.*|[^/]*\.(md|rst|ipynb)"
    r"|(LICEN[CS]E|NOTICE|AUTHORS|README|CHANGELOG)[^/]*|CITATION\.cff|CODEOWNERS|\.(gitignore|editorconfig|git-blame-ignore-revs)"
    r"|(\.gitlab-ci|\.pre-commit-config|\.readthedocs|mkdocs)\.ya?ml)"
)
_BUILD_FILE = re.compile(r"(.*/)?(pyproject\.toml|setup\.(py|cfg)|CMakeLists\.txt|meson\.build|.*\.(cmake|lock))")
_FOUND_BY_PLACE = ("conftest.py", "__init__.py", "sitecustomize.py")


@functools.cache
def _outline(source: bytes) -> Outline | None:
    try:
        return Outline(source.decode("utf-8", "surrogateescape"))
    except SyntaxError:
        return None


class Changes:
    def __init__(
        self, pack: Pack, snapshot: Snapshot, matrix: Matrix, choice: Choice, stored: Callable[[str], bytes | None]
    ) -> None:
        """`stored` gives the source that had a digest."""
        self._pack, self._snapshot, self._matrix, self._choice, self._stored = pack, snapshot, matrix, choice, stored
        before, now = pack.snapshot, snapshot.digests
        differing = sorted(path for path in before.keys() | now.keys() if before.get(path) != now.get(path))
        words = {(True, True): "changed", (False, True): "is new", (True, False): "is gone"}
        # The matrix counts by what it says of this cell.
        self.files = {
            path: f"{path} {words[path in before, path in now]}" + " during that run" * (before.get(path) == UNSTEADY)
            for path in differing
            if path != matrix.path.name
        }
        self._come_or_gone = [path for path in self.files if (path in before) != (path in now)]
        self._loaded = {path for trace in pack.traces for path in (*trace.loaded, *trace.ran)}
        self._collections = {record.traces[0] for record in pack.files if record.traces}
        self._visited = set(pack.visited)
        self._plugins = {path for trace in pack.traces for path in trace.plugins}
        self._reasons: dict[int, str | None] = {}

    def reason_for(self, record: FileRecord) -> str | None:
        """None if its pass still holds, as far as the files go."""
        if not self.files:
            return None
        if why := self.files.get(record.file) or self._concerns_all:
            return why
        for place in record.traces:
            if place not in self._reasons:
                reasons = self._concerning(self._pack.traces[place], place in self._collections)
                self._reasons[place] = next(reasons, None)
            if why := self._reasons[place]:
                return why
        return self._impact.tops.get(record.file) or self._doctested(record)

    def may_change_collection(self) -> str | None:
        """Whether pytest might now find other tests, or fail to import something."""
        if not self.files:
            return None
        imported = (path for place in self._collections for path in self._pack.traces[place].loaded)
        edits = (self.files[path] for path in (*self._new_test_files, *self._visited) if path in self.files)
        return self._concerns_all or next(edits, None) or next(filter(None, map(self._impact.tops.get, imported)), None)

    # For all files

    @functools.cached_property
    def _concerns_all(self) -> str | None:
        group, target = self._choice.group, self._choice.target
        if runs_unseen_code(self._matrix, group):
            return f"{next(iter(self.files.values()))}, and what `setup` or the image does with it is unknown"
        rules = list(input_rules(target, group.images[target.name], self._matrix.root))
        opened = {path for trace in self._pack.traces for path in trace.opened}
        listed = {folder for trace in self._pack.traces for folder in trace.listed}
        for path, why in self.files.items():
            is_declared_inert = group.paths is not None and not takes_any(group.paths, [path])
            is_newly_listed = path not in self._pack.snapshot and (posixpath.dirname(path) or ".") in listed
            if any(takes_any(each, [path]) for each in rules):
                return f"{why}, and the image is built from it"
            if path.endswith(".py") and not _BUILD_FILE.fullmatch(path):
                if why_not := self._cannot_follow(path):
                    return why_not
            elif is_declared_inert:
                continue
            elif path.endswith((*NATIVE, ".so")) or _BUILD_FILE.fullmatch(path):
                return f"{why}, and a build may read it"
            elif posixpath.basename(path) in PYTEST_FILES and path not in self._pack.snapshot:
                return why  # it was never looked for
            elif not (path in opened or _PROSE.fullmatch(path) or is_newly_listed):
                return f"{why}, and no test was seen to read it"
        return next((why for path, why in self._impact.effects.items() if path in self._new_test_files), None)

    def _cannot_follow(self, path: str) -> str | None:
        why = self.files[path]
        is_followed = path in self._loaded or path in self._new_test_files
        if (is_followed and self._now(path) is None) or (path in self._loaded and self._before(path) is None):
            return f"{why}, and its Python cannot be compared"
        if path in self._come_or_gone and posixpath.basename(path) in _FOUND_BY_PLACE:
            folder = posixpath.join(posixpath.dirname(path), "")
            if any(loaded.startswith(folder) for loaded in self._loaded) or self._is_among_the_tests(path):
                return why
        return None

    @functools.cached_property
    def _new_test_files(self) -> set[str]:
        new = (path for path in self._come_or_gone if path not in self._pack.snapshot)
        return {path for path in new if self._may_be_test_file(path) and self._is_among_the_tests(path)}

    def _may_be_test_file(self, path: str) -> bool:
        """A suite that collects other files than its patterns say, as for doctests, may collect any."""
        patterns = self._pack.patterns
        suffixes = {posixpath.splitext(file)[1] for file in self._visited if not is_test_file(file, patterns)}
        return is_test_file(path, patterns) or posixpath.splitext(path)[1] in suffixes

    def _is_test_file(self, path: str) -> bool:
        """A library's test_util.py is none."""
        is_collected = path in self._visited or path in self._new_test_files
        return is_collected and path not in self._plugins and is_test_file(path, self._pack.patterns)

    def _is_among_the_tests(self, path: str) -> bool:
        starts = [re.split(r"[*?\[]", given)[0] for given in named_paths(self._matrix, self._choice.group)]
        return not starts or any(start == "." or path.startswith(start) for start in starts)

    # For one trace

    def _concerning(self, trace: Trace, is_collection: bool) -> Iterator[str]:
        files, impact = self.files, self._impact
        if trace.unseen:
            yield f"{next(iter(files.values()))}, and what {trace.unseen[0]} reads is unknown"
        yield from (files[path] for path in trace.opened if path in files)
        for path in self._come_or_gone:
            names = {module_of(path), posixpath.basename(module_of(path))} if path.endswith(".py") else set()
            if names.intersection(trace.sought) and not (is_collection and self._is_test_file(path)):
                yield files[path]
            yield from (files[path] for folder in trace.listed if self._changes_listing(folder, path))
        concerned = impact.effects if is_collection else impact.tops
        yield from (concerned[path] for path in trace.loaded if path in concerned)
        # Collection reads every kernel, and runs parts of every test file. Those are followed by their names.
        for functions in [trace.ran] if is_collection else [trace.ran, trace.read]:
            for path in functions.keys() & impact.functions.keys():
                if not (is_collection and self._is_test_file(path)) and (outline := self._before(path)):
                    used = outline.functions_at(functions[path])
                    yield from (why for name, why in impact.functions[path].items() if name in used)
        if trace.blind and not is_collection:
            yield from (files[path] for path in trace.loaded if path in files)
        asked = ((module, WHOLE) for name in trace.asked for module in impact.modules.named(tuple(name.split("."))))
        yield from (impact.names[name] for name in asked if name in impact.names)
        names = set(trace.names)
        yield from (why for (_, name), why in impact.names.items() if name in names)
        for cache in trace.caches:
            yield from (f"{files[path]}, and {cache}'s cache may have hidden its use" for path in self._keyed_on(cache))

    def _changes_listing(self, folder: str, path: str) -> bool:
        start = posixpath.join("" if folder == "." else folder, "")
        if not path.startswith(start) or path[len(start) :].startswith("../"):
            return False
        inner, slash, _ = path[len(start) :].partition("/")
        others = self._snapshot.digests if path in self._pack.snapshot else self._pack.snapshot
        return not slash or not any(other.startswith(f"{start}{inner}/") for other in others)

    def _doctested(self, record: FileRecord) -> str | None:
        """A module that is collected for its doctests runs them among all its own names."""
        is_module = not self._is_test_file(record.file)
        return next(iter(self._impact.functions.get(record.file, {}).values()), None) if is_module else None

    @functools.cache  # noqa: B019 (it lives as long as the run)
    def _keyed_on(self, cache: str) -> list[str]:
        """The changed files that such a cache can stand for, with no trace of their functions having run."""
        key = next((compiler.key for compiler in COMPILERS if compiler.folder == cache), None)
        if key is None or not key.runs_python:
            return []
        texts = {path: (self._source_before(path) or b"").decode("latin-1") for path in self._loaded}
        reached = joined_by_imports((path for path in texts if re.search(key.python or "", texts[path])), texts)
        return sorted(reached & self.files.keys())

    # The Python code

    @functools.cached_property
    def _impact(self) -> Impact:
        traces, empty = self._pack.traces, Outline("")
        followed = [path for path in self.files if path in self._loaded or path in self._new_test_files]
        early = [traces[place] for place in self._collections]
        code = Code(
            before=_Lazy(self._loaded, lambda path: self._before(path) or _opaque()),
            now={path: self._now(path) or empty for path in followed if path.endswith(".py")},
            outline_now=lambda path: self._now(path) if path in self._snapshot.digests else self._before(path),
            files=self._pack.snapshot.keys() | self._snapshot.digests.keys(),
            seen={name: path for trace in traces for name, path in trace.modules.items()},
            is_test_file=self._is_test_file,
            plugins=self._plugins,
            loaded_early={path for trace in early for path in trace.loaded},
            read=self._functions([trace.read for trace in traces]),
            ran_early=self._functions([trace.ran for trace in early]),
            is_blind=any(trace.blind for trace in traces),
        )
        return Impact(code, {path: why for path, why in self.files.items() if path not in self._loaded})

    def _functions(self, lines: list[dict[str, list[int]]]) -> Mapping[str, set[str]]:
        def at(path: str) -> set[str]:
            outline = self._before(path)
            return outline.functions_at({line for each in lines for line in each.get(path, ())}) if outline else set()

        return _Lazy({path for each in lines for path in each if path in self._loaded}, at)

    def _source_before(self, path: str) -> bytes | None:
        return self._stored(self._pack.snapshot.get(path, "")) if path in self.files else self._snapshot.source(path)

    def _before(self, path: str) -> Outline | None:
        source = self._source_before(path)
        return None if source is None else _outline(source)

    def _now(self, path: str) -> Outline | None:
        source = self._snapshot.source(path) if path in self._snapshot.digests and path.endswith(".py") else b""
        return None if source is None else _outline(source)


def _opaque() -> Outline:
    """For a file that this Python cannot read, which may do anything with any name."""
    return Outline("exec(unknown)")


class _Lazy(Mapping[str, T]):
    """Most edits need only a few files to be parsed."""

    def __init__(self, paths: Collection[str], find: Callable[[str], T]) -> None:
        self._paths, self._find = paths, functools.cache(find)

    def __getitem__(self, path: str) -> T:
        if path not in self._paths:
            raise KeyError(path)
        return self._find(path)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._paths))

    def __len__(self) -> int:
        return len(self._paths)
