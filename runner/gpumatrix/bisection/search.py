"""The whole search: the two ends first, and then either the commits between them or the environment."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpumatrix.bisection import answers
from gpumatrix.bisection.commits import CommitSearch
from gpumatrix.bisection.earlier import Memory, recall
from gpumatrix.bisection.judge import Judge, Mark, NoAnswer, in_runs
from gpumatrix.bisection.odds import Tally
from gpumatrix.bisection.packages import PackageSearch
from gpumatrix.bisection.repository import Repository, forget_callers_repository, short
from gpumatrix.bisection.runs import Point, Runs
from gpumatrix.bisection.samples import ABSENT
from gpumatrix.bisection.worktree import worktree_of
from gpumatrix.causes.classify import Causes
from gpumatrix.checkout.git import top_of_checkout
from gpumatrix.checkout.pytest_settings import settings_of_run
from gpumatrix.errors import ExitCode, InfrastructureError, UsageError
from gpumatrix.execution.elsewhere import divide
from gpumatrix.hardware.gpus import Inventory
from gpumatrix.hardware.inventory import read_inventory
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.group_files import Survey
from gpumatrix.planning.selection import Choice, select
from gpumatrix.reports.escaping import openable
from gpumatrix.reports.stream import say
from gpumatrix.reports.wording import describe_change, listing, plural
from gpumatrix.request import Request


def bisect(request: Request, good_ref: str | None, bad_ref: str) -> ExitCode:
    forget_callers_repository()
    matrix = request.load_matrix()
    request = _for_the_worktree(request, matrix)
    cells = _cells(request, matrix)
    if (top := top_of_checkout(matrix.root)) is None:
        raise UsageError(f"git is not installed, or does not take {matrix.root} for a checkout. Bisect in a clone.")
    git = Repository(top.resolve())
    memories = list(recall(request.baseline, matrix, request.selection))
    bad = git.resolve(bad_ref, "--bad")
    good = git.resolve(good_ref, "--good") if good_ref is not None else _last_good(git, request, memories)
    git.check_range(good, bad)
    test, target = request.selection.narrowing.tests[0], request.selection.targets[0]
    file = test.partition("::")[0]
    having_it = Survey(matrix, [file], settings_of_run(matrix, ())).groups_by_file().get(file, ())
    if groups := tuple(cell.group.name for cell in cells if cell.group.name in having_it):
        request = replace(request, selection=replace(request.selection, groups=groups))
    with worktree_of(git, matrix, say) as worktree:
        worktree.is_sent = any(cell.elsewhere for cell in cells)
        say(f"Bisecting {test} on {target}.")
        if worktree.lend(matrix.root / file):
            say("Its file is not committed, so every commit gets your copy.")
        known = max((Tally(each.flakes, each.runs) for each in memories), key=lambda t: t.runs, default=Tally(0, 0))
        if known.failures:
            say(f"It was flaky in {in_runs(known)} before, so it is repeated.")
        judge = Judge(Runs(request, matrix, worktree, (good, bad), say), Causes(matrix.causes), known, say)
        _reproduce(judge, Point(bad))
        if good != bad and judge.tells_apart(Point(good), Point(bad)):
            return _among_commits(judge, good, bad)
        return _in_the_environment(judge, Point(good), Point(bad), memories)


def _for_the_worktree(request: Request, matrix: Matrix) -> Request:
    """With paths that mean the same from there."""
    python = request.python
    if python and request.may_run_here and os.path.exists(python):
        python = os.path.abspath(python)
    baseline, cache = (path and path.absolute() for path in (request.baseline, request.cache))
    return replace(request, selection=request.selection_in(matrix), python=python, baseline=baseline, cache=cache)


def _cells(request: Request, matrix: Matrix) -> list[Choice]:
    inventory = read_inventory(os.environ) if request.may_run_here else Inventory()
    placed = divide(request, matrix, inventory, select(matrix, request.selection))
    wanted = [cell for cell in placed if cell.state != "deselected"]
    if not wanted:
        raise UsageError("bisect follows a test of pytest's, and a group of `commands` has none. Name another group.")
    if request.selection.targets[0] not in matrix.targets:
        names = listing(cell.target.name for cell in wanted)
        raise UsageError(f'"{request.selection.targets[0]}" stands for several targets. Name one of {names}.')
    possible = [cell for cell in wanted if cell.state == "selected" or cell.elsewhere]
    if not possible:
        raise InfrastructureError(f"{wanted[0].label} {wanted[0].reason}. Name a machine that fits with --on.")
    if matrix.mount is False and all(cell.group.images[cell.target.name].name for cell in possible):
        raise UsageError(
            "With `mount: false`, a prebuilt image has the same code at every commit. Let gpumatrix build the image, "
            "or mount the project."
        )
    return possible


def _last_good(git: Repository, request: Request, memories: Iterable[Memory]) -> str:
    for memory in memories:
        if memory.last_passed:
            say(f"The test last passed at {short(memory.last_passed)}, according to {openable(memory.report)}.")
            return git.resolve(memory.last_passed, "The commit at which it last passed")
    reports = f"{request.baseline} does not say" if request.baseline else "No earlier run of this checkout says"
    raise UsageError(
        f"{reports} at which commit the test passed on {request.selection.targets[0]}. Name one with --good, or give "
        "the report.json of a run in which it passed as --baseline."
    )


def _reproduce(judge: Judge, bad: Point) -> None:
    if judge.follow(bad):
        return
    git, name = judge.runs.worktree.users, short(bad.commit)
    changed = [line[3:] for line in git.names("status", "--porcelain", "--no-renames")]
    is_dirty = bool(changed) and bad.commit == git.resolve("HEAD", "HEAD")
    yours = f"bisect tries only commits, so your uncommitted changes are left out: {listing(changed, 5)}." * is_dirty
    if not (runs := judge.tally(bad).runs):
        why = judge.why_skipped(bad)
        if why == ABSENT:
            raise UsageError(f"The bad commit {name} {why}. {yours or 'Check the id that --test gives.'}")
        raise NoAnswer(f"The test cannot be judged at the bad commit {name}, which {why}")
    hint = f"If it fails in your checkout, look there: {yours}" if yours else "Give one where it does as --bad."
    raise NoAnswer(
        f"The test does not fail at {name}: it passed {plural(runs, 'time')}. {hint} If it fails only now and then, "
        "use --repeat. If it fails only after other tests, give its file as --test."
    )


def _among_commits(judge: Judge, good: str, bad: str) -> ExitCode:
    count = len(judge.runs.worktree.users.commits("--first-parent", f"{good}..{bad}"))
    if count > 1:
        say(f"Searching {count:,} commits, in about {plural(math.ceil(math.log2(count)), 'step')}.")
    search = CommitSearch(judge)
    try:
        found = judge.settle(Point(good), Point(bad), lambda: search.find(good, bad))
    except (KeyboardInterrupt, InfrastructureError):
        if search.ends:
            say(f"To go on from here, run it again with --good {short(search.ends[0])} --bad {short(search.ends[1])}")
        raise
    lines = list(answers.about_commits(found, judge, search.skipped))
    try:
        lines += _through_packages(judge, found.before, found.after)
    finally:
        _conclude(lines)
    return ExitCode.GREEN if len(found.candidates) == 1 else ExitCode.INCOMPLETE


def _through_packages(judge: Judge, before: Point, after: Point) -> list[str]:
    """A commit may renew a lock, or merely cause a new build, which takes today's releases."""
    changes = judge.changes_since(judge.last(before).environment, after)
    if not (packages := [change for change in changes if change.is_package]):
        return []
    say(f"{short(after.commit)} comes with other packages, so it is tried with the old ones.")
    search = PackageSearch(judge, after.commit, packages)
    with contextlib.suppress(NoAnswer, InfrastructureError):
        if (as_before := search.all_as_before()) and judge.tells_apart(as_before, after):
            found = judge.settle(as_before, after, search.find)
            return [
                "",
                "That commit passes with older packages. It either asks for the new ones, or only led to a new build.",
                *answers.about_releases(found, judge),
            ]
    return []


