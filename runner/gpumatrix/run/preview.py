"""`gpumatrix plan`: collects, and shows the shards without running a test."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpumatrix.causes.classify import Causes
from gpumatrix.checkout.activity import at_work
from gpumatrix.errors import ExitCode
from gpumatrix.events.outcome import Outcome
from gpumatrix.execution.jobs import jobs_for
from gpumatrix.execution.loop import run_jobs, stop_signals
from gpumatrix.execution.secrets import Masker, masker_for
from gpumatrix.hardware.inventory import read_inventory
from gpumatrix.output.remembering import history_for
from gpumatrix.planning.selection import CellKey, wanted_on
from gpumatrix.planning.shards import Plan
from gpumatrix.planning.tests import Test
from gpumatrix.reports.escaping import one_line
from gpumatrix.reports.progress import Progress, open_progress
from gpumatrix.reports.stream import SafeStream
from gpumatrix.run.request import Request, matrix_for, runtime_for, selection_for
from gpumatrix.run.timetable import as_text, timetable
from gpumatrix.verdict.judge import NO_MATCH


class _PlanJournal:
    def __init__(self, progress: Progress, masker: Masker) -> None:
        self._progress, self._masker = progress, masker
        self.plans: dict[CellKey, Plan] = {}
        self.statuses: set[str] = set()

    def say(self, text: str) -> None:
        self._progress.say(self._masker.text(text))

    def record(self, cell: CellKey, kind: str, fields: dict[str, Any]) -> None:
        if kind == "problem":
            self.statuses.add(fields["status"])
            self.say(f"[{'/'.join(cell)}] {fields['reason']}\n{fields['detail']}".rstrip())

    def planned(self, cell: CellKey, plan: Plan, to_run: int, fields: dict[str, Any]) -> None:
        self.plans[cell] = plan
        for test in plan.tests:
            if test.settled and test.settled["outcome"] == "failed":
                self.statuses.add("failed")
                self.say(f"[{'/'.join(cell)}] {one_line(test.id)} cannot run: {one_line(test.settled['message'])}")

    def revised(self, cell: CellKey, new: Sequence[Test], shard: int, gone: Sequence[int], growth: int) -> None:
        raise AssertionError("a plan runs no test")

    def test_started(self, cell: CellKey, worker: int, test: Test) -> None:
        raise AssertionError("a plan runs no test")

    def test_finished(
        self, cell: CellKey, worker: int, test: Test, outcome: Outcome, final: bool, fields: dict[str, Any]
    ) -> None:
        raise AssertionError("a plan runs no test")


def plan(request: Request, *, as_json: bool) -> ExitCode:
    matrix = matrix_for(request)
    selection = selection_for(request, matrix)
    choices = wanted_on(read_inventory(os.environ), matrix, selection)
    with open_progress(sys.stderr, os.environ) as progress, stop_signals() as stop, at_work(matrix):
        history = history_for(request, matrix, progress.say)
        jobs = [
            replace(job, plan_only=True, shard=request.shard or (1, job.choice.group.shards))
            for job in jobs_for(request, matrix, selection, choices, history, progress.say)
        ]
        masker = masker_for(matrix)
        journal = _PlanJournal(progress, masker)
        if absent := ", ".join(dict.fromkeys(c.target.name for c in choices if c.state == "unavailable")):
            progress.say(f"approximate for {absent}: collected without a GPU, since this machine has none that fits")
        run_jobs(jobs, runtime_for(request, matrix, progress.say), journal, Causes(), progress, stop)
        if stop.is_set():
            return ExitCode.INTERRUPTED
        planned = [(job, journal.plans[job.choice.key]) for job in jobs if job.choice.key in journal.plans]
        planned = [(job, plan) for job, plan in planned if plan.tests or not job.narrowing.filters]
        nothing_matches = selection.narrowing.must_match and not any(plan.tests for plan in journal.plans.values())
        if nothing_matches:
            progress.say(NO_MATCH)
    table = timetable(planned, request, masker.text)
    text = json.dumps(table, indent=1) if as_json else as_text(table, balanced_by_time=bool(request.history))
    if as_json or not journal.statuses or any(plan.tests for _, plan in planned):  # an empty table reads like a result
        SafeStream(sys.stdout).write(text + "\n")
    if "failed" in journal.statuses:
        return ExitCode.FAILED
    return ExitCode.INCOMPLETE if journal.statuses or nothing_matches else ExitCode.GREEN
