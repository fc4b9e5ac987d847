"""Turns one step into one group and its target, with a note for all that does not carry over."""

from __future__ import annotations

import math
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpumatrix.adopt.buildkite.script import (
    PytestCall,
    PytestScript,
    as_commands,
    as_script,
    in_project,
    installs,
    shell_line,
    unescaped,
)
from gpumatrix.adopt.buildkite.steps import Step, as_mapping
from gpumatrix.adopt.matrix_text import name_from, without_blanks
from gpumatrix.matrix.kinds import VARIABLE
from gpumatrix.matrix.nvidia import CARDS, FAMILIES

VLLM_WORKSPACE = "/vllm-workspace"
_VLLM_WORKDIR = "tests"
_VLLM_DEVICE = "l4"

_TAGS = ("fast_check", "fast_check_only", "nightly", "torch_nightly", "autorun_on_main")
_CHOOSE_GPUS = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_JOB, _JOB_COUNT = "BUILDKITE_PARALLEL_JOB", "BUILDKITE_PARALLEL_JOB_COUNT"
_ONE_JOB = {_JOB: "0", _JOB_COUNT: "1"}
_SHELL_VARIABLES = frozenset({"HOME", "PATH", "PWD", "USER", "PYTHONPATH", "LD_LIBRARY_PATH", "RANDOM"})
_MIRROR = "its mirror on other hardware, such as AMD, is left out; gpumatrix knows only NVIDIA GPUs"
_NO_COUNTERPART = {
    "mirror": _MIRROR,
    "mirror_hardwares": _MIRROR,
    "automatic_shard": "`automatic_shard` gives no count, so it is one shard; `gpumatrix plan --deadline` suggests one",
    "depends_on": "`depends_on`: a group waits for its image, and for nothing else",
    "no_plugin": "`no_plugin`: it ran on the agent itself, and now runs in the image",
    "retry": "`retry`: single tests are retried instead, as `retries` and `retry_any` say",
}
_NOT_NVIDIA = {
    r"mi[0-9]{3}x?|amd|rocm": "runs on AMD hardware, and gpumatrix knows only NVIDIA GPUs",
    r"tpu|xpu|hpu|npu|gaudi|ascend|neuron|intel": "runs on an accelerator that is not an NVIDIA GPU",
}
_SYSTEMS = {"spark": "GB10"}  # machines that are named in place of their card
_SLICE_MARGIN = 0.15  # a MIG slice reports less memory than its name says


class UnsupportedStep(Exception):
    """Why a step cannot be a group."""


@dataclass(frozen=True)
class Device:
    gpu: str  # as a matrix writes it
    slice_gb: int | None = None

    def as_written(self, *, card_is_also_sliced: bool) -> object:
        if self.slice_gb is not None:
            least = math.floor(self.slice_gb * (1 - _SLICE_MARGIN))
            most = math.ceil(self.slice_gb * (1 + _SLICE_MARGIN))
            return {"capability": self.gpu, "mig": True, "memory": f">={least}GB,<{most}GB"}
        return {"capability": self.gpu, "mig": False} if card_is_also_sliced else self.gpu


@dataclass
class ImportedStep:
    machine: str  # the device or queue, as the pipeline names it
    device: Device
    agents: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)
    minutes: int | None = None
    may_fail: bool = False
    notes: list[str] = field(default_factory=list)


def import_step(step: Step, *, vllm: bool) -> ImportedStep:
    _refuse_if_unsupported(step)
    imported = _machine(step, vllm)
    notes = imported.notes
    workspace = VLLM_WORKSPACE if vllm else None
    workdir = in_project(step.text("working_dir") or (_VLLM_WORKDIR if vllm else "."), ".", workspace)
    lines = [shell_line(line, vllm=vllm) for line in step.texts("commands", "command")]
    if step.keys.get("commands") and step.keys.get("command"):
        notes.append("`command` is left out, since the step has `commands` too")
    env = _variables(step, lines, notes)
    shards = step.count("parallelism") or 1
    if script := as_script(lines, workdir, workspace):
        work = {**_tests(script, env, notes), "shards": shards if shards > 1 else None}
    else:
        work = _commands(lines, workdir, env, shards, notes)
    gpus = step.count("num_devices", "num_gpus") or 1
    imported.minutes = step.count("timeout_in_minutes")
    imported.may_fail = _may_fail(step, notes)
    tags = [name_from(step.area or "", (), ""), *(key.replace("_", "-") for key in _TAGS if step.is_set(key))]
    imported.settings = without_blanks(
        {
            "gpus": gpus if gpus > 1 and imported.device.gpu != "none" else None,
            "image": _image(step, notes),
            "user": "root" if installs(lines) else None,
            **work,
            "time_limit": imported.minutes and f"{imported.minutes}m",
            "optional": _is_optional(step, notes),
            "tags": list(dict.fromkeys(filter(None, tags))),
            "paths": _paths(step.texts("source_file_dependencies")),
        }
    )
    step.get("label", "name", "key", "id", "identifier", "type")
    notes += [_NO_COUNTERPART.get(key, f"`{key}` has no counterpart") for key in step.unread if step.is_set(key)]
    return imported


