"""`gpumatrix bisect`: names the commit, or the package's release, that made a test fail on a target."""

from __future__ import annotations

import argparse

from gpumatrix.cli import flags
from gpumatrix.errors import ExitCode, UsageError

SUMMARY = "find the commit or the package that made a test fail"
EXAMPLES = {
    "bisect --test tests/test_a.py::test_x --target ada --good v1.2": "between that tag and HEAD",
    "bisect --test tests/test_a.py::test_x --target ada --baseline ci/report.json": "since it last passed there",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--test", action="append", required=True, metavar="ID", help="the test that fails")
    parser.add_argument("--target", action="append", required=True, metavar="NAME", help="where it fails")
    parser.add_argument("--group", action="append", default=[], metavar="NAME", help="its group, if several have it")
    parser.add_argument("--good", metavar="REF", help="where it passed (default: from --baseline, or the last runs)")
    parser.add_argument("--bad", default="HEAD", metavar="REF", help="where it fails (default: HEAD)")
    text = "an earlier report.json, which knows the good commit and its packages"
    parser.add_argument("--baseline", type=flags.path, metavar="REPORT", help=text)
    text = "take the test for flaky, and measure its rate in N runs or more"
    parser.add_argument("--repeat", type=flags.count(1, 250), default=1, metavar="N", help=text)
    flags.add_entry(parser)
    flags.add_case(parser)
    flags.add_hosts(parser, "run the test on this host, over ssh")
    flags.add_runtime(parser)
    flags.add_env(parser)
    flags.add_releases(parser)
    flags.add_workers(parser)
    flags.add_cache(parser)
    flags.allow_pytest_args(parser)
    parser.epilog = f"It exits with 0 if it names one commit or package, and with 3 if it cannot.\n\n{parser.epilog}"


def main(options: argparse.Namespace) -> ExitCode:
    from gpumatrix.bisection.search import bisect
    from gpumatrix.cli.to_request import to_request
    from gpumatrix.signals import ending_signals, interrupted_by

    for flag in ("test", "target", "group", "on"):
        if len(getattr(options, flag)) > 1:
            raise UsageError(f"bisect follows one test in one place. Give --{flag} once.")
    if {"--pdb", "--trace"} & {*options.pytest_args}:
        raise UsageError("A debugger would stop the search. Use it with `gpumatrix run`, at the commit that is found.")
    with interrupted_by(*ending_signals()):
        return bisect(to_request(options), options.good, options.bad)
