"""The commands that bring a project, or a machine, to gpumatrix."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from gpumatrix.cli import flags
from gpumatrix.cli.command import Command, request_of


def _init_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--print", action="store_true", help="print the matrix, and write nothing")


def _init(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.commands.init import init

    return init(options.matrix, only_print=options.print)


def _doctor_flags(parser: argparse.ArgumentParser) -> None:
    flags.cells(parser)
    flags.environment(parser)
    parser.add_argument("--build", action="store_true", help="build the images that are not here, to try them too")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _doctor(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.adopt.checks import doctor

    return doctor(request_of(options), build=options.build, as_json=options.json)


def _import_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("system", choices=["buildkite"], help="the CI system that the pipeline is for")
    parser.add_argument("pipeline", type=flags.path, metavar="PATH", help="a pipeline file, or a folder of them")
    parser.add_argument("--image", metavar="REF", help="the prebuilt image that the steps run in")


def _import(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.adopt.buildkite.pipeline import import_buildkite

    return import_buildkite(options.pipeline, options.image)


def _audit_flags(parser: argparse.ArgumentParser) -> None:
    text = "the project's files, one path on each line; - for standard input (default: those beside the matrix)"
    parser.add_argument("--files", type=flags.path, metavar="LIST", help=text)
    parser.add_argument("--strict", action="store_true", help="exit 3 if a file is in no group, and has no waiver")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _audit(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.adopt.audit import audit
    from gpumatrix.request import matrix_for

    return audit(matrix_for(request_of(options)), options.files, as_json=options.json, strict=options.strict)


COMMANDS = {
    "init": Command(
        "write a first matrix and noxfile for the project in this folder",
        _init_flags,
        _init,
        examples=(("init", "it overwrites nothing"),),
    ),
    "doctor": Command(
        "check this machine and the matrix, and give the fix for each problem",
        _doctor_flags,
        _doctor,
        examples=(("doctor --target hopper --build", "up to a kernel that runs in that target's image"),),
    ),
    "audit": Command(
        "list the test files that no group names; this needs no GPU and no image",
        _audit_flags,
        _audit,
        examples=(("audit --strict", "fail if a test file is in no group"),),
    ),
    "import": Command(
        "print a matrix for a Buildkite pipeline",
        _import_flags,
        _import,
        examples=(("import buildkite .buildkite/pipeline.yml > matrix.yaml", "what does not carry over is listed"),),
    ),
}
