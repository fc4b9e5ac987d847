"""Compares a verdict with its baseline: which results are new, and what changed underneath them."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace

import msgspec

from gpumatrix.events.types import NOT_RUN, RED, Outcome, SessionKey
from gpumatrix.verdict import model
from gpumatrix.verdict.metrics import EarlierMetrics
from gpumatrix.verdict.model import CARRIED_SECONDS, AbsentTest, CellVerdict, ChangeKind, EarlierResult, Result, Verdict
from gpumatrix.verdict.repro import bisect_command
from gpumatrix.verdict.runs import CellKey

# A test is much slower or hungrier if it grew by both the factor and the amount.
_SLOWER_FACTOR, _SLOWER_SECONDS = 2.0, 2.0
_HUNGRIER_FACTOR, _HUNGRIER_MIB = 1.5, 512
_PASSED = Outcome.PASSED  # looking up a member takes long, for what is done once for each test
_NEAR_THE_GPU = re.compile(r"torch|triton|jax|tensorflow|cupy|numba|cuda|nccl|flash|transformers|numpy")
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")

_ResultsByName = Mapping[SessionKey, Mapping[str, Result]]
_Difference = tuple[str, str | None, str | None, bool]  # an EnvironmentChange without its cells


class Baseline(msgspec.Struct, frozen=True):
    stamp: model.RunStamp
    run_ids: frozenset[str]
    environments: Mapping[CellKey, model.CellEnvironment]
    tests: Mapping[SessionKey, Mapping[str, EarlierResult]]  # by lasting name
    metrics: EarlierMetrics = EarlierMetrics("", {})


def compare(verdict: Verdict, baseline: Baseline, waiting: Container[CellKey] = ()) -> Verdict:
    """Its results are changed in place."""
    now = model.RunStamp(verdict.commit, min((run.started for run in verdict.runs), default=baseline.stamp.started))
    named: defaultdict[SessionKey, dict[str, Result]] = defaultdict(dict)
    for result in verdict.results:
        tests = named[result.target, result.group, result.entry]
        tests[lasting_name(result.test, tests)] = result
    _add_past_and_change(verdict, named, baseline, now)
    absences, carried = _without_result(verdict, named, baseline, now)
    absences = [absence for absence in absences if (absence.target, absence.group) not in waiting]
    changed = [result for result in verdict.results if result.change]
    absences += [
        AbsentTest(r.target, r.group, r.entry, r.test, ": ".join(filter(None, (f"now {r.outcome.value}", r.message))))
        for r in changed
        if r.outcome in NOT_RUN
    ]
    counts = Counter(kind for result in changed if result.change for kind in result.change.kinds)
    counts[ChangeKind.NO_LONGER_RUNS] = len(absences)
    not_run = {session[:2] for session in carried} - {cell.key for cell in verdict.cells if cell.counts}
    comparison = model.Comparison(
        baseline.stamp,
        {kind: counts[kind] for kind in ChangeKind if counts[kind]},
        _environment_changes(verdict.cells, changed, baseline),
        absences,
        [known for key, known in baseline.environments.items() if key in not_run],
        carried,
    )
    return replace(verdict, comparison=comparison)


def _add_past_and_change(verdict: Verdict, named: _ResultsByName, baseline: Baseline, now: model.RunStamp) -> None:
    model_of = model_lookup(verdict.cells)
    again = any(run.id in baseline.run_ids for run in verdict.runs)

    @functools.cache
    def extended(past: model.Past, outcome: Outcome, counted: bool) -> model.Past:
        # A run that is resumed, or merged a second time, is still one run.
        return (msgspec.structs.replace(past, outcomes=past.outcomes[:-1]) if counted else past).then(outcome, now)

    for session, results in named.items():
        known = baseline.tests.get(session, {})
        others = {key[0]: tests for key, tests in baseline.tests.items() if key[1:] == session[1:]}
        for name, result in results.items():
            before = known.get(name)
            counted = again and before is not None and before.carried_since is None
            result.past = extended(before.past if before else model.NO_PAST, result.outcome, counted)
            if kinds := _kinds(result, before):
                elsewhere = None
                if before is None and (elsewhere := _where_it_ran(name, others)):
                    before = others[elsewhere][name]
                result.change = model.Change(kinds, before, model_of(result.gpus), elsewhere)
                good = result.past.last_passed and result.past.last_passed.commit
                if ChangeKind.NEW_FAILURE in kinds and good and now.commit:
                    result.bisect = bisect_command(result.repro, good, now.commit)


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
    verdict: Verdict, named: _ResultsByName, baseline: Baseline, now: model.RunStamp
) -> tuple[list[AbsentTest], dict[SessionKey, dict[str, EarlierResult]]]:
    """The baseline's tests that have no result now: those to report, and those to carry on to the next baseline."""
    cells = {cell.key: cell for cell in verdict.cells}
    absences: list[AbsentTest] = []
    carried = {}
    for session, known in baseline.tests.items():
        present, cell = named.get(session, {}), cells.get(session[:2])
        lacking = {name: before for name, before in known.items() if name not in present}
        ran = [name for name, before in lacking.items() if before.outcome not in NOT_RUN]
        if cell is None:
            absences += [
                AbsentTest(*session, name, "the matrix no longer has its group on this target") for name in ran
            ]
        elif cell.whole:
            # A file that could not be imported was a result itself, and its tests have taken its place.
            files = {name.partition("::")[0] for name in present} if ran else set()
            absences += [AbsentTest(*session, name, _why_gone(name, present)) for name in ran if name not in files]
        else:
            if not cell.counts and cell.status is not model.CellStatus.DESELECTED:
                recent = (name for name in ran if lacking[name].carried_since is None)
                absences += [
                    AbsentTest(*session, name, f"its group is {cell.status.value} on this target") for name in recent
                ]
            if kept := dict(_carried(lacking, baseline.stamp, now)):
                carried[session] = kept
    return absences, carried


