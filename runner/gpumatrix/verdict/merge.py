"""Puts together what several runs did in one cell: its shards, a retried job, a resumed run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from gpumatrix.agent.node_ids import is_within, match
from gpumatrix.events.types import EVERYTHING, RED, Attempt, Outcome, PlannedTest, Scope
from gpumatrix.verdict.mergeable import cell_disagreement
from gpumatrix.verdict.runs import CellProblem, RunPart

_File = tuple[str | None, str]  # entry, path


class MergedTest(msgspec.Struct, gc=False):
    """One planned test, and all that any run saw of it."""

    planned: PlannedTest
    part: RunPart  # the last one that ran it, or else the first that planned it
    attempts: list[Attempt] = msgspec.field(default_factory=list)
    due: bool = False  # it is in a shard that one of the runs was to run
    gone: bool = False  # the GPUs that it needs do not have this case


class MergedCell(msgspec.Struct, frozen=True):
    parts: Sequence[RunPart]
    collected: list[str]  # the ids of all its tests, those of other jobs' shards too
    tests: list[MergedTest]
    problems: list[CellProblem]
    whole: bool  # it holds every shard, so the cell as a whole can be judged
    has_plan: bool
    filtered: bool  # it may have tests beyond these
    is_merge: bool
    partial: bool  # filters left out some of the tests that the verdict is about

    @property
    def counted_parts(self) -> Sequence[RunPart]:
        """Without those that a retry replaced."""
        return list({id(test.part): test.part for test in self.tests}.values()) or self.parts[-1:]


def merge(parts: Sequence[RunPart], *, all_shards: bool, only: Sequence[str] = ()) -> MergedCell:
    """With `all_shards`, a shard that no run covers is absent; without, it is another job's business."""
    # The first shard's ids name the tests, since those of a set of objects differ from shard to shard.
    parts = sorted(parts, key=lambda part: (part.shard[0], part.run.header.time))
    tests = _merged_tests(parts, all_shards)
    with_plan = [part for part in parts if part.plan is not None]
    valid = []  # without the tries whose collection a retry has made good
    for part in with_plan:
        if files := _imported_later(part, with_plan):
            tests = [test for test in tests if _is_still_shown(test, files)]
        else:
            valid.append(part)
    problems = _own_problems(parts) + _disagreements(with_plan, valid) + (_absent_shards(parts) if all_shards else [])
    if only:
        tests = [test for test in tests if any(is_within(test.planned.id, name) for name in only)]
    is_narrowed = all(part.run.header.filtered for part in with_plan or parts)
    partial = is_narrowed and not _leave_nothing_out(with_plan, only or [EVERYTHING])
    return MergedCell(
        parts,
        [test.planned.id for test in tests],
        tests if all_shards else [test for test in tests if test.due],
        problems,
        whole=all_shards or any(part.shard[1] == 1 for part in parts),
        has_plan=bool(with_plan),
        filtered=bool(only) or partial or (is_narrowed and not tests),
        is_merge=all_shards,
        partial=partial,
    )


def _merged_tests(parts: Sequence[RunPart], all_shards: bool) -> list[MergedTest]:
    tests: list[MergedTest] = []
    plan, by_place = None, tests
    for part in parts:
        if part.tests is not plan:  # shards share one list
            plan, by_place = part.tests, _find_or_add(part, tests)
        index = part.shard[0]
        for test, planned in () if all_shards else zip(by_place, plan, strict=True):
            test.due = test.due or planned.shard == index
        for place in part.gone:
            by_place[place].gone = True
        for attempt in part.attempts:
            test = by_place[attempt.test]
            test.attempts.append(attempt)
            test.part = part
    return [test for test in tests if not test.gone or any(a.outcome is not Outcome.UNFIT for a in test.attempts)]


def places_in(theirs: Sequence[PlannedTest], mine: Sequence[PlannedTest]) -> list[int | None]:
    """Where each of `theirs` is in `mine`, though its id may differ."""

    def names(tests: Sequence[PlannedTest]) -> list[tuple[str, str, str]]:
        return [(f"{test.entry}\0{test.function}", test.case, f"{test.entry}\0{test.id}") for test in tests]

    return match(names(theirs), names(mine))


def _find_or_add(part: RunPart, tests: list[MergedTest]) -> list[MergedTest]:
    """The merged test for each place in the part's plan. Those that `tests` lacks are appended to it."""
    known = [test.planned for test in tests]
    if not known:
        tests += [MergedTest(planned, part) for planned in part.tests]
    if not known or known == part.tests:
        return list(tests)
    places = places_in(part.tests, known)
    found = [MergedTest(new, part) if at is None else tests[at] for new, at in zip(part.tests, places, strict=True)]
    tests.extend(test for test, at in zip(found, places, strict=True) if at is None)
    return found


def _imported_later(part: RunPart, planned: Sequence[RunPart]) -> dict[_File, float]:
    """The files that this try could not collect and its shard's last try could, with that try's time."""
    last = next(other for other in reversed(planned) if other.shard == part.shard)
    if last is part or part.listing.commands:
        return {}
    files = {(test.entry, test.id) for test in part.tests if "::" not in test.id}
    return {
        (entry, file): last.run.header.time
        for entry, file in files - {(test.entry, test.id) for test in last.tests}
        if any(test.entry == entry and is_within(test.id, file) for test in last.tests)
    }


