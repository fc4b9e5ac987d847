"""Where a cell's time went, and the one change that would save the most of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Literal

from gpumatrix.events.types import TimeSpent
from gpumatrix.scheduling.load import Span, average
from gpumatrix.scheduling.ports import Job

Stage = Literal["image", "waiting", "startup", "collection", "tests"]
_STAGES: tuple[Stage, ...] = ("image", "waiting", "startup", "collection", "tests")
_WORTH_SECONDS, _WORTH_SHARE = 10.0, 0.2  # of the cell's time, that a change must save to be named
_BUSY = 0.7
_LONG_SECONDS = 600.0


class Stopwatch:
    def __init__(self, job: Job, clock: Callable[[], float]) -> None:
        self._job, self._clock = job, clock
        self._stage, self._since = 0, clock()
        self._seconds = dict.fromkeys(_STAGES, 0.0)
        self.spans: list[Span] = []
        self._most_workers = 0
        self.unforkable: str | None = None  # why each worker collects for itself
        self._tests, self._longest_test = 0, 0.0

    def enter(self, stage: Stage) -> None:
        """A later container's start is part of the tests' time."""
        if _STAGES.index(stage) > self._stage:
            self._lap()
            self._stage = _STAGES.index(stage)

    def note_workers(self, count: int) -> None:
        self._most_workers = max(self._most_workers, count)

    def note_test(self, seconds: float) -> None:
        self._tests += 1
        self._longest_test = max(self._longest_test, seconds)

    def stop(self, cores: int) -> TimeSpent:
        self._lap()
        spent = TimeSpent(**{stage: round(seconds, 2) for stage, seconds in self._seconds.items()})  # type: ignore[arg-type]
        spent.cores, spent.workers = cores, self._most_workers
        if load := average(self.spans):
            # Containers on several GPUs run side by side, so their spans overlap.
            overlap = max(1.0, sum(span.seconds for span in self.spans) / max(spent.tests, 0.01))
            spent.cores_busy, spent.compiling = round(load.cores_busy * overlap, 1), round(load.compiling, 2)
            spent.gpu_busy = None if load.gpu_busy is None else round(load.gpu_busy, 2)
        saved, advice = max(self._savings(spent), default=(0.0, ""))
        if saved >= max(_WORTH_SECONDS, _WORTH_SHARE * sum(self._seconds.values())):
            spent.advice = advice
        return spent

    def _lap(self) -> None:
        now = self._clock()
        self._seconds[_STAGES[self._stage]] += now - self._since
        self._since = now

    def _savings(self, spent: TimeSpent) -> Iterator[tuple[float, str]]:
        """Rough seconds, which only serve to rank the changes."""
        job, group = self._job, self._job.choice.group
        if job.in_ci:  # elsewhere the next run finds both in place
            image = group.images[job.choice.target.name]
            if not (image.registry or image.name):
                yield spent.image, "In containers, `image.registry` has the image built once and then pulled."
            if not job.carries_caches:
                compiling = 0.7 * spent.tests * (spent.compiling or 0)
                yield compiling, "Most of it was compiling. `--cache DIR` carries the kernels to the next machine."
        if group.setup:
            yield spent.startup, "`setup` runs in every container. What it installs belongs in the image."
        if self.unforkable and spent.workers > 1:
            yield spent.collection / 2, f"Each worker imports the tests again, because {self.unforkable}."
        if group.commands or spent.cores_busy is None or self._tests < 2:
            return
        divisible = spent.tests - self._longest_test
        busy = max(spent.cores_busy / spent.cores, spent.gpu_busy or 0)
        if busy < _BUSY and group.workers != "auto" and not group.sanitizer:
            yield divisible * (1 - busy), "`workers: auto` would run more tests at a time."
        elif busy < _BUSY and divisible < self._longest_test:
            yield self._longest_test / 2, "One test took most of it, so split that. `--durations 5` names it."
        elif spent.tests > _LONG_SECONDS and job.in_ci:
            yield spent.tests / 2, f"`shards: {2 * job.shard[1]}` would share it among more machines."
