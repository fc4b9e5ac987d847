"""Draws the verdict on one run, or on several merged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timezone
from itertools import chain

from msgspec.structs import asdict, replace

from gpumatrix.agent.node_ids import is_within
from gpumatrix.errors import ExitCode
from gpumatrix.events.types import CellListing
from gpumatrix.matrix.model import Waiver
from gpumatrix.verdict import metrics
from gpumatrix.verdict.audit import audit
from gpumatrix.verdict.cells import JudgedCell, judge_cell, judge_cell_without_runs
from gpumatrix.verdict.compare import Baseline, compare
from gpumatrix.verdict.last_failed import no_longer_collected
from gpumatrix.verdict.merge import merge
from gpumatrix.verdict.mergeable import source_disagreement
from gpumatrix.verdict.model import CellStatus, RunInfo, RunStatus, Verdict, WaiverUse
from gpumatrix.verdict.raised_warnings import gather_warnings
from gpumatrix.verdict.runs import CellKey, Run
from gpumatrix.verdict.waivers import covering, is_expired

NO_MATCH = "the filter matches no test"
_EXIT_CODES = {
    RunStatus.PASSED: ExitCode.GREEN,
    RunStatus.FAILED: ExitCode.FAILED,
    RunStatus.INCOMPLETE: ExitCode.INCOMPLETE,
}


@dataclass(frozen=True)
class Criteria:
    """What the runs are judged against."""

    merging: bool = False  # every shard is due, and an interrupted run is only an incomplete one
    strict: bool = False
    in_full: bool = False  # a cell is incomplete if the runs' filters left out tests
    cells: Sequence[CellListing] = ()  # the cells that are asked for, as in a run's header; else those of the runs
    waivers: Sequence[Waiver] | None = None  # else those of the latest run
    only: Sequence[str] = ()  # the tests that are asked about; else all
    problems: Sequence[str] = ()
    baseline: Baseline | None = None  # it changes a status only by a metric that may fail


def judge(runs: Sequence[Run], criteria: Criteria) -> Verdict:
    runs = sorted(runs, key=lambda run: run.header.time)
    waivers, today = _waivers(runs, criteria)
    cells = judge_cells(runs, criteria)
    files = {file: groups for run in runs for file, groups in run.test_files.items()}
    measured = [metric for judged in cells for metric in judged.metrics]
    carried = metrics.carried(_earlier_metrics(runs, criteria), measured, runs[0].header.time if runs else 0)
    findings = audit(cells, files, carried, waivers, today, criteria.strict)
    problems = [*criteria.problems, *_problems_of_runs(runs, cells), *_unmet_requests(runs, cells, criteria.only)]
    problems += [problem for run in runs for problem in no_longer_collected(run, cells)]
    interrupted = not criteria.merging and any(run.interrupted and not run.resumed for run in runs)
    statuses = {judged.cell.status for judged in cells}
    if CellStatus.FAILED in statuses:
        status = RunStatus.FAILED
    elif CellStatus.INCOMPLETE in statuses or problems or interrupted or any(each.blocking for each in findings):
        status = RunStatus.INCOMPLETE
    else:
        status = RunStatus.PASSED
    commits = {run.header.commit for run in runs}
    rows = {judged.cell.group: judged.listing.row for judged in cells}
    advice = {cause: advice.text for run in runs for cause, advice in run.advice.items()}
    verdict = Verdict(
        status=status,
        exit_code=ExitCode.INTERRUPTED if interrupted else _EXIT_CODES[status],
        targets=tuple(dict.fromkeys(judged.cell.target for judged in cells)),
        groups=tuple(sorted(rows, key=rows.__getitem__)),
        cells=tuple(judged.cell for judged in cells),
        results=tuple(chain.from_iterable(judged.results for judged in cells)),
        audit=tuple(findings),
        problems=tuple(dict.fromkeys(problems)),
        advice=advice | ({metrics.CAUSE: metrics.ADVICE} if any(metric.fails for metric in measured) else {}),
        runs=tuple(_info(run) for run in runs),
        commit=commits.pop() if len(commits) == 1 else None,
        interrupted=interrupted,
        repeat=runs[-1].header.repeat if runs else 1,
        waivers=_waiver_uses(waivers, cells, today),
        warnings=gather_warnings(cells),
        metrics=measured,
        carried_metrics=carried,
        only_failed=any(run.scope.failed for run in runs),
    )
    # The merge was told why these have no run, so their tests have not been dropped.
    waiting = {j.cell.key for j in cells if not j.merged} & {(c.target, c.group) for c in criteria.cells if c.reason}
    return compare(verdict, criteria.baseline, waiting) if criteria.baseline else verdict


def judge_cells(runs: Sequence[Run], criteria: Criteria) -> list[JudgedCell]:
    """`runs` are in order of time."""
    waivers, today = _waivers(runs, criteria)
    earlier, cells = _earlier_metrics(runs, criteria), []
    for key, listing in _listings(runs, criteria).items():
        parts = [run.parts[key] for run in runs if key in run.parts and run.parts[key].listing.state == "selected"]
        if parts and listing.state != "deselected":
            is_shared = any(part.listing.share for part in parts)
            merged = merge(parts, all_shards=criteria.merging or is_shared, only=criteria.only)
            merged = replace(merged, is_merge=criteria.merging)
            cells.append(judge_cell(listing, merged, waivers, today, earlier, in_full=criteria.in_full))
        else:
            cells.append(judge_cell_without_runs(listing))
    return cells


def _earlier_metrics(runs: Sequence[Run], criteria: Criteria) -> metrics.EarlierMetrics:
    """The baseline's, or else those that the runs were given."""
    run_ids = frozenset(run.header.id for run in runs)
    if criteria.baseline:
        return criteria.baseline.metrics._replace(run_ids=run_ids)
    logged = [run.baseline for run in runs if run.baseline]
    found = {metrics.key_of(metric): metric for event in logged for metric in event.metrics}
    return metrics.EarlierMetrics(logged[-1].source if logged else "", found, run_ids)


