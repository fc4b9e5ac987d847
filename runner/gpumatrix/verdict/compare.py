"""Sets a verdict beside its baseline: what is new, and what changed underneath."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import msgspec

from gpumatrix.events.types import NOT_RUN, RED, Outcome
from gpumatrix.verdict.model import (
    AbsentTest,
    Baseline,
    CellEnvironment,
    CellStatus,
    CellVerdict,
    Change,
    ChangeKind,
    Comparison,
    EarlierResult,
    EnvironmentChange,
    Past,
    Result,
    RunStamp,
    SessionKey,
    Verdict,
    lasting_name,
    model_names,
    setting,
)
from gpumatrix.verdict.runs import CellKey

# A test is much slower or hungrier if it grew by both the factor and the amount.
_SLOWER_FACTOR, _SLOWER_SECONDS = 2.0, 2.0
_HUNGRIER_FACTOR, _HUNGRIER_MIB = 1.5, 512
_CARRIED_SECONDS = 30 * 24 * 3600
_NO_PAST = Past()
_PASSED = Outcome.PASSED  # looking up a member takes long, for what is done once for each test
_NEAR_THE_GPU = re.compile(r"torch|triton|jax|tensorflow|cupy|numba|cuda|nccl|flash|transformers|numpy")

_Named = Mapping[SessionKey, Mapping[str, Result]]


def compare(verdict: Verdict, baseline: Baseline) -> Verdict:
    """Fills in the `past` and `change` of its results."""
    now = RunStamp(verdict.commit, min((run.started for run in verdict.runs), default=baseline.moment.started))
    named: defaultdict[SessionKey, dict[str, Result]] = defaultdict(dict)
    for result in verdict.results:
        tests = named[result.target, result.group, result.entry]
        tests[lasting_name(result.test, tests)] = result
    _mark_results(verdict, named, baseline, now)
    absences, carried = _without_result(verdict, named, baseline, now)
    changed = [result for result in verdict.results if result.change]
    absences += [
        AbsentTest((r.target, r.group, r.entry), r.test, ": ".join(filter(None, (f"now {r.outcome.value}", r.message))))
        for r in changed
        if r.outcome in NOT_RUN
    ]
    counts = Counter(kind for result in changed if result.change for kind in result.change.kinds)
    counts[ChangeKind.NO_LONGER_RUNS] = len(absences)
    ran = {(cell.target, cell.group) for cell in verdict.cells if cell.counts}
    idle = {session[:2] for session in carried} - ran
    comparison = Comparison(
        baseline.moment,
        {kind: counts[kind] for kind in ChangeKind if counts[kind]},
        _shifts(verdict.cells, changed, baseline),
        absences,
        {key: known for key, known in baseline.settings.items() if key in idle},
        carried,
    )
    return replace(verdict, comparison=comparison)


def _mark_results(verdict: Verdict, named: _Named, baseline: Baseline, now: RunStamp) -> None:
    models = {gpu.uuid: gpu.name for cell in verdict.cells for gpu in cell.gpus}
    again = any(run.id in baseline.run_ids for run in verdict.runs)

    @functools.cache
    def gpu(uuids: tuple[str, ...]) -> str:
        return model_names([models[uuid] for uuid in uuids if uuid in models])

    @functools.cache
    def extended(past: Past, outcome: Outcome, counted: bool) -> Past:
        # A run that is resumed, or merged a second time, is still one run.
        return (past._replace(outcomes=past.outcomes[:-1]) if counted else past).then(outcome, now)

    for session, results in named.items():
        known = baseline.tests.get(session, {})
        others = {key[0]: tests for key, tests in baseline.tests.items() if key[1:] == session[1:]}
        for name, result in results.items():
            before = known.get(name)
            counted = again and before is not None and before.carried_since is None
            result.past = extended(before.past if before else _NO_PAST, result.outcome, counted)
            if kinds := _kinds(result, before):
                elsewhere = None
                if before is None and (elsewhere := _where_it_ran(name, others)):
                    before = others[elsewhere][name]
                result.change = Change(kinds, before, gpu(result.gpus), elsewhere)


def _where_it_ran(name: str, others: Mapping[str, Mapping[str, EarlierResult]]) -> str | None:
    ran = [target for target, tests in others.items() if name in tests and tests[name].outcome not in NOT_RUN]
    return min(ran, key=lambda target: others[target][name].outcome is not Outcome.PASSED, default=None)


def _kinds(result: Result, before: EarlierResult | None) -> tuple[ChangeKind, ...]:
    outcome = result.outcome
    if outcome in RED:
        return (ChangeKind.STILL_FAILING if before and before.past.last_ran in RED else ChangeKind.NEW_FAILURE,)
    if before is None:
        return ()
    if outcome is not _PASSED:
        stopped = outcome in (Outcome.SKIPPED, Outcome.UNFIT) and before.outcome not in NOT_RUN
        return (ChangeKind.NO_LONGER_RUNS,) if stopped else ()
    if before.past.failing_since:
        return (ChangeKind.FIXED,)
    kinds: tuple[ChangeKind, ...] = ()
    if before.outcome is _PASSED:
        seconds, peak = result.duration - result.setup_seconds, result.peak_memory_mib or 0
        if seconds >= before.seconds + _SLOWER_SECONDS and seconds >= before.seconds * _SLOWER_FACTOR:
            kinds += (ChangeKind.SLOWER,)
        was = before.peak_memory_mib
        if was and peak >= was + _HUNGRIER_MIB and peak >= was * _HUNGRIER_FACTOR and not result.inherited_peak:
            kinds += (ChangeKind.HUNGRIER,)
    return kinds


def _without_result(
    verdict: Verdict, named: _Named, baseline: Baseline, now: RunStamp
) -> tuple[list[AbsentTest], dict[SessionKey, dict[str, EarlierResult]]]:
    """The baseline's tests that have no result now: those to tell of, and those to remember."""
    cells = {(cell.target, cell.group): cell for cell in verdict.cells}
    absences: list[AbsentTest] = []
    carried = {}
    for session, known in baseline.tests.items():
        present, cell = named.get(session, {}), cells.get(session[:2])
        lacking = {name: before for name, before in known.items() if name not in present}
        ran = [name for name, before in lacking.items() if before.outcome not in NOT_RUN]
        if cell is None:
            absences += [AbsentTest(session, name, "its cell is no longer in the matrix") for name in ran]
        elif cell.whole:
            # A file that could not be imported was a result itself, and its tests have taken its place.
            files = {name.partition("::")[0] for name in present} if ran else set()
            absences += [AbsentTest(session, name, "no longer collected") for name in ran if name not in files]
        else:
            if not cell.counts and cell.status is not CellStatus.DESELECTED:
                recent = (name for name in ran if lacking[name].carried_since is None)
                absences += [AbsentTest(session, name, f"its cell is {cell.status.value}") for name in recent]
            if kept := dict(_carried(lacking, baseline.moment, now)):
                carried[session] = kept
    return absences, carried


