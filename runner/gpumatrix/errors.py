"""The errors that a user sees, and the exit codes that they end in."""

from enum import IntEnum


class ExitCode(IntEnum):
    GREEN = 0
    FAILED = 1
    USAGE = 2
    INCOMPLETE = 3
    INTERRUPTED = 130


class GpumatrixError(Exception):
    """Its text names the cause and the fix, and is shown without a traceback."""

    exit_code = ExitCode.INCOMPLETE


class UsageError(GpumatrixError):
    """A mistake in the command line, the matrix or a file that they name."""

    exit_code = ExitCode.USAGE


class InfrastructureError(GpumatrixError):
    """The machine let us down: an engine, a build, a driver or a disk."""
