"""The memory that a test took in this process, and the release of what an allocator still holds of it."""

from __future__ import annotations

import contextlib
import gc
from resource import RUSAGE_SELF, getrusage

from ..plugins.gpu_libraries import pool_bytes, release_pools
from ..protocol import TryDetails
from ..unpatched import os
from .leaks import forget_last_failure

_NOTABLE_KIB = 32 << 10
_WORTH_RELEASING = 512 << 20  # bytes; below this, allocating it again costs more than holding it


class MemoryMeter:
    def __init__(self, *, releases: bool) -> None:
        self._releases = releases
        self._pool_peak = self._in_use = 0
        self._at_birth = self._peak_kib = _restart_peak()

    def ram_mib(self) -> int:
        """The peak since the last call, over what the worker was born with and so shares with the others."""
        peak = getrusage(RUSAGE_SELF).ru_maxrss
        if peak > self._peak_kib + _NOTABLE_KIB:
            self._peak_kib = _restart_peak()
        return max(1, (peak - self._at_birth) >> 10)

    def measure_and_release_gpu(self, details: TryDetails) -> None:
        """Only between tests, and in a sound context."""
        with contextlib.suppress(Exception):  # the test mocked the library, or left a graph capture open
            in_use, peak = pool_bytes()
            if not self._releases:  # the peak is then the whole process's, and this test's only if it has risen
                if peak > self._pool_peak:
                    details["pool_mib"] = peak >> 20
                self._pool_peak = peak
                return
            if in_use - self._in_use > _WORTH_RELEASING:  # perhaps only a cycle or a traceback holds it
                forget_last_failure()
                gc.collect()
                in_use = pool_bytes()[0]
            self._in_use = in_use
            if peak - in_use > _WORTH_RELEASING:
                release_pools()
                details["left_mib"] = in_use >> 20
            if peak:
                details["pool_mib"] = peak >> 20


def _restart_peak() -> int:
    with contextlib.suppress(OSError):
        descriptor = os.open("/proc/self/clear_refs", os.O_WRONLY)
        try:
            os.write(descriptor, b"5")
        finally:
            os.close(descriptor)
    return getrusage(RUSAGE_SELF).ru_maxrss
