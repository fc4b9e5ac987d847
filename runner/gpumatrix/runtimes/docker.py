"""The Docker runtime, which also drives Podman: what a container is given, starting it, and learning how it ended."""

from __future__ import annotations

import io
import json
import os
import signal
import socket
import struct
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from docker import APIClient
from docker.errors import APIError

from gpumatrix.agent import chown
from gpumatrix.errors import InfrastructureError
from gpumatrix.images.build_docker import prepare_image
from gpumatrix.images.engine import (
    CONTAINER_LABEL,
    OWNER_LABEL,
    PROJECT_LABEL,
    Engine,
    engine_errors,
    explain,
    hang_up,
    inspect_image,
    is_podman,
    owner_is_dead,
    this_owner,
)
from gpumatrix.images.image import Image
from gpumatrix.images.progress import BuildProgress
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Matrix, Mount, Target
from gpumatrix.runtimes.caches import CACHE_FOLDER, CompilerFolders
from gpumatrix.runtimes.caller import ROOT, Caller
from gpumatrix.runtimes.container import (
    AGENT_FOLDER,
    BOOT_SCRIPT,
    ContainerExit,
    RunningContainer,
    activated,
    python_command,
    receive,
    run_on_terminal,
    shut,
)
from gpumatrix.runtimes.gpu_access import NO_GPUS, GpuAccess, container_env, is_refusal, under_entrypoint, ways_to_pass
from gpumatrix.runtimes.interface import Launch, Runtime
from gpumatrix.runtimes.mounts import HOME_FOLDER, container_folders

_HAND_BACK_SECONDS = 60.0
_HEADER = struct.Struct(">BxxxI")  # each frame of an attached stream starts with its source and its length
_STDOUT = 1
_REMOVAL_SECONDS = 30
_CLOCK_SLACK = 2  # file times are coarser than the clock


