"""`gpumatrix submit`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.cli import flags
from gpumatrix.cli.command import Command, request_of
from gpumatrix.errors import UsageError


def _flags(parser: argparse.ArgumentParser) -> None:
    for add in (flags.cells, flags.changes, flags.test_names, flags.environment, flags.verdict):
        add(parser)
    flags.history(parser, "a report.json or pytest-split file, to balance shards")
    flags.repeatable(parser, "--sbatch", "OPTION", "an option for every job, as in --sbatch=--account=ml")
    manner = parser.add_mutually_exclusive_group()
    manner.add_argument("--dry-run", action="store_true", help="print the calls of sbatch, and queue nothing")
    manner.add_argument("--no-wait", action="store_true", help="leave once the jobs are queued")
    manner.add_argument("--attach", action="store_true", help="wait for the jobs already queued for --out")


def _submit(options: argparse.Namespace, for_pytest: Sequence[str]) -> int:
    from gpumatrix.remote.slurm.queue import Manner, submit
    from gpumatrix.remote.slurm.wait import attach
    from gpumatrix.request import Request

    request = request_of(options, for_pytest)
    for word in options.sbatch:
        if not word.startswith("-"):
            raise UsageError(f'--sbatch: expected one option with its value, such as --account=ml, not "{word}".')
    if not options.attach:
        return submit(request, for_pytest, Manner(options.sbatch, options.dry_run, not options.no_wait))
    if options.sbatch or replace(request, matrix=None, out=None) != Request():
        raise UsageError("--attach follows jobs that are queued already, so it takes only --out and --matrix.")
    return attach(request)


SUBMIT = Command(
    "run the matrix on Slurm",
    _flags,
    _submit,
    takes_pytest=True,
    examples=(
        ("submit", "queue every cell, wait, and report"),
        ("submit --target hopper --no-wait", "queue one target's jobs, and leave"),
        ("submit --attach", "wait for those, and report"),
    ),
)