def _refuse_if_unsupported(step: Step) -> None:
    if (step.count("num_nodes") or 1) > 1:
        raise UnsupportedStep("runs on several nodes, and a group runs on one machine")
    if step.get("matrix"):
        raise UnsupportedStep("has a `matrix`; write a group or an entry for each of its values")
    if not step.get("commands", "command"):
        raise UnsupportedStep("runs no command: it waits, blocks, triggers or only starts a plugin")


def _machine(step: Step, vllm: bool) -> ImportedStep:
    agents = _mapping(step, "agents")
    named = step.text("device", "gpu")
    machine = "cpu" if step.is_set("no_gpu") else named or "-".join(agents.values()) or (_VLLM_DEVICE * vllm)
    if why := _why_not_nvidia(machine):
        raise UnsupportedStep(why)
    if device := _device_named(machine):
        return ImportedStep(machine, device, agents)
    unknown = "its machine names no GPU that gpumatrix knows, so its target has `gpu: any`; correct that"
    return ImportedStep(machine or "default", Device("any"), agents, notes=[unknown])


def _mapping(step: Step, key: str) -> dict[str, str]:
    if (found := as_mapping(step.get(key))) is None:
        raise step.mistake((key,), "a mapping such as {NAME: value}")
    return found


def _variables(step: Step, lines: Sequence[str], notes: list[str]) -> dict[str, str]:
    env = {}
    for name, value in _mapping(step, "env").items():
        if not VARIABLE.fullmatch(name) or re.search(r"\$[{A-Za-z_]", re.sub(r"[$\\]\$", "", value)):
            notes.append(f"`env` cannot hold {name}, which Buildkite fills in; pass it with `secrets`, or set it")
        else:
            env[name] = unescaped(value)
    text = "\n".join(lines)
    used = dict.fromkeys(re.findall(r"\$\{?([A-Z_][A-Z0-9_]*)", text))
    if _JOB in text:
        env |= _ONE_JOB
    for name in used:
        if name not in env and name not in _SHELL_VARIABLES and not re.search(rf"\b{name}(=| in )", text):
            notes.append(f"it reads ${name}; unless the image sets that, pass it with `secrets` or `env`")
    return env


def _without_gpu_choice(env: Mapping[str, str], notes: list[str]) -> dict[str, str]:
    notes += [f"{name} is left out: tests see the GPUs that `gpus` asks for" for name in _CHOOSE_GPUS if name in env]
    return {name: value for name, value in env.items() if name not in _CHOOSE_GPUS}


def _tests(script: PytestScript, env: Mapping[str, str], notes: list[str]) -> dict[str, Any]:
    env = {**env, **script.env}
    words = [word for session in script.sessions for word in session.args]
    if any(re.fullmatch(r"-[vsq]*x[vsq]*|--exitfirst|--maxfail.*", word) for word in words):
        notes.append("pytest's -x and --maxfail are turned off, so that every test gets a result")
    if any(re.fullmatch(r"-n\w*|--numprocesses.*", word) for word in words):
        notes.append("pytest's -n is turned off; set `workers`")
    first = script.sessions[0]
    if len(script.sessions) == 1 and first.workdir == script.workdir and not (script.setup and first.env):
        env |= first.env
        work: dict[str, Any] = {"tests": first.tests, "args": shlex.join(first.args)}
    else:
        work = {"tests": list(_entries(script.sessions, script.workdir, notes))}
    return {
        "workdir": _unless_root(script.workdir),
        "env": _without_gpu_choice(env, notes),
        "setup": script.setup,
        **work,
    }


