"""Finds the package that made a commit fail which once passed, and then its first bad release."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from gpumatrix.bisection.commits import MOST_SKIPS
from gpumatrix.bisection.judge import Judge, Mark, NoAnswer
from gpumatrix.bisection.runs import Point
from gpumatrix.images.releases import sources, to_root
from gpumatrix.reports.wording import describe_change
from gpumatrix.verdict.model import EnvironmentChange

_NOT_ON_OFFER = re.compile(r"No matching distribution found for ([\w.-]+)==")


@dataclass(frozen=True)
class Releases:
    before: Point  # it is good
    after: Point  # it is bad
    change: EnvironmentChange
    candidates: list[str]  # versions, in the order in which they follow the good one; none if it is no longer installed
    is_listed: bool  # pip gave the releases between the old one and today's


class PackageSearch:
    def __init__(self, judge: Judge, commit: str, changes: Sequence[EnvironmentChange]) -> None:
        """`changes` have the likeliest first."""
        self._judge, self._commit = judge, commit
        self._changes = [change for change in changes if change.before]
        self._versions: dict[str, list[str] | None] = {}
        self.unavailable: list[EnvironmentChange] = []

    def all_as_before(self) -> Point | None:
        """Tries the old release of every package that pip still has. None if there is no such package."""
        while self._changes:
            point = self._reverting(self._changes)
            if self._judge.mark(point) is not Mark.SKIP:
                return point
            lacking = _NOT_ON_OFFER.findall("" if (last := self._judge.last(point)).is_the_machines else last.detail)
            gone = [change for change in self._changes if change.what in lacking]
            if not gone:
                return point
            self.unavailable += gone
            self._changes = [change for change in self._changes if change not in gone]
        return None

    def find(self) -> Releases:
        changes = self._changes
        good, bad = self._narrow([self._reverting(changes[:count]) for count in range(len(changes), -1, -1)])
        suspects = changes[len(changes) - bad : len(changes) - good]
        alone = (change for change in suspects[:MOST_SKIPS] if self._judge.mark(self._reverting([change])) is Mark.GOOD)
        enough = next(alone, None)
        if enough is None and len(suspects) > 1:
            raise NoAnswer(
                "The test passes with the old packages. These work only together, so any of them may be to blame: "
                f"{', '.join(map(describe_change, suspects))}."
            )
        change = enough or suspects[0]
        others = () if enough else self._reverting(changes[: len(changes) - bad]).releases
        old = Point(self._commit, (*others, f"{change.what}=={change.before}"))
        if change.now is None:
            return Releases(old, Point(self._commit, others), change, [], True)
        between = self._between(change)
        versions = [str(change.before), *(between or ()), change.now]
        points = [Point(self._commit, (*others, f"{change.what}=={version}")) for version in versions]
        good, bad = self._narrow(points)
        return Releases(points[good], points[bad], change, versions[good + 1 : bad + 1], between is not None)

    def _reverting(self, changes: Sequence[EnvironmentChange]) -> Point:
        return Point(self._commit, tuple(f"{change.what}=={change.before}" for change in changes))

    def _narrow(self, points: Sequence[Point]) -> tuple[int, int]:
        """The first is good and the last is bad. Returns the places of the nearest two that are."""
        good, bad, skipped = 0, len(points) - 1, set[int]()
        while (left := set(range(good + 1, bad)) - skipped) and len(skipped) < MOST_SKIPS:
            at = min(left, key=lambda place: abs(2 * place - good - bad))
            mark = self._judge.mark(points[at])
            good, bad = at if mark is Mark.GOOD else good, at if mark is Mark.BAD else bad
            skipped |= {at} if mark is Mark.SKIP else set()
        return good, bad

    def _between(self, change: EnvironmentChange) -> list[str] | None:
        """The releases after the old one and before today's, which may be the lower."""
        if change.what not in self._versions:
            try:
                old, new = Version(str(change.before)), Version(str(change.now))
                self._versions[change.what] = self._ask_pip(change.what, old, new)
            except InvalidVersion:
                self._versions[change.what] = None
        return self._versions[change.what]

    def _ask_pip(self, name: str, old: Version, new: Version) -> list[str] | None:
        """In the cell's container, since what is on offer depends on its Python and its settings."""
        runs, today = self._judge.runs, f"{name}=={new}"
        matrix, selection = runs.check_out(self._commit), runs.request.selection
        group = matrix.groups[selection.groups[0]]
        options = sources([today], [group.images[selection.targets[0]]], matrix.root)
        options += " --pre" * (old.is_prerelease or new.is_prerelease)
        output = runs.shell(
            Point(self._commit, (today,)),
            f"{to_root(group, matrix.root)}; pip index versions {shlex.quote(name)} {options}",
        )
        if not (listed := re.search(r"Available versions: (.*)", output)):
            return None
        versions = sorted(map(Version, listed[1].strip().split(", ")), reverse=new < old)
        low, high = sorted(Version(end.public) for end in (old, new))
        return [str(v) for v in versions if low < Version(v.public) < high and v.local in (old.local, new.local)]
