"""Fixtures that outlive a test: which one each test is best kept with, and how long they take to set up."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from .slot import Slot
from .unpatched import time

_SCOPE_NODES: dict[str, Any] = {"class": pytest.Class, "module": pytest.Module}


def main_fixtures(items: list[pytest.Item]) -> list[int]:
    """For each test a number, alike for those whose likely costliest fixture is one instance; 0 for none."""
    wide: dict[int, list[Any]] = {}
    used = []
    for item in items:
        info = getattr(item, "_fixtureinfo", None)
        if id(info) not in wide:
            wide[id(info)] = _wide_fixtures(info)
        used.append([_instance(item, definition) for definition in wide[id(info)]])
    users = Counter(instance for instances in used for instance in instances)
    numbers: dict[object, int] = {None: 0}

    def weight(instance: tuple[Any, Any, Any]) -> tuple[bool, bool, int]:
        _, node, parameter = instance
        return parameter is not None, node is not None, users[instance]

    return [numbers.setdefault(max(instances, key=weight, default=None), len(numbers)) for instances in used]


def _wide_fixtures(info: Any) -> list[Any]:
    found = [definitions[-1] for definitions in getattr(info, "name2fixturedefs", {}).values() if definitions]
    return [definition for definition in found if definition.scope != "function" and not _is_built_in(definition)]


def _is_built_in(definition: Any) -> bool:
    """Those that pytest makes of `setUpClass` and its like are the suite's own."""
    module = getattr(definition.func, "__module__", None) or ""
    is_made = module in ("_pytest.unittest", "_pytest.python") and "setup" in definition.argname.lower()
    return module.startswith(("_pytest.", "xdist.", __name__.partition(".")[0])) and not is_made


def _instance(item: pytest.Item, definition: Any) -> tuple[Any, Any, Any]:
    kind = _SCOPE_NODES.get(definition.scope)
    indices = getattr(getattr(item, "callspec", None), "indices", {})
    return definition, kind and item.getparent(kind), indices.get(definition.argname)


def is_from_shared_teardown(error: BaseException) -> bool:
    """Whether it was raised as a fixture ended that outlives a test."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        definition = frame.f_locals.get("self") if frame.f_code.co_name == "finish" else None
        if type(definition).__name__ == "FixtureDef" and getattr(definition, "scope", None) != "function":
            return True
    members = getattr(error, "exceptions", ())
    return isinstance(members, tuple) and any(map(is_from_shared_teardown, members))


class SetupClock:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._seconds: float | None = None
        self._depth = 0

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, None]:
        if request.scope == "function" or self._depth:
            yield
            return
        started = time.monotonic()
        self._depth += 1
        yield
        self._depth -= 1
        self._seconds = (self._seconds or 0.0) + time.monotonic() - started

    def setup_ended(self) -> None:
        """Said before the test's body, since other workers may be waiting to learn whether joining in pays."""
        if self._seconds is not None:
            self._slot.send({"op": "fixtures_ready", "seconds": round(self._seconds, 3)})

    def take(self) -> float:
        seconds, self._seconds = self._seconds or 0.0, None
        return round(seconds, 3)
