"""Changes a library's module as soon as it is imported, before any other module has taken names from it."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from contextlib import AbstractContextManager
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
    """At once, if it has been imported."""
    _FINDER.changes[name] = change
    if module := sys.modules.get(name):
        change(module)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def around_calls(
    module_name: str, name: str, around: Callable[[dict[str, Any]], AbstractContextManager[object]]
) -> None:
    """`around` is given each call's arguments by name. A release that lacks the function is left as it is."""

    def change(module: Any) -> None:
        original = getattr(module, name, None)
        if not inspect.isfunction(original):
            return
        names = list(inspect.signature(original).parameters)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with around(dict(zip(names, args), **kwargs)):
                return original(*args, **kwargs)

        setattr(module, name, wrapped)

    after_import(module_name, change)
