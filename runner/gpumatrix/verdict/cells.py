"""Judges one cell."""

from __future__ import annotations

import functools
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date

from gpumatrix.events.types import NOT_RUN, RED, Attempt, CellListing, Outcome, PlannedTest
from gpumatrix.matrix.model import Waiver
from gpumatrix.verdict.merge import MergedCell, MergedTest
from gpumatrix.verdict.model import CellStatus, CellVerdict, GpuInfo, Result
from gpumatrix.verdict.runs import CellProblem, RunPart
from gpumatrix.verdict.waivers import covering


@dataclass(frozen=True)
class JudgedCell:
    cell: CellVerdict
    listing: CellListing
    merged: MergedCell | None = None
    results: list[Result] = field(default_factory=list)  # in step with merged.slots


def judge_uncovered(listing: CellListing) -> JudgedCell:
    status = CellStatus.UNAVAILABLE
    if listing.state == "deselected":
        status = CellStatus.DESELECTED
    elif listing.required:
        status = CellStatus.INCOMPLETE
    return JudgedCell(CellVerdict(listing.target, listing.group, status, listing.reason), listing)


def judge_covered(
    listing: CellListing, merged: MergedCell, waivers: Sequence[Waiver], today: date, *, in_full: bool
) -> JudgedCell:
    target, group, parts = listing.target, listing.group, merged.parts
    why_missing = merged.problems[0].reason if merged.problems else "no result came for it"
    results = [result_of(slot, target, group, why_missing) for slot in merged.slots]
    for result in results if waivers else ():
        if result.outcome in RED and (waiver := covering(waivers, today, result.test, target, group)):
            result.outcome, result.waiver = Outcome.WAIVED, waiver.reason
    counts = Counter([result.outcome for result in results])
    status, problems = _status(merged, results, counts, parts[-1].listing.allow_empty, in_full)
    imaged = next((part for part in reversed(parts) if part.image), parts[-1])
    installed = next((part.installed for part in reversed(parts) if part.installed), None)
    cell = CellVerdict(
        target,
        group,
        status,
        "; ".join(problem.reason for problem in problems[:3]) or None,
        next((problem.detail for problem in problems if problem.detail), None),
        dict(counts),
        sum(part.seconds for part in parts),
        _gpus(parts),
        imaged.run.runtime,
        imaged.image.reference if imaged.image else None,
        imaged.image.digest if imaged.image else None,
        installed.python if installed else None,
        installed.packages if installed else {},
        merged.planned and merged.whole and not merged.filtered and Outcome.MISSING not in counts,
        len(parts),
    )
    return JudgedCell(cell, listing, merged, results)


def _status(
    merged: MergedCell, results: Sequence[Result], counts: Counter[Outcome], allow_empty: bool, in_full: bool
) -> tuple[CellStatus, list[CellProblem]]:
    problems = sorted(merged.problems, key=lambda problem: problem.status != "failed")
    if not problems and not merged.planned:
        problems.append(CellProblem("incomplete", "its tests were never collected"))
    if not problems and merged.partial and in_full:
        problems.append(CellProblem("incomplete", "a filter left out some of its tests, and --all needs every one"))
    if not problems and merged.filtered and not merged.collected:
        return CellStatus.DESELECTED, [CellProblem("", "the filter leaves it no test")]
    if not problems and counts[Outcome.MISSING]:
        problems.append(CellProblem("incomplete", f"{counts[Outcome.MISSING]:,} of its tests got no result"))
    if not problems:
        problems += _too_many_warnings(merged)
    if not allow_empty:
        for slot in merged.slots if merged.parts[-1].listing.commands else ():
            if any(attempt.ran_nothing for attempt in slot.attempts):
                problems.append(CellProblem("incomplete", f"{slot.attempts[-1].message}: {slot.test.id}"))
        if not problems and merged.whole and not any(map(_ran, results)):
            problems.append(CellProblem("incomplete", _why_nothing_ran(results)))
        if not problems and not merged.filtered:
            problems += [
                CellProblem("incomplete", f"no test was collected in {entry}") for entry in _empty_entries(merged)
            ]
    problems = gpu_problems(merged) + problems
    if counts.keys() & RED or any(problem.status == "failed" for problem in problems):
        return CellStatus.FAILED, problems
    if problems:
        return CellStatus.INCOMPLETE, problems
    # Whoever reads a merged report did not type the filter.
    return CellStatus.PASSED, [CellProblem("", "a filter left out some of its tests")] * (
        merged.filtered and merged.is_merge
    )


def _too_many_warnings(merged: MergedCell) -> list[CellProblem]:
    plan = next((part.plan for part in reversed(merged.parts) if part.plan), None)
    problems = []
    for session in plan.max_warnings if plan else ():
        tries = (slot.attempts[-1] for slot in merged.slots if slot.attempts and slot.test.entry == session.entry)
        count = session.on_import + sum(attempt.warnings for attempt in tries)
        if count > session.limit:
            problems.append(CellProblem("failed", f"{count:,} warnings, and --max-warnings allows {session.limit:,}"))
    return problems


