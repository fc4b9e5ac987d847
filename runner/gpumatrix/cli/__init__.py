"""The command line: a thin door to the functions in `gpumatrix.run`. Only here do errors become exit codes."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from gpumatrix.cli.parser import parse
from gpumatrix.errors import ExitCode, GpumatrixError


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return int(_carry_out(*parse(sys.argv[1:] if arguments is None else arguments)))
    except GpumatrixError as error:
        from gpumatrix.reports.text import plain

        print(plain(f"gpumatrix: {error}"), file=sys.stderr)
        return int(error.exit_code)
    except KeyboardInterrupt:
        print("gpumatrix: interrupted", file=sys.stderr)
        return int(ExitCode.INTERRUPTED)


def _carry_out(options: argparse.Namespace, for_pytest: Sequence[str]) -> int:
    """Each command imports only what it needs."""
    from gpumatrix.cli.requests import to_request

    request = to_request(options, for_pytest)
    match options.command:
        case "run":
            from gpumatrix.run.flow import run

            return run(request)
        case "plan":
            from gpumatrix.run.preview import plan

            return plan(request, as_json=options.json)
        case "report":
            from gpumatrix.run.merging import report

            return report(request, options.folders)
        case "build":
            from gpumatrix.run.building import build

            return build(request, push=options.push)
        case "shell":
            from gpumatrix.run.prompt import shell

            return shell(request)
        case _:
            from gpumatrix.run.listing import list_gpus

            return list_gpus(request, as_json=options.json)
