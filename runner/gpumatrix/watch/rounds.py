"""Runs round after round, and chooses what each one runs."""

from __future__ import annotations

import contextlib
import gc
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpumatrix.errors import ExitCode, GpumatrixError, UsageError
from gpumatrix.events.types import RED
from gpumatrix.matrix.load import find_matrix
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.stale import no_stale_verdict
from gpumatrix.reports.stream import say, say_on_stderr
from gpumatrix.request import Request
from gpumatrix.runtimes.standby import Standby
from gpumatrix.signals import noted_signals
from gpumatrix.verdict.model import Verdict
from gpumatrix.watch.saves import Saves
from gpumatrix.watch.waiting import KEYS_HELP, Key, single_keys, wait

RunOnce = Callable[[Request, Standby], Verdict]


def watch(request: Request, run: RunOnce) -> ExitCode:
    """After `q`, the exit code is the last round's."""
    if request.resume or request.in_pipeline:
        raise UsageError("--watch cannot go with --resume or --ci-plan. Leave out one of them.")
    with contextlib.closing(Standby()) as standby, noted_signals() as take_signals:
        return _Watch(request, run, standby, take_signals).go_on()


class _Watch:
    def __init__(self, request: Request, run: RunOnce, standby: Standby, take_signals: Callable[[], set[int]]) -> None:
        self._request, self._run, self._standby, self._take_signals = request, run, standby, take_signals
        matrix = Matrix(find_matrix(request.matrix, Path.cwd()), {}, {})
        with contextlib.suppress(GpumatrixError):  # the first round says what is wrong
            matrix = request.load_matrix()
        self._out = request.out or matrix.state_dir / "run"
        self._saves = Saves(matrix, self._out, say)
        self._has_failures = request.failed
        self._rounds = 0
        self._code = ExitCode.INCOMPLETE

    def go_on(self) -> ExitCode:
        why = "watching"
        while True:
            only_failed = self._has_failures
            say(f"\nwatch: {why}; running {'the failed tests' if only_failed else 'the selection'}")
            is_complete = self._run_round(replace(self._request, failed=only_failed))
            if self._take_signals() & {signal.SIGTERM, signal.SIGHUP}:
                return ExitCode.INTERRUPTED
            cause: set[str] | Key = self._saves.during_round()
            if not cause and is_complete and only_failed and not self._has_failures:
                why = "none of those is still red"
                continue
            if not cause:
                cause = self._wait()
            if cause is Key.QUIT:
                return self._code
            self._has_failures &= cause is not Key.ALL
            saved = sorted(self._saves.while_waiting() if isinstance(cause, Key) else cause)
            self._standby.note_saved(list(map(self._saves.relative, saved)))
            why = f"{self._saves.describe(saved)} changed" if saved else "as asked"

    def _run_round(self, request: Request) -> bool:
        """Whether it ran to its end."""
        self._rounds += 1
        inputs, has_matrix = [*filter(None, (request.history, request.baseline))], False
        try:
            with no_stale_verdict(self._out, inputs, runs_tests=True, is_rerun=request.failed):
                self._saves.matrix, has_matrix = request.load_matrix(), True
                verdict = self._run(request, self._standby)
        except KeyboardInterrupt:
            say_on_stderr("gpumatrix: interrupted")
            self._code = ExitCode.INTERRUPTED
            return False
        except GpumatrixError as error:
            if self._rounds == 1 and has_matrix:  # the command line is to blame, which no save mends
                raise
            say_on_stderr(f"gpumatrix: {error}")
            self._code, self._has_failures = error.exit_code, self._has_failures and not has_matrix
            return False
        is_red = any(result.outcome in RED for result in verdict.results)
        self._code, self._has_failures = verdict.exit_code, is_red or (verdict.interrupted and request.failed)
        return not verdict.interrupted

    def _wait(self) -> set[str] | Key:
        with single_keys() as has_keys:
            say(f"\nwatch: waiting for a file to be saved ({KEYS_HELP if has_keys else 'Ctrl-C quits'})")
            gc.unfreeze()  # a run expects to end with its report
            gc.collect()
            return wait(self._saves, has_keys)