def _is_still_shown(test: MergedTest, imported_later: Mapping[_File, float]) -> bool:
    """A file's tests take its place, but its failure is still shown, as flaky."""
    when = imported_later.get((test.planned.entry, test.planned.id))
    if when is None:
        return True
    failed = any(attempt.outcome in RED for attempt in test.attempts)
    if failed and test.attempts[-1].time != when:
        test.attempts.append(Attempt(Outcome.PASSED, time=when))
    return failed


def _own_problems(parts: Sequence[RunPart]) -> list[CellProblem]:
    """For each shard and filter, those of its latest try that came to an end."""
    tries: dict[tuple[tuple[int, int], str | None], list[RunPart]] = defaultdict(list)
    for part in parts:
        tries[part.shard, part.run.header.request if part.run.header.filtered else None].append(part)
    problems = []
    for same in tries.values():
        last = next((part for part in reversed(same) if _came_to_an_end(part)), same[-1])
        problems += last.problems
        problems += [p for part in same if part is not last and part.run.resumed for p in part.problems if p.lasting]
        if not _came_to_an_end(last):
            problems.append(CellProblem("incomplete", _why_unfinished(last)))
    return list(dict.fromkeys(problems))


def _came_to_an_end(part: RunPart) -> bool:
    return part.finished is not None and (part.run.ended or part.run.resumed)


def _why_unfinished(part: RunPart) -> str:
    if part.run.interrupted:
        return "the run was interrupted"
    if part.run.ended and part.run.problems:
        return part.run.problems[0].partition("\n")[0]
    index, count = part.shard
    return f"{'the run' if count == 1 else f'shard {index}/{count}'} ends early: it was killed, or its log is cut off"


def _disagreements(planned: Sequence[RunPart], valid: Sequence[RunPart]) -> list[CellProblem]:
    problems = [CellProblem("incomplete", reason)] if (reason := cell_disagreement(planned)) else []
    sharded = [part for part in valid if part.shard[1] > 1]
    for part in sharded[1:]:
        if reason := _shard_difference(sharded[0], part):
            names = ["{} ({}/{})".format(one.run.name, *one.shard) for one in (sharded[0], part)]
            return [*problems, CellProblem("incomplete", f"the shards in {names[0]} and {names[1]} {reason}")]
    return problems


def _shard_difference(one: RunPart, other: RunPart) -> str | None:
    assert one.plan is not None and other.plan is not None
    if one.shard[1] != other.shard[1]:
        return "split the tests into different numbers of shards"
    if one.plan.collection != other.plan.collection:
        odd = sorted({test.id for test in one.tests} ^ {test.id for test in other.tests})
        return "collected different tests" + (f", such as {odd[0]}" if odd else "")
    if one.plan.digest != other.plan.digest:
        return "followed different plans: give every shard the same --history"
    return None


def _absent_shards(parts: Sequence[RunPart]) -> list[CellProblem]:
    if any(part.shard[1] == 1 and not part.run.header.filtered for part in parts):
        return []
    count = max(part.shard[1] for part in parts)
    present = {part.shard[0] for part in parts if part.shard[1] == count}
    absent = [f"{index}/{count}" for index in range(1, count + 1) if index not in present]
    if not absent:
        return []
    named = ", ".join(absent[:8]) + (f" and {len(absent) - 8} more" if len(absent) > 8 else "")
    return [CellProblem("incomplete", f"shard {named} is absent" if len(absent) == 1 else f"shards {named} are absent")]


def collects(scope: Scope, entry: str | None, name: str) -> bool:
    """Whether all the tests within that name were collected, though pytest may then have deselected some."""
    return not scope.one_case and _has_entry(scope, entry) and any(is_within(name, asked) for asked in scope.within)


def _leave_nothing_out(planned: Sequence[RunPart], names: Sequence[str]) -> bool:
    """Whether every test within those names is in the plan of one of them."""
    if any(not part.run.header.filtered or part.listing.commands for part in planned):
        return True
    scopes = [(part, part.run.scope) for part in planned]
    for entry in {entry for part in planned if part.plan for entry in part.plan.entries}:
        seen = {test.id for part, scope in scopes if _has_entry(scope, entry) for test in part.tests}
        for name in names:
            is_one_test = name in seen and "::" in name
            if not is_one_test and not any(_lacks_nothing(part, scope, entry, name, seen) for part, scope in scopes):
                return False
    return bool(planned)


def _has_entry(scope: Scope, entry: str | None) -> bool:
    return not scope.entries or entry in scope.entries


def _lacks_nothing(part: RunPart, scope: Scope, entry: str | None, name: str, seen: set[str]) -> bool:
    left_out = part.plan.deselected if part.plan and scope.deselects else ()
    is_made_up_for = all(test in seen for test in left_out if is_within(test, name))
    return not scope.failed and collects(scope, entry, name) and is_made_up_for
