"""Shows coverage the checkout's file for a module that `image.install` imports through a folder of links and copies.

coverage goes by `__file__`. For a copy, that leads to neither the measured source nor the rest of its package.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


def _checkout_file(variables: Mapping[str, Any]) -> str | None:
    file = getattr(variables.get("__loader__"), "checkout_file", None)
    return file if isinstance(file, str) else None


def trace_originals(finder: Any) -> None:
    usual = finder.should_trace

    def should_trace(filename: str, frame: Any = None) -> Any:
        if frame is not None and frame.f_globals and (file := _checkout_file(frame.f_globals)):
            frame = SimpleNamespace(f_globals={**frame.f_globals, "__file__": file})
        return usual(filename, frame)

    finder.should_trace = should_trace


def all_sources(finder: Any, packages: list[str]) -> dict[str, str | None]:
    """Every file that is to be measured, imported or not, with the coverage plugin that reads it."""
    modules = [getattr(sys.modules[package], "__dict__", {}) for package in packages]
    moved = [(variables, variables["__file__"]) for variables in modules if _checkout_file(variables)]
    for variables, _ in moved:
        variables["__file__"] = _checkout_file(variables)
    try:
        return dict(finder.find_possibly_unexecuted_files())
    finally:
        for variables, file in moved:
            variables["__file__"] = file
