"""`gpumatrix build`: the images alone. It needs no GPU."""

from __future__ import annotations

import os
import signal
import sys

from gpumatrix.errors import ExitCode, GpumatrixError, UsageError
from gpumatrix.execution.images import prepare_images
from gpumatrix.planning.selection import select
from gpumatrix.reports.progress import open_progress
from gpumatrix.request import Request, matrix_for, runtime_for, selection_for


def build(request: Request, *, push: bool, only_pushed: bool = False) -> ExitCode:
    """`only_pushed` leaves the images without a registry to the machines that test."""
    matrix = matrix_for(request)
    choices = [choice for choice in select(matrix, selection_for(request, matrix)) if choice.state == "selected"]
    choices = [c for c in choices if c.group.images[c.target.name].is_pushed or not only_pushed]
    if not choices:
        print("no image is needed")
        return ExitCode.GREEN
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcomes: dict[str, None] = {}
    code = ExitCode.GREEN
    with open_progress(sys.stdout, os.environ) as progress:
        runtime = runtime_for(request, matrix, progress.say)
        try:
            for choice, image in prepare_images(runtime, choices, progress.build_line, push=push):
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