def _ran(result: Result) -> bool:
    not_called = result.outcome is Outcome.XFAILED and (result.message or "").startswith("[NOTRUN]")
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
    found = {
        gpu.uuid: GpuInfo(
            gpu.uuid,
            gpu.name,
            gpu.capability,
            gpu.memory_mib,
            part.run.header.driver,
            part.run.header.host,
            part.run.header.cuda,
        )
        for part in parts
        for gpu in part.run.header.gpus
        if gpu.uuid in part.gpus
    }
    return tuple(found.values())


_ADDRESS = re.compile(r"\[.*0x[0-9a-f]{6,}")
_UNFIT = Outcome.UNFIT  # looking up a member takes long, for what is done once for each test


def decide(attempts: Sequence[Attempt], *, repeated: bool = False) -> tuple[Outcome, Attempt | None]:
    """The outcome, and the attempt that explains it. Only a real pass clears a failure."""
    counted = [attempt for attempt in attempts if not attempt.crowded]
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


def result_of(slot: MergedTest, target: str, group: str, why_missing: str) -> Result:
    test, part, attempts = slot.test, slot.part, slot.attempts
    start, end = _around_the_test(target, group, test.entry, part.run.runtime, *part.run.header.repro)
    # A command depends on those before it.
    repro = start + end if part.listing.commands else f"{start} {_test_flags(test, part)}{end}"
    if len(attempts) == 1 and not attempts[0].crowded:
        telling = last = attempts[0]
        outcome, peak = last.outcome, last.peak_memory_mib
    else:
        attempts.sort(key=lambda attempt: attempt.time)
        outcome, found = decide(attempts, repeated=part.run.header.repeat > 1)
        if found is None:
            return Result(
                target, group, test.entry, test.id, outcome, message=why_missing, repro=repro, attempts=tuple(attempts)
            )
        telling, last = found, attempts[-1] if outcome is Outcome.FLAKY else found
        peak = max(attempt.peak_memory_mib or 0 for attempt in attempts)
    return Result(
        target,
        group,
        test.entry,
        test.id,
        outcome,
        telling.cause,
        telling.message,
        last.duration,
        last.gpus,
        peak or None,
        repro,
        () if outcome is _UNFIT else tuple(attempts),
    )


def _test_flags(test: PlannedTest, part: RunPart) -> str:
    # An id with an address or a masked secret in it will not be seen again.
    is_lost = bool(test.case) and ("***" in test.id or ("0x" in test.id and _ADDRESS.search(test.id) is not None))
    name = test.function if is_lost else test.id
    case = f" --case {shlex.quote(test.case)}" if test.case and (is_lost or test.function in part.by_value) else ""
    return f"--test{'=' if name[:1] == '-' else ' '}{shlex.quote(name)}{case}"


@functools.cache
def _around_the_test(
    target: str, group: str, entry: str | None, runtime: str | None, flags: str, for_pytest: str
) -> tuple[str, str]:
    words = (
        entry is not None and f"--entry={shlex.quote(entry)}",
        runtime and f"--runtime {runtime}",
        flags,
        for_pytest and f"-- {for_pytest}",
    )
    return f"gpumatrix run --target {target} --group {group}", "".join(f" {word}" for word in words if word)


_UNCHECKED = (
    "compute-sanitizer checked no kernel: its tests launched none, or none that a filter in sanitizer_args matches"
)
_FIX = "Give the image a CUDA build that this driver supports, or update the driver."
_OR_MOVE = "A group that needs no GPU belongs on a target with `gpu: none`."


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
    standing = {id(slot.part): slot.part for slot in merged.slots}.values() or merged.parts[-1:]
    is_a_piece = merged.filtered or not merged.whole
    for part in standing:
        if is_a_piece and None in part.builds.values():  # the tests that use its sound library may be elsewhere
            continue
        driver = part.run.header.driver
        for name, flaw in part.builds.items():
            if flaw and (name, flaw) not in harmless:
                reason = f"it could not use its GPU (driver {driver}): {name} {flaw}"
                yield CellProblem("incomplete", reason, f"{_FIX}\n{_OR_MOVE}")


def _unchecked(merged: MergedCell) -> Iterator[CellProblem]:
    """One shard may well lack the kernels that a filter names, so only a whole cell is judged."""
    ran = (attempt for slot in merged.slots for attempt in slot.attempts if attempt.outcome not in NOT_RUN)
    if merged.whole and not merged.problems and {attempt.unchecked for attempt in ran} == {True}:
        yield CellProblem("incomplete", _UNCHECKED)
