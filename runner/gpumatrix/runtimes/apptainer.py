"""The Apptainer runtime, for machines that allow no Docker."""

from __future__ import annotations

import csv
import io
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.images.build_apptainer import prepare_sif, read_sif
from gpumatrix.images.entrypoint import LONGEST_SCRIPT, find_activation
from gpumatrix.images.image import Image
from gpumatrix.images.progress import BuildProgress
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Matrix, Mount, Target
from gpumatrix.runtimes.caches import CACHE_FOLDER
from gpumatrix.runtimes.caller import ROOT, Caller, variables_without_secrets
from gpumatrix.runtimes.container import (
    AGENT_FOLDER,
    BOOT_SCRIPT,
    ProcessContainer,
    RunningContainer,
    activated,
    python_command,
    run_on_terminal,
    starting,
)
from gpumatrix.runtimes.gpu_access import NO_GPUS, by_device_nodes, container_env, under_entrypoint
from gpumatrix.runtimes.interface import Launch, Runtime
from gpumatrix.runtimes.mounts import HOME_FOLDER, container_folders
from gpumatrix.runtimes.scratch import scratch_folder

# By default a container gets the caller's variables, home and /tmp, and a shell evaluates what is passed to it.
_EXEC = ("apptainer", "--silent", "exec", "--cleanenv", "--no-eval", "--no-mount", "home,cwd,tmp,hostfs")
_PRIVATE = {"home": HOME_FOLDER, "cache": CACHE_FOLDER, "tmp": "/tmp", "var": "/var/tmp"}
_WITH_HOME = 'export HOME="$1"; shift; exec "$@"'  # Apptainer lets nobody else set it
_FIRST_FILE = f'for path; do [ ! -f "$path" ] || exec head -c {LONGEST_SCRIPT} "$path"; done'
_PASSED_IN = ("APPTAINERENV_", "SINGULARITYENV_")


@dataclass(frozen=True)
class _Probe:
    flags: tuple[str, ...]  # what it takes to start a container here
    env: Mapping[str, str]  # the image's own


