"""The keys of matrix.yaml, as the frozen records that they are read into. image.py and ci.py have the rest.

To add a key, declare a field here (keys.py says how), and run `python docs/generate.py`.
In a loaded matrix, `defaults` and the overrides of images are already applied.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from gpumatrix.matrix import kinds
from gpumatrix.matrix.ci import CiSettings, Runners, runner_list
from gpumatrix.matrix.gpu_spec import (
    CAPABILITY_FORM,
    MEMORY_FORM,
    GpuSpec,
    UnsupportedGpu,
    parse_capability,
    parse_memory,
    refuse_other_makers,
)
from gpumatrix.matrix.image import ImageSpec, image_layer
from gpumatrix.matrix.keys import TEXT, Key, Kind, key, kind, mapping_of, read_keys
from gpumatrix.matrix.metrics import USUAL_RULES, MetricRule, metric_rules
from gpumatrix.matrix.nvidia import CARDS, FAMILIES
from gpumatrix.matrix.values import YamlValue

RuntimeName = Literal["auto", "docker", "apptainer", "process"]
Split = Literal["test", "class", "file"]
Isolate = Literal["none", "test", "file"]
Sanitizer = Literal["memcheck", "racecheck", "initcheck", "synccheck"]
Workers = int | Literal["auto"]

MAX_TARGETS = 100
MAX_GROUPS = 1000
_USUAL_LIFETIME, LONGEST_REUSE = 7 * 86400.0, 30 * 86400.0


@kind(CAPABILITY_FORM, kinds.such_as(*FAMILIES, ">=8.9,<12.0"))
def _capability(value: YamlValue, form: str) -> GpuSpec:
    return parse_capability(value.text(form))


@kind(MEMORY_FORM, kinds.such_as("80GB"))
def _memory(value: YamlValue, form: str) -> tuple[tuple[str, int], ...]:
    return parse_memory(value.text(form))


@dataclass(frozen=True)
class GpuKeys:
    """A target's `gpu`, where it is a mapping."""

    capability: GpuSpec = key(_capability, GpuSpec())
    """The compute capabilities that the GPU may have."""
    memory: tuple[tuple[str, int], ...] = key(_memory, ())
    """How much memory the GPU must have. An 80 GB H100 reports 79.6 GiB, so write `GB` and not `GiB`."""
    name: str | None = key(kinds.one_line('a pattern such as "*H200*"'), None)
    """A glob for the card's whole name, or whole words of that name such as `H100 PCIe`. Case does not matter."""
    mig: bool | None = key(kinds.boolean, None)
    """`true` accepts only MIG slices, and `false` only whole cards. Without this key, both are accepted."""


@kind(
    f"none, any, a mapping of capability, memory, name and mig, {CAPABILITY_FORM}",
    kinds.either(kinds.such_as("none", "any", *FAMILIES, *CARDS), {"$ref": GpuKeys}),
)
def _gpu(value: YamlValue, form: str) -> GpuSpec | None:
    if value.is_mapping:
        keys = mapping_of(GpuKeys)(value)
        refuse_other_makers(keys.name or "")
        return replace(keys.capability, memory_bounds=keys.memory, name=keys.name or keys.capability.name, mig=keys.mig)
    word = value.text(form)
    if word.lower() in ("none", "any"):
        return GpuSpec() if word.lower() == "any" else None
    try:
        return parse_capability(word)
    except ValueError as error:
        if word[0].isalpha() and not isinstance(error, UnsupportedGpu):
            raise value.expected(form, ["none", "any", *FAMILIES, *CARDS]) from None
        raise