def _in_the_environment(judge: Judge, good: Point, bad: Point, memories: list[Memory]) -> ExitCode:
    name, at_good = short(good.commit), judge.tally(good)
    if not (judge.failures(good) or at_good.runs):
        why = judge.why_skipped(good).rstrip(".")
        raise NoAnswer(f"The good commit {name} {why}. Name one at which the test passes with --good.")
    if good != bad and at_good.failures < at_good.runs:
        raise NoAnswer(
            f"The test is flaky, and no commit can be blamed. It failed in {in_runs(judge.tally(bad))} at the bad "
            f"commit and in {in_runs(at_good)} at the good one, which may be chance. More runs may help, with --repeat."
        )
    judge.follow(good)
    say(f"The good commit {name} fails too in today's environment.")
    known = [memory for memory in memories if memory.passed_on]
    memory = next((each for each in known if each.last_passed == good.commit), known[0] if known else None)
    if memory is None:
        advice = (
            "To find a package that has changed, give the report.json of a run in which the test passed as --baseline. "
            "If it never passed at that commit, give an older one as --good."
        )
        _conclude([*_still_fails(judge, good), advice])
        return ExitCode.INCOMPLETE
    changes = judge.changes_since(memory.passed_on, good)
    packages = [change for change in changes if change.is_package]
    if packages:
        say(f"Since it passed, {plural(len(packages), 'package')} changed, according to {openable(memory.report)}.")
    search = PackageSearch(judge, good.commit, packages)
    as_before = search.all_as_before()
    if as_before and judge.tells_apart(as_before, good):
        found = judge.settle(as_before, good, search.find)
        still_fails = good != bad and judge.mark(Point(bad.commit, found.before.releases)) is not Mark.GOOD
        pins = " ".join(f"--with {release}" for release in found.before.releases)
        last = f"The bad commit does not pass even so. To find a commit that is also to blame, add {pins}"
        _conclude([*answers.about_releases(found, judge), *[last] * still_fails])
        return ExitCode.GREEN
    lines = list(_still_fails(judge, good))
    if as_before and not judge.tally(as_before).runs:
        lines.append(f"The old releases could not be tried: {judge.why_skipped(as_before)}")
    elif as_before:
        lines.append(f"It also fails with the old releases: {listing(as_before.releases)}.")
        changes = [each for each in changes if not each.is_package or not each.before or each in search.unavailable]
    if changes:
        lines.append("This differs from the run in which it passed, and bisect cannot undo it:")
        lines += (f"  {describe_change(change)}" for change in changes)
    else:
        lines.append(
            f"Nothing else differs from {openable(memory.report)}. Look for what reports do not record, such as data, "
            "variables or uncommitted changes, or give an older commit as --good."
        )
    _conclude(lines)
    return ExitCode.INCOMPLETE


def _still_fails(judge: Judge, good: Point) -> Iterator[str]:
    yield f"No commit was blamed, since the test fails at the good commit {short(good.commit)} as well:"
    yield from answers.about_failure(judge, good)
    git = judge.runs.worktree.users
    ignored = git.names("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
    if built := [name for name in ignored if name.endswith(".so")]:
        yield f"Only `image.install` builds each commit's compiled modules. Yours were left out: {listing(built, 3)}."


def _conclude(lines: Iterable[str]) -> None:
    say("\n".join(["", *lines]))
