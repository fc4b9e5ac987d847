"""Moves pytest-benchmark's timings from the workers to the controller, which saves them all."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from typing import Any

from ..protocol import Message

OPTIONS = ("benchmark_json", "benchmark_save", "benchmark_autosave")


def leave_saving_to_the_controller(config: Any) -> None:
    if session := getattr(config, "_benchmarksession", None):
        session.json = session.save = session.autosave = None


class Taken:
    def __init__(self, config: Any) -> None:
        self._all = config._benchmarksession.benchmarks if hasattr(config, "_benchmarksession") else []
        self._count = 0

    def take(self) -> list[Message]:
        new, self._count = self._all[self._count :], len(self._all)
        return [timing.as_dict() for timing in new if timing and not timing.has_error]


def restore(config: Any, timings: Iterable[Message]) -> None:
    for timing in timings:
        fixture = types.SimpleNamespace(**timing, cprofile_stats=None, has_error=False)
        restored = sys.modules["pytest_benchmark.stats"].Metadata(
            fixture, timing["stats"]["iterations"], timing["options"]
        )
        restored.stats.data = timing["stats"]["data"]
        config._benchmarksession.benchmarks.append(restored)
