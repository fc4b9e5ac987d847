"""The command line. `main` calls a file of commands/, and only here do errors become exit codes."""

from __future__ import annotations

import contextlib
import errno
import gc
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumatrix.cli.parser import load_command, parse, peek
from gpumatrix.errors import ExitCode, GpumatrixError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # most are modules, tests and results, which all live on


def main(arguments: Sequence[str] | None = None) -> int:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with _no_stale_reports(arguments):
            options = parse(arguments)
            if options.command not in ("run", "bisect") and getattr(options, "on", None):
                from gpumatrix.cli.to_request import to_request
                from gpumatrix.remote.hosts.call import call_on_each

                return call_on_each(to_request(options), options, main)
            return int(load_command(options.command).main(options))
    except GpumatrixError as error:
        return _fail(str(error), error.exit_code)
    except OSError as error:  # even asking whether a path exists can raise one
        if error.filename is None:
            raise
        is_mistake = error.errno in (errno.ENAMETOOLONG, errno.ELOOP)
        text = f"Cannot use {error.filename}: {error.strerror}. Correct the path, or what it points to."
        return _fail(text, ExitCode.USAGE if is_mistake else ExitCode.INCOMPLETE)
    except KeyboardInterrupt:
        print("gpumatrix: interrupted", file=sys.stderr)
        return int(ExitCode.INTERRUPTED)


@contextlib.contextmanager
def _no_stale_reports(arguments: Sequence[str]) -> Iterator[None]:
    """If a command that writes reports fails to start, even over a typing mistake, older ones must not stay."""
    given = peek(arguments)
    if given.command not in ("run", "report", "submit") or given.out == "" or {"--dry-run", "--attach"} & given.rest:
        yield
        return
    from gpumatrix.output.stale import no_stale_verdict, state_dir_of
    from gpumatrix.signals import interrupted_by

    out = Path(given.out) if given.out else state_dir_of(given.matrix) / given.command
    is_rerun = bool({"--resume", "--failed"} & given.rest)
    with (
        interrupted_by(signal.SIGTERM),  # as when CI cancels the job
        no_stale_verdict(out, given.inputs, runs_tests=given.command == "run", is_rerun=is_rerun),
    ):
        yield


def _fail(text: str, code: ExitCode) -> int:
    from gpumatrix.reports.stream import say_on_stderr

    say_on_stderr(f"gpumatrix: {text}")
    return int(code)