@dataclass(frozen=True)
class Target:
    name: str
    gpu: GpuSpec | None = key(_gpu)
    """Which GPUs can serve this target. With `none` it needs no GPU, and its tests see none."""
    image: ImageSpec = key(image_layer, ImageSpec())
    """Overrides the keys of the top-level `image` for this target."""
    runners: Runners = key(runner_list, Runners())
    """Tells `run`, `submit` and each CI system how to find this target's machines."""
    env: Mapping[str, str] = key(kinds.variables, {})
    """Environment variables for every group on this target. They override those of `defaults`, and a group's own
    override them."""
    optional: bool = key(kinds.boolean, False)
    """An optional target runs only when you name it, or pass `--optional`."""
    family: str | None = None  # the target as it was written, where lists made several of it
    tests_cuda: bool = False  # it exists to test its image's CUDA version


def target_names(targets: Iterable[Target]) -> dict[str, list[str]]:
    """The targets that each name stands for."""
    names: dict[str, list[str]] = {}
    for target in targets:
        for name in filter(None, (target.family, target.name)):
            names.setdefault(name, []).append(target.name)
    return names


@dataclass(frozen=True)
class Entry:
    """One pytest session of a group, with the group's own args, env and workdir folded in."""

    name: str | None = key(kinds.one_line("a name"))  # None for the session that the plain paths share
    """Tells this entry's results from those of the others. It must be unique in the group."""
    tests: tuple[str, ...] = key(kinds.set_of(kinds.test_path, at_least_one="path or node id"), ())
    """What pytest collects in this session."""
    args: tuple[str, ...] = key(kinds.arguments, ())
    """Further arguments for pytest, which follow those of the group."""
    env: Mapping[str, str] = key(kinds.variables, {})
    """Environment variables, which add to those of the group."""
    workdir: str = key(kinds.workdir, ".")
    """The working folder. Without this key, it is that of the group."""


@kind("a path, a node id or an entry, or a list of them", kinds.one_or_more(kinds.either(TEXT, {"$ref": Entry})))
def _sessions(value: YamlValue, form: str) -> tuple[dict[str, Any], ...]:
    """The keys of each Entry, first that of the plain paths."""
    items = value.items()
    if not items:
        raise ValueError("expected at least one path or node id")
    plain = [path for item in items if not item.is_mapping and (path := item.read(kinds.test_path))]
    sessions: list[dict[str, Any]] = [{"tests": tuple(dict.fromkeys(plain))}] if plain else []
    lines: dict[str, int] = {}
    for item in (item for item in items if item.is_mapping):
        entry = read_keys(item, Entry)
        if not entry.written.keys() & {"tests", "args"} and not entry.has_unknown_keys:
            item.reject('nothing to run; expected "tests" or "args"')
        if (name := entry.values.get("name")) in lines:
            entry.written["name"].reject(f'the entry on line {lines[name]} is named "{name}" too; rename one of them')
        elif name is not None:
            lines[name] = item.line
        sessions.append(entry.values)
    return tuple(sessions)


_user = kinds.matching(r"\w[\w.-]*(:\w[\w.-]*)?", 'a user such as root or "1000:1000"', ["root"])


@kind("false, or a duration such as 48h")
def _lifetime(value: YamlValue, form: str) -> float | None:
    word = kinds.BOOLEANS.get(value.text(form).lower())
    seconds = kinds.duration(value) if word is None else _USUAL_LIFETIME if word else None
    if seconds and seconds > LONGEST_REUSE:
        raise ValueError("expected at most 30 days, after which a record is removed")
    return seconds


