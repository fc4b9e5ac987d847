"""For `gpumatrix plan`: collects the cells, and prints the table of their shards and times."""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpumatrix.causes.classify import Causes
from gpumatrix.checkout.state import record_activity
from gpumatrix.errors import ExitCode
from gpumatrix.events.secrets import Masker, masker_for
from gpumatrix.events.types import CellEvent, CellProblemEvent
from gpumatrix.execution.jobs import entry_names, jobs_for
from gpumatrix.execution.loop import run_jobs
from gpumatrix.hardware.inventory import read_inventory
from gpumatrix.output.history import history_for
from gpumatrix.planning.estimates import ShardEstimates, estimate
from gpumatrix.planning.selection import CellKey, wanted_on
from gpumatrix.planning.shards import Plan
from gpumatrix.reports.escaping import one_line
from gpumatrix.reports.progress import Progress, open_progress
from gpumatrix.reports.stream import SafeStream
from gpumatrix.reports.wording import duration, plural
from gpumatrix.request import Request
from gpumatrix.scheduling.ports import Job, ReuseDecision
from gpumatrix.signals import stop_signals
from gpumatrix.verdict.judge import NO_MATCH

Row = dict[str, Any]


def show_plan(request: Request, *, as_json: bool) -> ExitCode:
    matrix = request.load_matrix()
    selection = request.selection_in(matrix)
    inventory = read_inventory(os.environ)
    choices = wanted_on(inventory, matrix, selection)
    with open_progress(sys.stderr, os.environ) as progress, stop_signals() as stop, record_activity(matrix):
        history = history_for(request.history, matrix, progress.say)
        jobs = [
            replace(job, plan_only=True, shard=request.shard or (1, job.choice.group.shards))
            for job in jobs_for(request, matrix, selection, choices, history, inventory, progress.say)
        ]
        masker = masker_for(matrix)
        journal = _PlanJournal(progress, masker)
        if absent := ", ".join(dict.fromkeys(c.target.name for c in choices if c.state == "unavailable")):
            progress.say(f"approximate for {absent}: collected without a GPU, since this machine has none that fits")
        run_jobs(jobs, request.choose_runtime(matrix, progress.say), journal, Causes(), progress, stop)
        if stop.is_set():
            return ExitCode.INTERRUPTED
        planned = [(job, journal.plans[job.choice.key]) for job in jobs if job.choice.key in journal.plans]
        planned = [(job, plan) for job, plan in planned if plan.tests or not job.narrowing.filters]
        nothing_matches = selection.narrowing.must_match and not any(plan.tests for plan in journal.plans.values())
        if nothing_matches:
            progress.say(NO_MATCH)
    table = _shard_table(planned, request, masker.text)
    if request.reuse:
        table["reuse"] = [_reuse_row(job, plan, masker.text) for job, plan in planned]
    if as_json:
        SafeStream(sys.stdout).write(json.dumps(table, indent=1) + "\n")
    elif not journal.statuses or any(plan.tests for _, plan in planned):  # an empty table would read like a result
        SafeStream(sys.stdout).write(_as_text(table, balanced_by_time=bool(request.history)) + "\n")
    if "failed" in journal.statuses:
        return ExitCode.FAILED
    return ExitCode.INCOMPLETE if journal.statuses or nothing_matches else ExitCode.GREEN


class _PlanJournal:
    """Keeps each cell's plan, and writes no event log."""

    def __init__(self, progress: Progress, masker: Masker) -> None:
        self._progress, self._masker = progress, masker
        self.plans: dict[CellKey, Plan] = {}
        self.statuses: set[str] = set()

    def say(self, text: str) -> None:
        self._progress.say(self._masker.text(text))

    def add(self, cell: CellKey, event: CellEvent) -> None:
        if isinstance(event, CellProblemEvent):
            self.statuses.add(event.status)
            self.say(f"[{'/'.join(cell)}] {event.reason}\n{event.detail}".rstrip())

    def add_coverage(self, cell: CellKey, piece: object) -> None:
        pass

    def add_plan(self, cell: CellKey, plan: Plan, to_run: int, found: object) -> None:
        self.plans[cell] = plan
        for test in plan.tests:
            if test.settled and test.settled["outcome"] == "failed":
                self.statuses.add("failed")
                self.say(f"[{'/'.join(cell)}] {one_line(test.id)} cannot run: {one_line(test.settled['message'])}")

    def _never(self, *args: object, **kwargs: object) -> None:
        raise AssertionError("a plan runs no test")

    def add_warnings(self, cell: CellKey, raised: object) -> tuple[str, ...]:
        return ()

    add_cases = test_started = add_attempt = _never


