"""Judges `--cov-fail-under`, on the whole matrix only."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from coverage.results import display_covered, should_fail_under

from gpumatrix.errors import ExitCode
from gpumatrix.verdict.model import Coverage, CoverageStatus, RunStatus, Verdict
from gpumatrix.verdict.runs import Run


def why_partial(verdict: Verdict, runs: Sequence[Run]) -> str | None:
    """Any cell might cover a line, but commands are not measured, and an optional group counts only where it ran."""
    listings = {key: part.listing for run in runs for key, part in run.parts.items()}
    lacking = []
    for cell in verdict.cells:
        listing = listings.get(cell.key)
        is_spared = listing and (listing.commands or (listing.optional and not cell.jobs))
        if not cell.whole and not is_spared:
            lacking.append(f"{cell.target}/{cell.group}")
    if not lacking:
        return None
    more = f" and {len(lacking) - 3:,} more" * (len(lacking) > 3)
    return f"{', '.join(lacking[:3])}{more} did not run in full"


def judge_total(percent: float, precision: int, least: float, partial: str | None, gaps: Sequence[str]) -> Coverage:
    total, wanted = f"coverage is {display_covered(percent, precision)}%", f"the required {least:g}%"
    if not least:
        status, summary = CoverageStatus.MEASURED, f"{total}, but {partial}" if partial else total
    elif partial:
        status = CoverageStatus.DEFERRED
        summary = f"{total} so far; {wanted} is deferred to a report of the whole matrix, since {partial}"
    elif gaps:
        status, summary = CoverageStatus.UNKNOWN, f"{total} of what could be read, so {wanted} cannot be judged"
    elif should_fail_under(percent, least, precision):
        status, summary = CoverageStatus.MISSED, f"{total}, below {wanted}"
    else:
        status, summary = CoverageStatus.REACHED, f"{total}, which meets {wanted}"
    return Coverage(status, summary, percent, least or None)


def verdict_with(verdict: Verdict, coverage: Coverage) -> Verdict:
    """A miss fails the run, as under pytest-cov."""
    verdict = replace(verdict, coverage=coverage)
    if not coverage.status.is_red:
        return verdict
    failed = coverage.status is CoverageStatus.MISSED or verdict.status is RunStatus.FAILED
    status, code = (RunStatus.FAILED, ExitCode.FAILED) if failed else (RunStatus.INCOMPLETE, ExitCode.INCOMPLETE)
    code = verdict.exit_code if verdict.interrupted else code
    return replace(verdict, status=status, exit_code=code, problems=(*verdict.problems, coverage.summary))