@dataclass(frozen=True)
class Group:
    name: str
    images: Mapping[str, ImageSpec] = field(default_factory=dict)  # by target, with the group's `image` applied
    entries: tuple[Entry, ...] = ()  # made of `tests` and `args`; empty exactly when there are commands
    # For each target that has an `env`: the group's variables and entries with that folded in.
    by_target: Mapping[str, tuple[Mapping[str, str], tuple[Entry, ...]]] = field(default_factory=dict)
    is_traced: bool = False  # under --reuse

    tests: ClassVar[Key] = Key(_sessions, pytest_only=True)
    """What pytest collects: paths, globs, node ids, or module names if `args` has `--pyargs`. They may exist only in
    the image. An item that is a mapping is an entry, which gets a pytest session of its own."""
    args: ClassVar[Key] = Key(kinds.arguments, pytest_only=True)
    """Further arguments for pytest. One string is split into words as a shell would split it."""
    commands: tuple[str, ...] = key(kinds.commands, ())
    """Shell commands to run instead of pytest. Each command gives one result."""
    setup: tuple[str, ...] = key(kinds.commands, ())
    """Shell commands that run once in each container, before the tests."""
    env: Mapping[str, str] = key(kinds.variables, {}, merges=True)
    """Environment variables for the tests or commands."""
    secrets: tuple[str, ...] = key(kinds.set_of(kinds.secret_name), ())
    """Variables to pass in from the host. Their values are masked in logs and reports. `env` may not set them too."""
    workdir: str = key(kinds.workdir, ".")
    """The working folder, relative to the matrix or absolute in the container. By default it is the matrix's."""
    image: ClassVar[Key] = Key(image_layer)
    """Overrides the keys of each target's `image` for this group."""
    user: str | None = key(_user, None)
    """The user in the container, who by default is you. Choose `root` if `setup` installs packages."""
    tags: tuple[str, ...] = key(kinds.set_of(kinds.name), ())
    """Names by which `--tag` selects the group."""
    targets: tuple[str, ...] = key(kinds.names_of("target"), ())
    """The targets on which the group runs. Without this key, it runs on all of them."""
    gpus: int = key(kinds.integer(1, 1024), 1)
    """How many GPUs each test gets. On a `gpu: none` target, the group runs with none."""
    shards: int = key(kinds.integer(1, 1024), 1, pytest_only=True)
    """How many CI or cluster jobs the group is split into. Each of them runs with `--shard I/N`."""
    split: Split | None = key(kinds.choice(get_args(Split)), None, pytest_only=True)
    """The smallest piece that may move to another shard or worker. By default that is a single test, except that a
    group with neither `workers` nor `isolate` moves only whole files between the GPUs of one machine."""
    workers: Workers = key(kinds.integer(1, 1024, "auto"), 1, pytest_only=True)
    """How many tests run at a time on each GPU, or on the whole machine for a `gpu: none` target."""
    isolate: Isolate = key(kinds.choice(get_args(Isolate)), "none", pytest_only=True)
    """Starts a new process for each `test`, or for each `file`."""
    sanitizer: Sanitizer | None = key(kinds.or_none(kinds.choice(get_args(Sanitizer))), None)
    """Runs the group under this tool of NVIDIA's compute-sanitizer, and so only on targets that have a GPU."""
    sanitizer_args: tuple[str, ...] = key(kinds.sanitizer_options, ())
    """Further options for compute-sanitizer."""
    tolerances: bool = key(kinds.boolean, False, pytest_only=True)
    """Whether to record [how close each test comes to its tolerance](../guides/metrics.md#distance-to-the-tolerance)
    in `torch.testing.assert_close`, `torch.allclose` and numpy's `assert_allclose`."""
    metrics: Mapping[str, MetricRule | None] = key(metric_rules, {}, pytest_only=True, merges=True)
    """How to judge [the numbers that tests record](../guides/metrics.md#metrics), by name. `*` in a name is a
    wildcard, and the rule `none` leaves a metric unjudged."""
    timeout: float | None = key(kinds.duration, 600.0)
    """How long one test or command may take. Commands have no timeout unless their group itself sets one."""
    collect_timeout: float = key(kinds.duration, 300.0, pytest_only=True)
    """How long pytest may take to start, and to import one file."""
    setup_timeout: float = key(kinds.duration, 1800.0)
    """How long all the `setup` commands may take together, in one container."""
    time_limit: float | None = key(kinds.or_none(kinds.duration), None)
    """How long the whole group may take. By default there is no limit."""
    memory_limit: int | None = key(kinds.or_none(kinds.size), None)  # in bytes
    """How much RAM each container may use. By default there is no limit."""
    retries: int = key(kinds.integer(0, 100), 2)
    """How many more tries a test gets when the cause of its failure is transient, such as a network error."""
    retry_any: bool = key(kinds.boolean, False)
    """Whether a test is retried after any failure, whatever its cause."""
    optional: bool = key(kinds.boolean, False)
    """An optional group runs only when you name it, or pass `--optional`."""
    paths: tuple[str, ...] | None = key(kinds.or_none(kinds.list_of(kinds.gitignore_pattern)), None)
    """The files whose change makes the group run under `--changed-since`. Without this key, every change does."""
    reuse: float | None = key(_lifetime, _USUAL_LIFETIME, pytest_only=True)
    """For how long [`--reuse`](../guides/reuse.md) may take a pass for a result, up to 30 days. With `false`, every
    test runs every time."""
    allow_empty: bool = key(kinds.boolean, False)
    """Whether a cell passes although no test ran in it."""

    def on(self, target: Target) -> Group:
        """As it runs there."""
        if target.name not in self.by_target:
            return self
        env, entries = self.by_target[target.name]
        return replace(self, env=env, entries=entries)

    @property
    def rules(self) -> dict[str, MetricRule | None]:
        """Its `metrics`, after those that hold unless it says otherwise."""
        return {**USUAL_RULES, **self.metrics}

    @property
    def is_serial(self) -> bool:
        return self.workers == 1 and self.isolate == "none"

    @property
    def has_sole_worker(self) -> bool:
        """Whether a container needs only one, so long as nothing goes wrong."""
        return self.is_serial and not self.is_traced

    @property
    def shard_split(self) -> Split:
        return self.split or "test"

    @property
    def worker_split(self) -> Split:
        """A group that asks for no workers has not said that a file's tests can do without each other."""
        return "file" if self.isolate == "file" else self.split or ("file" if self.is_serial else "test")


