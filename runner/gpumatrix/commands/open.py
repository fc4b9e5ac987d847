"""`gpumatrix open`: shows the page of the latest run, or of an earlier one."""

from __future__ import annotations

import argparse
import os
import time

from gpumatrix.cli import flags
from gpumatrix.errors import ExitCode, UsageError

SUMMARY = "open the page of the latest run, or of an earlier one"
EXAMPLES = {"open": "the latest page", "open --list": "the runs that are kept", "open 2": "the run before the latest"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("number", nargs="?", type=flags.count(1), metavar="N", help="as --list counts (default: 1)")
    which.add_argument("--list", action="store_true", help="list the runs that are kept, the latest first")


def main(options: argparse.Namespace) -> ExitCode:
    import webbrowser

    from gpumatrix.output.earlier import kept_runs, page_of
    from gpumatrix.output.stale import state_dir_of
    from gpumatrix.reports.escaping import one_line, openable
    from gpumatrix.reports.stream import say

    state_dir, number = state_dir_of(options.matrix), options.number or 1
    runs = kept_runs(state_dir)
    if not runs:
        raise UsageError(f"No run is kept in {state_dir}. Start one with `gpumatrix run`, or name a --matrix.")
    if number > len(runs):
        raise UsageError(f"There is no run {number}: the oldest is {len(runs)}. See `gpumatrix open --list`.")
    pages = [page_of(*item) for item in runs.items()]
    for at, (run, page) in enumerate(zip(runs.values(), pages, strict=True), 1):
        if options.list or at == number:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.time))
            say(f"{at:<3}{when}  {one_line(run.command)}\n   {one_line(run.summary)}\n   {openable(page)}")
    # Without a display it would start a text browser, in which the page is empty.
    if not options.list and any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        webbrowser.open(pages[number - 1].absolute().as_uri())
    return ExitCode.GREEN