class ApptainerRuntime(Runtime):
    name = "apptainer"

    def __init__(self, matrix: Matrix, boot: Path = BOOT_SCRIPT) -> None:
        super().__init__(matrix, boot)
        self._probe = cache(_probe)

    def prepare(self, target: Target, spec: ImageSpec, log: Callable[[str], None], *, push: bool = False) -> Image:
        if push:
            raise UsageError("the apptainer runtime pushes no image. Use `--runtime docker`.")
        if spec.network not in (None, "default", "host", "none"):
            log(f'Apptainer has no network "{spec.network}", so the tests use this machine\'s')
        image = prepare_sif(target, spec, self.matrix, BuildProgress(log, self._cancellation))
        config = read_sif(Path(image.reference)).config
        activation = find_activation(config, partial(self._read, image.reference), spec.entrypoint)
        return replace(image, network=spec.network, activation=activation)

    def _read(self, image: str, paths: Sequence[str]) -> str:
        command = [*_EXEC, *self._probe(image).flags, "--pwd", "/", image, "/bin/sh", "-c", _FIRST_FILE, "sh", *paths]
        done = subprocess.run(command, env=_host_env(os.environ), stdin=subprocess.DEVNULL, capture_output=True)
        return done.stdout.decode(errors="replace")

    def start(self, launch: Launch) -> RunningContainer:
        with starting("Apptainer") as held:
            command, env = self._command(launch, python_command(f"{AGENT_FOLDER}/{self._boot.name}"), {}, held)
            return ProcessContainer(command, self.matrix.root, env, held)

    def shell(self, launch: Launch, script: str, env: Mapping[str, str]) -> int:
        with starting("Apptainer") as held:
            return run_on_terminal(*self._command(launch, activated("bash", "-c", script), env, held), self.matrix.root)

    def _command(
        self, launch: Launch, inside: Sequence[str], extra: Mapping[str, str], held: ExitStack
    ) -> tuple[list[str], dict[str, str]]:
        """The `apptainer exec` that runs `inside`, and the variables to run it with."""
        caller, image = Caller.current(), launch.image.reference
        as_root = _wants_root(launch, caller)
        probe = self._probe(image)
        scratch = held.enter_context(scratch_folder(Path(tempfile.gettempdir())))
        for name in (*_PRIVATE, "overlay"):
            (scratch / name).mkdir()
        private = [Mount(scratch / name, place) for name, place in _PRIVATE.items()]
        home = "/root" if as_root else HOME_FOLDER
        folders = container_folders(
            self.matrix, self._boot.parent, home, probe.env, private=private, compiled=launch.caches
        )
        gpus = by_device_nodes(launch.gpus, self.matrix.mounts) if launch.gpus else NO_GPUS

        command = [*_EXEC, *probe.flags, "--pwd", folders.workdir or read_sif(Path(image)).workdir]
        if as_root:
            command += ["--fakeroot"] * (caller.uid != 0) + ["--overlay", str(scratch / "overlay")]
        if launch.image.network == "none":
            command += ["--net", "--network", "none"]
        # On one network, sanitizers must take turns unless their process ids differ: see agent/sanitizer/turns.py.
        if launch.image.network == "none" or not launch.sanitized:
            command += ["--pid"]
        # They are mounted in this order, and an outer one would hide an inner one.
        for mount in sorted((*folders.mounts, *gpus.mounts), key=lambda mount: len(mount.destination)):
            command += ["--mount", _bind(mount)]
        user = "root" if as_root else caller.name
        own = {**folders.env, "USER": user, "LOGNAME": user, **extra}
        command += [image, "/bin/sh", "-c", _WITH_HOME, "gpumatrix", home, *under_entrypoint(launch, inside, own, gpus)]
        # As variables, since anyone on the machine can read a command line.
        passed = container_env(launch.image, probe.env, own, gpus)
        # What Apptainer unpacks for itself then goes with the rest, even if it is killed.
        host = {"APPTAINER_TMPDIR": str(scratch), **_host_env(variables_without_secrets(self.matrix))}
        return command, host | {f"{_PASSED_IN[0]}{name}": value for name, value in passed.items()}


def _wants_root(launch: Launch, caller: Caller) -> bool:
    """Whether the container is to be root, with an image that it can change. Refuses what Apptainer cannot do."""
    if launch.memory_limit is not None:
        raise InfrastructureError(
            "the apptainer runtime cannot enforce `memory_limit`. Remove the key; on Slurm, ask for --mem instead."
        )
    user = (launch.user or "").partition(":")[0]
    if user not in ("", *ROOT, caller.name, str(caller.uid)):
        raise InfrastructureError(
            f"the apptainer runtime cannot run as `user: {launch.user}`. Use `--runtime docker`, or remove the key."
        )
    return user in ROOT or (caller.uid == 0 and launch.disposable)


def _probe(image: str) -> _Probe:
    # Root inside another container lacks capabilities that Apptainer asks for, unless it has a user namespace.
    complaints = []
    for flags in ((), ("--userns",)):
        command = [*_EXEC, *flags, "--pid", "--pwd", "/", image, "cat", "/proc/self/environ"]
        done = subprocess.run(command, env=_host_env(os.environ), stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode == 0:
            return _Probe(flags, dict(line.partition("=")[::2] for line in os.fsdecode(done.stdout).split("\0")))
        complaints.append(" ".join(done.stderr.decode(errors="replace").split()))
    fix = "Where FUSE is not allowed, set APPTAINER_UNSQUASH=1." if "fuse" in complaints[0] else "Try it by hand."
    raise InfrastructureError(f"`apptainer exec` does not work here with {image}: {complaints[0]}\n{fix}")


def _host_env(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_PASSED_IN)}


def _bind(mount: Mount) -> str:
    """As a line of CSV, the one form in which a path may hold commas and colons."""
    line = io.StringIO()
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.destination}", *["ro"] * mount.read_only]
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()
