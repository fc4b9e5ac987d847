"""Finds the first bad commit with `git bisect`.

It follows the main line, and enters a branch only if its merge is to blame. A branch that began before the good commit
may lack the test or an old fix, and would lead a plain bisect astray.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpumatrix.bisection.judge import Judge, Mark
from gpumatrix.bisection.runs import Point

MOST_SKIPS = 12  # in a row; git would go on to try every commit of a long stretch that does not build


@dataclass(frozen=True)
class Commits:
    before: Point  # it is good
    after: Point  # it is bad
    candidates: list[str]  # the newest first; one, unless some could not be judged
    merges: tuple[str, ...] = ()  # that brought them, the innermost first
    only_together: bool = False  # it is a merge, and each of its parents is good


class CommitSearch:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._git = judge, judge.runs.worktree.git
        self.skipped: dict[str, str] = {}  # with the reasons
        self.ends: tuple[str, str] | None = None  # the narrowest so far

    def find(self, good: str, bad: str) -> Commits:
        found = self._first_bad(good, bad, self._mark)
        wording = self._wordings(bad)

        def in_the_same_words(commit: str) -> Mark:
            mark = self._mark(commit)
            return Mark.GOOD if mark is Mark.BAD and not wording & self._wordings(commit) else mark

        # That may be an older failure, which was mended before this one began.
        if not wording & self._wordings(found.after.commit):
            later = self._first_bad(found.after.commit, bad, in_the_same_words)
            if self._mark(later.before.commit) is Mark.GOOD:
                return later
        return found

    def _wordings(self, commit: str) -> set[str]:
        return {failure.wording for failure in self._judge.failures(Point(commit))}

    def _mark(self, commit: str) -> Mark:
        mark = self._judge.mark(Point(commit))
        if mark is Mark.SKIP:
            self.skipped[commit] = self._judge.why_skipped(Point(commit))
        return mark

    def _first_bad(self, good: str, bad: str, mark: Callable[[str], Mark]) -> Commits:
        git = self._git
        good, bad = self._along_the_main_line(good, bad, mark)
        parents = git.parents(bad)
        if good not in parents:
            nearer = [parent for parent in parents[1:] if git.descends(parent, good)]
            if git.descends(parents[0], good) or not nearer or mark(nearer[0]) is Mark.SKIP:
                return Commits(Point(good), Point(bad), git.commits(f"{good}..{bad}"))
            if mark(nearer[0]) is Mark.BAD:  # the good commit's line was merged into this one
                return self._first_bad(good, nearer[0], mark)
            good = nearer[0]
        for side in (parent for parent in parents if parent != good):
            if mark(side) is Mark.GOOD:
                continue
            start = git.merge_base(good, side)
            if mark(side) is Mark.SKIP or not start or mark(start) is not Mark.GOOD:
                return Commits(Point(good), Point(bad), git.commits(f"{good}..{bad}"))
            found = self._first_bad(start, side, mark)
            return replace(found, merges=(*found.merges, bad))
        return Commits(Point(good), Point(bad), [bad], only_together=len(parents) > 1)

    def _along_the_main_line(self, good: str, bad: str, mark: Callable[[str], Mark]) -> tuple[str, str]:
        git = self._git
        descendants = set(git.commits("--ancestry-path", f"{good}..{bad}"))
        line = [commit for commit in git.commits("--first-parent", f"{good}..{bad}") if commit in descendants]
        git.do("bisect", "start", "--no-checkout", "--first-parent", bad, f"{line[-1]}^", "--")
        left, skips = line[1:], 0
        while left and skips < MOST_SKIPS:
            self.ends = (good, bad) if mark == self._mark else self.ends
            commit = git.do("rev-parse", "BISECT_HEAD").strip()
            commit = commit if commit in left else left[len(left) // 2]  # among skipped ones, git may offer the bad one
            verdict, at = mark(commit), left.index(commit)
            git.ask("bisect", verdict.value, commit)  # it fails once only skipped commits are left
            if verdict is Mark.GOOD:
                good, left, skips = commit, left[:at], 0
            elif verdict is Mark.BAD:
                bad, left, skips = commit, left[at + 1 :], 0
            else:
                left, skips = [*left[:at], *left[at + 1 :]], skips + 1
        return good, bad
