"""Finds what a green run can hide, such as a test that ran nowhere or a waiver that is no longer needed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date

from gpumatrix.events.types import NOT_RUN, RED, Metric, Outcome
from gpumatrix.matrix.model import Waiver
from gpumatrix.verdict.cells import JudgedCell, used_gpu
from gpumatrix.verdict.cuda import CellCuda
from gpumatrix.verdict.merge import MergedTest
from gpumatrix.verdict.model import Finding, FindingKind, Result
from gpumatrix.verdict.unjudged import unjudged
from gpumatrix.verdict.waivers import applies, covering, is_expired, matches

TestFiles = Mapping[str, Sequence[str]]  # with the groups that name each
_SKIPPED_OR_UNFIT = frozenset({Outcome.SKIPPED, Outcome.UNFIT})
_DESELECTED, _MOST_DESELECTED = "every group's args deselect it", 10


def audit(
    cells: Sequence[JudgedCell],
    files: TestFiles,
    carried: Sequence[Metric],
    waivers: Sequence[Waiver],
    today: date,
    strict: bool,
) -> list[Finding]:
    """Each check marks as blocking what it is sure of; that stands only under `strict`, and without a waiver."""
    findings = []
    used = set()
    per_cell = (finding for judged in cells for finding in (*_skips_and_leaks(judged), *unjudged(judged, carried)))
    for finding in (*_never_ran(cells), *_no_group(cells, files), *_unused_gpus(cells), *_other_cuda(cells), *per_cell):
        waiver = covering(waivers, today, finding.test or "", finding.target, finding.group)
        # A waiver for some targets or groups says nothing of a test that runs nowhere at all.
        if waiver is not None and not (finding.kind is FindingKind.NO_GROUP and (waiver.targets or waiver.groups)):
            used.add(waiver)
            detail = f"{finding.detail} (waived: {waiver.reason})"
            finding = replace(finding, detail=detail, blocking=False, expected=True)
        findings.append(finding)
    findings += _reuse_misses(cells)
    findings += _stale_waivers(cells, files, waivers, today, used)
    findings = [replace(each, blocking=False) if each.blocking and not strict else each for each in findings]
    return _with_deselected_by_file(findings)


def _with_deselected_by_file(findings: Sequence[Finding]) -> list[Finding]:
    """A group's -k may leave out thousands. Only those that fail --strict need their names, for a waiver."""

    def is_counted(finding: Finding) -> bool:
        return finding.kind is FindingKind.NO_GROUP and finding.detail.startswith(_DESELECTED) and not finding.blocking

    counted = [finding for finding in findings if is_counted(finding)]
    if len(counted) <= _MOST_DESELECTED:
        return list(findings)
    counts = Counter(replace(finding, test=(finding.test or "").partition("::")[0]) for finding in counted)
    return [finding for finding in findings if not is_counted(finding)] + [
        replace(file, detail=file.detail.replace("deselect it", f"deselect {count:,} of its tests", 1))
        for file, count in counts.items()
    ]


def _never_ran(cells: Sequence[JudgedCell]) -> Iterator[Finding]:
    not_run: dict[str, list[tuple[Result, MergedTest]]] = defaultdict(list)
    for judged in cells:
        for result, test in zip(judged.results, judged.merged.tests if judged.merged else (), strict=True):
            if result.outcome in _SKIPPED_OR_UNFIT:
                not_run[result.test].append((result, test))
    if not not_run:
        return
    ran = [r.test for judged in cells for r in judged.results if r.outcome not in _SKIPPED_OR_UNFIT]
    if any("::" not in name for name in not_run):  # a file may be skipped in one cell, and its tests run in another
        ran += {name.partition("::")[0] for name in ran}
    for name in not_run.keys() & ran:
        del not_run[name]
    unknown = [judged.cell for judged in cells if not judged.cell.whole]
    for name, seen in not_run.items():
        places = {(result.target, result.group) for result, _ in seen}
        groups = {group for _, group in places}
        absent = [c.target for c in unknown if c.group in groups and c.key not in places]
        unfit = [attempt for result, test in seen if result.outcome is Outcome.UNFIT for attempt in test.attempts]
        might = [target for target in dict.fromkeys(absent) if all(target in attempt.might for attempt in unfit)]
        detail = "; ".join(dict.fromkeys(f"{result.target}: {result.message}" for result, _ in seen))
        if might:
            detail += f". Might run on: {', '.join(might)}"
        yield Finding(FindingKind.NEVER_RAN, name, detail, blocking=not absent, expected=bool(might))


