"""A file that fails or skips on import is one result, and so is such a folder or class. It stands for its tests."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

from gpumatrix.events.types import Outcome
from gpumatrix.verdict.amounts import TestKey, key_of
from gpumatrix.verdict.model import Result

_JOINT = re.compile("/|::")


def wholes_around(results: Iterable[Result]) -> Callable[[TestKey], tuple[TestKey, ...]] | None:
    """From a test to the results' files, folders and classes in which it lies. None if there are no such results."""
    skipped = Outcome.SKIPPED
    wholes = {key_of(r) for r in results if r.cause == "collection" or (r.outcome is skipped and "::" not in r.test)}

    @functools.cache
    def around(group: str, entry: str | None, start: str) -> tuple[TestKey, ...]:
        keys = ((group, entry, start[: joint.start()]) for joint in _JOINT.finditer(start))
        return tuple(key for key in keys if key in wholes)

    def of(key: TestKey) -> tuple[TestKey, ...]:
        group, entry, test = key
        file, joint, rest = test.partition("::")
        classes, last, _ = rest.partition("[")[0].rpartition("::")
        return around(group, entry, file + joint + classes + last)

    return of if wholes else None
