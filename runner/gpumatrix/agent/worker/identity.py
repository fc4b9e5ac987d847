"""Names a test case by its function and its parameters' values.

A node id is not enough: a set of objects gives the same ids to other values in each process.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import re
import types
from collections import Counter
from typing import Any, NamedTuple

import pytest

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}|(?<=id=')\d{9,}")
_PLAIN = (str, bytes, int, float, complex, bool)
_DEPTH = 4
_WIDTH = 200


class CaseIdentity(NamedTuple):
    id: str
    function: str
    case: str  # empty if it has no parameters
    family: str | None  # the id without the parts that may go to other values elsewhere, if it has any
    ambiguous: bool  # another case of its function looks just the same


class _Describer:
    """Text for a value that is the same in every process."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, tuple[str, bool]]] = {}
        self._opaque = False

    def parameter(self, value: object) -> tuple[str, bool]:
        """Its description, and whether it holds an object whose hash may come from its address."""
        if type(value) in _PLAIN:
            return repr(value), False
        if id(value) not in self._known:
            self._opaque = False
            try:
                text = self._describe(value, _DEPTH)
            except Exception:
                text, self._opaque = type(value).__qualname__, True
            self._known[id(value)] = value, (_digest(text), self._opaque)
        return self._known[id(value)][1]

    def _describe(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind in _PLAIN or issubclass(kind, enum.Enum):
            return repr(value)
        if issubclass(kind, (list, tuple)) and depth:
            return f"{kind.__name__}{len(value)}({','.join(self._describe(v, depth - 1) for v in value[:_WIDTH])})"
        if issubclass(kind, (set, frozenset, dict)) and depth:
            members = value.items() if issubclass(kind, dict) else value
            return "{" + ",".join(sorted(self._describe(member, depth - 1) for member in members)) + "}"
        self._opaque = True
        if issubclass(kind, type):
            return f"{value.__module__}.{value.__qualname__}"
        if not depth:
            return kind.__qualname__
        if kind is types.FunctionType:
            held = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__
            code = value.__code__
            body = code.co_firstlineno, code.co_code, code.co_names, [c for c in code.co_consts if type(c) in _PLAIN]
            return f"{value.__qualname__}{body}{self._describe(held, depth - 1)}"
        if kind is functools.partial:
            return self._describe((value.func, value.args, value.keywords), depth)
        if kind.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
            slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
            return kind.__qualname__ + self._describe((getattr(value, "__dict__", None), slots), depth)
        return _ADDRESS.sub("", repr(value))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "backslashreplace"), digest_size=6).hexdigest()


def identify(items: list[pytest.Item], ids: list[str]) -> list[CaseIdentity]:
    describer = _Describer()
    found: list[CaseIdentity] = []
    seen_ids: Counter[str] = Counter()
    seen_cases: Counter[tuple[str, str]] = Counter()
    for item, node_id in zip(items, ids):
        function, case, family, opaque = node_id, "", None, False
        callspec = getattr(item, "callspec", None)
        if callspec is not None and node_id.endswith(f"[{callspec.id}]"):
            function = node_id[: -len(callspec.id) - 2]
            values = [(name, *describer.parameter(value)) for name, value in sorted(callspec.params.items())]
            case = _digest(repr(values))
            opaque = any(value[2] for value in values)
            if opaque:
                positional = "|".join(re.escape(name) + r"\d+" for name in callspec.params)
                masked = _ADDRESS.sub("*", re.sub(positional, "*", callspec.id))
                family = f"{function}[{masked}]" if masked != callspec.id else None
        seen_ids[node_id] += 1
        seen_cases[function, case] += 1
        repeat = seen_cases[function, case]
        unique_id = node_id if seen_ids[node_id] == 1 else f"{node_id} #{seen_ids[node_id]}"
        found.append(
            CaseIdentity(
                unique_id, function, case if repeat == 1 else f"{case}.{repeat}", family, opaque and repeat > 1
            )
        )
    return found
