"""`gpumatrix plan`: collects, and shows the shards without running a test."""

from __future__ import annotations

import argparse
import json
import sys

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
    from gpumatrix.cli.to_request import to_request
    from gpumatrix.execution.preview import as_text, collect
    from gpumatrix.reports.stream import SafeStream

    preview = collect(to_request(options))
    if preview is None:
        return ExitCode.INTERRUPTED
    if options.json:
        SafeStream(sys.stdout).write(json.dumps(preview.table, indent=1) + "\n")
    elif not preview.only_problems:  # an empty table would read like a result
        SafeStream(sys.stdout).write(as_text(preview.table, balanced_by_time=bool(options.history)) + "\n")
    return preview.exit_code
