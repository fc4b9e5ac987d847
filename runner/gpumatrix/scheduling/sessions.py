"""The two kinds of session, pytest and commands: the settings that each is opened with, and how it finds its tests."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from gpumatrix.agent import protocol
from gpumatrix.agent.node_ids import in_both
from gpumatrix.errors import UsageError
from gpumatrix.events.types import Display, WarningLimit
from gpumatrix.planning.collected import Test, from_collection, from_commands, stabilise
from gpumatrix.planning.estimates import estimate
from gpumatrix.planning.selection import Choice
from gpumatrix.planning.shards import Plan, plan_shards
from gpumatrix.scheduling.container import ContainerState
from gpumatrix.scheduling.packing import Packing
from gpumatrix.scheduling.ports import CollectionSummary, Job

_SHUTDOWN_SECONDS = 30.0
_LEAST_SHUTDOWN_SECONDS = 5.0
_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_WORTH_A_COMPILE_POOL = 4  # cores; each of Inductor's pools imports torch again
_WITHOUT_POOLS = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    "GPUMATRIX_CUPY_POOL": "0",
}
_GROW_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_WORKER_IDS_EACH = 100  # for each container


def environment(choice: Choice, secrets: Mapping[str, str]) -> dict[str, str]:
    ours = {"PYTHONHASHSEED": "0", "GPUMATRIX_TARGET": choice.target.name, "GPUMATRIX_GROUP": choice.group.name}
    return {**ours, **choice.group.env, **secrets}


def hello(job: Job, uuids: Sequence[str]) -> protocol.HelloMessage:
    group = job.choice.group
    return {
        "op": "hello",
        "gpus": list(uuids),
        "one_process": any(gpu.one_process for gpu in job.choice.gpus),
        "env": environment(job.choice, job.secrets),
        "workdir": group.workdir,
        "setup": group.setup,
        "setup_timeout": group.setup_timeout,
        "sanitizer": group.sanitizer,
        "sanitizer_args": group.sanitizer_args,
    }


def sessions_for(job: Job, packing: Packing) -> Sessions:
    return CommandSessions(job, packing) if job.choice.group.commands else PytestSessions(job, packing)


class Sessions(ABC):
    """The sessions of one cell. To find its tests, one container opens `next_entry` until there is none."""

    one_shell = False  # its tests run strictly in turn, in one container, and may leave processes for the next
    side_by_side = False  # several of its tests may run at once
    spread = False  # several processes share the tests of one session
    keeps_order = True  # its tests start in the order given, whatever history says
    retries_in_place = False

    def __init__(self, job: Job, packing: Packing) -> None:
        self.job, self._group, self._packing = job, job.choice.group, packing
        entries, wanted = self._group.entries, job.narrowing.entries
        # The first entry comes last, so that its session is still open when the tests start.
        self._to_open = [at for at in reversed(range(len(entries))) if not wanted or entries[at].name in wanted] or [0]
        self.first_entry = self._to_open[-1]
        self._tests: dict[int, list[Test]] = {}  # by entry
        self._found: dict[int, protocol.CollectedMessage] = {}  # likewise, without the tests

    @abstractmethod
    def open_message(self, container: ContainerState, entry: int, *, lockstep: bool) -> protocol.FromHost: ...

    @abstractmethod
    def add_tests(self, collected: protocol.CollectedMessage | None) -> None:
        """`next_entry` has opened."""

    @property
    def next_entry(self) -> int | None:
        return self._to_open[0] if self._to_open else None

    def give_up_entry(self) -> None:
        self._tests.pop(self._to_open.pop(0), None)

    def plan(self) -> Plan:
        tests = self.job.keep([test for entry in sorted(self._tests) for test in self._tests[entry]])
        shards = 1 if self.one_shell else self.job.shard[1]
        spared = self.job.reuse.likely_reused(tests) if self.job.reuse and shards > 1 else ()
        seconds = estimate(tests, self.job.durations)
        return self.job.replan(plan_shards(tests, seconds, self._group.shard_split, shards, spared))

    @property
    def installed(self) -> protocol.InstalledPackages | None:
        return next((found["installed"] for found in self._found.values()), None)

    def summary(self) -> CollectionSummary:
        def union(lists: Iterable[list[str]]) -> list[str]:
            return sorted({item for items in lists for item in items})

        each = self._found.values()
        return CollectionSummary(
            visited=union(found["visited"] for found in each),
            deselected=union(found["deselected"] for found in each),
            patterns=union(found["patterns"] for found in each),
            junit=union([found["junit"]] for found in each if found["junit"]),
            coverage=[found["coverage"] for _, found in sorted(self._found.items()) if "coverage" in found],
            max_warnings=[
                WarningLimit(self._group.entries[entry].name, **found["warnings"])
                for entry, found in self._found.items()
                if "warnings" in found
            ],
            display=_display(found["display"] for found in each if "display" in found),
            raised=[warning for found in each for warning in found.get("raised", ())],
        )

    def catalog(self, tests: Sequence[Test], gpus: int) -> protocol.CatalogMessage:
        return {
            "op": "catalog",
            "tests": [(test.function, test.case, test.id) for test in tests],
            "timeouts": [None if self.job.debugging else _timeout(test, self._group.timeout) for test in tests],
            "same_gpus": gpus <= self._group.gpus,
        }

    def _options(self, container: ContainerState, workers: int, lockstep: bool) -> protocol.SessionOptions:
        group = self._group
        shutdown = min(_SHUTDOWN_SECONDS, group.timeout or _SHUTDOWN_SECONDS)
        return {
            "workdir": group.workdir,
            "env": {},
            "default_env": self._default_environment(container, workers),
            "has_gpu": bool(container.gpus),
            "collect_timeout": group.collect_timeout,
            "shutdown_timeout": max(_LEAST_SHUTDOWN_SECONDS, shutdown),
            "spread": self.spread,
            "side_by_side": self.side_by_side,
            "first_worker_id": (container.number - 1) * _WORKER_IDS_EACH,
            "terminal": self.job.terminal.size if self.job.terminal else None,
            "lockstep": lockstep,
            "sanitizer": group.sanitizer,
            "sanitizer_args": group.sanitizer_args,
        }

    def _default_environment(self, container: ContainerState, workers: int) -> dict[str, str]:
        """What lets processes live side by side, or a sanitizer see. Whatever the user sets comes first."""
        env = {"TERM": self.job.terminal.kind} if self.job.terminal else {}  # readline looks as pytest starts
        if self._group.sanitizer in ("memcheck", "initcheck"):
            env |= _WITHOUT_POOLS  # to the tool, a pool is one valid allocation
        if not self._group.has_sole_worker and container.gpus:
            env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # torch.cuda.is_available() then leaves a process fit to fork
        if self.side_by_side:
            env |= {"PYTEST_XDIST_WORKER_COUNT": str(workers), "PYTEST_XDIST_TESTRUNUID": self.job.run_id}
        if self._packing.max_workers > 1:
            cores = max(1, self._packing.cores // (workers * len(container.peers)))
            env |= dict.fromkeys(_THREAD_POOLS, str(cores))
            env["TORCHINDUCTOR_COMPILE_THREADS"] = str(cores if cores >= _WORTH_A_COMPILE_POOL else 1)
            env |= _GROW_ON_DEMAND if container.gpus else {}
        return env


class CommandSessions(Sessions):
    """A `commands` group: each command is one test."""

    one_shell = True

    def open_message(self, container: ContainerState, entry: int, *, lockstep: bool) -> protocol.OpenCommandsMessage:
        options, live = self._options(container, 1, lockstep), self.job.narrowing.shows_output
        return {"op": "open_commands", **options, "commands": self._group.commands, "live": live}

    def add_tests(self, collected: protocol.CollectedMessage | None) -> None:
        self._tests[self._to_open.pop(0)] = from_commands(self._group.commands)


class PytestSessions(Sessions):
    """A pytest group: each of its entries has a session of its own."""

    def __init__(self, job: Job, packing: Packing) -> None:
        super().__init__(job, packing)
        group = self._group
        self.side_by_side = not job.debugging and (group.workers != 1 or len(job.choice.gpus) >= 2 * group.gpus)
        self.spread = self.side_by_side or not group.has_sole_worker or job.shard[1] > 1
        self.keeps_order = not self.side_by_side or (group.is_serial and group.worker_split == "file")
        self.retries_in_place = group.retries > 0 and job.repeat == 1 and group.isolate != "test"

    def open_message(self, container: ContainerState, entry: int, *, lockstep: bool) -> protocol.OpenPytestMessage:
        job, group, settings = self.job, self._group, self._group.entries[entry]
        workers = self._packing.expected_workers(container, entry)
        has_spare_core = self._packing.cores > len(container.peers)
        files = self._found[entry]["files"] if entry in self._found else []
        return {
            "op": "open_pytest",
            **self._options(container, workers, lockstep),
            "entry": entry,
            "seed": job.seed,
            "run_id": job.run_id,
            "tests": settings.tests,
            "args": [*settings.args, *job.narrowing.args],
            "workdir": settings.workdir,
            # The group's own are there already, and setup may have changed them since.
            "env": {name: value for name, value in settings.env.items() if group.env.get(name) != value},
            "keyword": job.narrowing.keyword,
            "markexpr": job.narrowing.markers,
            "expected_workers": 1 if job.plan_only else workers,
            "preload_at_once": not group.has_sole_worker and not job.plan_only and has_spare_core,
            "sole_worker": group.has_sole_worker,
            "serial": group.is_serial and not self.side_by_side,
            "retries_in_place": self.retries_in_place,
            "tolerances": group.tolerances,
            "debugging": job.debugging,
            "tracing": job.reuse.tracing() if job.reuse else None,
            "only": named_tests(job),
            "unsafe_files": [file["id"] for file in files if "host_oom" in file],  # their import ended the process
        }

    def add_tests(self, collected: protocol.CollectedMessage | None) -> None:
        assert collected is not None
        entry = self._to_open.pop(0)
        tests = from_collection(entry, collected)
        if self.job.reuse:
            self.job.reuse.note_collected(entry, collected)
        if entry in self._tests:
            self._tests[entry] = stabilise(self._tests[entry], tests)
            return
        self._tests[entry], self._found[entry] = tests, {**collected, "tests": [], "covered": None}
        # Only a second process can show which parameters differ from one shard to the next.
        if self.job.shard[1] > 1 and any(test.case for test in tests):
            self._to_open.insert(0, entry)


def check_arguments(job: Job, complaint: str) -> None:
    """A mistake on gpumatrix's own command line is bad usage, and no failure of the cell."""
    narrowing = job.narrowing
    for line in complaint.splitlines():
        unknown = {*line.partition("unrecognized arguments:")[2].split()} & {*narrowing.args}
        wrong = any(f"Wrong expression passed to '{flag}'" in line for flag, given in narrowing.expressions if given)
        options = line.partition("error: argument ")[2].partition(":")[0].split("/")
        if unknown or wrong or any(word.partition("=")[0] in options for word in narrowing.args if word):
            raise UsageError(f"pytest refuses your arguments in {job.choice.label}: {line.rpartition('error: ')[2]}")


def _display(entries: Iterable[protocol.DisplayOptions]) -> Display:
    """An option that any of a group's entries gives holds for the group."""
    usual = msgspec.structs.asdict(Display())
    return msgspec.convert({k: v for options in entries for k, v in options.items() if v != usual[k]}, Display)


def _timeout(test: Test, usual: float | None) -> float | None:
    if test.timeout is None:
        return usual
    return (test.timeout + (usual or 0) * test.func_only) if test.timeout else None


def named_tests(job: Job) -> list[str] | None:
    """What all the lists of tests that were given have in common."""
    narrowing = job.narrowing
    failed = (narrowing.failed or {}).get(job.choice.key)
    common: list[str] | None = None
    for given in filter(None, (failed, narrowing.tests, narrowing.paths)):
        common = list(given) if common is None else in_both(common, given)
    return common
