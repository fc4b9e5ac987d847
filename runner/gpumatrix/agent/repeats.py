"""Makes a test as new before it runs again in the same process. pytest expects each to run once."""

from __future__ import annotations

import sys
from typing import Any


class Repeats:
    def __init__(self) -> None:
        self._properties: dict[object, int] = {}  # how many each test that has run was collected with
        self._doctest_names: dict[object, dict[str, Any]] = {}

    def prepare(self, item: Any) -> None:
        doctest = getattr(item, "dtest", None)
        if item not in self._properties:
            self._properties[item] = len(item.user_properties)
            if doctest is not None:
                self._doctest_names[item] = dict(doctest.globs)  # a run clears them
            return
        item._report_sections.clear()
        del item.user_properties[self._properties[item] :]
        if doctest is not None:
            doctest.globs.update(self._doctest_names[item])
        elif getattr(item, "cls", None) is not None:
            _renew_instance(item)


def _renew_instance(item: Any) -> None:
    method = getattr(item.cls, getattr(item, "originalname", ""), None)
    # Unless a plugin has put its own wrapper in the method's place.
    if method is not None and getattr(getattr(item, "_obj", None), "__func__", None) is method:
        vars(item).pop("_instance", None)
        item._obj = None
    if method is not None and (settings := getattr(method, "_hypothesis_internal_use_settings", None)):
        hypothesis: Any = sys.modules["hypothesis"]
        # It objects to a method that is called on a second instance.
        if check := getattr(hypothesis.HealthCheck, "differing_executors", None):
            allowed = {check, *settings.suppress_health_check}
            method._hypothesis_internal_use_settings = hypothesis.settings(settings, suppress_health_check=allowed)
