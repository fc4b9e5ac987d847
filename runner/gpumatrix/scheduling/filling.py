"""Puts a shard's tests into the queue, and settles those that will not run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.planning.fit import Fit, fit, might_fit
from gpumatrix.planning.tests import Need, Test
from gpumatrix.planning.units import units
from gpumatrix.scheduling.ports import Job
from gpumatrix.scheduling.queue import Lane, Unit, WorkQueue
from gpumatrix.scheduling.results import Results


def fill(queue: WorkQueue, results: Results, job: Job, tests: Sequence[Test], places: Sequence[int]) -> None:
    group = job.choice.group

    @functools.cache
    def fit_of(need: Need | None) -> Fit | str:
        return fit(need, group.gpus, job.choice.gpus)

    @functools.cache
    def elsewhere(need: Need) -> list[str]:
        return [target.name for target in job.other_targets if might_fit(need, target)]

    fits: dict[int, Fit] = {}
    for place in places:
        test = tests[place]
        found = fit_of(test.need)
        if test.settled is not None:
            results.settle(place, dict(test.settled))
        elif isinstance(found, Fit):
            fits[place] = found
        elif test.need is not None:
            results.settle(place, {"outcome": "unfit", "message": found, "might": elsewhere(test.need)})

    pieces = units(tests, fits, "file" if group.isolate == "file" else group.split)
    for _ in range(job.repeat):
        for piece in pieces:
            for common, together in _by_fit(piece, fits):
                queue.add(Lane(tests[piece[0]].entry, common), Unit(tuple(together)))


def _by_fit(piece: list[int], fits: dict[int, Fit]) -> list[tuple[Fit, list[int]]]:
    """A unit is parted only where no one container could serve all of it."""
    parts: list[tuple[Fit, list[int]]] = []
    for place in piece:
        mine = fits[place]
        for at, (common, together) in enumerate(parts):
            both = common.eligible & mine.eligible
            if common.count == mine.count <= len(both):
                together.append(place)
                parts[at] = replace(common, eligible=both, alone=common.alone or mine.alone), together
                break
        else:
            parts.append((mine, [place]))
    return parts
