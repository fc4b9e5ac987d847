"""`gpumatrix shell`: a prompt, or one command, in the container that a cell's tests get."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import shlex
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpumatrix.cli import flags
from gpumatrix.errors import ExitCode, GpumatrixError, InfrastructureError, UsageError

if TYPE_CHECKING:
    from gpumatrix.hardware.gpus import Gpu
    from gpumatrix.hardware.leases import Leases
    from gpumatrix.matrix.model import Group
    from gpumatrix.planning.selection import Choice
    from gpumatrix.reports.progress import Progress

SUMMARY = "open a prompt, or run one command, in the container that a cell's tests get"
EXAMPLES = {
    "shell --target hopper --group dcp": "with that group's GPUs, variables and setup",
    "shell --target hopper --group dcp -- python bench.py": "one command there, and its exit code",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_cells(parser)
    flags.add_hosts(parser)
    flags.add_runtime(parser)
    flags.add_env(parser)
    flags.add_releases(parser)
    parser.set_defaults(program=[])
    parser.epilog = f"What follows `--` is run in place of the prompt.\n\n{parser.epilog}"


def main(options: argparse.Namespace) -> int:
    from gpumatrix.caches.cells import caches_for_shell
    from gpumatrix.cli.to_request import to_request
    from gpumatrix.execution.elsewhere import divide, ways_for
    from gpumatrix.execution.images import prepare_images
    from gpumatrix.execution.jobs import secrets_of
    from gpumatrix.execution.machine import launch_for
    from gpumatrix.hardware.inventory import read_inventory
    from gpumatrix.hardware.leases import Leases
    from gpumatrix.planning.selection import select
    from gpumatrix.reports.progress import open_progress
    from gpumatrix.scheduling.sessions import environment

    request = to_request(options)
    matrix = request.load_matrix()
    placed = divide(request, matrix, read_inventory(os.environ), select(matrix, request.selection))
    wanted = [choice for choice in placed if choice.state != "deselected"]
    possible = [choice for choice in wanted if choice.state == "selected"] or [c for c in wanted if c.elsewhere]
    if not possible:
        raise InfrastructureError(f"{wanted[0].label} {wanted[0].reason}. Use a machine that fits, or another target.")
    if len(possible) > 1:
        labels = ", ".join(choice.label for choice in possible[:8])
        raise UsageError(f"A shell is for one cell. Choose with --target and --group among: {labels}.")
    (choice,), group = possible, possible[0].group
    if choice.elsewhere:
        from gpumatrix.remote.hosts.call import call_on

        return call_on(ways_for(request, matrix, choice)[0], request, options)
    with contextlib.closing(Leases()) as leases:
        with open_progress(sys.stderr, os.environ) as progress:
            runtime = request.choose_runtime(matrix, progress.say)
            ((_, image),) = prepare_images(runtime, [choice], progress)
            if isinstance(image, GpumatrixError):
                raise image
            gpus = _wait_for_gpus(choice, leases, progress)
            env = environment(choice, secrets_of(group, progress.say))
        with caches_for_shell(runtime) as caches:
            return runtime.shell(launch_for(choice, image, gpus, caches), _script(group, options.program), env)


def _script(group: Group, program: Sequence[str]) -> str:
    """Setup stops where a run's would. A prompt still comes, since it is the place to find out why; a program does not.

    Standard input and output are kept for the program.
    """
    from gpumatrix.agent.shell import STOP_AT_FAILURE

    enter = f"cd {shlex.quote(group.workdir)}"
    setup = "".join(f"set -e; eval {shlex.quote(command)}\n" for command in group.setup)
    give_up = f'echo "gpumatrix: the command did not run" >&2; exit {ExitCode.INCOMPLETE.value}'
    # After `exit 0` in setup, only the trap is left to say that the program never ran.
    begin = f"trap {shlex.quote(give_up)} EXIT" if program else ""
    run = f"[[ $__status == 0 ]] && exec env -- {shlex.join(program)}; trap - EXIT; {give_up}"
    end = f'cd "$__root" && {enter}' + (f" && {run}" if program else "\nexec bash --norc")
    return f"""set -o pipefail; __root="$PWD"; {enter} 2>/dev/null
{begin}
{STOP_AT_FAILURE}
for __once in 1; do {setup}__status=0; done >&2 </dev/null
set +e
[[ ${{__status:-0}} == 0 ]] || echo "gpumatrix: setup stopped at a line that exited with code $__status" >&2
{end}"""


def _wait_for_gpus(choice: Choice, leases: Leases, progress: Progress) -> tuple[Gpu, ...]:
    from gpumatrix.hardware.gpus import take_all_or_none, waiting_for

    lease = functools.partial(leases.acquire, purpose=f"a shell in {choice.label}")
    told = False
    while choice.gpus:
        chosen, busy = take_all_or_none(choice.gpus, choice.group.gpus, lease, leases.release)
        if chosen:
            return chosen
        if not told:
            told = True
            progress.say(waiting_for(busy[0], leases.holder(busy[0].uuid)))
        time.sleep(0.2)
    return ()
