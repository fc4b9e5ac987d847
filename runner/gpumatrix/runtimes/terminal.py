"""Hands the caller's terminal to a command."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpumatrix.runtimes.streams import exit_code


def run_on_terminal(command: Sequence[str], env: Mapping[str, str], cwd: Path | None = None) -> int:
    with subprocess.Popen(command, env=env, cwd=cwd) as process:
        while process.returncode is None:
            with suppress(KeyboardInterrupt):  # the command got it too, and decides what it means
                process.wait()
    return exit_code(process.returncode)