def _waivers(runs: Sequence[Run], criteria: Criteria) -> tuple[Sequence[Waiver], date]:
    """With the day by which they expire."""
    logged, when = (runs[-1].header.waivers, runs[-1].header.time) if runs else ([], 0)
    waivers = criteria.waivers if criteria.waivers is not None else [Waiver(**asdict(waiver)) for waiver in logged]
    return waivers, datetime.fromtimestamp(when, timezone.utc).date()


def _waiver_uses(waivers: Sequence[Waiver], cells: Sequence[JudgedCell], today: date) -> tuple[WaiverUse, ...]:
    waived = (result for judged in cells if waivers for result in judged.results if result.waiver is not None)
    counts = Counter(covering(waivers, today, r.test, r.target, r.group) for r in waived)
    return tuple(
        WaiverUse(w.test, w.reason, w.until, w.targets, w.groups, counts[w], is_expired(w, today)) for w in waivers
    )


def _listings(runs: Sequence[Run], criteria: Criteria) -> dict[CellKey, CellListing]:
    """What is asked of each cell, with the reason to give if no run covers it."""
    seen: dict[CellKey, CellListing] = {}
    for run in runs:
        for key, part in run.parts.items():
            if key not in seen or _weight(part.listing) >= _weight(seen[key]):
                seen[key] = part.listing
    listings = {(a.target, a.group): _reconciled(a, seen.get((a.target, a.group))) for a in criteria.cells}
    return listings | {key: listing for key, listing in seen.items() if key not in listings}


def _weight(listing: CellListing) -> tuple[int, bool, bool, bool]:
    rank = ("deselected", "unavailable", "selected").index(listing.state)
    return rank, not listing.elsewhere, listing.untouched, listing.required


def _reconciled(asked: CellListing, logged: CellListing | None) -> CellListing:
    """What a merge asks of a cell, given what the runs' logs say of it."""
    if logged is not None and asked.state == "deselected":
        if asked.if_run and logged.state != "deselected":
            return logged
    elif logged is not None:
        if logged.state != "deselected":
            required, named = asked.required or logged.required, asked.named or logged.named
            return replace(asked, required=required, named=named, reason=logged.reason)
        # With a reason of its own, the merge knows that the cell is due although a job has left it out.
        if (logged.untouched and not asked.reason) or not (asked.required or asked.named):
            return logged
    return replace(asked, reason=asked.reason or "none of the folders holds a run of it")


def _problems_of_runs(runs: Sequence[Run], cells: Sequence[JudgedCell]) -> Iterator[str]:
    for run in runs:
        if not run.resumed and not _was_run_again(run, runs):
            yield from run.problems
    commits = {run.header.commit: run.name for run in runs if run.header.commit}
    if len(commits) > 1:
        yield "the runs are of different commits: " + ", ".join(f"{c[:10]} in {name}" for c, name in commits.items())
        return
    reason = source_disagreement([p.run for j in cells if j.merged for p in j.merged.parts if p.plan is not None])
    if reason and not any(reason in (judged.cell.reason or "") for judged in cells):
        yield reason


def _was_run_again(run: Run, runs: Sequence[Run]) -> bool:
    """A CI job that was retried answers for its earlier try."""
    later = (other.header for other in runs if other.ended and other.header.time > run.header.time)
    return any((each.origin, each.request, each.shard) == (0, run.header.request, run.header.shard) for each in later)


def _unmet_requests(runs: Sequence[Run], cells: Sequence[JudgedCell], only: Sequence[str]) -> Iterator[str]:
    wanted = [judged for judged in cells if judged.merged or judged.cell.status is not CellStatus.DESELECTED]
    covered = [judged for judged in wanted if judged.merged]
    if wanted and not covered and all(judged.cell.status is CellStatus.UNAVAILABLE for judged in wanted):
        where = "these machines" if any(run.header.origin for run in runs) else "this machine"
        yield f"none of the selected groups can run on {where}"
    elif covered:
        ran = {judged.cell.group for judged in covered}
        for group in dict.fromkeys(j.cell.group for j in wanted if j.listing.named and j.cell.group not in ran):
            yield f'the group "{group}" was named, and ran on no target'
    must_match = only or any(run.header.must_match for run in runs)
    if not must_match or any(j.merged and not j.merged.has_plan for j in covered):
        return
    tests = [test for judged in covered if judged.merged for test in judged.merged.collected]
    if not tests:
        yield NO_MATCH
        return
    exactly = set(tests)
    for name in dict.fromkeys(only or (name for run in runs for name in run.header.only)):
        if name not in exactly and not any(is_within(test, name) or is_within(name, test) for test in tests):
            yield f"no selected test matches {name}"


def _info(run: Run) -> RunInfo:
    header = run.header
    return RunInfo(header.id, header.host, header.time, header.commit, header.shard, run.runtime or "none")