def _why_gone(name: str, present: Mapping[str, Result]) -> str:
    if file := present.get(name.partition("::")[0]):
        return "its file now skips on import" if file.outcome is Outcome.SKIPPED else "its file cannot be imported"
    return "no longer collected"


def _carried(
    tests: Mapping[str, EarlierResult], baseline: model.RunStamp, now: model.RunStamp
) -> Iterator[tuple[str, EarlierResult]]:
    for name, before in tests.items():
        since = baseline.started if before.carried_since is None else before.carried_since
        if now.started - since < CARRIED_SECONDS:
            yield name, msgspec.structs.replace(before, carried_since=since)


def _environment_changes(
    cells: Sequence[CellVerdict], changed: Sequence[Result], baseline: Baseline
) -> list[model.EnvironmentChange]:
    # A cell that the baseline lacks is compared with the one in which its failing tests ran before.
    stand_ins = {(r.target, r.group): (r.change.elsewhere, r.group) for r in changed if r.change and r.change.elsewhere}
    found: defaultdict[_Difference, list[CellKey]] = defaultdict(list)
    for cell in cells:
        before = baseline.environments.get(cell.key) or baseline.environments.get(stand_ins.get(cell.key, cell.key))
        if before is not None and cell.counts:
            for difference in _differences(before, environment_of(cell)):
                found[difference].append(cell.key)
    changes = [model.EnvironmentChange(*difference, tuple(keys)) for difference, keys in found.items()]
    return sorted(changes, key=_likeliest_first)


def changes_between(before: model.CellEnvironment, now: model.CellEnvironment) -> list[model.EnvironmentChange]:
    return sorted((model.EnvironmentChange(*each, ()) for each in _differences(before, now)), key=_likeliest_first)


def _likeliest_first(change: model.EnvironmentChange) -> tuple[bool, ...]:
    if not change.is_package:
        return ()
    return not _NEAR_THE_GPU.search(change.what), change.what.startswith("nvidia"), not (change.before and change.now)


def _differences(before: model.CellEnvironment, now: model.CellEnvironment) -> Iterator[_Difference]:
    differing = [what for what, value in now.on.items() if before.on.get(what, value) != value]
    for what in differing:
        if not (what == "image digest" and "image" in differing):
            yield what, before.on[what], now.on[what], False
    for name in sorted(before.packages.keys() | now.packages.keys()) if before.packages and now.packages else ():
        if before.packages.get(name) != now.packages.get(name):
            yield name, before.packages.get(name), now.packages.get(name), True


def environment_of(cell: CellVerdict) -> model.CellEnvironment:
    on = {
        "GPU": ", ".join(model.models(gpu.name for gpu in cell.gpus)),
        "driver": cell.driver,
        "CUDA": cell.cuda,
        "loaded CUDA": cell.loaded_cuda,
        "runtime": cell.runtime,
        # The process runtime's image is a folder, whose path differs from one CI job to the next.
        **({} if cell.runtime == "process" else {"image": cell.image, "image digest": cell.image_digest}),
        "Python": cell.python,
    }
    return model.CellEnvironment(*cell.key, {what: value for what, value in on.items() if value}, cell.packages)


def model_lookup(cells: Sequence[CellVerdict]) -> Callable[[tuple[str, ...]], str]:
    """From a result's UUIDs to the models of those GPUs."""

    @functools.cache
    def model_of(uuids: tuple[str, ...]) -> str:
        return ", ".join(model.models(gpu.name for cell in cells for gpu in cell.gpus if gpu.uuid in uuids))

    return model_of


def lasting_name(test: str, taken: Container[str]) -> str:
    """An address in an id differs from run to run, so such cases go by their order."""
    if not test.isascii():
        test = test.encode(errors="backslashreplace").decode()  # as report.json has a lone surrogate
    if "0x" not in test or not _ADDRESS.search(test):
        return test
    name = masked = _ADDRESS.sub("0x...", test)
    number = 1
    while name in taken:
        number += 1
        name = f"{masked} #{number}"
    return name
