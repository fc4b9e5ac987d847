"""The commands that work on this machine."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from gpumatrix.cli import ci, flags
from gpumatrix.cli.command import Command, request_of


def _run_flags(parser: argparse.ArgumentParser) -> None:
    for add in (flags.cells, flags.changes, flags.test_names, flags.tests, flags.environment, flags.verdict):
        add(parser)
    parser.epilog = "Arguments after `--` go to pytest, and only narrow what each group runs."
    parser.add_argument("--case", metavar="DIGEST", help="from a repro command: the case of --test with these values")
    parser.add_argument("--resume", action="store_true", help="run only what the run in --out did not finish")
    parser.add_argument("--failed", action="store_true", help="run only what failed in the run in --out")
    parser.add_argument(
        "--repeat", type=flags.count(1), default=1, metavar="N", help="run each test N times, to find flaky ones"
    )
    parser.add_argument("--maxfail", type=flags.count(1), metavar="N", help="stop the whole run after N failures")
    ci.plan_flag(parser)


def _run(options: argparse.Namespace, for_pytest: Sequence[str]) -> int:
    from gpumatrix.execution.stages import run

    with ci.as_job(options, for_pytest) as (request, _):
        return run(request)


def _plan_flags(parser: argparse.ArgumentParser) -> None:
    for add in (flags.cells, flags.changes, flags.test_names, flags.tests, flags.environment):
        add(parser)
    parser.add_argument(
        "--deadline", type=flags.duration, metavar="DURATION", help="say how many shards it takes to finish in time"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with each shard's tests")


def _plan(options: argparse.Namespace, for_pytest: Sequence[str]) -> int:
    from gpumatrix.commands.plan import plan

    return plan(request_of(options, for_pytest), as_json=options.json)


def _report_flags(parser: argparse.ArgumentParser) -> None:
    for add in (flags.cells, flags.changes, flags.test_names, flags.verdict, ci.plan_flag):
        add(parser)
    flags.history(parser, "an earlier report.json, whose durations the new one carries forward")
    parser.add_argument("folders", nargs="+", type=flags.path, metavar="DIR", help="searched for runs, at any depth")


def _report(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.commands.report import report

    with ci.as_job(options) as (request, plan):
        return report(request, options.folders if plan is None or plan.groups else [])


def _build_flags(parser: argparse.ArgumentParser) -> None:
    for add in (flags.cells, flags.changes, flags.environment, ci.plan_flag):
        add(parser)
    parser.add_argument("--push", action="store_true", help="push each image to its `registry`")


def _build(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.commands.build import build

    with ci.as_job(options) as (request, plan):
        if plan is not None and plan.fork:
            print("a fork pushes no image, so each test job builds what it cannot pull")
            return 0
        return build(request, push=options.push, only_pushed=plan is not None)


def _shell_flags(parser: argparse.ArgumentParser) -> None:
    flags.cells(parser)
    flags.environment(parser)


def _shell(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.commands.shell import shell

    return shell(request_of(options))


def _gpus_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _gpus(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.commands.gpus import list_gpus

    return list_gpus(request_of(options), as_json=options.json)


RUN = Command(
    "build, collect, run and report",
    _run_flags,
    _run,
    takes_pytest=True,
    examples=(
        ("run --target hopper --group dcp", "one cell, which must run"),
        ("run --changed-since origin/main", "the groups that this branch concerns"),
        ("run --failed -- -x", "what failed last time, up to the first failure"),
    ),
)
PLAN = Command(
    "collect, and show the shards without running a test",
    _plan_flags,
    _plan,
    takes_pytest=True,
    examples=(("plan --history report.json --deadline 20m", "how many shards finish in 20 minutes"),),
)
REPORT = Command(
    "merge the runs in some folders into one report",
    _report_flags,
    _report,
    examples=(("report out --all --baseline last/report.json", "require every cell, and say what is new"),),
)
BUILD = Command(
    "build the images; this needs no GPU",
    _build_flags,
    _build,
    examples=(("build --target blackwell --push", "one target's image, for other machines to pull"),),
)
SHELL = Command(
    "open a prompt in the container that a cell's tests get",
    _shell_flags,
    _shell,
    examples=(("shell --target hopper --group dcp", "with that group's GPUs, variables and setup"),),
)
GPUS = Command(
    "list this machine's GPUs, and the targets that they serve",
    _gpus_flags,
    _gpus,
    examples=(("gpus --json", "for a script"),),
)
