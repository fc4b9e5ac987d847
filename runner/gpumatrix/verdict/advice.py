"""Fills in the command that goes with a cause's advice, for one failure. causes/patterns.yaml has its form."""

from __future__ import annotations

import itertools
import shlex

from gpumatrix.verdict.repro import with_flags
from gpumatrix.verdict.runs import RunPart

_OF_THE_MACHINE = ("--matrix", "--python", "--image")


def advice_command(cause: str, repro: str, part: RunPart) -> str | None:
    """None where the cause has none, or where this run was that command."""
    advice = part.run.advice.get(cause)
    if advice is None or not advice.command:
        return None
    flags = part.run.header.repro[0]
    _, is_repro, added = advice.command.partition("{test}")
    if is_repro:
        return None if f"{added} " in f" {flags} " else with_flags(repro, part, added)
    try:
        given = list(itertools.pairwise(shlex.split(flags)))
    except ValueError:  # a secret's mask has taken a quote
        return None
    command, runtime = advice.command, part.run.runtime
    if part.run.in_pod:
        if not command.startswith("run "):
            return None
        command, runtime = command.replace("run", "submit", 1), None
    machine = ["--target", part.listing.target, *(["--runtime", runtime] if runtime else [])]
    machine += [word for pair in given if pair[0] in _OF_THE_MACHINE for word in pair]
    cell = ["--group", part.listing.group, *machine, *(word for pair in given if pair[0] == "--env" for word in pair)]
    filled = {"{machine}": machine, "{cell}": cell}
    return shlex.join(["gpumatrix", *(word for each in command.split() for word in filled.get(each, [each]))])
