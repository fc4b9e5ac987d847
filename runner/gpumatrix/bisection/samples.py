"""Reads from a run's report what became of the test."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpumatrix.agent.node_ids import is_within
from gpumatrix.agent.worker.own_code import COMPLAINT
from gpumatrix.causes.classify import Causes
from gpumatrix.errors import UsageError
from gpumatrix.events.json_files import FILE_NAME, Records, read_report
from gpumatrix.events.types import RED, Outcome
from gpumatrix.reports.escaping import one_line
from gpumatrix.reports.json_report import ResultRecord, TryRecord
from gpumatrix.verdict.compare import environment_of, lasting_name
from gpumatrix.verdict.judge import NO_MATCH
from gpumatrix.verdict.model import CellEnvironment, CellStatus, CellVerdict

ABSENT = "has no such test"
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(?=:|$)")
_VARYING = re.compile(r"0x[0-9a-f]+|\S*/\S+|-?\d[\d.,e+-]*|\bnan\b|\binf\b")


class Failure(NamedTuple):
    kind: str  # its cause, or else its exception; failures of two kinds are taken to have different reasons
    message: str

    @property
    def wording(self) -> str:
        """The start of its message, without what differs from run to run."""
        return _VARYING.sub("#", self.message)[:40]


class Place(NamedTuple):
    group: str
    entry: str | None
    runtime: str | None
    host: str | None


@dataclass
class Sample:
    """What one run showed."""

    tries: list[Failure | None] = field(default_factory=list)  # None for a pass
    why: str = ""  # there are none
    detail: str = ""
    is_the_machines: bool = False  # fault
    test: str | None = None  # its lasting name, if it was collected
    seconds: float = 0.0  # of one try
    place: Place | None = None
    environment: CellEnvironment | None = None
    log: Path | None = None


def read_sample(out: Path, output: str, test: str, case: str | None, repeat: int, causes: Causes) -> Sample:
    """Of several results within `test`, it takes a red one."""
    if not (out / FILE_NAME).exists():
        said = output.rpartition("gpumatrix: ")[2].strip()
        return Sample(why=f"cannot be run: {one_line(said)}", is_the_machines=_is_machines(output, causes))
    problems, cells, results = read_report(out / FILE_NAME, {"cells": CellVerdict, "results": ResultRecord}, _fold)
    texts = [cell.detail for cell in cells] + [each.output for result in results for each in result.tries or ()]
    if found := re.search(f"{COMPLAINT}(.*)", "\n".join(filter(None, texts))):
        raise UsageError(
            f"The commits' own code would not be tested: {found[1]}. Add `install: true` to the `image` of an "
            "uncommitted copy of the matrix, and name that with --matrix. For plain Python, `--env PYTHONPATH=FOLDER` "
            "will do."
        )
    by_key = {cell.key: cell for cell in cells}
    samples = [
        _of_result(name, result, by_key[result.target, result.group], out, repeat, causes)
        for name, result in _own_results(results, test, case)
    ]
    best = max(samples, key=lambda sample: (any(sample.tries), len(sample.tries)), default=None)
    # A test may pass or skip for want of its GPU, and the cell then says so.
    spoiled = [cell for cell in cells if cell.reason and cell.status in (CellStatus.INCOMPLETE, CellStatus.FAILED)]
    lost = [problem for problem in problems if problem != NO_MATCH and not problem.startswith("no selected test")]
    if best and (any(best.tries) or best.is_the_machines or not (spoiled or lost)):
        return best
    if lost:
        return Sample(why=one_line(lost[0]), is_the_machines=True)
    return _of_cell(spoiled[0], out, repeat, causes) if spoiled else Sample(why=ABSENT)


def _fold(records: Records) -> tuple[list[str], list[CellVerdict], list[ResultRecord]]:
    lists: dict[str, list[Any]] = {"head": [], "cells": [], "results": []}
    for key, record in records:
        lists[key].append(record)
    return lists["head"][0]["problems"], lists["cells"], lists["results"]


def _own_results(results: list[ResultRecord], test: str, case: str | None) -> list[tuple[str, ResultRecord]]:
    named: dict[tuple[str, str | None], dict[str, ResultRecord]] = {}
    for result in results:
        session = named.setdefault((result.group, result.entry), {})
        session[lasting_name(result.test, session)] = result
    own = [
        (name, result)
        for session in named.values()
        for name, result in session.items()
        if is_within(name, test) or is_within(test, name)  # the second for a file that could not be imported
    ]
    # Where no case has those values, the whole function runs.
    return own if case is None or len(own) == 1 else [each for each in own if f"--case {case}" in each[1].repro]


def _of_result(name: str, result: ResultRecord, cell: CellVerdict, out: Path, repeat: int, causes: Causes) -> Sample:
    words = shlex.split(result.repro)
    place = Place(result.group, result.entry, cell.runtime, words[words.index("--on") + 1] if "--on" in words else None)
    sample = Sample(seconds=result.duration, place=place, environment=environment_of(cell))
    sample.test = name if "::" in name else None
    tries: list[TryRecord | ResultRecord] = [each for each in result.tries or () if not (each.crowded or each.remark)]
    is_red = result.outcome in RED or result.outcome is Outcome.WAIVED
    # A file is imported only once, and a metric is judged over all the tries.
    if not tries or "::" not in name or (is_red and not any(each.outcome in RED for each in tries)):
        tries = [result] * repeat
    for each in tries:
        message = one_line((each.message or each.outcome.value).partition("\n")[0])
        if each.outcome is Outcome.PASSED:
            sample.tries.append(None)
        elif each.outcome not in RED and each.outcome is not Outcome.WAIVED:
            sample.why = f"reports the test as {each.outcome.value}: {message}"
            sample.is_the_machines = each.outcome is Outcome.MISSING
        elif _is_machines_cause(each.cause, causes):
            sample.why, sample.is_the_machines = f"{each.cause}: {message}", True
        else:
            sample.tries.append(Failure(_kind(each.outcome, each.cause, message), message))
    sample.is_the_machines &= not sample.tries
    sample.log = next((out / each.log for each in result.tries or () if each.log and each.outcome in RED), None)
    return sample


def _kind(outcome: Outcome, cause: str | None, message: str) -> str:
    exception = "AssertionError" if message.startswith("assert ") else "".join(_EXCEPTION.findall(message)[:1])
    if cause == "collection":
        return f"{cause} {exception}"
    return cause or (outcome.value if outcome in (Outcome.CRASHED, Outcome.TIMEOUT) else exception)


def _of_cell(cell: CellVerdict, out: Path, repeat: int, causes: Causes) -> Sample:
    reason, detail = one_line(cell.reason or ""), cell.detail or ""
    sample = Sample(detail=detail, place=Place(cell.group, None, cell.runtime, None), log=out / "report.md")
    is_build = cell.runtime is not None and cell.image is None
    if _is_machines(f"{reason}\n{detail}", causes):
        sample.why, sample.is_the_machines = reason, True
    elif cell.status is CellStatus.FAILED:  # in setup, or in a conftest
        last_line = one_line(detail.strip().rpartition("\n")[2].removeprefix("E "))
        sample.tries = [Failure(_VARYING.sub("#", reason)[:60], f"{last_line or reason}")] * repeat
        sample.environment = environment_of(cell)
    elif is_build:
        sample.why = f"does not build: {reason}"
    else:
        sample.why, sample.is_the_machines = reason, not reason.startswith("no test")
    return sample


def _is_machines(output: str, causes: Causes) -> bool:
    found = causes.explain([], output)
    return found is not None and _is_machines_cause(found.cause, causes)


def _is_machines_cause(cause: str | None, causes: Causes) -> bool:
    """A collective is retried too, but it fails for the code's reasons as often as for the machine's."""
    return cause in ("disk-full", "auth") or (causes.is_transient(cause) and cause != "nccl")
