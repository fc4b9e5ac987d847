"""Judges one cell: each test's result from its attempts, and the cell's status from those and its problems."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date

from gpumatrix.events.types import NOT_RUN, RED, Attempt, CellListing, Metric, Outcome
from gpumatrix.matrix.model import Waiver
from gpumatrix.verdict.advice import advice_command
from gpumatrix.verdict.cuda import CellCuda, cuda_of
from gpumatrix.verdict.merge import MergedCell, MergedTest
from gpumatrix.verdict.metrics import EarlierMetrics, fail, metrics_of
from gpumatrix.verdict.model import CellStatus, CellVerdict, GpuInfo, Result
from gpumatrix.verdict.repro import Repros, with_flags
from gpumatrix.verdict.runs import CellProblem, RunPart
from gpumatrix.verdict.waivers import covering

_UNFIT = Outcome.UNFIT  # looking up a member takes long, for what is done once for each test
_UNCHECKED = (
    "compute-sanitizer checked no kernel: its tests launched none, or none that a filter in sanitizer_args matches"
)
_UNUSABLE_FIX = (
    "Give the image a CUDA build that this driver supports, or update the driver.\n"
    "A group that needs no GPU belongs on a target with `gpu: none`."
)


@dataclass(frozen=True)
class JudgedCell:
    cell: CellVerdict
    listing: CellListing
    merged: MergedCell | None = None
    results: list[Result] = field(default_factory=list)  # in step with merged.tests
    metrics: list[Metric] = field(default_factory=list)


def judge_cell_without_runs(listing: CellListing) -> JudgedCell:
    status = CellStatus.UNAVAILABLE
    if listing.state == "deselected":
        status = CellStatus.DESELECTED
    elif listing.required:
        status = CellStatus.INCOMPLETE
    return JudgedCell(CellVerdict(listing.target, listing.group, status, listing.reason), listing)


def judge_cell(
    listing: CellListing,
    merged: MergedCell,
    waivers: Sequence[Waiver],
    today: date,
    earlier: EarlierMetrics,
    *,
    in_full: bool,
) -> JudgedCell:
    target, group, parts = listing.target, listing.group, merged.parts
    why_missing = merged.problems[0].reason if merged.problems else "no result came for it"
    repro_of = Repros(target, group).of
    results = [_result(test, target, group, repro_of(test.planned, test.part), why_missing) for test in merged.tests]
    measured: list[tuple[Result, list[Metric]]] = []
    for test, result in zip(merged.tests, results, strict=True):
        if (last := test.attempts and test.attempts[-1]) and (last.tolerance or last.timing or last.properties):
            measured.append((result, list(metrics_of(result, test.part, earlier))))
            if fail(*measured[-1], test.part.listing.metrics) and earlier.source:
                result.repro = with_flags(result.repro, test.part, f" --baseline {shlex.quote(earlier.source)}")
    for result in results if waivers else ():
        if result.outcome in RED and (waiver := covering(waivers, today, result.test, target, group)):
            result.outcome, result.waiver = Outcome.WAIVED, waiver.reason
    for result, metrics in measured:
        for metric in metrics:
            metric.waived = metric.fails and result.waiver is not None
    counts = Counter([result.outcome for result in results])
    cuda = cuda_of(merged)
    status, problems = _status(merged, results, counts, cuda, in_full)
    imaged = next((part for part in reversed(parts) if part.image), parts[-1])
    installed = next((part.installed for part in reversed(parts) if part.installed), None)
    longest = max(parts, key=lambda part: part.seconds).finished
    cell = CellVerdict(
        target,
        group,
        status,
        reason="; ".join(problem.reason for problem in problems[:3]) or None,
        detail=next((problem.detail for problem in problems if problem.detail), None),
        counts=dict(counts),
        reused=dict(Counter([result.outcome for result in results if result.reused])),
        reusable=sum([result.attempts[-1].reusable for result in results if result.attempts]),
        seconds=sum(part.seconds for part in parts),
        time_spent=longest.spent if longest else None,
        gpus=_gpus(parts),
        runtime=imaged.run.runtime,
        image=imaged.image.reference if imaged.image else None,
        image_digest=imaged.image.digest if imaged.image else None,
        python=installed.python if installed else None,
        packages=installed.packages if installed else {},
        whole=merged.has_plan and merged.whole and not merged.filtered and Outcome.MISSING not in counts,
        jobs=len(parts),
        stated_cuda=cuda.stated,
        loaded_cuda=cuda.loaded,
        cuda_libraries=cuda.libraries,
        display=next((p.plan.display for p in reversed(parts) if p.plan and not listing.commands), None),
    )
    return JudgedCell(cell, listing, merged, results, [metric for _, metrics in measured for metric in metrics])


def _status(
    merged: MergedCell, results: Sequence[Result], counts: Counter[Outcome], cuda: CellCuda, in_full: bool
) -> tuple[CellStatus, list[CellProblem]]:
    problems = sorted(merged.problems, key=lambda problem: problem.status != "failed")
    if not problems and not merged.has_plan:
        problems.append(CellProblem("incomplete", "its tests were never collected"))
    if not problems and merged.partial and in_full:
        problems.append(CellProblem("incomplete", "a filter left out some of its tests, and --all needs every one"))
    if not problems and merged.filtered and not merged.collected:
        return CellStatus.DESELECTED, [CellProblem("", "the filter leaves it no test")]
    if not problems and counts[Outcome.MISSING]:
        problems.append(CellProblem("incomplete", f"{counts[Outcome.MISSING]:,} of its tests got no result"))
    if not problems:
        problems += _too_many_warnings(merged)
    if not merged.parts[-1].listing.allow_empty:
        for test in merged.tests if merged.parts[-1].listing.commands else ():
            if any(attempt.ran_nothing for attempt in test.attempts):
                problems.append(CellProblem("incomplete", f"{test.attempts[-1].message}: {test.planned.id}"))
        if not problems and merged.whole and not any(map(_ran, results)):
            problems.append(CellProblem("incomplete", _why_nothing_ran(results)))
        if not problems and not merged.filtered:
            problems += [CellProblem("incomplete", f"no test was collected in {e}") for e in _empty_entries(merged)]
    problems = gpu_problems(merged) + cuda.problems() + problems
    if counts.keys() & RED or any(problem.status == "failed" for problem in problems):
        return CellStatus.FAILED, problems
    if problems:
        return CellStatus.INCOMPLETE, problems
    if merged.filtered and merged.is_merge:  # whoever reads a merged report did not type the filter
        return CellStatus.PASSED, [CellProblem("", "a filter left out some of its tests")]
    return CellStatus.PASSED, []


def _too_many_warnings(merged: MergedCell) -> list[CellProblem]:
    plan = next((part.plan for part in reversed(merged.parts) if part.plan), None)
    problems = []
    for session in plan.max_warnings if plan else ():
        tries = (test.attempts[-1] for test in merged.tests if test.attempts and test.planned.entry == session.entry)
        count = session.on_import + sum(attempt.warnings for attempt in tries)
        if count > session.limit:
            problems.append(CellProblem("failed", f"{count:,} warnings, and --max-warnings allows {session.limit:,}"))
    return problems


def _ran(result: Result) -> bool:
    not_called = result.outcome is Outcome.XFAILED and (result.message or "").startswith("[NOTRUN]")  # pytest's
    return result.outcome not in NOT_RUN and not not_called


def _empty_entries(merged: MergedCell) -> list[str]:
    full = [part for part in merged.parts if part.plan and part.tests and not part.run.header.filtered]
    empty = {name for part in full if part.plan for name in part.plan.entries}
    for part in full:
        empty -= {test.entry for test in part.tests} if empty else set()
    return sorted("its plain paths" if name is None else f'the entry "{name}"' for name in empty)


def _why_nothing_ran(results: Sequence[Result]) -> str:
    if not results:
        return "no test was collected"
    (outcome, reason), count = Counter((result.outcome, result.message) for result in results).most_common(1)[0]
    share = "all" if count == len(results) else f"{count:,} of"
    return f"no test ran: {share} {len(results):,} {outcome.value} ({reason})"


def _gpus(parts: Sequence[RunPart]) -> tuple[GpuInfo, ...]:
    found = {}
    for part in parts:
        run = part.run.header
        for gpu in (gpu for gpu in run.gpus if gpu.uuid in part.gpus):
            found[gpu.uuid] = GpuInfo(
                gpu.uuid, gpu.name, gpu.capability, gpu.memory_mib, run.driver, run.host, run.cuda
            )
    return tuple(found.values())


# From attempts to a result


def decide(attempts: Sequence[Attempt], *, repeated: bool = False) -> tuple[Outcome, Attempt | None]:
    """The outcome, and the attempt that explains it. Only a real pass clears a failure."""
    counted = [attempt for attempt in attempts if not attempt.crowded]
    if any(attempt.outcome in RED for attempt in counted):  # and not one from an earlier run
        counted = [attempt for attempt in counted if not attempt.reused]
    ran = [attempt for attempt in counted if attempt.outcome not in NOT_RUN]
    if not ran:
        known = [attempt for attempt in counted if attempt.outcome is not Outcome.MISSING] or counted
        return (known[-1].outcome, known[-1]) if known else (Outcome.MISSING, None)
    red = [at for at, attempt in enumerate(ran) if attempt.outcome in RED]
    if not red:
        return ran[-1].outcome, ran[-1]
    failure = ran[red[-1]]
    # A clean try disproves no finding of the sanitizer's.
    cleared = failure.cause != "sanitizer" and any(attempt.outcome is Outcome.PASSED for attempt in ran[red[-1] :])
    return (Outcome.FLAKY if cleared and not repeated else failure.outcome), failure


def _result(merged: MergedTest, target: str, group: str, repro: str, why_missing: str) -> Result:
    test, part, attempts = merged.planned, merged.part, merged.attempts
    if len(attempts) == 1 and not attempts[0].crowded:
        deciding = last = attempts[0]
        outcome, peak = last.outcome, last.peak_memory_mib
    else:
        attempts.sort(key=lambda attempt: attempt.time)
        outcome, found = decide(attempts, repeated=part.run.header.repeat > 1)
        if found is None:
            return Result(
                target, group, test.entry, test.id, outcome, message=why_missing, repro=repro, attempts=tuple(attempts)
            )
        deciding, last = found, attempts[-1] if outcome is Outcome.FLAKY else found
        peak = max(attempt.peak_memory_mib or 0 for attempt in attempts)
    result = Result(
        target,
        group,
        test.entry,
        test.id,
        outcome,
        deciding.cause,
        deciding.message,
        last.duration,
        last.gpus,
        peak or None,
        repro,
        () if outcome is _UNFIT else tuple(attempts),
    )
    if deciding.reused:
        result.reused = deciding.reused
    if deciding.cause:
        result.advice_command = advice_command(deciding.cause, repro, part)
    return result


# Tests that ran, but not on what the cell stands for


def gpu_problems(merged: MergedCell) -> list[CellProblem]:
    return list(dict.fromkeys(_unusable(merged))) or list(_unchecked(merged))


def used_gpu(part: RunPart) -> bool:
    if part.touched_gpu or any(attempt.used_gpu for attempt in part.attempts):
        return True
    # A peak may be a guess from the card's free memory, which a probe of the driver lowers too.
    return not part.builds and any(attempt.peak_memory_mib for attempt in part.attempts)


def _unusable(merged: MergedCell) -> Iterator[CellProblem]:
    """Each run is judged alone, since shards may meet different drivers. One that a retry replaced is not judged."""
    if not any(flaw for part in merged.parts for flaw in part.builds.values()):
        return
    # A suite that used the GPU beside such a library does not need that library to.
    harmless = {build for part in merged.parts if used_gpu(part) for build in part.builds.items()}
    is_a_piece = merged.filtered or not merged.whole
    for part in merged.counted_parts:
        if is_a_piece and None in part.builds.values():  # the tests that use its sound library may be elsewhere
            continue
        driver = part.run.header.driver
        for name, flaw in part.builds.items():
            if flaw and (name, flaw) not in harmless:
                reason = f"it could not use its GPU (driver {driver}): {name} {flaw}"
                yield CellProblem("incomplete", reason, _UNUSABLE_FIX)


def _unchecked(merged: MergedCell) -> Iterator[CellProblem]:
    """One shard may well lack the kernels that a filter names, so only a whole cell is judged."""
    flags = (each.unchecked for test in merged.tests for each in test.attempts if each.outcome not in NOT_RUN)
    if merged.whole and not merged.problems and next(flags, False) and all(flags):
        yield CellProblem("incomplete", _UNCHECKED)