def _entries(sessions: Sequence[PytestCall], workdir: str, notes: list[str]) -> Iterator[dict[str, Any]]:
    names: set[str] = set()
    for session in sessions:
        last = posixpath.basename(session.tests[0].partition("::")[0]) if session.tests else ""
        name = name_from(last.removeprefix("test_").removesuffix(".py"), names, "pytest")
        names.add(name)
        yield without_blanks(
            {
                "name": name,
                "tests": session.tests,
                "args": shlex.join(session.args),
                "env": _without_gpu_choice(session.env, notes),
                "workdir": session.workdir if session.workdir != workdir else None,
            }
        )


def _commands(
    lines: Sequence[str], workdir: str, env: Mapping[str, str], shards: int, notes: list[str]
) -> dict[str, Any]:
    commands = as_commands(lines)
    if not commands:
        raise UnsupportedStep("has only comments for commands")
    if shards > 1:
        notes.append("`parallelism`: it is not plain pytest, so one job runs all of it; raise its `time_limit`")
        env = {**env, **_ONE_JOB}  # a script may read them too
        text = "\n".join(lines)
        if _JOB in text and _JOB_COUNT not in text:  # the number of parts is fixed, so each must run
            commands = [f"(export {_JOB}={job} {_JOB_COUNT}={shards}\n{text}\n)" for job in range(shards)]
    if any("CUDA_VISIBLE_DEVICES=" in command for command in commands):
        notes.append("a command picks GPUs by number, which outside a container may be those of another job")
    return {"workdir": _unless_root(workdir), "env": _without_gpu_choice(env, notes), "commands": commands}


def _unless_root(folder: str) -> str | None:
    return None if folder == "." else folder


def _image(step: Step, notes: list[str]) -> dict[str, str] | None:
    name = step.text("image")
    written = step.get("plugins") or []
    for plugin in written if isinstance(written, list) else [written]:
        for source, options in plugin.items() if isinstance(plugin, dict) else [(str(plugin), None)]:
            kind = source.partition("#")[0]
            if kind == "docker" and isinstance(options, dict) and "$" not in str(options.get("image") or "$"):
                name = str(options["image"])
                notes += [f"the docker plugin's `{key}` is left out" for key in options if key != "image"]
            else:
                notes.append(f"the plugin {kind} is left out")
    return {"name": name} if name else None


def _may_fail(step: Step, notes: list[str]) -> bool:
    if isinstance(step.get("soft_fail"), list):
        notes.append("`soft_fail` names exit statuses, and its waiver covers every failure")
    return step.is_set("soft_fail")


def _is_optional(step: Step, notes: list[str]) -> bool:
    conditions = [key for key in ("if", "branches", "skip") if step.is_set(key)]
    notes += [f"`{key}` is not evaluated, so the group is optional" for key in conditions]
    asked = [step.is_set(key) for key in ("optional", "nightly", "fast_check_only")]
    return step.blocked or any(asked) or bool(conditions)


def _paths(prefixes: Sequence[str]) -> list[str]:
    """A dependency may be any start of a path, as `tests/test_utils` is. An exclusion wins, wherever it stands."""
    patterns = []
    for prefix in sorted(dict.fromkeys(prefixes), key=lambda prefix: prefix.startswith("!")):
        whole = prefix.startswith("!") or prefix.endswith(("/", "*")) or posixpath.splitext(prefix)[1]
        patterns.append(prefix.removeprefix("./") + "*" * (not whole))
    return patterns


def _why_not_nvidia(name: str) -> str | None:
    words = _words(name)
    if "cpu" in words:
        return None
    return next((why for kind, why in _NOT_NVIDIA.items() if any(re.fullmatch(kind, word) for word in words)), None)


def _device_named(name: str) -> Device | None:
    """From a device or a queue such as `h200_18gb`, `b200-k8s` or `cpu-small`. None if it does not tell."""
    words = _words(name)
    known = {**{card.lower(): card for card in (*CARDS, *FAMILIES)}, **_SYSTEMS}
    gpu = next((known[word] for word in words if word in known), None)
    if gpu is None:
        return Device("none") if "cpu" in words else None
    size = next((int(word[:-2]) for word in words if re.fullmatch(r"[1-9][0-9]{0,2}gb", word)), None)
    # `a100-40gb` and `h100-80gb` are whole cards.
    is_slice = size is not None and ("mig" in words or (gpu in ("H100", "H200", "B200") and size < 80))
    return Device(gpu, size if is_slice else None)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())
