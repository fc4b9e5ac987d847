"""What an earlier report knows, and what follows from setting it beside a new verdict."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import msgspec

from gpumatrix.events.outcome import NOT_RUN, RED, Outcome

KEPT_RUNS = 20
LETTERS = {outcome: "k" if outcome is Outcome.FLAKY else outcome.value[0] for outcome in Outcome}
OUTCOMES = {letter: outcome for outcome, letter in LETTERS.items()}

_NOT_RUN_LETTERS = "".join(LETTERS[outcome] for outcome in NOT_RUN)
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")

Session = tuple[str, str, str | None]  # target, group, entry


class Moment(NamedTuple):
    commit: str | None
    started: float


class Past(NamedTuple):
    """One test in one cell, up to and including the report that holds this."""

    outcomes: str = ""  # a letter for each run, the oldest first
    failing_since: Moment | None = None  # these two outlast the letters
    ever_passed: bool = False

    def then(self, outcome: Outcome, now: Moment) -> Past:
        if outcome in NOT_RUN:
            since = self.failing_since
        else:
            since = (self.failing_since or now) if outcome in RED or outcome is Outcome.WAIVED else None
        passed = self.ever_passed or outcome in (Outcome.PASSED, Outcome.FLAKY)
        return Past((self.outcomes + LETTERS[outcome])[-KEPT_RUNS:], since, passed)

    @property
    def last_ran(self) -> Outcome | None:
        return OUTCOMES.get(self.outcomes.rstrip(_NOT_RUN_LETTERS)[-1:])


class Earlier(msgspec.Struct, frozen=True, gc=False):
    """A test's latest result in or before the baseline."""

    outcome: Outcome
    seconds: float  # without fixtures that other tests share
    peak_memory_mib: int | None
    gpu: str  # the model
    past: Past
    carried_since: float | None = None  # when it last had a result, if that was before the baseline


class Setting(NamedTuple):
    """What a cell's tests ran on."""

    parts: Mapping[str, str]  # by words such as GPU and driver; only those that are known
    packages: Mapping[str, str]


@dataclass(frozen=True)
class Baseline:
    moment: Moment
    run_ids: frozenset[str]
    settings: Mapping[tuple[str, str], Setting]
    tests: Mapping[Session, Mapping[str, Earlier]]  # by lasting name


class ChangeKind(str, Enum):
    NEW_FAILURE = "new-failure"
    STILL_FAILING = "still-failing"
    FIXED = "fixed"
    NO_LONGER_RUNS = "no-longer-runs"
    SLOWER = "slower"
    HUNGRIER = "hungrier"


class Change(NamedTuple):
    kinds: tuple[ChangeKind, ...]  # several only for a test that is both slower and hungrier
    before: Earlier | None  # None for a test that is new
    gpu: str  # the model that it ran on now
    elsewhere: str | None = None  # the target that `before` is from, if the baseline lacks the test on this one


class Absence(NamedTuple):
    session: Session
    test: str
    reason: str

    @property
    def where(self) -> str:
        return "/".join(filter(None, self.session))


class Shift(NamedTuple):
    """One thing that changed underneath some cells."""

    what: str
    before: str | None
    now: str | None
    is_package: bool
    cells: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Comparison:
    baseline: Moment
    counts: Mapping[ChangeKind, int] = field(default_factory=dict)  # no zeros
    shifts: Sequence[Shift] = ()
    absences: Sequence[Absence] = ()
    # Of cells that this report does not cover whole. A nightly group's past must outlast the day's reports.
    carried_settings: Mapping[tuple[str, str], Setting] = field(default_factory=dict)
    carried_tests: Mapping[Session, Mapping[str, Earlier]] = field(default_factory=dict)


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


def models(names: Iterable[str]) -> list[str]:
    """Of GPUs, without the maker's name."""
    return sorted({name.removeprefix("NVIDIA ") for name in names})


def model_names(names: Iterable[str]) -> str:
    return ", ".join(models(names))


def setting(
    gpus: Sequence[str],
    driver: str | None,
    cuda: str | None,
    runtime: str | None,
    image: str | None,
    digest: str | None,
    python: str | None,
    packages: Mapping[str, str],
) -> Setting:
    parts = {
        "GPU": model_names(gpus),
        "driver": driver,
        "CUDA": cuda,
        "runtime": runtime,
        # The process runtime's image is a folder, whose path differs from one CI job to the next.
        "image": None if runtime == "process" else image,
        "image digest": None if runtime == "process" else digest,
        "Python": python,
    }
    return Setting({what: str(value) for what, value in parts.items() if value}, dict(packages))
