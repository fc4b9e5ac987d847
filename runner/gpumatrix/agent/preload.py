"""Learns how a suite imports the heavy libraries, so that the zygote can import them once in the same way."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from typing import Any

from .fork_safety import ForkSafety
from .slot import Slot

HEAVY = frozenset(
    "accelerate cupy datasets diffusers flax jax jaxlib numba numpy pandas scipy sklearn sympy tensorflow "  # noqa: SIM905
    "timm torch torchaudio torchvision transformers triton".split()
)


class ImportLog:
    """A finder that finds nothing. It notes the environment of each import, since libraries read it just then."""

    def __init__(self) -> None:
        self._imports: list[tuple[str, dict[str, str] | None]] = []
        self._environment = dict(os.environ)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in HEAVY:
            now = dict(os.environ) if _is_asked_for_from_outside() else self._environment
            self._imports.append((name, now if now != self._environment else None))
            self._environment = now

    def stop(self, root: str) -> list[Any]:
        """Each import as [name, environment if it changed, file]. A library that is itself under test is left out."""
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        steps: list[Any] = []
        pending = None
        for name, environment in self._imports:
            pending = environment or pending
            file = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
            installed = isinstance(file, str) and ("-packages/" in file or not file.startswith(root + os.sep))
            if name in sys.modules and installed and not _is_test_module(name):
                steps.append([name, pending, file])
                pending = None
        return steps


def _is_asked_for_from_outside() -> bool:
    frame: Any = sys._getframe(2)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in HEAVY and frame.f_code.co_name == "<module>":
            return False
        frame = frame.f_back
    return True


def _is_test_module(name: str) -> bool:
    """pytest must import these itself, to rewrite their assertions."""
    return any(part in ("tests", "conftest") or part.startswith("test_") for part in name.split("."))


def replay(steps: list[Any], slot: Slot) -> int:
    """Import them. Returns how many were safe to import: fewer than all means that this process is spoiled."""
    safety = ForkSafety(slot)
    lasting = dict(os.environ)
    for done, (name, environment, file) in enumerate(steps):
        if environment is not None:
            _set_environment(environment)
        if name in sys.modules:
            continue
        before = dict(os.environ)
        try:
            if "." not in name and getattr(importlib.util.find_spec(name), "origin", None) != file:
                return done
            importlib.import_module(name)
        except Exception:
            return done
        lasting.update(os.environ.items() - before.items())
        if safety.cuda_started():
            return done
    _set_environment(lasting)
    return 0 if safety.process_hazard() else len(steps)


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
