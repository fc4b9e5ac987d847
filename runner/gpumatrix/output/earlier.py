"""What `--resume` takes from the run that the output folder holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.errors import GpumatrixError, UsageError
from gpumatrix.events.log import FILE_NAME, Event, is_event_log, read_events
from gpumatrix.events.outcome import Outcome
from gpumatrix.events.shapes import Planned
from gpumatrix.execution.images import prepare_images
from gpumatrix.execution.jobs import entry_names
from gpumatrix.images.identity import identity
from gpumatrix.planning.selection import Choice
from gpumatrix.planning.shards import Plan
from gpumatrix.runtimes.protocol import Runtime
from gpumatrix.scheduling.ports import Job
from gpumatrix.verdict.agreement import request_difference, source_difference
from gpumatrix.verdict.merge import Slot, merge, places_in
from gpumatrix.verdict.results import decide
from gpumatrix.verdict.runs import Run, read_runs

_PASSES = (Outcome.PASSED, Outcome.FLAKY)


def runs_in(folder: Path) -> list[Run]:
    log = folder / FILE_NAME
    return read_runs(read_events(log), str(folder)) if is_event_log(log) else []


def cannot_resume(folder: Path, why: str) -> UsageError:
    return UsageError(f"Cannot resume the run in {folder}: {why}. Leave out --resume to start again.")


def check_request(folder: Path, runs: Sequence[Run], header: Event) -> None:
    for before in (runs[0].header, runs[-1].header):
        if what := source_difference(before, header):
            raise cannot_resume(folder, f"the source has changed, so this would run different {what}")
        if what := request_difference(before, header):
            raise cannot_resume(folder, f"this would run different {what}")
        if any(before[key] != header[key] for key in ("request", "shard")):
            raise cannot_resume(folder, "it selected other tests, or had other arguments")


def check_images(
    folder: Path, runs: Sequence[Run], runtime: Runtime, choices: Sequence[Choice], log: Callable[[str, str], None]
) -> None:
    """Those of finished cells too, whose results would otherwise pass for the new image's."""
    before = {key: p.image for run in runs for key, p in run.parts.items() if p.plan and "identity" in p.image}
    for choice, image in prepare_images(runtime, [choice for choice in choices if choice.key in before], log):
        if isinstance(image, GpumatrixError):
            raise image
        if identity(image, runtime.name) != before[choice.key]["identity"]:
            was = before[choice.key]["reference"]
            raise cannot_resume(folder, f"the image or interpreter of {choice.label} is not what {was} was then")


def what_remains(folder: Path, runs: Sequence[Run], jobs: Sequence[Job]) -> list[Job]:
    """The jobs that the folder's run did not finish, each told which of its tests have a result."""
    remaining = []
    for job in jobs:
        key = job.choice.key
        parts = [run.parts[key] for run in runs if key in run.parts and run.parts[key].plan is not None]
        merged = merge(parts, all_shards=False)
        if parts and parts[-1].finished and not parts[-1].problems and all(map(_is_done, merged.slots)):
            continue
        # Commands build on each other, so they start over.
        if parts and not job.choice.group.commands:
            job = replace(job, finished=_finished(job, merged.slots, parts[0].plan or {}, folder))
        remaining.append(job)
    return remaining


def _is_done(slot: Slot) -> bool:
    return decide(slot.attempts)[0] is not Outcome.MISSING


def _finished(job: Job, slots: Sequence[Slot], before: Event, folder: Path) -> Callable[[Plan], set[int]]:
    def places(plan: Plan) -> set[int]:
        if job.shard[1] > 1 and plan.digest != before["digest"]:
            raise UsageError(
                f"Cannot resume the run in {folder}: the plan of {job.choice.label} has changed. "
                "Give the same --history, or leave out --resume to start again."
            )
        entries = entry_names(job.choice.group)
        tests = [Planned(entries[test.entry], test.id, test.function, test.case, 0) for test in plan.tests]
        pairs = list(zip(places_in([slot.test for slot in slots], tests), slots, strict=True))
        # A case that exists only on several GPUs is found again by way of its siblings.
        lacking = {slot.test.function for place, slot in pairs if place is None and not _is_done(slot)}
        found = {place: slot for place, slot in pairs if _is_done(slot) and slot.test.function not in lacking}
        # A test may build on those before it in its chain, and pytest-dependency skips it unless they pass anew.
        chains = [(test.entry, test.chain) if test.chain else None for test in plan.tests]
        unfinished = {chains[place] for place in plan.places_in(job.shard[0]) if place not in found} - {None}
        return {
            place
            for place, slot in found.items()
            if place is not None and not (chains[place] in unfinished and decide(slot.attempts)[0] in _PASSES)
        }

    return places
