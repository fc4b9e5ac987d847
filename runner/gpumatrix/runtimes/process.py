"""The runtime that needs nothing: the agent is a process on this machine."""

from __future__ import annotations

import os
import pwd
import shutil
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from gpumatrix.agent.compilers import COMPILERS
from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.images.architectures import flags_on_this_machine
from gpumatrix.images.build_venv import make_overlay, prepare_venv, with_project
from gpumatrix.images.image import Image
from gpumatrix.images.progress import BuildProgress, Notice
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Matrix, Target
from gpumatrix.runtimes.caller import ROOT, variables_without_secrets
from gpumatrix.runtimes.container import BOOT_SCRIPT, ProcessContainer, RunningContainer, run_on_terminal, starting
from gpumatrix.runtimes.interface import Launch, Runtime
from gpumatrix.runtimes.mounts import PROJECT_VARIABLE
from gpumatrix.runtimes.scratch import scratch_folder

_CONTAINER_KEYS = ("name", "dockerfile", "context", "stage", "base", "apt", "run", "args", "entrypoint", "network")
_PROBE = """
import sys
if sys.version_info < (3, 9):
    sys.exit("it is Python %d.%d. Name Python 3.9 or newer." % sys.version_info[:2])
import importlib.util
if not importlib.util.find_spec("pytest"):
    sys.exit("it has no pytest. Run `%s -m pip install pytest`." % sys.executable)
print(sys.executable)
"""


class ProcessRuntime(Runtime):
    name = "process"

    def __init__(
        self, matrix: Matrix, python: str | None, say: Callable[[str], None], boot: Path = BOOT_SCRIPT
    ) -> None:
        super().__init__(matrix, boot)
        self._python = python and check_interpreter(python)
        self._say = say
        self._said: set[str] = set()

    def prepare(self, target: Target, spec: ImageSpec, log: Callable[[str], None], *, push: bool = False) -> Image:
        if push:
            raise UsageError("the process runtime makes no image to push. Use `--runtime docker`.")
        matrix = self.matrix
        _refuse_unapplied_axis(target, spec, matrix, self._python)
        placed = {"mount": matrix.mount is not True, "mounts": matrix.mounts, "caches": matrix.caches}
        if keys := [f"`{key}`" for key, given in placed.items() if given]:
            self._say_once(f"the process runtime leaves out {', '.join(keys)}: tests see this machine's own files")
        if keys := [
            f"image.{key}"
            for key in _CONTAINER_KEYS
            if getattr(spec, key) and not (key == "args" and (spec.install or spec.lock))
        ]:
            log(Notice(f"the process runtime leaves out {', '.join(keys)}: only `--runtime docker` applies them"))
        image = prepare_venv(target, spec, matrix, self._python, BuildProgress(log, self._cancellation))
        image = with_project(image, target, spec, matrix, BuildProgress(log, self._cancellation))
        return replace(image, env=flags_on_this_machine(target, spec))

    def start(self, launch: Launch) -> RunningContainer:
        with starting(launch.image.reference) as held:
            python = self._interpreter(launch, held)
            env = _environment(self.matrix, launch, python)
            return ProcessContainer(
                self._activated(launch, python, [python, str(self._boot)]), self.matrix.root, env, held
            )

    def shell(self, launch: Launch, script: str, env: Mapping[str, str]) -> int:
        with starting("a shell") as held:
            python = self._interpreter(launch, held)
            command = self._activated(launch, python, ["bash", "-c", script])
            return run_on_terminal(command, {**_environment(self.matrix, launch, python), **env}, self.matrix.root)

    def _activated(self, launch: Launch, python: str, command: list[str]) -> list[str]:
        """In a lock's environment, with the overlays still first on PATH."""
        home = launch.image.home
        if home is None or not (home / "env").exists():
            return command
        first = os.pathsep.join(map(os.path.dirname, (python, launch.image.reference)))
        activate = ["/usr/bin/env", f"{PROJECT_VARIABLE}={self.matrix.root}", str(home / "activate")]
        return [*activate, "/bin/sh", "-c", 'PATH=$0:$PATH; exec "$@"', first, *command]

    def _interpreter(self, launch: Launch, held: ExitStack) -> str:
        """The image's own, or else a throwaway one on top of it, where the tests may install packages."""
        if launch.memory_limit is not None:
            raise InfrastructureError(
                "the process runtime cannot enforce `memory_limit`. Use `--runtime docker`, or remove the key."
            )
        user, _, group = (launch.user or "").partition(":")
        is_caller = not user or (user in _own_names() and group in ("", user, str(os.getegid())))
        if not is_caller:
            if user not in ROOT:
                raise InfrastructureError(
                    f"the process runtime cannot run as `user: {launch.user}`. "
                    "Use `--runtime docker`, or remove the key."
                )
            self._say_once("the process runtime runs `user: root` as you: pip can install, but apt cannot")
        if is_caller and not launch.disposable:
            return launch.image.reference
        overlay = held.enter_context(scratch_folder(self.matrix.state_dir / "overlays"))
        make_overlay(launch.image.reference, overlay)
        return str(overlay / "bin" / "python")

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._say(line)