@dataclass(frozen=True)
class Waiver:
    test: str = key(kinds.text("a node id, in which * is a wildcard"))
    """The tests that may fail. A folder, file, class or function stands for all the tests in it."""
    reason: str = key(kinds.text("a reason"))
    """Why they may fail. Reports show it."""
    until: date | None = key(kinds.day, None)
    """The last day on which the waiver holds, compared with the run's start in UTC. Without it, there is no end."""
    targets: tuple[str, ...] = key(kinds.names_of("target"), ())
    """The targets on which the waiver holds. Without this key, it holds on all of them."""
    groups: tuple[str, ...] = key(kinds.names_of("group"), ())
    """The groups in which the waiver holds. Without this key, it holds in all of them."""


@dataclass(frozen=True)
class CausePattern:
    cause: str = key(kinds.name)
    """The name of a built-in cause, or a new name."""
    pattern: str = key(kinds.regular_expression)
    """What to search for in each line of a failure, in Python's syntax. Case matters."""
    advice: str | None = key(kinds.text("a line of advice"), None)
    """What to show with every failure of this cause. Without this key, a built-in cause keeps its own advice."""
    transient: bool | None = key(kinds.boolean, None)
    """Whether failures of this cause are retried. By default a new cause is not, and a built-in one is unchanged."""


@dataclass(frozen=True)
class Mount:
    source: Path = key(kinds.host_path)
    """The file or folder to mount. It may start with `~`."""
    destination: str = key(kinds.container_path)
    """Where it appears."""
    read_only: bool = key(kinds.boolean, False)
    """Whether the container is kept from writing to it."""


@kind(
    '"SOURCE:/DESTINATION", optionally with ":ro", or a mapping of source, destination and read_only',
    kinds.either(TEXT, {"$ref": Mount}),
)
def _mount(value: YamlValue, form: str) -> Mount:
    if value.is_mapping:
        return mapping_of(Mount)(value)
    parts = [part.strip() for part in value.text(form).split(":")]
    mode = parts.pop().lower() if len(parts) == 3 else "rw"
    if len(parts) != 2 or not parts[0] or mode not in ("ro", "rw"):
        raise value.expected(form)
    return Mount(value.file.host_path(parts[0]), kinds.absolute(parts[1], value, form), mode == "ro")


