"""Watches GPUs while tests run: whether each still answers, its free memory, and who uses it."""

from __future__ import annotations

import contextlib
import threading

from gpumatrix.agent.processes import available_ram_mib, read_proc
from gpumatrix.hardware.gpus import GpuProcess, Usage

Lineage = tuple[tuple[int, int], ...]

# NVML's codes for a GPU that is lost, needs a reset, is not found, or fails with "Unknown Error".
LOST = frozenset({15, 16, 28, 999})


class Monitor:
    """Opens NVML at the first sample, and keeps it open. Any thread may call it, and it never raises."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tried = False
        self._open = False
        self._handles: dict[str, object] = {}
        self._lineages: dict[str, dict[int, Lineage]] = {}

    def sample(self, uuid: str) -> Usage:
        with self._lock:
            if not self._tried:
                self._start()
            if not self._open:
                return Usage()
            if uuid not in self._handles:
                return Usage(lost="the driver no longer lists this GPU")
            return self._sample(uuid)

    def close(self) -> None:
        with self._lock:
            if self._open:
                import pynvml

                with contextlib.suppress(pynvml.NVMLError):
                    pynvml.nvmlShutdown()
            self._tried, self._open = True, False

    def _start(self) -> None:
        import pynvml

        from gpumatrix.hardware.nvml import read_cards

        self._tried = True
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._open = True
            self._handles = {uuid: handle for card in read_cards() for uuid, handle in card.handles.items()}

    def _sample(self, uuid: str) -> Usage:
        import pynvml

        free_mib = None
        try:
            free_mib = pynvml.nvmlDeviceGetMemoryInfo(self._handles[uuid]).free >> 20
        except pynvml.NVMLError_NotSupported:  # it shares the system's RAM
            free_mib = available_ram_mib()
        except pynvml.NVMLError as error:
            if error.value in LOST:
                return Usage(lost=f"NVML: {error}")
        busy = None
        with contextlib.suppress(pynvml.NVMLError):
            busy = pynvml.nvmlDeviceGetUtilizationRates(self._handles[uuid]).gpu / 100
        try:
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handles[uuid])
        except pynvml.NVMLError:  # processes came or went during the call, or the list is closed to this user
            return Usage(free_mib=free_mib, busy=busy)
        known = self._lineages.get(uuid, {})
        lineages = {entry.pid: known[entry.pid] if entry.pid in known else _lineage(entry.pid) for entry in listed}
        self._lineages[uuid] = lineages
        processes = (GpuProcess(entry.pid, (entry.usedGpuMemory or 0) >> 20, lineages[entry.pid]) for entry in listed)
        return Usage(None, free_mib, tuple(processes), busy)


def _lineage(pid: int) -> Lineage:
    line: dict[int, int] = {}
    while pid not in line and (status := _fields(f"/proc/{pid}/status")).get("PPid"):
        line[pid] = int(status["NSpid"][-1]) if status.get("NSpid") else pid
        pid = int(status["PPid"][0])
    return tuple(line.items())


def _fields(path: str) -> dict[str, list[str]]:
    """The "Key: words" lines of a file in /proc; empty if it cannot be read."""
    return {key: words.split() for key, _, words in (line.partition(":") for line in read_proc(path).split("\n"))}
