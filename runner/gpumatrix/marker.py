"""The needs_gpu marker under plain pytest: a skip where this machine does not fit.

pytest loads this in every project that shares an environment with gpumatrix, so the rest of the package is imported
only once a marked test is set up.
"""

from __future__ import annotations

import functools
import inspect
import os
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from gpumatrix.hardware.model import Inventory
    from gpumatrix.matrix.gpu_spec import GpuSpec

SIGNATURE = "needs_gpu(count=1, memory=None, capability=None, exclusive=False)"


def pytest_configure(config: pytest.Config) -> None:
    if not any(line.startswith("needs_gpu") for line in config.getini("markers")):
        config.addinivalue_line("markers", f"{SIGNATURE}: skip unless this machine has such GPUs")


# Ahead of pytest's own handling of skip marks, which reports the skip at the test's line rather than here.
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    marks = list(item.iter_markers("needs_gpu"))
    if not marks:
        return
    from gpumatrix.hardware.matching import largest_set, matching, why_unavailable

    count, spec = _read(marks)
    inventory = _inventory(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if largest_set(matching(spec, inventory.gpus)) < count:
        item.add_marker(pytest.mark.skip(reason=why_unavailable(spec, count, inventory)))


def _read(marks: list[pytest.Mark]) -> tuple[int, GpuSpec]:
    """Each argument comes from the closest marker that gives it."""
    given: dict[str, object] = {}
    try:
        for mark in reversed(marks):
            given |= inspect.signature(_check).bind(*mark.args, **mark.kwargs).arguments
        return _check(**given)
    except (TypeError, ValueError) as error:
        mistake = f"bad needs_gpu marker: {error}\nIts form is {SIGNATURE}."
    pytest.fail(mistake, pytrace=False)


def _check(
    count: object = 1, memory: object = None, capability: object = None, exclusive: object = False
) -> tuple[int, GpuSpec]:
    from gpumatrix.matrix.gpu_spec import marker_spec

    if type(count) is not int or count < 1:
        raise ValueError(f"count: expected a whole number from 1, not {count!r}")
    if not isinstance(exclusive, bool):
        raise ValueError(f"exclusive: expected True or False, not {exclusive!r}")
    return count, marker_spec(memory, capability)


@functools.cache
def _inventory(_visible_devices: str | None) -> Inventory:
    """Read once for each value of CUDA_VISIBLE_DEVICES, which a suite may change as it goes."""
    from gpumatrix.hardware.inventory import read_inventory

    return read_inventory(os.environ)
