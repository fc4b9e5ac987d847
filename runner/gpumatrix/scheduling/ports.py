"""What the scheduler is given, what it is told, and what it can ask for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from gpumatrix.agent.protocol import CoverageOptions, Message
from gpumatrix.causes.classify import Causes
from gpumatrix.events.types import Outcome, WarningLimit
from gpumatrix.hardware.gpus import Gpu, Usage
from gpumatrix.history import SessionHistory
from gpumatrix.matrix.model import Target
from gpumatrix.planning.selection import CellKey, Choice, Narrowing
from gpumatrix.planning.shards import Plan
from gpumatrix.planning.tests import Test


@dataclass(frozen=True)
class Job:
    """One cell to run."""

    choice: Choice
    narrowing: Narrowing = field(default_factory=Narrowing)
    shard: tuple[int, int] = (1, 1)
    # For each entry: the seconds that all shards split by; those that are best known here; and all that is known.
    durations: Sequence[Mapping[str, float]] = ()
    timings: Sequence[Mapping[str, float]] = ()
    records: Sequence[SessionHistory] = ()
    today: int = 0
    seed: int = 0  # for plugins that shuffle: alike in all shards
    secrets: Mapping[str, str] = field(default_factory=dict)
    other_targets: Sequence[Target] = ()
    keep: Callable[[list[Test]], list[Test]] = list  # which of the collected tests are planned
    finished: Callable[[Plan], set[int]] | None = None  # which tests an interrupted run has results for
    repeat: int = 1
    plan_only: bool = False
    stops_early: bool = False  # under --maxfail
    is_waived: Callable[[str], bool] = lambda _: False  # by a test's id

    @property
    def side_by_side(self) -> bool:
        """Whether several of its tests may run at once."""
        group = self.choice.group
        return not group.commands and (group.workers != 1 or len(self.choice.gpus) >= 2 * group.gpus)

    @property
    def retries_in_place(self) -> bool:
        group = self.choice.group
        return group.retries > 0 and self.repeat == 1 and group.isolate != "test" and not group.commands

    @property
    def keeps_order(self) -> bool:
        """Whether its tests start in pytest's order, whatever history says."""
        group = self.choice.group
        return not self.side_by_side or (group.has_sole_worker and group.worker_split == "file")


@dataclass(frozen=True)
class ImageReady:
    cell: CellKey
    error: str | None = None


@dataclass(frozen=True)
class Said:
    station: int
    messages: list[Message]


@dataclass(frozen=True)
class Ended:
    station: int
    reason: str
    detail: str = ""
    out_of_memory: bool = False


@dataclass(frozen=True)
class Sampled:
    uuid: str
    usage: Usage
    at: float


News = ImageReady | Said | Ended | Sampled


class Machine(Protocol):
    """No call waits: what comes of it arrives as News. Each `start` ends in one `Ended`."""

    cores: int

    def start(self, station: int, cell: CellKey, gpus: Sequence[Gpu]) -> None: ...

    def send(self, station: int, message: Message) -> None: ...

    def stop(self, station: int) -> None: ...

    def host_pid(self, station: int) -> int | None: ...

    def look_at(self, uuid: str) -> Usage: ...

    def free_ram_mib(self) -> int | None: ...

    def lease(self, uuid: str, purpose: str) -> bool: ...

    def release(self, uuid: str) -> None: ...

    def holder(self, uuid: str) -> str: ...


@dataclass(frozen=True)
class CollectionSummary:
    """What a cell's collections found beside the tests."""

    visited: list[str]  # files
    deselected: list[str]
    patterns: list[str]  # what the suite calls a test file
    junit: list[str]  # where pytest was told to write its own
    coverage: list[CoverageOptions]  # for each entry that measures
    max_warnings: list[WarningLimit]


class Journal(Protocol):
    def say(self, text: str) -> None: ...

    def record(self, cell: CellKey, kind: str, fields: dict[str, Any]) -> None: ...

    def planned(self, cell: CellKey, plan: Plan, to_run: int, fields: dict[str, Any]) -> None: ...

    def revised(self, cell: CellKey, new: Sequence[Test], shard: int, gone: Sequence[int], growth: int) -> None: ...

    def test_started(self, cell: CellKey, worker: int, test: Test) -> None: ...

    def test_finished(
        self, cell: CellKey, worker: int, test: Test, outcome: Outcome, final: bool, fields: dict[str, Any]
    ) -> None: ...


@dataclass(frozen=True)
class World:
    machine: Machine
    journal: Journal
    causes: Causes
    clock: Callable[[], float]
