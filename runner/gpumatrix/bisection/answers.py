"""Puts the end of a search into words."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from gpumatrix.bisection.commits import Commits
from gpumatrix.bisection.judge import Judge, in_runs
from gpumatrix.bisection.packages import Releases
from gpumatrix.bisection.repository import short
from gpumatrix.bisection.runs import Point
from gpumatrix.reports.escaping import one_line, openable
from gpumatrix.reports.wording import describe_change, listing


def about_commits(found: Commits, judge: Judge, skipped: Mapping[str, str]) -> Iterator[str]:
    git, bad = judge.runs.worktree.users, found.after.commit
    if len(found.candidates) == 1:
        yield f"The first bad commit is {bad}"
        yield f"  {one_line(git.describe(bad))}"
        yield f"  {git.describe(bad, '%an, %ad')}"
        yield f"  changes {listing(git.names('diff', '--name-only', found.before.commit, bad, '--'), 5) or 'no file'}"
        if found.only_together:
            yield "It is a merge. The test passes on each side, and fails only with both together."
    else:
        yield f"The first bad commit is one of these {len(found.candidates)}, which the search could not tell apart:"
        for commit in reversed(found.candidates):
            why = "fails" if commit == bad else skipped.get(commit, "")
            yield f"  {short(commit)}  {one_line(git.describe(commit), 72)}" + f"  ({one_line(why, 100)})" * bool(why)
    for merge in found.merges:
        yield f"It came with the merge {short(merge)}, {one_line(git.describe(merge))}"
    yield from _evidence(judge, found.before, found.after, f"at {short(found.before.commit)}", f"at {short(bad)}")


def about_releases(found: Releases, judge: Judge) -> Iterator[str]:
    name, good = found.change.what, found.before.releases[-1]
    if not found.candidates:
        yield f"The test needs {name}, which is no longer installed."
    elif not found.is_listed:
        yield f"The package to blame is {describe_change(found.change)}. pip could not list the releases in between."
    elif len(found.candidates) > 1:
        yield f"The package to blame is {name}. Its first bad release is one of {', '.join(found.candidates)}."
    else:
        yield f"The first bad release is {name} {found.candidates[0]}"
    if others := found.before.releases[:-1]:
        yield f"The old release is not enough alone, so these were put back too: {', '.join(others)}."
    after = f"with {name}=={found.candidates[-1]}" if found.candidates else "without it"
    yield from _evidence(judge, found.before, found.after, f"with {good}", after, name)


def _evidence(judge: Judge, before: Point, after: Point, good: str, bad: str, package: str = "") -> Iterator[str]:
    yield f"The test failed in {in_runs(judge.tally(after))} {bad}, and in {in_runs(judge.tally(before))} {good}."
    yield from about_failure(judge, after)
    changes = judge.changes_since(judge.last(before).environment, after)
    if packages := [change for change in changes if change.is_package and change.what != package]:
        yield f"These packages change with it: {listing(map(describe_change, packages))}."


def about_failure(judge: Judge, point: Point) -> Iterator[str]:
    yield f"  {judge.failures(point)[-1].message}"
    if (log := judge.last(point).log) and os.path.exists(log):
        yield f"  log: {openable(log)}"
