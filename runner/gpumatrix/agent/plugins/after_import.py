"""Changes a library's module as soon as it is imported, before any other module has taken names from it."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable


class _Finder:
    def __init__(self) -> None:
        self.changes: dict[str, Callable[[Any], None]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.changes or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        loader: Any = spec and spec.origin and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_change(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    self.changes[name](module)

            loader.exec_module = execute_and_change
        return spec


_FINDER = _Finder()


def after_import(name: str, change: Callable[[Any], None]) -> None:
    _FINDER.changes[name] = change
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
