"""The command line: a thin door to the functions in `gpumatrix.run`. Only here do errors become exit codes."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from gpumatrix.cli.parser import COMMANDS, parse
from gpumatrix.errors import ExitCode, GpumatrixError


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options, for_pytest = parse(sys.argv[1:] if arguments is None else arguments)
        return int(COMMANDS[options.command].carry_out(options, for_pytest))
    except GpumatrixError as error:
        from gpumatrix.reports.stream import say_aside

        say_aside(f"gpumatrix: {error}")
        return int(error.exit_code)
    except KeyboardInterrupt:
        print("gpumatrix: interrupted", file=sys.stderr)
        return int(ExitCode.INTERRUPTED)
