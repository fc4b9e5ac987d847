"""Proof that compute-sanitizer works here: it must report a fault that is planted for it.

Its exit code proves nothing. Some builds exit with 0 having run no program at all.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence

from .. import cuda
from ..clipping import read_file
from ..processes import agent_command
from . import log, tool

_KERNEL = "gpumatrix_planted_fault"
_FILTERS = ("--kernel-", "--launch-skip", "-s", "--nvtx-include", "--nvtx-exclude", "--target-processes")
_STARTED = "The program was started."
_FAULTS = {
    "memcheck": "st.global.u32 [%address + 4], %thread;",
    "initcheck": "ld.global.u32 %thread, [%address]; add.u32 %thread, %thread, 1; st.global.u32 [%address], %thread;",
    "racecheck": "st.volatile.shared.u32 [cell], %thread; ld.volatile.shared.u32 %thread, [cell];",
    "synccheck": "and.b32 %thread, %thread, 1; bar.warp.sync %thread;",
}
_PTX = """
.version 6.3
.target sm_70
.address_size 64

.visible .entry NAME(.param .u64 out, .param .u32 value)
{
    .reg .u64 %address;
    .reg .u32 %thread;
    .shared .align 4 .u32 cell;
    ld.param.u64 %address, [out];
    cvta.to.global.u64 %address, %address;
    mov.u32 %thread, %tid.x;
    FAULT
    ret;
}
"""


def why_unusable(name: str, own: Sequence[str], folder: str) -> str | None:
    """Why tests cannot be checked here, if they cannot. What the tool said then is printed."""
    program = tool.find()
    if program is None:
        return tool.ABSENT
    output = _try(program, name, (), folder)
    report = log.read(folder)
    if report is None or _KERNEL not in report.summary:
        _show(output, folder)
        said = "" if report is None else f" ({report.summary})"
        return f"{program} cannot check this GPU: {name} missed a planted fault{said}"
    if any(word.startswith(_FILTERS) for word in own) and not log.any_checked(folder):
        return f"{program} does not tell whether the filter in sanitizer_args matches any kernel; remove the filter"
    # The user's options may well leave out the planted kernel.
    if own and _STARTED not in (output := _try(program, name, own, folder)):
        _show(output, folder)
        return f"{program} refuses the group's sanitizer_args"
    return None


def _try(program: str, name: str, own: Sequence[str], folder: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        os.remove(log.log_path(folder))
    words = [*tool.command(program, name, own, folder), *agent_command(sys.executable, "sanitizer.proof:main", name)]
    try:
        env = {**os.environ, **log.log_launches_to(folder)}
        return subprocess.run(words, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace").stdout
    except OSError as error:
        return str(error)


def _show(output: str, folder: str) -> None:
    """Only on failure: beside any other trouble, the planted fault would look like its cause."""
    sys.stdout.write(output.replace(_STARTED, "") + read_file(log.log_path(folder)))
    sys.stdout.flush()


def main(name: str) -> None:
    print(_STARTED)
    try:
        cuda.run_once(_PTX.replace("NAME", _KERNEL).replace("FAULT", _FAULTS[name]), _KERNEL, threads=64)
    except cuda.DriverError as error:  # as it should, under most of the tools
        print(error)
