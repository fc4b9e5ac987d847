"""Which Python files can affect one another. It goes by names alone, and so errs towards too many."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping

# Statements, and strings such as "pkg.module" that a plugin list or a patch names.
_IMPORT = re.compile(
    r"""\b(?:from[ \t]+([\w.]+)[ \t]+)?import\b[ \t]*(\([^)]*\)|(?:\\\n|.)*)|["']([A-Za-z_][\w.:]*)["']"""
)
_DYNAMIC = re.compile(r"import_module|__import__|spec_from_file|SourceFileLoader|runpy|walk_packages|\bexec\(")


def joined_by_imports(start: Iterable[str], sources: Mapping[str, str]) -> set[str]:
    """These files, those that import them and so may hand them anything, and all that any of those imports."""
    by_word: dict[str, set[str]] = {}
    for name in sources:
        *folders, stem = name.removesuffix(".py").split("/")
        by_word.setdefault(folders[-1] if stem == "__init__" and folders else stem, set()).add(name)
    conftests = by_word.get("conftest", set())
    imported: dict[str, set[str]] = {}
    importers: dict[str, set[str]] = {name: set() for name in sources}
    for name, text in sources.items():
        words = {word for parts in _IMPORT.findall(text) for word in re.findall(r"\w+", " ".join(parts))}
        folder = name.rpartition("/")[0]
        imported[name] = {other for word in words & by_word.keys() for other in by_word[word]}
        imported[name] |= {other for other in conftests if name.startswith(other.removesuffix("conftest.py"))}
        if re.search(r"\bfrom[ \t]+\.", text):
            packages = (other for word in folder.split("/") for other in by_word.get(word, ()))
            imported[name].update(packages)
        for other in imported[name]:
            importers[other].add(name)
    found = _reached(_reached(start, importers.__getitem__), imported.__getitem__)
    return set(sources) if any(_DYNAMIC.search(sources[name]) for name in found) else found


def _reached(start: Iterable[str], neighbours: Callable[[str], set[str]]) -> set[str]:
    found = set(start)
    waiting = list(found)
    while waiting:
        new = neighbours(waiting.pop()) - found
        found |= new
        waiting += new
    return found