class DockerRuntime(Runtime):
    name = "docker"

    def __init__(self, matrix: Matrix, engine: Engine, boot: Path = BOOT_SCRIPT, caller: Caller | None = None) -> None:
        super().__init__(matrix, boot)
        self._engine = engine
        self._caller = caller or Caller.current()
        self._may_lock_memory = not engine.has_security_option("rootless")

    def prepare(self, target: Target, spec: ImageSpec, log: Callable[[str], None], *, push: bool = False) -> Image:
        return prepare_image(self._engine, target, spec, self.matrix, BuildProgress(log, self._cancellation), push)

    def start(self, launch: Launch) -> RunningContainer:
        command = python_command(f"{AGENT_FOLDER}/{self._boot.name}")
        with self._engine.trying("start a container"), ExitStack() as stack:
            api = stack.enter_context(self._engine.client())
            container = self._start(api, launch, self._setup(api, launch), command)[0]
            stack.pop_all()
            return container

    def _start(
        self, api: APIClient, launch: Launch, setup: DockerSetup, command: Sequence[str]
    ) -> tuple[DockerContainer, GpuAccess]:
        """An engine tells what it cannot give only by refusing to start a container."""
        ways = ways_to_pass(launch.gpus, self._engine.info, self.matrix.mounts)
        gpus = next(ways)
        while True:
            may_lock = self._may_lock_memory
            request = container_request(launch, setup, gpus, command, lock_memory=may_lock)
            try:
                with self._created(api, setup, request) as created:
                    return DockerContainer(api, created, lambda: self._hand_back(launch, setup)), gpus
            except APIError as error:
                if may_lock and "rlimit" in explain(error).lower():  # the engine is itself in a container
                    self._may_lock_memory = False
                elif (gpus.requests or gpus.runtime) and is_refusal(explain(error)):
                    gpus = next(ways)
                else:
                    raise

    def shell(self, launch: Launch, script: str, env: Mapping[str, str]) -> int:
        program = self._engine.command_line("a shell in a container")
        with self._engine.trying("start a container"), self._engine.client() as api:
            setup, gpus = self._setup(api, launch), NO_GPUS
            if launch.gpus:  # the engine's own program would only print a refusal
                trial, gpus = self._start(api, launch, setup, ["/bin/sh", "-c", ":"])
                trial.stop(_REMOVAL_SECONDS)
            terminal = {"TERM": os.environ.get("TERM", "xterm")} if all(map(os.isatty, range(3))) else {}
            setup = replace(setup, env={**setup.env, **terminal, **env})
            command = activated("bash", "-c", script)
            request = container_request(launch, setup, gpus, command, lock_memory=self._may_lock_memory)
            request["Tty"] = bool(terminal)
            with self._created(api, setup, request) as created:
                # Docker's program exits with 0 when it is signalled, whatever becomes of the container.
                attach = [*program, "start", "--attach", "--interactive", created]
                code = run_on_terminal(attach, os.environ, ending=[signal.SIGINT])
                _remove(api, created)
        self._hand_back(launch, setup)
        return code

    def _setup(self, api: APIClient, launch: Launch) -> DockerSetup:
        if launch.memory_limit is not None and not self._engine.info.get("MemoryLimit", True):
            raise InfrastructureError(
                "this engine cannot enforce `memory_limit`. Give it the memory cgroup, or remove the key."
            )
        config = inspect_image(api, launch.image.digest or launch.image.reference).get("Config") or {}
        image_env = dict(line.partition("=")[::2] for line in config.get("Env") or ())
        return docker_setup(
            self.matrix, self._engine, self._caller, launch.user, image_env, self._boot.parent, launch.caches
        )

    @contextmanager
    def _created(self, api: APIClient, setup: DockerSetup, request: dict[str, Any]) -> Iterator[str]:
        """The engine removes only containers that have run, so this removes one that fails to start."""
        _remove_abandoned(api)
        with self._new_file() as new_file:
            # Only an engine that sees this machine's files can mount one that was made a moment ago.
            mount = {"Type": "bind", "Source": new_file, "Target": "/gpumatrix/witness", "ReadOnly": True}
            request["HostConfig"]["Mounts"].append(mount)
            try:
                created = api.create_container_from_config(request)["Id"]  # type: ignore[no-untyped-call]
            except APIError as error:
                if "bind source path does not exist" not in explain(error):
                    raise
                raise InfrastructureError(
                    f"the Docker engine at {self._engine.address} does not see this machine's files, so it cannot "
                    f"mount them ({explain(error)}).\nRun gpumatrix on the engine's machine, or use `--runtime "
                    "process`. From inside a container, mount the project, gpumatrix's installation and "
                    "XDG_CACHE_HOME at the paths that they have on the host."
                ) from error
            try:
                if folders := _private_folders(setup):
                    api.put_archive(created, "/", folders)
                yield created
            except BaseException:
                _remove(api, created)
                raise

    @contextmanager
    def _new_file(self) -> Iterator[str]:
        folder = self.matrix.state_dir
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(prefix="witness-", dir=folder if os.access(folder, os.W_OK) else None) as file:
            yield file.name

    def _hand_back(self, launch: Launch, setup: DockerSetup) -> None:
        """For a root container whose agent did not get to do it: a second container returns the files."""
        if setup.hand_back is None:
            return
        source = Path(chown.__file__).read_text(encoding="utf-8")
        plain = Launch(replace(launch.image, network="none"), (), f"{launch.label} (returning files)")
        request = container_request(plain, setup, NO_GPUS, python_command("-I", "-c", source))
        with suppress(InfrastructureError, *engine_errors()), self._engine.client() as api:
            with self._created(api, setup, request) as created:
                helper = DockerContainer(api, created, lambda: None)
            helper.stop(_HAND_BACK_SECONDS)


def _remove(api: APIClient, container: str) -> None:
    with suppress(*engine_errors()):
        api.remove_container(container, v=True, force=True)
    with suppress(*engine_errors()):  # the engine may be at it already
        api.wait(container, timeout=10, condition="removed")


def _remove_abandoned(api: APIClient) -> None:
    """Those of a run that was killed between creating and starting them."""
    for container in api.containers(all=True, filters={"label": OWNER_LABEL, "status": "created"}):
        if owner_is_dead(container["Labels"][OWNER_LABEL]):
            _remove(api, container["Id"])


@dataclass(frozen=True)
class DockerSetup:
    """Where and as whom a container runs, all worked out."""

    user: str
    mounts: tuple[Mount, ...]
    env: Mapping[str, str]
    workdir: str = ""  # empty for the image's own
    groups: tuple[int, ...] = ()
    hand_back: Mapping[str, object] | None = None  # which files a root container is to give to the caller
    image_env: Mapping[str, str] = field(default_factory=dict)
    host_config: Mapping[str, object] = field(default_factory=dict)  # what this engine calls for
    project: str = ""


