"""Which test files each group collects or runs, judged from the matrix alone."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from gpumatrix.checkout.pytest_settings import PytestSettings
from gpumatrix.matrix.model import Entry, Group, Matrix
from gpumatrix.planning.command_lines import calls_in, pytest_arguments, read_arguments

_USUAL_MOUNT = "/workspace"
_SEARCHERS = ("find", "unittest")  # like pytest, they take all the files in a folder
_SHELLS = ("bash", "sh")
_SCRIPTS = (".py", ".sh")


def named_paths(matrix: Matrix, group: Group) -> Iterator[str]:
    """The paths and globs that the group collects or runs, relative to the matrix. They need not exist."""
    return (path for given in PathReader(matrix, {}).of(group) for path in given.paths)


def is_test_file(file: str, patterns: Iterable[str]) -> bool:
    return file.endswith(".py") and _matches(file, patterns)


class Survey:
    def __init__(self, matrix: Matrix, files: Iterable[str], settings: Mapping[str, PytestSettings]) -> None:
        """`settings` are by the folder that holds them, and always have "."."""
        self._groups, self._settings = matrix.groups, settings["."]
        self._reader = PathReader(matrix, settings)
        self._files = sorted({file for file in files if is_test_file(file, self._settings.python_files)})
        self._under: dict[str, list[str]] = defaultdict(list)  # by each file, and each folder above one
        for file in self._files:
            for path in (*_down_to(file, "."), "."):
                self._under[path].append(file)

    def groups_by_file(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {file: [] for file in self._files}
        for group in self._groups.values():
            for file in {file for given in self._reader.of(group) for file in self._files_in(given)}:
                groups[file].append(group.name)
        return groups

    def holds_tests(self, path: str) -> bool:
        return bool(self._matching(self._reader.resolve(path)))

    def _files_in(self, given: GivenPaths) -> Iterator[str]:
        paths = [found for path in given.paths for found in self._matching(path)]
        for module in ("/" + name.replace(".", "/") for name in given.modules):
            paths += [path for path in self._under if f"/{path}".endswith((module, f"{module}.py"))]
        for path in paths:
            for file in self._under[path]:
                # pytest passes over only what lies below a path that it was given.
                below = _down_to(file, path)
                if not (
                    given.ignored.intersection(below)
                    or any(fnmatchcase(step, glob) for glob in given.ignored_globs for step in below)
                    or any(_matches(step, self._settings.norecursedirs) for step in below[:-1])
                ):
                    yield file

    def _matching(self, path: str) -> list[str]:
        if path in self._under:
            return [path]
        if not re.search(r"[*?\[]", path):
            return []
        if "**" in path:
            return [known for known in self._under if _matches_any_depth(known, path)]
        return [known for known in self._under if known.count("/") == path.count("/") and fnmatchcase(known, path)]


def _down_to(file: str, folder: str) -> list[str]:
    """The folders between the two, and the file."""
    parts = file.split("/")
    start = 0 if folder == "." else folder.count("/") + 1
    return ["/".join(parts[: end + 1]) for end in range(start, len(parts))]


def _matches(path: str, patterns: Iterable[str]) -> bool:
    """As in pytest's settings: a pattern without a slash is for the last part alone."""
    name = posixpath.basename(path)
    return any(fnmatchcase(f"/{path}", f"*/{glob}") if "/" in glob else fnmatchcase(name, glob) for glob in patterns)


def _matches_any_depth(path: str, glob: str) -> bool:
    return fnmatchcase(path, glob) or fnmatchcase(path, glob.replace("**/", ""))


class GivenPaths(Struct, frozen=True):
    """What one program is given. Paths may be globs, are relative to the matrix, and need not exist."""

    paths: tuple[str, ...]
    modules: tuple[str, ...] = ()  # under --pyargs
    ignored: frozenset[str] = frozenset()
    ignored_globs: frozenset[str] = frozenset()


class PathReader:
    """Reads the paths out of a group's entries and commands."""

    def __init__(self, matrix: Matrix, settings: Mapping[str, PytestSettings]) -> None:
        """`settings` are by the folder that holds them."""
        self._roots = (matrix.mount if isinstance(matrix.mount, str) else _USUAL_MOUNT, str(matrix.root))
        self._settings = settings

    def of(self, group: Group) -> Iterator[GivenPaths]:
        yield from map(self._of_pytest, group.entries)
        yield from self._of_script("\n".join(group.commands), group.workdir)

    def resolve(self, name: str, folder: str = ".") -> str:
        path = posixpath.normpath(posixpath.join(folder, name.partition("::")[0]))
        root = next((root for root in self._roots if f"{path}/".startswith(f"{root}/")), None)
        return posixpath.relpath(path, root) if root else path

    def _of_script(self, script: str, workdir: str) -> Iterator[GivenPaths]:
        folders = [workdir]
        for call in calls_in(script):
            program, *words = call.words or [""]
            if program in ("cd", "pushd") and words:
                folders.append(self.resolve(words[-1], folders.pop() if program == "cd" else folders[-1]))
            elif program in _SHELLS and "-c" in words[:-1]:
                yield from self._of_script(words[words.index("-c") + 1], folders[-1])
            else:
                yield self._of_call(call.words, folders[-1])
            if call.then == "(":
                folders.append(folders[-1])
            elif (call.then == ")" or program == "popd") and len(folders) > 1:
                folders.pop()

    def _of_call(self, words: Sequence[str], folder: str) -> GivenPaths:
        # pytest may follow a wrapper, such as `timeout 60` or `uv run`.
        for start, word in enumerate(words):
            if word in ("install", "xargs", "echo", "which", "grep"):
                break
            if (arguments := pytest_arguments(words[start:])) is not None:
                return self._of_pytest(Entry(None, args=tuple(arguments), workdir=folder))
        searches = any(word in _SEARCHERS for word in words)
        names = [
            word
            for before, word in zip(("", *words), words, strict=False)
            if word and (searches or word.endswith(_SCRIPTS)) and before not in ("-name", "-path")
        ]
        return GivenPaths(tuple(self.resolve(name, folder) for name in names))

    def _of_pytest(self, entry: Entry) -> GivenPaths:
        folder = self.resolve(entry.workdir)
        own = self._settings.get(folder)
        settings = own or self._settings.get(".") or PytestSettings()
        arguments = list(read_arguments((*settings.addopts, *entry.args)))
        given = [(test, ".") for test in entry.tests]
        given += [(argument.words[0], folder) for argument in arguments if argument.option is None]
        perhaps = [(argument.words[1], folder) for argument in arguments if not argument.sure]
        from_file = any(argument.option == "@" for argument in arguments)
        if not (given or from_file or any("/" in name or "test" in name for name, _ in perhaps)):
            given = [(path, folder) for path in (own and own.testpaths) or ["."]]
        by_module = any(argument.option == "--pyargs" for argument in arguments)
        ignored, globs = (
            frozenset(self.resolve(a.value, folder) for a in arguments if a.option == option and a.value)
            for option in ("--ignore", "--ignore-glob")
        )
        return GivenPaths(
            tuple(self.resolve(name, base) for name, base in given + perhaps),
            tuple(name.partition("::")[0] for name, _ in given if by_module),
            ignored,
            globs,
        )
