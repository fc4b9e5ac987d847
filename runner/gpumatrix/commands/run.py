"""`gpumatrix run`: from the matrix to the reports, stage by stage."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from gpumatrix.cli import flags
from gpumatrix.commands.ci import pipeline_request
from gpumatrix.errors import ExitCode

if TYPE_CHECKING:
    from gpumatrix.remote.hosts.pool import Hosts
    from gpumatrix.request import Request
    from gpumatrix.runtimes.standby import Standby
    from gpumatrix.verdict.model import Verdict

SUMMARY = "build, collect, run and report"
EXAMPLES = {
    "run --target hopper --group dcp": "one cell, which must run",
    "run --changed-since origin/main": "the groups that this branch concerns",
    "run --on gpu1 --on gpu2": "on those hosts, with one report here",
    "run --reuse .gpumatrix/reuse": "only the test files that a change can affect",
    "run --failed -x": "what failed last time, up to the first failure",
    "run --watch -k rope": "again at each save, with the libraries still imported",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_selection(parser)
    flags.add_scheduling(parser)
    flags.add_hosts(parser, "run on this host, over ssh; `local` is this machine (repeatable)")
    flags.add_runtime(parser)
    flags.add_env(parser)
    flags.add_releases(parser)
    flags.add_cache(parser)
    flags.add_reuse(parser, "record passes in this folder, and leave out the files whose pass still holds")
    flags.add_full(parser)
    flags.add_reporting(parser)
    flags.add_case(parser)
    parser.add_argument("--resume", action="store_true", help="run only what the run in --out did not finish")
    parser.add_argument("--failed", action="store_true", help="run only what failed in the run in --out")
    parser.add_argument("--watch", action="store_true", help="stay, and run again when a file is saved")
    parser.add_argument(
        "--repeat", type=flags.count(1), default=1, metavar="N", help="run each test N times, to find flaky ones"
    )
    parser.add_argument("--maxfail", type=flags.count(1), metavar="N", help="stop the whole run after N failures")
    flags.add_ci_plan(parser)
    text = "in a pipeline: keep the passes of this job's last try in DIR"
    parser.add_argument("--earlier-tries", type=flags.path, metavar="DIR", help=text)
    flags.allow_pytest_args(parser)
    parser.epilog = (
        "pytest's options and paths work too, and only narrow what each group runs. Put a plugin's after `--`."
        f"\n\n{parser.epilog}"
    )


def main(options: argparse.Namespace) -> ExitCode:
    with pipeline_request(options) as (request, _), contextlib.ExitStack() as links:

        @functools.cache
        def hosts() -> Hosts:
            from gpumatrix.remote.hosts.pool import Hosts

            return links.enter_context(contextlib.closing(Hosts()))

        if not request.watch:
            return _run_once(request, hosts).exit_code
        from gpumatrix.watch.rounds import watch

        return watch(request, functools.partial(run, hosts))


def _run_once(request: Request, hosts: Callable[[], Hosts]) -> Verdict:
    from gpumatrix.reports.stream import say
    from gpumatrix.verdict.model import CellStatus

    verdict = run(hosts, request)
    # Only collecting shows that the failed tests have been renamed, deleted or filtered out.
    is_empty = all(cell.status in (CellStatus.DESELECTED, CellStatus.UNAVAILABLE) for cell in verdict.cells)
    if request.last_failed and verdict.only_failed and is_empty and not verdict.interrupted:
        say("\n--lf: the selection has none of the failed tests, so all of it runs")
        return run(hosts, replace(request, last_failed=False))
    return verdict


def run(hosts: Callable[[], Hosts], request: Request, standby: Standby | None = None) -> Verdict:
    """A watch keeps its links in `hosts`, and its containers in `standby`."""
    from gpumatrix.execution import stages
    from gpumatrix.execution.elsewhere import OtherMachines
    from gpumatrix.reports.progress import open_progress
    from gpumatrix.signals import stop_signals

    with contextlib.ExitStack() as until_the_end:
        with open_progress(sys.stdout, os.environ) as progress:
            inputs = stages.read_inputs(request, progress)
            until_the_end.enter_context(stages.claim_folder(inputs))
            earlier = stages.read_earlier_run(inputs)
            work = stages.choose_work(inputs, earlier)
            runtime = stages.choose_runtime(inputs, earlier, work, standby)
            uses_hosts = any(choice.elsewhere for choice in work.choices)
            others = hosts().for_run(inputs, earlier, work, standby) if uses_hosts else OtherMachines()
            # Whatever can refuse the run has done so, and Ctrl-C now leads to a report.
            stop = until_the_end.enter_context(stop_signals())
            stages.clear_folder(inputs, earlier)
            pytest_files = stages.run_tests(inputs, earlier, work, runtime, stop, others)
        return stages.report(inputs, earlier, pytest_files)
