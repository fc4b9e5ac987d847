"""The messages that tell an agent what a cell is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpumatrix.agent.naming import is_within
from gpumatrix.agent.wire import Message
from gpumatrix.planning.selection import Choice
from gpumatrix.planning.tests import Test
from gpumatrix.scheduling.ports import Job

_SHUTDOWN_SECONDS = 30.0
_LEAST_SHUTDOWN_SECONDS = 5.0


def environment(choice: Choice, secrets: Mapping[str, str]) -> dict[str, str]:
    ours = {"PYTHONHASHSEED": "0", "GPUMATRIX_TARGET": choice.target.name, "GPUMATRIX_GROUP": choice.group.name}
    return {**ours, **choice.group.env, **secrets}


def hello(job: Job, uuids: Sequence[str]) -> Message:
    group = job.choice.group
    env = environment(job.choice, job.secrets)
    return {"op": "hello", "gpus": list(uuids), "env": env, "setup": group.setup, "workdir": group.workdir}


def open_session(job: Job, entry: int, *, has_gpu: bool, threads: int | None, unsafe_files: Sequence[str]) -> Message:
    group, narrowing = job.choice.group, job.narrowing
    common = {
        "op": "open",
        "has_gpu": has_gpu,
        "collect_timeout": group.collect_timeout,
        "shutdown_timeout": max(_LEAST_SHUTDOWN_SECONDS, min(_SHUTDOWN_SECONDS, group.timeout or _SHUTDOWN_SECONDS)),
        "threads": threads,
    }
    if group.commands:
        return {**common, "commands": group.commands, "workdir": group.workdir, "env": {}}
    session = group.entries[entry]
    return {
        **common,
        "tests": session.tests,
        "args": [*session.args, *narrowing.args],
        "workdir": session.workdir,
        # The group's own are there already, and setup may have changed them since.
        "env": {name: value for name, value in session.env.items() if group.env.get(name) != value},
        "keyword": narrowing.keyword,
        "markexpr": narrowing.markers,
        "only": _only(job),
        "unsafe_files": list(unsafe_files),
    }


def catalog(job: Job, tests: Sequence[Test]) -> Message:
    usual = job.choice.group.timeout
    return {
        "op": "catalog",
        "tests": [(test.function, test.case, test.id) for test in tests],
        "timeouts": [usual if test.timeout is None else test.timeout or None for test in tests],
    }


def _only(job: Job) -> list[str] | None:
    """What all the lists of tests that were given have in common."""
    narrowing = job.narrowing
    failed = (narrowing.failed or {}).get(job.choice.key)
    common: list[str] | None = None
    for given in filter(None, (failed, narrowing.tests, narrowing.paths)):
        if common is None:
            common = list(given)
        else:
            common = [max(a, b, key=len) for a in common for b in given if is_within(a, b) or is_within(b, a)]
    return common
