"""The command that repeats one test of a cell."""

from __future__ import annotations

import re
import shlex

from gpumatrix.events.secrets import MASK
from gpumatrix.events.types import PlannedTest
from gpumatrix.verdict.runs import RunPart

_ADDRESS = re.compile(r"\[.*0x[0-9a-f]{6,}")


class Repros:
    def __init__(self, target: str, group: str) -> None:
        self._starts = {name: f"gpumatrix {name} --target {target} --group {group}" for name in ("run", "submit")}
        self._endings: dict[tuple[RunPart, str | None], str] = {}  # by entry

    def of(self, test: PlannedTest, part: RunPart) -> str:
        end = self._endings.get((part, test.entry))
        if end is None:
            end = self._endings[part, test.entry] = _ending(test.entry, part)
        start = self._starts["submit" if part.run.in_pod else "run"]
        if part.listing.commands:  # a command depends on those before it
            return start + end
        # An id with an address or a masked secret in it will not be seen again.
        is_lost = test.case and (MASK in test.id or ("0x" in test.id and _ADDRESS.search(test.id)))
        name = test.function if is_lost else test.id
        case = f" --case {shlex.quote(test.case)}" if test.case and (is_lost or test.function in part.by_value) else ""
        quoted = f"'{name}'" if "[" in name and "'" not in name else shlex.quote(name)  # alike, but quicker
        return f"{start} --test{'=' if name[:1] == '-' else ' '}{quoted}{case}{end}"


def _ending(entry: str | None, part: RunPart) -> str:
    flags, for_pytest = part.run.header.repro
    words = (
        entry is not None and f"--entry={shlex.quote(entry)}",
        part.run.runtime and not part.run.in_pod and f"--runtime {part.run.runtime}",
        flags,
        for_pytest and f"-- {for_pytest}",
    )
    return "".join(f" {word}" for word in words if word)


def with_flags(repro: str, part: RunPart, flags: str) -> str:
    """They go before pytest's arguments."""
    tail = f" -- {for_pytest}" if (for_pytest := part.run.header.repro[1]) else ""
    return repro.removesuffix(tail) + flags + tail


def bisect_command(repro: str, good: str, bad: str) -> str | None:
    """None for a run on a cluster, and for a group's commands, which have no test to name."""
    start, names_a_test, rest = repro.partition(" --test")
    if not start.startswith("gpumatrix run ") or not names_a_test:
        return None
    commits = shlex.join(["--good", good[:12], "--bad", bad[:12]])
    return f"{start.replace('run', 'bisect', 1)} {commits}{names_a_test}{rest}"
