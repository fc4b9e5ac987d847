"""`gpumatrix ci`, and the flag by which other commands follow a pipeline's plan."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gpumatrix.cli import flags
from gpumatrix.cli.command import Command, request_of
from gpumatrix.errors import UsageError

if TYPE_CHECKING:
    from gpumatrix.ci.plan import Plan
    from gpumatrix.request import Request


def plan_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ci-plan", type=flags.path, metavar="DIR", help="in a pipeline: follow what `ci --start` decided"
    )


@contextlib.contextmanager
def as_job(options: argparse.Namespace, for_pytest: Sequence[str] = ()) -> Iterator[tuple[Request, Plan | None]]:
    request = request_of(options, for_pytest)
    if options.ci_plan is None:
        yield request, None
        return
    from gpumatrix.ci.download import TOKEN
    from gpumatrix.ci.plan import drop_secrets, following, read_plan
    from gpumatrix.ci.registry import logged_in
    from gpumatrix.request import matrix_for

    plan, matrix = read_plan(options.ci_plan), matrix_for(request)
    with contextlib.ExitStack() as stack:
        newer = None
        if options.command == "report":
            from gpumatrix.ci.systems import fetched_again

            newer = stack.enter_context(fetched_again(plan))
        os.environ.pop(TOKEN, None)  # tests that run as processes would inherit it
        if plan.fork:
            drop_secrets(matrix)
        stack.enter_context(logged_in(matrix))
        yield following(plan, options.ci_plan, request, newer), plan


def _flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("system", choices=("github", "gitlab", "buildkite"))
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--check", type=flags.path, metavar="FILE", help="print none, and exit 1 if this one is out of date"
    )
    instead.add_argument(
        "--start",
        type=flags.path,
        metavar="DIR",
        help="as a pipeline's first job: choose the groups, and fetch the history",
    )
    parser.add_argument("--dynamic", action="store_true", help="Buildkite: one step, which adds the jobs that are due")


def _ci(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.commands import ci
    from gpumatrix.request import matrix_for

    if options.dynamic and options.system != "buildkite":
        raise UsageError(f"--dynamic is for Buildkite. On {options.system}, jobs that are not due are left out anyway.")
    matrix = matrix_for(request_of(options))
    if options.check:
        return ci.check(matrix, options.system, options.check, dynamic=options.dynamic)
    if options.start:
        return ci.start(matrix, options.system, options.start, dynamic=options.dynamic)
    return ci.show(matrix, options.system, dynamic=options.dynamic)


CI = Command(
    "print a pipeline for GitHub Actions, GitLab or Buildkite",
    _flags,
    _ci,
    examples=(
        ("ci github > .github/workflows/gpumatrix.yml", "write a workflow"),
        ("ci gitlab --check .gitlab-ci.yml", "fail if the matrix has outgrown it"),
    ),
)
