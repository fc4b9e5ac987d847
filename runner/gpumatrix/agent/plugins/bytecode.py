"""Keeps the bytecode of a checkout that the tests cannot write to.

PYTHONPYCACHEPREFIX would have every installed package compiled again, and trusts a file's size and time alone. Here a
file's bytecode lies in a folder that is named after its content.
"""

from __future__ import annotations

import hashlib
import os
import sys
from importlib import _bootstrap_external
from typing import Any

from .pytest_private import move_rewritten_modules

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def keep_in(store: str) -> None:
    usual = _bootstrap_external.cache_from_source

    def folder_for(source: str) -> str | None:
        is_installed = "-packages/" in source or source.startswith(_STANDARD_LIBRARY)
        if is_installed or sys.pycache_prefix or os.access(os.path.dirname(source), os.W_OK):
            return None
        try:
            with open(source, "rb") as file:
                return os.path.join(store, hashlib.sha256(os.fsencode(source) + b"\0" + file.read()).hexdigest()[:32])
        except OSError:
            return None

    def cache_from_source(path: Any, *arguments: Any, **options: Any) -> str:
        beside, folder = usual(path, *arguments, **options), folder_for(os.fspath(path))
        return os.path.join(folder, os.path.basename(beside)) if folder else beside

    _bootstrap_external.cache_from_source = cache_from_source
    move_rewritten_modules(folder_for)