def _no_group(cells: Sequence[JudgedCell], files: TestFiles) -> Iterator[Finding]:
    parts = [part for judged in cells if judged.merged for part in judged.merged.parts]
    visited = {file for part in parts if part.plan for file in part.plan.visited}
    collected = {
        judged.cell.group
        for judged in cells
        if judged.merged
        and judged.merged.has_plan
        and not (judged.merged.filtered or judged.merged.problems or judged.listing.commands)
    }
    # What one target's collection leaves out, an absent target's might take.
    unsure = {judged.cell.group for judged in cells if not (judged.merged and judged.merged.has_plan)}
    left_out = [(file, "no group collects this file") for file in files if file not in visited]
    # Under a filter, the group's own arguments may not be the reason.
    deselected = {test for part in parts if part.plan and not part.run.header.filtered for test in part.plan.deselected}
    if deselected:
        deselected -= {test.id for part in parts for test in part.tests}
    left_out += [(test, _DESELECTED) for test in sorted(deselected)]
    for name, why in left_out:
        groups = files.get(name) or files.get(name.partition("::")[0], ())
        if collected.issuperset(groups):
            yield Finding(FindingKind.NO_GROUP, name, why, blocking=unsure.isdisjoint(groups))


def _unused_gpus(cells: Sequence[JudgedCell]) -> Iterator[Finding]:
    for judged in cells:
        cell = judged.cell
        ran_whole = cell.whole and cell.counts.keys() - NOT_RUN
        if cell.gpus and ran_whole and judged.merged and not any(map(used_gpu, judged.merged.parts)):
            yield Finding(FindingKind.NO_GPU_USE, None, "no test here touched the GPU", *cell.key, True)


def _other_cuda(cells: Sequence[JudgedCell]) -> Iterator[Finding]:
    """Where the target exists to test that version, the cell's own reason says it."""
    for judged in cells:
        cuda = CellCuda(judged.cell.stated_cuda, judged.listing.tests_cuda, judged.cell.cuda_libraries)
        if not cuda.is_tested and (difference := cuda.difference()):
            yield Finding(FindingKind.OTHER_CUDA, None, f"{difference}: {cuda.fix}", *judged.cell.key)


def _skips_and_leaks(judged: JudgedCell) -> Iterator[Finding]:
    if judged.merged is None:
        return
    where = judged.cell.target, judged.cell.group, True

    def leak(test: str | None, command: str) -> Finding:
        return Finding(FindingKind.LEAK, test, f"a process was left running: {command[:200]}", *where)

    found = []
    for test in judged.merged.tests:
        for attempt in test.attempts:
            if attempt.hidden_skip:
                detail = f"a forked child skipped ({attempt.message}), and pytest saw a pass"
                found.append(Finding(FindingKind.HIDDEN_SKIP, test.planned.id, detail, *where))
            if attempt.leaked:
                found += [leak(test.planned.id, command) for command in attempt.leaked]
    found += [leak(None, command) for part in judged.merged.parts for command in part.leaked]
    yield from dict.fromkeys(found)


def _reuse_misses(cells: Sequence[JudgedCell]) -> Iterator[Finding]:
    """Their failures decide the run already, or are waived."""
    detail = "it failed, and --reuse would have left it out; its file is not reused for 30 days"
    for result in (result for judged in cells if judged.cell.reusable for result in judged.results):
        if (result.outcome in RED or result.waiver) and any(attempt.reusable for attempt in result.attempts):
            yield Finding(FindingKind.REUSE_MISS, result.test, detail, result.target, result.group)


def _stale_waivers(
    cells: Sequence[JudgedCell], files: TestFiles, waivers: Sequence[Waiver], today: date, used: set[Waiver]
) -> Iterator[Finding]:
    for waiver in waivers:
        if is_expired(waiver, today):
            why: str | None = f"it expired on {waiver.until}"
        else:
            why = None if waiver in used else _why_unused(waiver, cells, files)
        if why:
            yield Finding(FindingKind.STALE_WAIVER, waiver.test, f"{why} ({waiver.reason})", blocking=True)


def _why_unused(waiver: Waiver, cells: Sequence[JudgedCell], files: TestFiles) -> str | None:
    """Only where every cell that it could bear on is known."""
    scope = [judged for judged in cells if applies(waiver, *judged.cell.key)]
    matched = [result for judged in scope for result in judged.results if matches(waiver.test, result.test)]
    file_pattern = waiver.test.partition("::")[0]
    groups_with_it = {group for file, groups in files.items() if matches(file_pattern, file) for group in groups}
    groups_with_it |= {result.group for result in matched}
    unknown = [judged for judged in scope if not judged.cell.whole]
    if len(unknown) == len(scope) or any(j.cell.group in groups_with_it or j.listing.commands for j in unknown):
        return None
    if not matched:
        return "it matches no test"
    outcomes = {result.outcome for result in matched} - NOT_RUN
    return "its tests pass now" if outcomes and outcomes <= {Outcome.PASSED, Outcome.XFAILED} else None
