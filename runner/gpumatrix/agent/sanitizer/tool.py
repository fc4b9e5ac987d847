"""Finds compute-sanitizer, and starts a process of the agent under it."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..processes import agent_command
from ..protocol import Role, Spec
from .log import log_launches_to, log_path

NAME = "compute-sanitizer"
ABSENT = f"{NAME} is not on PATH or in the CUDA toolkit's folder; use `image: {{flavor: devel}}`, which has it"

_OPTIONS = {
    "--target-processes": "all",
    "--launch-timeout": "0",  # a test may be the first to touch CUDA, however late
    "--require-cuda-init": "no",
    "--print-limit": "3",  # a worker retires at its first finding, so the limit hides no other test's
}
_MEMCHECK_OPTIONS = {
    "--padding": "256",  # or a write just past one allocation lands in the next
    "--report-api-errors": "no",  # libraries probe the driver with calls that are meant to fail
}


def find() -> str | None:
    toolkits = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    folders = [os.environ.get("PATH", os.defpath), *(os.path.join(home, "bin") for home in toolkits if home)]
    found = shutil.which(NAME, path=os.pathsep.join(folders))
    return found and os.path.abspath(found)


def command(program: str, tool: str, own: Sequence[str], folder: str) -> list[str]:
    """The tool refuses an option that is given twice, so the user's own take the place of ours."""
    options = {**_OPTIONS, **(_MEMCHECK_OPTIONS if tool == "memcheck" else {})}
    given = {word.partition("=")[0] for word in own}
    defaults = [word for option in options.items() if option[0] not in given for word in option]
    return [program, "--tool", tool, "--log-file", log_path(folder).replace("%", "%%"), *defaults, *own]


def restart_under_it(spec: Spec, folder: str, role: Role) -> NoReturn:
    os.chdir(spec["root"])
    words = command(find() or sys.exit(ABSENT), str(spec["sanitizer"]), spec["sanitizer_args"], folder)
    os.environ.update(log_launches_to(folder))
    words += agent_command(sys.executable, "forkserver.main:restart_under_sanitizer", folder, role)
    os.execv(words[0], words)
