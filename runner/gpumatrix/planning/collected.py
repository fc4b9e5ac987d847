"""A cell's collected tests, as the host knows them."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpumatrix.agent.protocol import CaseDetails, CollectedMessage, TryResult
from gpumatrix.matrix.gpu_spec import Need, gpu_count, read_need


class Test(Struct, frozen=True):
    entry: int
    id: str
    function: str
    case: str = ""  # a digest of its parameters' values
    family: str | None = None  # its id, less the parts that may go to other values in another process
    whole: bool = False  # its function's cases cannot be shared out safely
    need: Need | None = None
    together: str | None = None  # its xdist_group
    chain: str | None = None  # alike for the tests of files whose markers ask for an order
    timeout: float | None = None  # its own; 0 for no limit
    fixture: int = 0  # alike for tests of one entry that share their main fixture
    func_only: bool = False  # its own timeout leaves out its fixtures
    no_reuse: str | None = None  # why its file always runs
    measures: tuple[str, ...] = ()  # the fixtures by which it may record a timing
    settled: TryResult | None = None  # its result, where that is known without running it

    @property
    def key(self) -> tuple[int, str, str]:
        """The same in every process that collects it."""
        return self.entry, self.function, self.case

    @property
    def file(self) -> str:
        return self.function.partition("::")[0]


def from_collection(entry: int, collected: CollectedMessage) -> list[Test]:
    """The tests in pytest's order, and then one for each file that failed or was skipped."""
    tests = [_test(entry, *listed) for listed in collected["tests"]]
    return tests + [Test(entry, file["id"], file["id"], settled=file) for file in collected["files"]]


def from_commands(commands: Sequence[str]) -> list[Test]:
    seen: Counter[str] = Counter()
    tests = []
    for command in commands:
        seen[command] += 1
        name = command.strip() if seen[command] == 1 else f"{command.strip()} #{seen[command]}"
        tests.append(Test(0, name, name))
    return tests


def stabilise(first: Sequence[Test], second: Sequence[Test]) -> list[Test]:
    """Given two collections, name by position, and keep whole, the cases of each function that differs."""
    cases: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for side, tests in enumerate((first, second)):
        for test in tests:
            cases[test.function][side].add(test.case)
    positions: Counter[str] = Counter()
    stable = []
    for test in first:
        once, again = cases[test.function]
        if once != again and test.case:
            positions[test.function] += 1
            test = replace(test, case=f"#{positions[test.function]}", whole=True, family=test.function)
        stable.append(test)
    return stable


def _test(entry: int, node_id: str, case: str, details: CaseDetails, fixture: int) -> Test:
    function = details.get("function") or node_id.partition("[")[0]
    if not details:
        return Test(entry, node_id, function, case, fixture=fixture)
    test = Test(
        entry,
        node_id,
        function,
        case,
        family=details.get("family"),
        whole=details.get("ambiguous", False),
        together=details.get("together"),
        chain=details.get("chain"),
        fixture=fixture,
        func_only=details.get("func_only", False),
        no_reuse=details.get("no_reuse"),
        measures=tuple(details.get("measures", ())),
    )
    try:
        return replace(test, need=_need(details), timeout=_timeout(details.get("timeout")))
    except ValueError as error:
        return replace(test, settled={"outcome": "failed", "message": f"its marker is wrong: {error}"})


def _timeout(value: object) -> float | None:
    try:
        return None if value is None else max(0.0, float(str(value)))
    except ValueError:
        raise ValueError(f"timeout takes a number of seconds, not {value!r}") from None


def _need(details: CaseDetails) -> Need | None:
    if "needs" not in details and "num_gpus" not in details:
        return None
    need = read_need(details.get("needs", {}))
    count = gpu_count(details.get("num_gpus", 1), "num_gpus")
    return dataclasses.replace(need, count=count) if count > need.count else need
