"""`gpumatrix plan`: collects, and shows the shards without running a test."""

from __future__ import annotations

import argparse
import json
import os
import sys
from dataclasses import replace

from gpumatrix.cli import flags
from gpumatrix.errors import ExitCode

SUMMARY = "collect, and show the shards without running a test"
EXAMPLES = {"plan --history report.json --deadline 20m": "how many shards finish in 20 minutes"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_cells(parser)
    flags.add_changed_since(parser)
    flags.add_test(parser)
    flags.add_scheduling(parser)
    flags.add_runtime(parser)
    parser.add_argument(
        "--deadline", type=flags.duration, metavar="DURATION", help="say how many shards it takes to finish in time"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with each shard's tests")
    flags.allow_pytest_args(parser)


def main(options: argparse.Namespace) -> ExitCode:
    from gpumatrix.causes.classify import Causes
    from gpumatrix.checkout.state import record_activity
    from gpumatrix.cli.to_request import to_request
    from gpumatrix.events.secrets import masker_for
    from gpumatrix.execution import preview
    from gpumatrix.execution.jobs import jobs_for
    from gpumatrix.execution.loop import run_jobs
    from gpumatrix.hardware.inventory import read_inventory
    from gpumatrix.output.history import history_for
    from gpumatrix.planning.selection import wanted_on
    from gpumatrix.reports.progress import open_progress
    from gpumatrix.reports.stream import SafeStream
    from gpumatrix.signals import stop_signals
    from gpumatrix.verdict.judge import NO_MATCH

    request = to_request(options)
    matrix = request.load_matrix()
    selection = request.selection_in(matrix)
    choices = wanted_on(read_inventory(os.environ), matrix, selection)
    with open_progress(sys.stderr, os.environ) as progress, stop_signals() as stop, record_activity(matrix):
        history = history_for(request.history, matrix, progress.say)
        jobs = [
            replace(job, plan_only=True, shard=request.shard or (1, job.choice.group.shards))
            for job in jobs_for(request, matrix, selection, choices, history, progress.say)
        ]
        masker = masker_for(matrix)
        journal = preview.PlanJournal(progress, masker)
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
    table = preview.shard_table(planned, request, masker.text)
    text = (
        json.dumps(table, indent=1) if options.json else preview.as_text(table, balanced_by_time=bool(request.history))
    )
    if (
        options.json or not journal.statuses or any(plan.tests for _, plan in planned)
    ):  # an empty table reads like a result
        SafeStream(sys.stdout).write(text + "\n")
    if "failed" in journal.statuses:
        return ExitCode.FAILED
    return ExitCode.INCOMPLETE if journal.statuses or nothing_matches else ExitCode.GREEN