def docker_setup(
    matrix: Matrix,
    engine: Engine,
    caller: Caller,
    user: str | None,
    image_env: Mapping[str, str],
    agent: Path,
    compiled: CompilerFolders | None = None,
) -> DockerSetup:
    rootless = engine.has_security_option("rootless")
    # A rootless engine's root is the caller, and the caller's own id would be a stranger there.
    own = "0:0" if rootless else f"{caller.uid}:{caller.gid}"
    who = (user or own).partition(":")[0]
    is_root = who in ROOT
    is_caller = who == own.partition(":")[0]
    home = image_env.get("HOME", "/root") if is_root else HOME_FOLDER
    name = "root" if is_root else caller.name if is_caller else who

    host_config: dict[str, object] = {"ShmSize": max(2**30, int(engine.info.get("MemTotal", 0)) // 2)}
    if engine.has_security_option("userns"):  # under shifted user ids, the caller could not write the checkout
        host_config["UsernsMode"] = "host"
    if engine.has_security_option("selinux"):  # which would keep the container from the checkout and the GPUs
        host_config["SecurityOpt"] = ["label=disable"]
    # Podman's default is 2,048 threads, which a few workers on a large machine exceed. Docker has none.
    if is_podman(engine.info) and (not rootless or engine.info.get("CgroupDriver") == "systemd"):
        host_config["PidsLimit"] = -1
    other_user = None if is_root or is_caller else who
    folders = container_folders(matrix, agent, home, image_env, other_user, compiled=compiled)
    return DockerSetup(
        user=user or own,
        mounts=folders.mounts,
        env={**folders.env, "HOME": home, "USER": name, "LOGNAME": name},
        workdir=folders.workdir,
        groups=caller.groups if is_caller and not rootless else (),
        hand_back=_files_to_hand_back(folders.mounts, caller) if is_root and caller.uid != 0 and not rootless else None,
        image_env=image_env,
        host_config=host_config,
        project=str(matrix.root),
    )


def container_request(
    launch: Launch, setup: DockerSetup, gpus: GpuAccess, command: Sequence[str], *, lock_memory: bool = False
) -> dict[str, Any]:
    """The body of the Engine API's POST /containers/create."""
    # The toolkit reads its variables as the container is made.
    for_toolkit = {name: value for name, value in launch.env.items() if name.startswith("NVIDIA_")}
    env = container_env(launch.image, setup.image_env, {**for_toolkit, **setup.env}, gpus)
    command = under_entrypoint(launch, command, env, gpus)
    devices = {mount: _devices_in(mount) for mount in setup.mounts}
    nodes = {place: node for found in devices.values() for place, node in found.items()}
    nodes |= {node: node for node in gpus.devices}
    if setup.hand_back:
        env[chown.VARIABLE] = json.dumps(setup.hand_back)
    host: dict[str, Any] = {
        **setup.host_config,
        "AutoRemove": True,
        "Init": True,
        "NetworkMode": launch.image.network or "default",
        "LogConfig": {"Type": "none"},  # the stream carries tests' output, secrets and all
        "GroupAdd": [str(group) for group in setup.groups],
        "Mounts": [
            {"Type": "bind", "Source": str(mount.source), "Target": mount.destination, "ReadOnly": mount.read_only}
            for mount in (*setup.mounts, *gpus.mounts)
            if not devices.get(mount)
        ],
        "Devices": [
            {"PathOnHost": node, "PathInContainer": place, "CgroupPermissions": "rw"} for place, node in nodes.items()
        ],
        "DeviceRequests": list(gpus.requests),
    }
    if gpus.runtime:
        host["Runtime"] = gpus.runtime
    if launch.gpus:  # NCCL binds memory to NUMA nodes, which Docker allows only with this
        host["CapAdd"] = ["SYS_NICE"]
    if len(launch.gpus) > 1 and lock_memory:  # and it pins the memory through which GPUs talk
        host["Ulimits"] = [{"Name": "memlock", "Soft": -1, "Hard": -1}]
    if launch.memory_limit is not None:
        host["Memory"] = host["MemorySwap"] = launch.memory_limit
    return {
        "Image": launch.image.digest or launch.image.reference,
        "Entrypoint": list(command[:1]),
        "Cmd": list(command[1:]),
        "User": setup.user,
        "WorkingDir": setup.workdir,
        "Env": [f"{name}={value}" for name, value in env.items()],
        "Labels": {CONTAINER_LABEL: launch.label, OWNER_LABEL: this_owner(), PROJECT_LABEL: setup.project},
        "Healthcheck": {"Test": ["NONE"]},
        # When the host dies its connection closes, then stdin; the agent exits, and the engine removes the container.
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "AttachStdout": True,
        "AttachStderr": True,
        "Tty": False,
        "HostConfig": host,
    }


def _devices_in(mount: Mount) -> dict[str, str]:
    """Its device nodes, by their place in the container. Mounted as files, they could be seen but not opened."""
    if mount.read_only or PurePosixPath("/dev") not in PurePosixPath(mount.destination).parents:
        return {}
    return {
        str(PurePosixPath(mount.destination, path.relative_to(mount.source))): str(path)
        for path in (mount.source, *mount.source.glob("*"))
        if path.is_char_device()
    }


def _private_folders(setup: DockerSetup) -> bytes | None:
    """A tar file of HOME and the folders above the caches, which the engine would make for root alone."""
    uid = setup.user.partition(":")[0]
    if uid in ROOT:
        return None
    places = [PurePosixPath(mount.destination) for mount in setup.mounts]
    above = {parent for place in places for parent in place.parents} | {PurePosixPath(HOME_FOLDER)}
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for folder in sorted(above):
            ours = folder.is_relative_to(HOME_FOLDER) or folder.is_relative_to(CACHE_FOLDER)
            if ours and not any(folder.is_relative_to(place) for place in places):
                entry = tarfile.TarInfo(str(folder.relative_to("/")))
                entry.type, entry.mtime = tarfile.DIRTYPE, int(time.time())
                entry.uid, entry.mode = (int(uid), 0o755) if uid.isdigit() else (0, 0o777)
                archive.addfile(entry)
    return stream.getvalue()


def _files_to_hand_back(mounts: Sequence[Mount], caller: Caller) -> dict[str, object]:
    folders = [m.destination for m in mounts if not m.read_only and m.source.stat().st_uid == caller.uid]
    return {
        "uid": caller.uid,
        "gid": caller.gid,
        "since": time.time() - _CLOCK_SLACK,
        "folders": folders,
        "skip": [mount.destination for mount in mounts],
    }


class DockerContainer(RunningContainer):
    """Starts a container that was created. The engine removes it as it exits, so its fate is read from events."""

    def __init__(self, api: APIClient, container_id: str, after_kill: Callable[[], None]) -> None:
        super().__init__()
        self._api = api
        self._id = container_id
        self._after_kill = after_kill
        self._exit_code: int | None = None
        self._out_of_memory = False
        self._ended = threading.Event()
        with ExitStack() as stack:
            self._events = api.events(filters={"type": "container", "container": container_id}, decode=True)
            stack.callback(hang_up, self._events)
            attached: Any = api.attach_socket(container_id, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
            stack.callback(attached.close)
            stack.callback(attached._response.close)
            self._socket = getattr(attached, "_sock", attached)
            self._stdin = self._socket
            self._socket.settimeout(None)
            api.start(container_id)
            self._connections = stack.pop_all()
        with suppress(*engine_errors()):
            self.host_pid = api.inspect_container(container_id)["State"]["Pid"] or None
        # Stdout passes through a socket of our own, so that a slow reader holds the agent back.
        self._stdout, self._relay = socket.socketpair()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._splitter = threading.Thread(target=self._split, daemon=True)
        self._watcher.start()
        self._splitter.start()

    def _end(self, grace: float) -> ContainerExit:
        trouble = ""
        self._ended.wait(grace)
        if self._exit_code is not None:
            self._splitter.join(1.0)
        # Drop what nobody reads: the engine neither kills nor removes a container until its output is taken.
        shut(self._relay, socket.SHUT_WR)
        if self._exit_code is None:
            self._api.timeout = _REMOVAL_SECONDS
            try:
                self._api.kill(self._id)
            except engine_errors() as error:
                trouble = explain(error)
        self._watcher.join(_REMOVAL_SECONDS)
        self._splitter.join(1.0)
        shut(self._socket, socket.SHUT_RDWR)
        self._splitter.join()
        with suppress(*engine_errors()):
            self._connections.close()
        if self._exit_code != 0:
            self._after_kill()
        self._api.close()
        detail = self._stderr_text()
        if self._exit_code is None:
            detail = f"{detail}\nthe Docker engine lost the container: {trouble or 'it never reported its end'}".strip()
        return ContainerExit(self._exit_code, self._out_of_memory, detail)

    def _watch(self) -> None:
        with suppress(*engine_errors()):
            for event in self._events:
                action = event.get("Action")
                if action == "oom":
                    self._out_of_memory = True
                elif action == "die":
                    self._exit_code = int(event["Actor"]["Attributes"]["exitCode"])
                    self._ended.set()
                elif action in ("destroy", "remove"):  # the second is Podman's word
                    break
        self._ended.set()

    def _split(self) -> None:
        """Into stdout and stderr. The SDK's reader polls the socket, so over TLS it misses what is buffered."""
        with self._relay:
            while len(header := self._exactly(_HEADER.size)) == _HEADER.size:
                source, size = _HEADER.unpack(header)
                data = self._exactly(size)
                if source == _STDOUT:
                    with suppress(OSError):
                        self._relay.sendall(data)
                else:
                    self._add_stderr(data)

    def _exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := receive(self._socket, size - len(data))):
            data += more
        return data
