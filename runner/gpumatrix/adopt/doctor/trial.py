"""Starts a target's container as a run would, and has the agent prove that it can use the GPUs."""

from __future__ import annotations

import platform
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from gpumatrix.adopt.doctor.check import Check, from_error
from gpumatrix.agent.protocol import Lines, Message, encode
from gpumatrix.errors import GpumatrixError
from gpumatrix.execution.machine import launch_for
from gpumatrix.execution.secrets import masker_for
from gpumatrix.hardware.leases import Leases
from gpumatrix.hardware.matching import largest_set, pick
from gpumatrix.hardware.model import Gpu
from gpumatrix.images.conversion import sif_store
from gpumatrix.images.engine import Engine
from gpumatrix.images.recipe import LOCAL_REPOSITORY, make_recipe
from gpumatrix.matrix.model import ImageSpec, Matrix
from gpumatrix.planning.selection import Choice
from gpumatrix.runtimes.gpu_access import ways_to_pass
from gpumatrix.runtimes.protocol import Container, Runtime
from gpumatrix.scheduling.ports import Job
from gpumatrix.scheduling.sessions import hello

_PATIENCE_SECONDS = 240.0  # longer than the agent gives its own proof
_FIXES = {
    "docker": "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure`, and restart Docker.",
    "apptainer": "See that `apptainer exec --nv IMAGE nvidia-smi` works.",
    "process": "See that `nvidia-smi` works, and that no other libcuda.so.1 comes first on LD_LIBRARY_PATH.",
}


def try_target(
    matrix: Matrix, choice: Choice, runtime: Runtime, engine: Engine | None, build: Callable[[str], None] | None
) -> Check:
    """`build` takes a build's output. Without it nothing is built or pulled."""
    subject = f"target {choice.target.name}"
    spec = choice.group.images[choice.target.name]
    choice = replace(choice, group=replace(choice.group, setup=(), commands=()))
    mask = masker_for(matrix).text
    try:
        with closing(Leases()) as leases:
            if build is None and runtime.name == "process":
                spec = ImageSpec()  # any interpreter can ask the driver
            elif build is None and not _is_at_hand(matrix, choice, spec, engine):
                if engine is not None:
                    next(ways_to_pass(choice.gpus, engine.info, matrix.mounts))
                fix = "Run `gpumatrix doctor --build`."
                return Check(subject, "warning", "no container was tried, since that may take a build or a pull", fix)
            image = runtime.prepare(choice.target, spec, lambda line: build(mask(line)) if build else None)
            free = [gpu for gpu in choice.gpus if leases.acquire(gpu.uuid, "gpumatrix doctor")]
            if choice.gpus and not free:
                text = f"no GPU was tried, since {leases.holder(choice.gpus[0].uuid)} is using it"
                return Check(subject, "warning", text, "Try again after that run.")
            gpus = pick(free, largest_set(free)) or ()
            trouble = _greet(runtime.start(launch_for(choice, image, gpus)), hello(Job(choice), [g.uuid for g in gpus]))
    except GpumatrixError as error:
        error.args = (mask(str(error)),)
        return from_error(subject, error)
    return _judge(subject, runtime.name, gpus, trouble)


def _is_at_hand(matrix: Matrix, choice: Choice, spec: ImageSpec, engine: Engine | None) -> bool:
    """With no engine, the runtime is Apptainer."""
    machine = engine.info.get("Architecture", "x86_64") if engine else platform.machine()
    tag = None if spec.name else make_recipe(choice.target, spec, matrix.root).tag(machine)
    if engine is None:
        return spec.name.endswith(".sif") if spec.name else (sif_store() / f"{tag}.sif").exists()
    wanted = spec.name or f"{LOCAL_REPOSITORY}:{tag}"
    with engine.trying("look for the image"), engine.client() as api:
        return bool(api.images(wanted))


def _greet(container: Container, greeting: Message) -> Message | None:
    """None if the proof holds."""
    alarm = threading.Timer(_PATIENCE_SECONDS, container.stop, [0])
    alarm.start()
    try:
        container.write(encode(greeting))
        lines = Lines()
        while data := container.read():
            for message in lines.feed(data):
                if message["op"] in ("proven", "unusable"):
                    return None if message["op"] == "proven" else message
    finally:
        alarm.cancel()
        ending = container.stop(5)
    last_words = ending.detail.strip().rpartition("\n")[2] or f"exit code {ending.exit_code}"
    return {"op": "ended", "reason": f"the agent did not start: {last_words}"}


def _judge(subject: str, runtime: str, gpus: tuple[Gpu, ...], trouble: Message | None) -> Check:
    if trouble is None:
        did = f"ran a kernel on {', '.join(gpu.name for gpu in gpus)}" if gpus else "started"
        return Check(subject, "ok", f"{'a process' if runtime == 'process' else 'a container'} {did}")
    if trouble["op"] == "ended":
        return Check(subject, "problem", trouble["reason"], "Give the image /bin/sh, Python 3.9+ and pytest 7+.")
    return Check(subject, "problem", trouble["reason"], _FIXES[runtime])
