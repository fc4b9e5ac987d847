"""`gpumatrix build`: builds the images, and runs no test."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from gpumatrix.cli import flags
from gpumatrix.commands.ci import pipeline_request
from gpumatrix.errors import ExitCode, GpumatrixError, UsageError

if TYPE_CHECKING:
    from gpumatrix.request import Request

SUMMARY = "build the images; this needs no GPU"
EXAMPLES = {"build --target blackwell --push": "one target's image, for other machines to pull"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_selection(parser, tests=False)
    flags.add_runtime(parser)
    flags.add_ci_plan(parser)
    parser.add_argument("--push", action="store_true", help="push each image to its `registry`")
    parser.add_argument("--refresh", action="store_true", help="build anew, to take new releases of what is unpinned")


def main(options: argparse.Namespace) -> ExitCode:
    with pipeline_request(options) as (request, plan):
        if plan is not None and plan.fork:
            print("a fork pushes no image, so each test job builds what it cannot pull")
            return ExitCode.GREEN
        if options.refresh and request.refresh_name is None:
            from gpumatrix.images.image import new_refresh

            request = replace(request, refresh_name=new_refresh())
        return _build(request, push=options.push)


def _build(request: Request, *, push: bool) -> ExitCode:
    from gpumatrix.execution.images import prepare_images
    from gpumatrix.planning.selection import select
    from gpumatrix.reports.progress import open_progress

    matrix = request.load_matrix()
    choices = [choice for choice in select(matrix, request.selection_in(matrix)) if choice.state == "selected"]
    if request.in_pipeline:  # images without a registry are left to the machines that test
        choices = [choice for choice in choices if choice.group.images[choice.target.name].is_pushed]
    if not choices:
        print("no image is needed")
        return ExitCode.GREEN
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcomes: dict[str, None] = {}
    code = ExitCode.GREEN
    with open_progress(sys.stdout, os.environ) as progress:
        runtime = request.choose_runtime(matrix, progress.say)
        try:
            for choice, image in prepare_images(runtime, choices, progress, push=push):
                if isinstance(image, UsageError):
                    raise image
                if isinstance(image, GpumatrixError):
                    code = image.exit_code
                    outcomes[f"{choice.target.name}: {image}"] = None
                else:
                    outcomes[f"{choice.target.name}: {image.reference} ({image.origin}{', pushed' * push})"] = None
        finally:
            runtime.cancel()
        for line in outcomes:
            progress.say(line)
    return code
