"""The numbers that a test gives without naming them: pytest-benchmark's timing, and its distance to a tolerance."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import pytest

from ..channel import Channel
from ..plugins.adapters import NewBenchmarks
from ..plugins.tolerances import Comparisons
from ..protocol import TryResult
from .results import properties_as_text

_IQR_OF_NORMAL = 1.349  # standard deviations


def metric_fixtures(item: pytest.Item) -> list[str]:
    """Those by which it may record a timing. An autouse fixture may well record something else, for every test."""
    names, found = getattr(item, "fixturenames", ()), []
    session: Any = getattr(item.config, "_benchmarksession", None)
    if "benchmark" in names and session and not (session.disabled or session.skip):
        found.append("benchmark")
    if "record_property" in names and "record_property" in inspect.signature(getattr(item, "obj", print)).parameters:
        found.append("record_property")
    return found


class TestMetrics:
    def __init__(
        self, channel: Channel, config: pytest.Config, root: str, is_shared: Callable[[], bool], *, tolerances: bool
    ) -> None:
        """`is_shared` says that what runs now belongs to no one test."""
        self._benchmarks = NewBenchmarks(config)
        self._comparisons = Comparisons(channel.path("compared-in-child"), root, is_shared) if tolerances else None

    def begin_test(self, item: pytest.Item) -> None:
        if self._comparisons:
            self._comparisons.begin_test(str(item.path))

    def note_error(self, error: pytest.ExceptionInfo[BaseException]) -> None:
        if self._comparisons:
            self._comparisons.note_error(error.traceback)

    def add_to(self, result: TryResult) -> None:
        for timed in self._benchmarks.take(with_data=False)[-1:]:
            stats = timed["stats"]
            result["timing"] = {
                "median": stats["median"],
                "spread": stats["iqr"] / _IQR_OF_NORMAL,
                "rounds": stats["rounds"],
            }
            if timed["extra_info"]:
                result["properties"] = [*result.get("properties", ()), *properties_as_text(timed["extra_info"].items())]
        if self._comparisons and (worst := self._comparisons.take(result["outcome"])):
            result["tolerance"] = worst
