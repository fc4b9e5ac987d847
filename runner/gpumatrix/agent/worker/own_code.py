"""Under `gpumatrix bisect`, the project's code must come from the commit that is being tried.

An editable install or PYTHONPATH would give every commit the user's own files, and nothing would show it. So such paths
are turned to the commit's checkout, and a process that still finds other code ends at once.
"""

from __future__ import annotations

import contextlib
import filecmp
import glob
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

VARIABLE = "GPUMATRIX_BISECT"  # the arguments of OwnCode, as JSON
COMPLAINT = "gpumatrix cannot try this commit's code: "


def insist_on(root: str) -> None:
    if VARIABLE in os.environ:
        own = OwnCode(root, **json.loads(os.environ[VARIABLE]))
        own.turn_paths()
        sys.meta_path.insert(0, own)


class OwnCode:
    def __init__(self, root: str, home: str, top: str, packages: dict[str, str]) -> None:
        """`home` is the user's checkout. This one's `top`, and the packages' folders, are relative to `root`."""
        self._home, self._top = os.path.join(home, ""), os.path.join(os.path.normpath(os.path.join(root, top)), "")
        self._packages = {name: os.path.normpath(os.path.join(root, folder)) for name, folder in packages.items()}

    def turn_paths(self) -> None:
        folders = [self._top + path[len(self._home) :] for path in map(_as_folder, sys.path) if self._is_users(path)]
        for name, folder in self._packages.items():
            origin = getattr(importlib.util.find_spec(name), "origin", None) or ""
            found = os.path.dirname(origin)
            if os.path.isfile(origin) and found != folder and not _is_installed(origin):
                if any(glob.iglob(f"{glob.escape(found)}/**/*.so", recursive=True)):
                    _refuse(f"{name} is installed from {found}, and has compiled modules")
                folders.append(os.path.dirname(folder))
        if folders := list(dict.fromkeys(map(os.path.normpath, folders))):
            sys.path[:0] = folders
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        """Asks the other finders, as Python would next."""
        finders: list[Any] = sys.meta_path
        for finder in finders[finders.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                return None
            if spec := finder.find_spec(name, path, target):
                if spec.has_location and not name.startswith("gpumatrix") and self._is_other(name, spec.origin):
                    _refuse(f"the tests import {name} from {spec.origin}")
                return spec  # type: ignore[no-any-return]
        return None

    def _is_other(self, name: str, origin: str) -> bool:
        if self._is_users(origin):
            return True
        package, *rest = name.split(".")
        if package not in self._packages or not origin.endswith(".py") or "version" in name:  # builds write that one
            return False
        # An installed copy will do if it was made from this commit.
        own = os.path.join(self._packages[package], *rest)
        own += "/__init__.py" if origin.endswith("/__init__.py") else ".py"
        with contextlib.suppress(OSError):
            return not filecmp.cmp(origin, own, shallow=False)
        return False

    def _is_users(self, path: str) -> bool:
        return path.startswith(self._home) and not path.startswith(self._top) and not _is_installed(path)


def _as_folder(path: str) -> str:
    return os.path.join(path, "")


def _is_installed(path: str) -> bool:
    pythons = (_as_folder(os.path.join(prefix, sys.platlibdir)) for prefix in (sys.prefix, sys.base_prefix))
    return "-packages/" in path or "/gpumatrix-project-" in path or path.startswith(tuple(pythons))


def _refuse(reason: str) -> NoReturn:
    """An exception could be caught, or be taken for the test's failure."""
    os.write(2, os.fsencode(f"\n{COMPLAINT}{reason}\n"))
    os._exit(1)
