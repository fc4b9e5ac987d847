"""The command line: a thin door to the functions in `gpumatrix.run`. Only here do errors become exit codes."""

from __future__ import annotations

import errno
import sys
from collections.abc import Sequence

from gpumatrix.cli.destination import guarding_reports
from gpumatrix.cli.parser import COMMANDS, parse
from gpumatrix.errors import ExitCode, GpumatrixError


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with guarding_reports(arguments):
            options, for_pytest = parse(arguments)
            return int(COMMANDS[options.command].carry_out(options, for_pytest))
    except GpumatrixError as error:
        return _refuse(str(error), error.exit_code)
    except OSError as error:  # even asking whether a path exists can raise one
        if error.filename is None:
            raise
        is_mistake = error.errno in (errno.ENAMETOOLONG, errno.ELOOP)
        text = f"Cannot use {error.filename}: {error.strerror}. Correct the path, or what it points to."
        return _refuse(text, ExitCode.USAGE if is_mistake else ExitCode.INCOMPLETE)
    except KeyboardInterrupt:
        print("gpumatrix: interrupted", file=sys.stderr)
        return int(ExitCode.INTERRUPTED)


def _refuse(text: str, code: ExitCode) -> int:
    from gpumatrix.reports.stream import say_on_stderr

    say_on_stderr(f"gpumatrix: {text}")
    return int(code)
