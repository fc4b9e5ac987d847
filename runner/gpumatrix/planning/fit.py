"""Whether a test can get the GPUs that it needs."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from gpumatrix.hardware.gpus import Gpu, largest_set, matching
from gpumatrix.matrix.gpu_spec import GpuSpec, Need
from gpumatrix.matrix.model import Target


class Fit(Struct, frozen=True):  # a dataclass is slow to hash, and the queue does so for each test
    count: int  # 0 on a target without GPUs
    eligible: frozenset[str]  # UUIDs
    alone: bool = False


def fit(need: Need | None, group_gpus: int, gpus: Sequence[Gpu]) -> Fit | str:
    """Where it can run among the target's GPUs on this machine, or why it cannot."""
    if need is None:
        return Fit(group_gpus if gpus else 0, frozenset(gpu.uuid for gpu in gpus))
    count = max(need.count, group_gpus)
    wanted = "a GPU" if count == 1 else f"{count} GPUs"
    if need.spec != GpuSpec():
        wanted = need.spec.describe() if count == 1 else f"{wanted} with {need.spec.describe()}"
    if not gpus:
        return f"needs {wanted}, had no GPU"
    suitable = matching(need.spec, gpus)
    if not suitable:
        had = dict.fromkeys(f"{gpu.capability_text} ({gpu.name}, {gpu.memory_mib} MiB)" for gpu in gpus)
        return f"needs {wanted}, had {', '.join(had)}"
    if largest_set(suitable) < count:
        return f"needs {wanted}, had {largest_set(suitable)}"
    return Fit(count, frozenset(gpu.uuid for gpu in suitable), need.exclusive or count > group_gpus)


def might_fit(need: Need, target: Target) -> bool:
    """Whether some machine of this target could run it."""
    return target.gpu is not None and bool({*target.gpu.architectures(None)} & {*need.spec.architectures(None)})
