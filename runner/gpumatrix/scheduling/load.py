"""How busy a container keeps its cores and GPUs, and whether it is compiling kernels: just now, and in all."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumatrix.agent.protocol import HeartbeatMessage

_RECENT_BEATS = 4  # two seconds


class Span(NamedTuple):
    """From one heartbeat to the next, while tests ran."""

    seconds: float
    cpu_seconds: float
    gpu_busy: float | None  # the share of the time in which a kernel ran; None where NVML does not say
    compiled: bool


class Average(NamedTuple):
    cores_busy: float
    gpu_busy: float | None
    compiling: float  # a share of the time


def average(spans: Iterable[Span]) -> Average | None:
    spans = list(spans)
    seconds = sum(span.seconds for span in spans)
    if not seconds:
        return None
    on_gpu = [span.gpu_busy for span in spans if span.gpu_busy is not None]
    return Average(
        sum(span.cpu_seconds for span in spans) / seconds,
        sum(on_gpu) / len(on_gpu) if on_gpu else None,
        sum(span.seconds for span in spans if span.compiled) / seconds,
    )


@dataclass
class Load:
    recent: Average | None = None
    is_compiling: bool = False
    has_compiled: bool = False
    _spans: deque[Span] = field(default_factory=lambda: deque(maxlen=_RECENT_BEATS))
    _gpu_samples: list[float] = field(default_factory=list)
    _last_beat: tuple[float, float] | None = None  # its time and CPU seconds, if tests were running

    def note_gpu(self, busy: float | None) -> None:
        if busy is not None:
            self._gpu_samples.append(busy)

    def note_heartbeat(self, beat: HeartbeatMessage, now: float, *, is_testing: bool) -> Span | None:
        last, self._last_beat = self._last_beat, (now, beat["cpu_seconds"]) if is_testing else None
        samples, self._gpu_samples = self._gpu_samples, []
        if last is None or not is_testing:
            return None
        gpu_busy = sum(samples) / len(samples) if samples else None
        span = Span(now - last[0], max(0.0, beat["cpu_seconds"] - last[1]), gpu_busy, beat["compiled"])
        self._spans.append(span)
        self.recent = average(self._spans)
        self.is_compiling = sum(span.compiled for span in self._spans) > 1  # once may be one edited kernel
        self.has_compiled |= self.is_compiling
        return span
