"""The memory that a test took in this process, and the release of what an allocator still holds of it."""

from __future__ import annotations

import contextlib
import gc
import sys
from resource import RUSAGE_SELF, getrusage
from typing import Any

from .leaks import forget_last_failure
from .protocol import Message
from .unpatched import os

_NOTABLE_KIB = 32 << 10
_WORTH_RELEASING = 512 << 20  # bytes; below this, allocating it again costs more than holding it


class Footprint:
    def __init__(self, *, releases: bool) -> None:
        self._releases = releases
        self._pool_peak = 0
        self._at_birth = self._peak_kib = _restart_peak()
        self._in_use = 0

    def ram_mib(self) -> int:
        """The peak since the last call, over what the worker was born with and so shares with the others."""
        peak = getrusage(RUSAGE_SELF).ru_maxrss
        if peak > self._peak_kib + _NOTABLE_KIB:
            self._peak_kib = _restart_peak()
        return max(1, (peak - self._at_birth) >> 10)

    def settle_gpu(self) -> Message:
        """Only between tests, and in a sound context."""
        try:
            in_use, peak = _pools()
            if not self._releases:  # the peak is then the whole process's, and this test's only if it has risen
                before, self._pool_peak = self._pool_peak, peak
                return {"pool_mib": peak >> 20} if peak > before else {}
            if in_use - self._in_use > _WORTH_RELEASING:  # perhaps only a cycle or a traceback holds it
                forget_last_failure()
                gc.collect()
                in_use = _pools()[0]
            self._in_use = in_use
            facts: Message = {"pool_mib": peak >> 20} if peak else {}
            if peak - in_use > _WORTH_RELEASING:
                _release()
                facts["left_mib"] = in_use >> 20
        except Exception:  # the test mocked the library, or left a graph capture open
            return {}
        return facts


def _restart_peak() -> int:
    with contextlib.suppress(OSError):
        descriptor = os.open("/proc/self/clear_refs", os.O_WRONLY)
        try:
            os.write(descriptor, b"5")
        finally:
            os.close(descriptor)
    return getrusage(RUSAGE_SELF).ru_maxrss


def _torch() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and cuda.is_initialized() and not cuda.is_current_stream_capturing() else None


def _pools() -> tuple[int, int]:
    """The bytes in use, and the most that were reserved, in torch's and CuPy's allocators on the current GPU."""
    in_use = peak = 0
    if torch := _torch():
        stats = torch.memory_stats_as_nested_dict()
        in_use, peak = int(stats["allocated_bytes"]["all"]["current"]), int(stats["reserved_bytes"]["all"]["peak"])
    if cupy := sys.modules.get("cupy"):
        pool = cupy.get_default_memory_pool()
        in_use, peak = in_use + int(pool.used_bytes()), peak + int(pool.total_bytes())
    return in_use, peak


def _release() -> None:
    if torch := _torch():
        torch.empty_cache()
        torch.reset_peak_memory_stats()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
