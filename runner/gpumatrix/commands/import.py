"""`gpumatrix import`: prints a matrix for a Buildkite pipeline."""

from __future__ import annotations

import argparse
import sys

from gpumatrix.cli import flags
from gpumatrix.errors import ExitCode

SUMMARY = "print a matrix for a Buildkite pipeline"
EXAMPLES = {"import buildkite .buildkite/pipeline.yml > matrix.yaml": "what does not carry over is listed"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("system", choices=["buildkite"], help="the CI system that the pipeline is for")
    parser.add_argument("pipeline", type=flags.path, metavar="PATH", help="a pipeline file, or a folder of them")
    parser.add_argument("--image", metavar="REF", help="the prebuilt image that the steps run in")


def main(options: argparse.Namespace) -> ExitCode:
    from gpumatrix.adopt.buildkite.convert import check_loads, convert, matrix_lines, summary_lines
    from gpumatrix.adopt.buildkite.steps import read_steps
    from gpumatrix.reports.stream import SafeStream, say_on_stderr

    steps, other_files = read_steps(options.pipeline)
    conversion = convert(steps, options.pipeline)
    text = "".join(matrix_lines(conversion, options.image))
    check_loads(text, options.pipeline)
    SafeStream(sys.stdout).write(text)
    summary = [*summary_lines(conversion, len(steps)), *(f"{name} has no steps." for name in other_files)]
    if not options.image and any("image" not in imported.settings for _, imported in conversion.groups.values()):
        summary.append("\nThe matrix names no image yet. Give it an `image`, or import again with --image.")
    say_on_stderr("\n".join(summary))
    return ExitCode.GREEN
