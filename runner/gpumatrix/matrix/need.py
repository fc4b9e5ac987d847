"""What a test asks for with the needs_gpu marker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gpumatrix.matrix.gpu_spec import GpuSpec, marker_spec

ARGUMENTS = ("count", "memory", "capability", "exclusive")


@dataclass(frozen=True)
class Need:
    count: int = 1
    spec: GpuSpec = GpuSpec()  # noqa: RUF009 (it is frozen)
    exclusive: bool = False


def read_need(given: Mapping[str, object]) -> Need:
    """From the marker's arguments by name. Raises ValueError for a mistake in them."""
    if unknown := given.keys() - set(ARGUMENTS):
        raise ValueError(f"needs_gpu takes {', '.join(ARGUMENTS)}, not {', '.join(sorted(unknown))}")
    exclusive = given.get("exclusive", False)
    if not isinstance(exclusive, bool):
        raise ValueError(f"exclusive: expected True or False, not {exclusive!r}")
    spec = marker_spec(given.get("memory"), given.get("capability"))
    return Need(gpu_count(given.get("count", 1), "count"), spec, exclusive)


def gpu_count(value: object, argument: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{argument}: expected a whole number from 1, not {value!r}")
    return value
