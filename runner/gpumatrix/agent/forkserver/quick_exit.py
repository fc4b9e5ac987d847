"""Taking torch apart at exit would be most of a round of --watch, so the forks of a kept server leave that out.

Whatever a fork itself imports or makes is still collected and destroyed, and its exit handlers run.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import sys
from typing import Any, Callable

from ..plugins.known_packages import HEAVY

_libc = ctypes.CDLL(None)
_spared: dict[str, object] = {}


def before_imports() -> None:
    """Exit handlers run in reverse, so this one comes after all others."""
    atexit.register(_hide_spared_modules)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_spared))
    gc.get_objects, gc.get_referrers = _thawing(gc.get_objects), _thawing(gc.get_referrers)


def spare_what_is_imported() -> None:
    _spared.update({name: module for name, module in sys.modules.items() if name.partition(".")[0] in HEAVY})
    gc.freeze()
    if _spared and hasattr(_libc, "on_exit"):  # likewise, these come before the libraries' native destructors
        _libc.on_exit(_libc._exit, None)
        _libc["__cxa_atexit"](_libc.fflush, None, None)


def _hide_spared_modules() -> None:
    gc.collect()  # while a finalizer can still import them
    for name in _spared:
        sys.modules.pop(name, None)


def _thawing(search: Callable[..., Any]) -> Callable[..., Any]:
    """A test that looks for leaks must see the frozen objects too."""

    @functools.wraps(search)
    def thawed(*arguments: Any, **keywords: Any) -> Any:
        gc.unfreeze()
        return [found for found in search(*arguments, **keywords) if found is not arguments]

    return thawed
