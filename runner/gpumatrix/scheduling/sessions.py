"""The messages that tell an agent what a cell is."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from gpumatrix.agent.node_ids import in_both
from gpumatrix.agent.protocol import Message
from gpumatrix.errors import UsageError
from gpumatrix.matrix.model import Group
from gpumatrix.planning.selection import Choice
from gpumatrix.planning.tests import Test
from gpumatrix.scheduling.container import Station
from gpumatrix.scheduling.packing import Packing
from gpumatrix.scheduling.ports import Job

_SHUTDOWN_SECONDS = 30.0
_LEAST_SHUTDOWN_SECONDS = 5.0
_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_WITHOUT_POOLS = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    "GPUMATRIX_CUPY_POOL": "0",
}
_GROW_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_SEATS_EACH = 100
_RUN_ID = os.urandom(16).hex()


def environment(choice: Choice, secrets: Mapping[str, str]) -> dict[str, str]:
    ours = {"PYTHONHASHSEED": "0", "GPUMATRIX_TARGET": choice.target.name, "GPUMATRIX_GROUP": choice.group.name}
    return {**ours, **choice.group.env, **secrets}


def hello(job: Job, uuids: Sequence[str]) -> Message:
    group = job.choice.group
    env = environment(job.choice, job.secrets)
    one_process = any(gpu.one_process for gpu in job.choice.gpus)
    place = {"gpus": list(uuids), "one_process": one_process, "env": env, "workdir": group.workdir}
    return {"op": "hello", **place, "setup": group.setup, "setup_timeout": group.setup_timeout, **_sanitizer(group)}


def _sanitizer(group: Group) -> Message:
    return {"sanitizer": group.sanitizer, "sanitizer_args": group.sanitizer_args}


def open_session(job: Job, station: Station, packing: Packing, unsafe_files: Sequence[str]) -> Message:
    group, narrowing = job.choice.group, job.narrowing
    expected = packing.expected_workers(station, station.entry)
    common = {
        "has_gpu": bool(station.gpus),
        "collect_timeout": group.collect_timeout,
        "shutdown_timeout": max(_LEAST_SHUTDOWN_SECONDS, min(_SHUTDOWN_SECONDS, group.timeout or _SHUTDOWN_SECONDS)),
        "default_env": _default_environment(job, station, packing, expected),
        "spread": _is_spread(job) and not group.commands,
        "side_by_side": job.side_by_side,
        "first_worker_id": (station.number - 1) * _SEATS_EACH,
        **_sanitizer(group),
    }
    if group.commands:
        return {"op": "open_commands", **common, "commands": group.commands, "workdir": group.workdir, "env": {}}
    session = group.entries[station.entry]
    return {
        "op": "open_pytest",
        **common,
        "entry": station.entry,
        "seed": job.seed,
        "run_id": _RUN_ID,
        "tests": session.tests,
        "args": [*session.args, *narrowing.args],
        "workdir": session.workdir,
        # The group's own are there already, and setup may have changed them since.
        "env": {name: value for name, value in session.env.items() if group.env.get(name) != value},
        "keyword": narrowing.keyword,
        "markexpr": narrowing.markers,
        "expected_workers": 1 if job.plan_only else expected,
        "preload_at_once": not group.has_sole_worker and not job.plan_only and packing.cores > len(station.peers),
        "sole_worker": group.has_sole_worker,
        "retries_in_place": job.retries_in_place,
        "only": _only(job),
        "unsafe_files": list(unsafe_files),
    }


def _default_environment(job: Job, station: Station, packing: Packing, workers: int) -> dict[str, str]:
    """What lets processes live side by side, or a sanitizer see. Whatever the user sets comes first."""
    env: dict[str, str] = {}
    if job.choice.group.sanitizer in ("memcheck", "initcheck"):
        env |= _WITHOUT_POOLS  # to the tool, a pool is one valid allocation
    if not job.choice.group.has_sole_worker and station.gpus:
        env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # torch.cuda.is_available() then leaves a process fit to fork
    if job.side_by_side:
        env |= {"PYTEST_XDIST_WORKER_COUNT": str(workers), "PYTEST_XDIST_TESTRUNUID": _RUN_ID}
    if packing.ceiling > 1:
        env |= dict.fromkeys(_THREAD_POOLS, str(max(1, packing.cores // (workers * len(station.peers)))))
        env |= _GROW_ON_DEMAND if station.gpus else {}
    return env


def check_arguments(job: Job, complaint: str) -> None:
    """A mistake on gpumatrix's own command line is bad usage, and no failure of the cell."""
    narrowing = job.narrowing
    for line in complaint.splitlines():
        unknown = {*line.partition("unrecognized arguments:")[2].split()} & {*narrowing.args}
        wrong = any(f"Wrong expression passed to '{flag}'" in line for flag, given in narrowing.expressions if given)
        if unknown or wrong:
            raise UsageError(f"pytest refuses what follows `--` in {job.choice.label}: {line.rpartition('error: ')[2]}")


def catalog(job: Job, tests: Sequence[Test], gpus: int) -> Message:
    return {
        "op": "catalog",
        "tests": [(test.function, test.case, test.id) for test in tests],
        "timeouts": [_timeout(test, job.choice.group.timeout) for test in tests],
        "same_gpus": gpus <= job.choice.group.gpus,
    }


def _timeout(test: Test, usual: float | None) -> float | None:
    if test.timeout is None:
        return usual
    return (test.timeout + (usual or 0) * test.func_only) if test.timeout else None


def _is_spread(job: Job) -> bool:
    """Whether several processes share the tests of one session."""
    return not job.choice.group.has_sole_worker or job.shard[1] > 1 or job.side_by_side


def _only(job: Job) -> list[str] | None:
    """What all the lists of tests that were given have in common."""
    narrowing = job.narrowing
    failed = (narrowing.failed or {}).get(job.choice.key)
    common: list[str] | None = None
    for given in filter(None, (failed, narrowing.tests, narrowing.paths)):
        common = list(given) if common is None else in_both(common, given)
    return common
