"""Imports the project's Python files from the checkout, and what its build made from this environment.

install_project.py copies it to site-packages, where each interpreter starts it. It comes before `sys.path`, since
pytest puts a checkout there in which the compiled modules are absent, or were built for another GPU.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType
from typing import Any

_SITE = os.path.dirname(os.path.abspath(__file__))
_COMPILED = tuple(EXTENSION_SUFFIXES)


class Finder:
    def __init__(self, checkout: str, units: list[dict[str, Any]]) -> None:
        self._checkout = checkout
        self._units = {_module(unit["installed"]): unit for unit in units if unit["source"]}
        built = [_join(unit["installed"], file) for unit in units for file in unit["built"]]
        # Loaded where they were installed, since they may find their libraries by relative paths.
        self._built = {_module(file): _join(_SITE, file) for file in built if file.endswith((".py", *_COMPILED))}
        self._sources: dict[str, str] = {}  # by the joined folder that stands for each

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name in self._units:
            spec = spec_from_file_location(name, self._file_of(name))
        elif file := self._built.get(name) or self._built.get(f"{name}.__init__"):
            return spec_from_file_location(name, file)
        elif any(f"{folder}/".startswith(tuple(self._sources)) for folder in path or ()):
            spec = PathFinder.find_spec(name, path)
        else:
            return None
        for joined, source in self._sources.items():
            if spec and spec.origin and spec.origin.startswith(joined) and spec.origin.endswith(".py"):
                spec.loader = _Loader(name, spec.origin, _join(source, spec.origin[len(joined) :]))
        return spec

    def _file_of(self, name: str) -> str:
        unit = self._units[name]
        place = source = _join(self._checkout, unit["source"])
        if not os.path.exists(source):
            raise ModuleNotFoundError(f"No module named {name!r}: it was installed from {source}, now gone", name=name)
        for file, digest in unit["compiled_from"].items():
            _refuse_if_edited(_join(self._checkout, file), digest)
        if unit["built"] or unit["moved"]:
            extra = {file: _join(_SITE, unit["installed"], file) for file in unit["built"]}
            place = _joined(source, extra | {file: _join(self._checkout, to) for file, to in unit["moved"].items()})
            self._sources[f"{place}/"] = source
        return _join(place, "__init__.py") if os.path.isdir(place) else place


class _Loader(SourceFileLoader):
    """`__file__` is in the joined folder, and tracebacks name the file that the user edits."""

    def __init__(self, name: str, path: str, source: str) -> None:
        super().__init__(name, path)
        self.checkout_file = source if os.path.exists(source) else path

    def get_code(self, fullname: str) -> CodeType | None:
        return SourceFileLoader(fullname, self.checkout_file).get_code(fullname)


def _refuse_if_edited(path: str, digest: str) -> None:
    import hashlib

    with open(path, "rb") as file:
        if hashlib.sha256(file.read()).hexdigest() != digest:
            raise ImportError(f"{path} was edited since the build compiled it. Name it in image.install.inputs.")


def _module(file: str) -> str:
    folder, name = os.path.split(file)
    return os.path.join(folder, name.partition(".")[0]).replace("/", ".")


def _join(*parts: str) -> str:
    return os.path.normpath(os.path.join(*parts))


def _joined(source: str, extra: dict[str, str]) -> str:
    """A folder of links to both kinds of file, for code that looks for a library beside its own `__file__`."""
    import hashlib
    import shutil
    import tempfile

    entries = _entries(source, extra)
    store = _SITE if os.access(_SITE, os.W_OK) else tempfile.gettempdir()
    store = _join(store, f"gpumatrix-project-{os.getuid()}")
    os.makedirs(store, mode=0o700, exist_ok=True)
    if os.lstat(store).st_uid != os.getuid():
        raise ImportError(f"{store} is another user's. Set TMPDIR to a folder of your own.")
    top = _join(store, hashlib.sha256(ascii(sorted(entries.items())).encode()).hexdigest()[:12])
    if not os.path.isdir(top):
        draft = tempfile.mkdtemp(dir=store)
        for name, content in entries.items():
            path = _join(draft, os.path.basename(source), name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if isinstance(content, str):
                os.symlink(content, path)
            else:
                with open(path, "wb") as copy:
                    copy.write(content)
        try:
            os.rename(draft, top)
        except OSError:  # another process was first
            shutil.rmtree(draft)
    return _join(top, os.path.basename(source))


def _entries(source: str, extra: dict[str, str]) -> dict[str, str | bytes]:
    """What to link to, or to write. A folder with none of the extra files is linked as a whole."""
    folders = {"/".join(file.split("/")[:depth]) for file in extra for depth in range(file.count("/") + 1)}
    compiled = {_module(file) for file in extra if file.endswith(_COMPILED)}
    entries: dict[str, str | bytes] = {}
    for folder in folders:
        for name in os.listdir(_join(source, folder)) if os.path.isdir(_join(source, folder)) else ():
            file = os.path.join(folder, name)
            is_older_build = name.endswith(_COMPILED) and _module(file) in compiled
            if name != "__pycache__" and file not in folders and not is_older_build:
                entries[file] = _link_or_copy(_join(source, file))
    return {**entries, **extra}


def _link_or_copy(path: str) -> str | bytes:
    """A module that resolves its own path would follow a link back to the checkout. pytest insists on a test's."""
    name = os.path.basename(path)
    if name.endswith(".py") and not name.startswith(("test_", "conftest")) and _resolves_its_path(path):
        with open(path, "rb") as file:
            return file.read()
    return path


def _resolves_its_path(path: str) -> bool:
    """The recorder of --reuse knows this name, and does not take the file for data. It does take a copied one."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        text = file.read()
    return b"__file__" in text and (b"resolve(" in text or b"realpath(" in text)


def activate() -> None:
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    with open(f"{os.path.splitext(__file__)[0]}.json", encoding="utf-8") as file:
        manifest = json.load(file)
    checkout = _join(manifest["root"] or os.environ.get("GPUMATRIX_PROJECT", "/workspace"), manifest["checkout"])
    sys.meta_path.insert(0, Finder(checkout, manifest["units"]))
    # For modules newer than the build, and for tools that search the path themselves.
    for unit in manifest["units"]:
        if unit["source"] and f"/{unit['source']}".endswith(f"/{unit['installed']}"):
            folder = _join(checkout, unit["source"][: -len(unit["installed"])])
            if folder not in sys.path:
                sys.path.append(folder)