def _shard_table(planned: Sequence[tuple[Job, Plan]], request: Request, mask: Callable[[str], str]) -> Row:
    shards, cells = [], []
    gpu_minutes: dict[str, float] = defaultdict(float)
    for job, whole in planned:
        plan = _without_reused(job, whole)
        target, group, record, count = job.choice.target, job.choice.group, job.records[0], job.shard[1]
        cell = {"target": target.name, "group": group.name}
        overlap = record.overlap if group.workers == "auto" else group.workers
        estimates = ShardEstimates(plan, group.shard_split, estimate(plan.tests, job.timings), overlap, record.startup)
        timed = any(test.id in job.timings[test.entry] for test in plan.tests)
        wall = estimates.wall_seconds(plan, count)
        for index in [job.shard[0]] if request.shard else range(1, count + 1):
            places = plan.places_in(index)
            shard = {
                "index": index,
                "count": count,
                "tests": [mask(plan.tests[place].id) for place in places],
                "seconds": round(sum(plan.seconds[place] for place in places), 3),
                "minutes": round(wall[index - 1] / 60, 3) if timed else None,
                "gpus": group.gpus if target.gpu else 0,
                "approximate": job.choice.state == "unavailable",
            }
            shards.append(cell | shard)
            if timed and target.gpu is not None:
                gpu_minutes[target.name] += wall[index - 1] / 60 * group.gpus
        if request.deadline is not None and timed:
            most = 1 if group.commands else max(1, len(plan.tests))
            needed, least = estimates.shards_for(request.deadline, most), estimates.slowest(most)
            cells.append(cell | {"shards": needed, "least_minutes": round(least / 60, 3)})
    found = {"version": 1, "shards": shards, "gpu_minutes": {name: round(n, 3) for name, n in gpu_minutes.items()}}
    return found if request.deadline is None else {**found, "deadline": {"seconds": request.deadline, "cells": cells}}


def _decision(job: Job, plan: Plan) -> ReuseDecision | None:
    return job.reuse.decide(plan.tests, range(len(plan.tests))) if job.reuse else None


def _without_reused(job: Job, plan: Plan) -> Plan:
    if (decision := _decision(job, plan)) is None:
        return plan
    left = [place for place in range(len(plan.tests)) if place not in decision.attempts]
    return Plan([plan.tests[p] for p in left], [plan.seconds[p] for p in left], [plan.shards[p] for p in left])


def _reuse_row(job: Job, plan: Plan, mask: Callable[[str], str]) -> Row:
    group, entries = job.choice.group, entry_names(job.choice.group)
    every = {(entries[test.entry], test.file): "its group is never reused" for test in plan.tests}
    reasons = decision.reasons if (decision := _decision(job, plan)) else every
    files = [{"entry": entry, "file": mask(file), "reason": mask(why)} for (entry, file), why in reasons.items()]
    return {"target": job.choice.target.name, "group": group.name, "files": len(every), "to_run": files}


def _reuse_text(row: Row, shards: Sequence[Row]) -> str:
    own = [shard for shard in shards if (shard["target"], shard["group"]) == (row["target"], row["group"])]
    line = f"{row['target']}/{row['group']}: {len(row['to_run']):,} of {plural(row['files'], 'file')}"
    if row["to_run"] and own and None not in (minutes := [shard["minutes"] for shard in own]):
        line += f", {_minutes(sum(minutes) * (own[0]['gpus'] or 1))} {'GPU-' * bool(own[0]['gpus'])}minutes"
    names = (f"{file['file']} ({file['entry']})" if file["entry"] else file["file"] for file in row["to_run"])
    reasons = (f"  {name}: {file['reason']}" for name, file in zip(names, row["to_run"], strict=True))
    return "\n".join([line, *(f"  {one_line(reason, 400).strip()}" for reason in reasons)])


def _as_text(table: Row, *, balanced_by_time: bool) -> str:
    from tabulate import tabulate

    shards = table["shards"]
    timed = any(shard["minutes"] is not None for shard in shards)
    rows = [
        [
            shard["target"] + " (approximate)" * shard["approximate"],
            shard["group"],
            f"{shard['index']}/{shard['count']}",
            f"{len(shard['tests']):,}",
            *["unknown" if shard["minutes"] is None else _minutes(shard["minutes"])] * timed,
        ]
        for shard in shards
    ]
    parts = [tabulate(rows, ["target", "group", "shard", "tests", *["minutes"] * timed], disable_numparse=True)]
    parts.append("\n".join(f"{name}: {_minutes(n)} GPU-minutes" for name, n in table["gpu_minutes"].items()))
    parts += [_reuse_text(row, shards) for row in table.get("reuse", ())]
    if "deadline" in table:
        parts.append(_deadline_text(table["deadline"]))
    if not balanced_by_time:
        parts.append("Balanced by count. Pass --history with an earlier report.json to balance by time.")
    return "\n\n".join(filter(None, parts))


def _deadline_text(deadline: Row) -> str:
    lines = [f"To finish within {duration(deadline['seconds'])}:"]
    for cell in deadline["cells"]:
        needs = f"needs {plural(cell['shards'], 'shard')}" if cell["shards"] else None
        least = f"cannot: its start-up and longest piece take {duration(60 * cell['least_minutes'])}"
        lines.append(f"  {cell['target']}/{cell['group']} {needs or least}")
    if not deadline["cells"]:
        lines.append("  no test's time is known yet; run them once, or pass --history")
    return "\n".join(lines)


def _minutes(minutes: float) -> str:
    return f"{minutes:,.1f}" if minutes >= 0.1 else "under 0.1"
