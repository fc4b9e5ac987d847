"""Which GPUs a cell asks the pool for. Its queue is None until it has been planned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.planning.fit import Fit
from gpumatrix.scheduling.pool import Pool
from gpumatrix.scheduling.ports import Job
from gpumatrix.scheduling.queue import WorkQueue
from gpumatrix.scheduling.station import Station


class Demand:
    def __init__(self, job: Job, pool: Pool, stations: Sequence[Station]) -> None:
        self._job, self._pool, self._stations = job, pool, stations
        gpus = job.choice.gpus
        self._to_collect = Fit(job.choice.group.gpus if gpus else 0, frozenset(gpu.uuid for gpu in gpus))
        self.unproven: set[str] = set()  # GPUs that failed the proof of hardware in this cell's image

    def need(self, queue: WorkQueue | None) -> Fit | None:
        """What it cannot go on without."""
        fits = [self._to_collect] if queue is None else [lane.fit for lane in queue.lanes()]
        if not fits or any(station.serves(fit) for fit in fits for station in self._stations):
            return None
        return self._proven(fits[0])

    def wish(self, queue: WorkQueue | None) -> Fit | None:
        """What would make it faster."""
        if self._job.choice.group.commands or self._job.plan_only or not self._to_collect.count:
            return None
        if queue is None:
            return None if self._job.narrowing.tests or not self._stations else self._proven(self._to_collect)
        lanes = queue.lanes()
        for lane in lanes:
            serving = sum(station.serves(lane.fit) for station in self._stations)
            if queue.size(lane) > serving and lane.fit.count == lanes[0].fit.count:
                return self._proven(lane.fit)
        return None

    def drop_hopeless(self, queue: WorkQueue | None) -> str | None:
        """Empties the lanes for which no GPU is left. Returns why, if there were any, or none is left to collect on."""
        if not self.unproven and not self._pool.set_aside:
            return None
        if queue is None:
            hopeless = not self._pool.could_serve(self._proven(self._to_collect))
        else:
            lanes = [lane for lane in queue.lanes() if not self._pool.could_serve(self._proven(lane.fit))]
            for lane in lanes:
                queue.drop(lane)
            hopeless = bool(lanes)
        lost = (
            f"{uuid} was lost: {why}" for uuid, why in self._pool.set_aside.items() if uuid in self._to_collect.eligible
        )
        return f"no GPU is left for some tests ({next(lost, 'it failed its check')})" if hopeless else None

    def _proven(self, fit: Fit) -> Fit:
        return replace(fit, eligible=fit.eligible - self.unproven) if self.unproven else fit