@kind(f"{_mount.form}, or a list of them", kinds.one_or_more(_mount.schema))
def _mounts(value: YamlValue, form: str) -> tuple[Mount, ...]:
    mounts: dict[str, Mount] = {}
    for item in value.items():
        if (mount := item.read(_mount)) and mounts.setdefault(mount.destination, mount) != mount:
            item.reject(f'something else is already mounted at "{mount.destination}"; choose another destination')
    return tuple(mounts.values())


def _named(record: type, limit: int) -> Kind[Any]:
    """Targets or groups. It checks their names, and leaves their values for targets.py and groups.py to read."""
    what = record.__name__.lower()

    def parse(value: YamlValue, form: str) -> dict[str, YamlValue]:
        children = value.pairs(form)
        if not children:
            raise ValueError(f"expected at least one {what}")
        if len(children) > limit:
            raise ValueError(f"expected at most {limit:,} {what}s, not {len(children):,}")
        spellings: dict[str, str] = {}
        for name, child in children.items():
            if not kinds.NAME.fullmatch(name):
                child.reject(f"expected {kinds.name.form}")
            elif (first := spellings.setdefault(name.lower(), name)) != name:
                child.reject(f'this name differs from "{first}" only in case; rename one of them')
        return children

    return Kind(f"a mapping from each {what}'s name to its settings", parse, kinds.by_name({"$ref": record}))


_version = replace(kinds.matching(r"[0-9]+(\.[0-9]+)*", "1"), schema={"enum": [1, "1", "1.0"]})
_group_keys = Kind("a mapping of a group's keys", lambda value, form: read_keys(value, Group), {"$ref": Group})


@dataclass(frozen=True)
class Matrix:
    path: Path
    version: ClassVar[Key] = Key(_version, required=True)
    """The version of this file's format."""
    targets: Mapping[str, Target] = key(_named(Target, MAX_TARGETS))
    """The kinds of GPU that the project supports."""
    groups: Mapping[str, Group] = key(_named(Group, MAX_GROUPS))
    """What to run on them."""
    image: ClassVar[Key] = Key(image_layer)
    """How to get the image in which the tests run."""
    defaults: ClassVar[Key] = Key(_group_keys)
    """Settings that every group has unless it sets its own."""
    waivers: tuple[Waiver, ...] = key(kinds.list_of(mapping_of(Waiver)), ())
    """Known failures that do not turn the run red."""
    causes: tuple[CausePattern, ...] = key(kinds.list_of(mapping_of(CausePattern)), ())
    """The project's own failure messages, each with the cause that it stands for."""
    runtime: RuntimeName = key(kinds.choice(get_args(RuntimeName)), "auto")
    """What runs the tests. With `process` they run on the host, with no container."""
    mount: str | bool = key(kinds.mount_point, True)
    """Where the project is mounted in the container; `true` picks the usual place. With `false` it is not mounted, and
    the image's working directory stands for it. `false` cannot go with `image.install`."""
    mounts: tuple[Mount, ...] = key(_mounts, ())
    """Further files and folders of the host to mount in the container."""
    caches: tuple[str, ...] = key(kinds.set_of(kinds.cache_folder), ())
    """Further folders in the container whose contents are kept from one run to the next."""
    ci: CiSettings = key(mapping_of(CiSettings), CiSettings())
    """Settings for the pipelines that `gpumatrix ci` writes."""

    @property
    def root(self) -> Path:
        return self.path.parent

    @property
    def secrets(self) -> frozenset[str]:
        """The names that any group or image declares, whether or not it is selected."""
        of_images = (spec.secrets for group in self.groups.values() for spec in group.images.values())
        return frozenset().union(*(group.secrets for group in self.groups.values()), *of_images)

    @property
    def state_dir(self) -> Path:
        return self.root / ".gpumatrix"