def _own_names() -> set[str]:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    return names


def _refuse_unapplied_axis(target: Target, spec: ImageSpec, matrix: Matrix, python: str | None) -> None:
    """Its cell would be green under the name of a version that no test saw."""
    family = [other.image for other in matrix.targets.values() if target.family and other.family == target.family]
    only_install_reads_args = spec.install and not (spec.run or spec.dockerfile)
    for key in ("cuda", "base", "name", *(() if only_install_reads_args else ("args",))):
        varies = any(getattr(other, key) != getattr(target.image, key) for other in family)
        if varies and not (key == "cuda" and python is None and _takes_cuda_from_torch(spec, matrix.root)):
            raise InfrastructureError(
                f"{target.name} stands for one of several values of image.{key}, which the process runtime "
                "cannot apply. Use `--runtime docker` or `--runtime apptainer`."
            )


def _takes_cuda_from_torch(spec: ImageSpec, root: Path) -> bool:
    """A wheel brings its own. Whatever is compiled would get this machine's nvcc."""
    from gpumatrix.images.environment import wanted
    from gpumatrix.images.torch_index import follows_cuda

    needs_an_image = spec.flavor == "devel" or spec.run or spec.dockerfile or spec.base
    return not needs_an_image and follows_cuda(spec, wanted(spec, root))


def _environment(matrix: Matrix, launch: Launch, python: str) -> dict[str, str]:
    env = {**variables_without_secrets(matrix), **launch.image.env}
    env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in launch.gpus)
    if launch.caches:
        # The caller's own folder will do for a cache that cannot go stale, unless that is to be carried.
        theirs = {each.variable for each in COMPILERS if each.variable in env and not each.key}
        theirs |= {"TRITON_CACHE_DIR"} if "TRITON_HOME" in env else set()
        env |= launch.caches.variables(() if launch.caches.is_carried else theirs)
    folders = dict.fromkeys(map(os.path.dirname, (python, launch.image.reference, *launch.image.below)))
    env["PATH"] = os.pathsep.join([*folders, env.get("PATH", os.defpath)])
    prefix = Path(python).parent.parent
    env.pop("VIRTUAL_ENV", None)
    if (prefix / "pyvenv.cfg").exists():
        env["VIRTUAL_ENV"] = str(prefix)
    return env


def check_interpreter(python: str) -> str:
    """The path of the interpreter behind a command, a shim or an environment's folder."""
    path = os.path.expanduser(python)
    found = shutil.which(path) or shutil.which(os.path.join(path, "bin", "python"))
    if not found:
        raise UsageError(f"--python {python}: no such program. Name an interpreter, such as .venv/bin/python.")
    try:
        probe = subprocess.run(
            [os.path.abspath(found), "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"--python {python}: it does not start. Name a working interpreter.") from error
    answer = os.fsdecode(probe.stdout).strip().rpartition("\n")[2]
    if probe.returncode or not os.path.isfile(answer):
        complaint = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(f"--python {python}: {complaint or 'it is not Python. Name an interpreter.'}")
    return answer
