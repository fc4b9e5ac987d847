"""Where a command's reports go, read from a command line that may be wrong in any other way."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumatrix.errors import UsageError

_WITH_REPORTS = ("run", "report", "submit")


@contextlib.contextmanager
def guarding_reports(arguments: Sequence[str]) -> Iterator[None]:
    """Around a whole command: if it fails to start, no older verdict stands in its folder."""
    given = read_leniently(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    if given.command not in _WITH_REPORTS or given.dry_run or given.attach or (out := _folder(given)) is None:
        yield
        return
    from gpumatrix.output.stale import no_stale_verdict

    goes_on = bool(given.resume or given.failed)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as when CI cancels the job
    try:
        with no_stale_verdict(out, given.inputs, runs_tests=given.command == "run", goes_on=goes_on):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


def read_leniently(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--out", "--matrix"):
        parser.add_argument(flag, nargs="?", const="")
    parser.add_argument("--history", "--baseline", nargs="?", action="append", default=[], dest="inputs")
    given, rest = parser.parse_known_args(words)
    given.inputs = [Path(path) for path in given.inputs if path]
    given.command = next((word for word in rest if not word.startswith("-")), None)
    for flag in ("resume", "failed", "dry-run", "attach"):
        setattr(given, flag.replace("-", "_"), f"--{flag}" in rest)
    return given


def state_folder_of(matrix: str | None) -> Path:
    """Without reading the matrix, which may be broken or absent."""
    from gpumatrix.matrix.load import find_matrix
    from gpumatrix.matrix.model import Matrix

    try:
        path = find_matrix(Path(matrix) if matrix else None, Path.cwd())
    except UsageError:
        path = Path(os.path.expanduser(matrix or "."))
    return Matrix(path, {}, {}).state_dir


def _folder(given: argparse.Namespace) -> Path | None:
    if given.out is None:
        return state_folder_of(given.matrix) / str(given.command)
    return Path(given.out) if given.out else None