def _carried(
    tests: Mapping[str, EarlierResult], baseline: RunStamp, now: RunStamp
) -> Iterator[tuple[str, EarlierResult]]:
    for name, before in tests.items():
        since = baseline.started if before.carried_since is None else before.carried_since
        if now.started - since < _CARRIED_SECONDS:
            yield name, msgspec.structs.replace(before, carried_since=since)


def _shifts(cells: Sequence[CellVerdict], changed: Sequence[Result], baseline: Baseline) -> list[EnvironmentChange]:
    # A cell that the baseline lacks is set beside the one in which its failing tests ran before.
    stand_ins = {(r.target, r.group): (r.change.elsewhere, r.group) for r in changed if r.change and r.change.elsewhere}
    found: defaultdict[tuple[str, str | None, str | None, bool], list[CellKey]] = defaultdict(list)
    for cell in cells:
        key = cell.target, cell.group
        before = baseline.settings.get(key) or baseline.settings.get(stand_ins.get(key, key))
        if before is not None and cell.counts:
            for difference in _differences(before, _setting(cell)):
                found[difference].append(key)
    shifts = [EnvironmentChange(*difference, tuple(keys)) for difference, keys in found.items()]
    return sorted(shifts, key=_likeliest_first)


def _likeliest_first(shift: EnvironmentChange) -> tuple[bool, ...]:
    if not shift.is_package:
        return ()
    return not _NEAR_THE_GPU.search(shift.what), shift.what.startswith("nvidia"), not (shift.before and shift.now)


def _setting(cell: CellVerdict) -> CellEnvironment:
    names = [gpu.name for gpu in cell.gpus]
    return setting(
        names, cell.driver, cell.cuda, cell.runtime, cell.image, cell.image_digest, cell.python, cell.packages
    )


def _differences(before: CellEnvironment, now: CellEnvironment) -> Iterator[tuple[str, str | None, str | None, bool]]:
    differing = [what for what, value in now.parts.items() if before.parts.get(what, value) != value]
    for what in differing:
        if not (what == "image digest" and "image" in differing):
            yield what, before.parts[what], now.parts[what], False
    for name in sorted(before.packages.keys() | now.packages.keys()) if before.packages and now.packages else ():
        if before.packages.get(name) != now.packages.get(name):
            yield name, before.packages.get(name), now.packages.get(name), True
