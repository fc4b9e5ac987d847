"""Finds what a name in one of the project's modules stands for, through imports and attributes."""

from __future__ import annotations

import posixpath
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from gpumatrix.reuse.outline import ANNOTATIONS, ANYTHING, DOCSTRINGS, MODULE, OWN_MODULE, TEXT, Chain, Import, Outline

# A module, as its file's path without .py or /__init__.py, and a name at its top.
Name = tuple[str, str]
WHOLE = "*"  # as a name: any in the module, or in one within it
EVERY_MODULE = ""  # with a file's name in the place of a name, it stands for that file
_LEAD_TO_ANY_NAME = ("__dict__", "__name__", "__getattribute__")
_ENDINGS = (".py", "/__init__.py")


def module_of(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__")


def packages_of(module: str) -> Iterator[str]:
    """Itself too, and EVERY_MODULE."""
    while module:
        yield module
        module = posixpath.dirname(module)
    yield EVERY_MODULE


class Modules:
    """The path on which they are found is not known, so a dotted name stands for every module that ends with it."""

    def __init__(self, outlines: Mapping[str, Outline], files: Collection[str], seen: Mapping[str, str]) -> None:
        """`outlines` are by path, and `seen` has the paths that names were seen to stand for."""
        self._outlines, self._paths = outlines, {module_of(path): path for path in outlines}
        self._files, self._seen = files, seen
        self._known = {each for path in files if path.endswith(".py") for each in packages_of(module_of(path)) if each}
        self._by_last: dict[str, list[str]] = defaultdict(list)
        for module in self._known:
            self._by_last[posixpath.basename(module)].append(module)
        self._found: dict[tuple[str, Chain], set[Name]] = {}
        self._circles = 0
        self._unfinished: set[tuple[str, Chain]] = set()

    def named(self, dotted: Chain) -> set[str]:
        found = {module_of(path)} if (path := self._seen.get(".".join(dotted))) else set()
        ending = "/" + "/".join(dotted)
        for module in self._by_last.get(dotted[-1], ()):
            if f"/{module}".endswith(ending):
                is_nested = f"{module.removesuffix(ending)}/__init__.py" in self._files
                if not (is_nested and dotted[0] in sys.stdlib_module_names):
                    found.add(module)
        return found

    def imported_by(self, path: str, imported: Import) -> set[str]:
        """Without the name that it may take."""
        if not imported.level:
            return self.named(imported.module)
        return {posixpath.normpath(posixpath.join(path, *[".."] * imported.level, *imported.module))}

    def loaded_by(self, path: str, imported: Import) -> set[str]:
        """The files that it may run."""
        modules = self.imported_by(path, imported)
        modules |= {f"{module}/{imported.name}" for module in modules}
        files = (f"{each}{end}" for module in modules for each in packages_of(module) for end in _ENDINGS)
        return {file for file in files if file in self._files}

    def used(self, path: str, chains: Iterable[Chain]) -> set[Name]:
        found: set[Name] = set()
        for chain in chains:
            if chain[0] in (TEXT, MODULE):
                found.add((EVERY_MODULE, chain[1]))
                first, *rest = chain[1].replace(":", ".").split(".")
                for module in self.named((first,)):
                    found |= self._within(module, tuple(rest))
            elif chain[0] in (DOCSTRINGS, ANNOTATIONS):
                found.add((EVERY_MODULE, chain[0]))
            elif chain[0] in (ANYTHING, OWN_MODULE):
                found |= {(EVERY_MODULE, WHOLE)} if chain[0] == ANYTHING else self._within(module_of(path), ())
            else:
                found |= self._at_the_top(module_of(path), chain)
        return found

    def _at_the_top(self, module: str, chain: Chain) -> set[Name]:
        """Imports may go round in a circle, and then only the first to enter it learns all that it leads to."""
        key, circles, is_first = (module, chain), self._circles, not self._unfinished
        if key in self._found:
            return self._found[key]
        found = {(module, chain[0])}
        if key in self._unfinished:
            self._circles += 1
            return found
        self._unfinished.add(key)
        if (path := self._paths.get(module)) and len(chain) < 20:
            for imported in self._outlines[path].aliases.get(chain[0], ()):
                for other in self.imported_by(path, imported):
                    found |= self._within(other, (*filter(None, [imported.name]), *chain[1:]))
            for other in self._starred_by(module):
                found |= {(other, "__all__"), *self._within(other, chain)}
        if is_first or circles == self._circles:
            self._found[key] = found
        if is_first:
            self._unfinished.clear()
        return found

    def _within(self, module: str, chain: Chain) -> set[Name]:
        if not chain or chain[0] in _LEAD_TO_ANY_NAME:  # the module itself is the value
            return {(module, WHOLE)}
        if not chain[0]:
            return set()
        found = {(module, "__getattr__"), *self._at_the_top(module, chain)}
        return found | self._within(inner, chain[1:]) if (inner := f"{module}/{chain[0]}") in self._known else found

    def _starred_by(self, module: str) -> set[str]:
        path = self._paths.get(module, "")
        stars = self._outlines[path].aliases.get("*", ()) if path else ()
        return {other for imported in stars for other in self.imported_by(path, imported)}
