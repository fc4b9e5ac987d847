"""Hands the caller's terminal to a command."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path


def run_on_terminal(command: Sequence[str], env: Mapping[str, str], cwd: Path | None = None) -> int:
    with subprocess.Popen(command, env=env, cwd=cwd) as process:
        while process.returncode is None:
            with suppress(KeyboardInterrupt):  # the command got it too, and decides what it means
                process.wait()
    return 128 - process.returncode if process.returncode < 0 else process.returncode
