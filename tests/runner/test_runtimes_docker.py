import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
from docker import APIClient
from docker.errors import APIError

from gpumatrix.agent import chown
from gpumatrix.errors import InfrastructureError
from gpumatrix.hardware.gpus import Gpu
from gpumatrix.images.engine import CONTAINER_LABEL, OWNER_LABEL, connect
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Mount
from gpumatrix.runtimes.caller import Caller
from gpumatrix.runtimes.container import ContainerExit
from gpumatrix.runtimes.docker import DockerRuntime
from gpumatrix.runtimes.interface import Launch, choose_runtime
from support.containers import CPU, HOPPER, ask, eventually, matrix_in, read_all, tell, write, write_boot
from support.engine import require_engine
from support.fleet import Fleet

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can stage another user's files")
SOMEBODY = Caller(4321, 4322, "somebody", (4323,))


class Bench:
    def __init__(self, folder, base, api):
        self.folder, self.base, self.api = folder, base, api
        self.root = folder / "my project"
        self.root.mkdir()
        self.label = uuid.uuid4().hex
        self.boot = write_boot(folder)

    def runtime(self, caller=None, engine=None, **keys):
        return DockerRuntime(matrix_in(self.root, **keys), engine or connect(), self.boot, caller)

    def launch(self, spec=None, gpus=(), **keys):
        image = self.runtime().prepare(HOPPER if gpus else CPU, spec or ImageSpec(name=self.base), print)
        return Launch(image, gpus, self.label, **keys)

    def containers(self):
        return [c for c in self.api.containers(all=True) if self.label in c["Labels"].get(CONTAINER_LABEL, "")]

    def give_away(self, **keys):
        """As if SOMEBODY had made the checkout, the caches and the mount points."""
        runtime = self.runtime(SOMEBODY, **keys)
        runtime.start(self.launch()).stop(30)
        for path in self.folder.rglob("*"):
            os.chown(path, SOMEBODY.uid, SOMEBODY.gid)
        return runtime

    def host_script(self, then):
        return [
            sys.executable,
            "-c",
            "from gpumatrix.runtimes.docker import *; from gpumatrix.images.engine import connect\n"
            f"matrix = Matrix(Path({str(self.root)!r}, 'matrix.yaml'), {{}}, {{}})\n"
            f"runtime = DockerRuntime(matrix, connect(), Path({str(self.boot)!r}))\n"
            f"container = runtime.start(Launch(Image({self.base!r}, None, 'present'), (), {self.label!r}))\n{then}",
        ]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    base = require_engine()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    with connect().client() as api:
        bench = Bench(tmp_path, base, api)
        yield bench
        left = bench.containers()
        for container in left:
            api.remove_container(container, force=True)
        assert left == []


def test_auto_takes_an_engine_that_answers(bench):
    said = []
    assert choose_runtime("auto", matrix_in(bench.root), None, said.append).name == "docker"
    assert len(said) == 1 and os.environ["DOCKER_HOST"] in said[0]


def test_the_container(bench):
    data = write(bench.folder / "data/file", "mounted")
    mounts = (Mount(data.parent, "/src/deep/data", read_only=True), Mount(data, "/src/single"))
    container = bench.runtime(mount="/src", mounts=mounts).start(bench.launch())
    assert ask(container, "pwd; cat deep/data/file single; echo made > made") == "/src\nmountedmounted"
    assert (bench.root / "made").read_text() == "made\n"
    ask(container, "! touch deep/data/new && ! touch /gpumatrix/agent/new")
    assert ask(container, "cat /proc/1/comm; echo $NVIDIA_VISIBLE_DEVICES") == "docker-init\nvoid"
    assert int(ask(container, "df --output=size /dev/shm | tail -1")) >= 2**20
    assert "init" in Path(f"/proc/{container.host_pid}/comm").read_text()
    assert ask(container, "head -c 3000000 /dev/zero | tr '\\0' x #" + "y" * 100_000) == "x" * 3_000_000
    assert len(bench.containers()) == 1
    assert container.stop(30) == container.stop(0) == ContainerExit(0)
    container.write(b"to the dead\n")
    assert container.read() == b""


def test_without_a_mount_the_images_folder_is_used_and_its_entrypoint_is_not(bench):
    text = f'FROM {bench.base}\nWORKDIR /app\nENV HF_HOME=/models\nENTRYPOINT ["false"]\nCMD ["x"]'
    launch = bench.launch(ImageSpec(dockerfile=write(bench.root / "Dockerfile", text), network="none"))
    container = bench.runtime(mount=False).start(launch)
    assert ask(container, "pwd; ls; echo $HF_HOME; ! test -e /sys/class/net/eth0") == "/app\n/models"
    assert bench.containers()[0]["HostConfig"]["NetworkMode"] == "none"
    container.stop(30)


def test_endings(bench):
    container = bench.runtime().start(bench.launch())
    tell(container, "print('last'); sys.exit('went wrong')")
    assert (read_all(container), container.stop(30)) == (b"last\n", ContainerExit(1, detail="went wrong"))

    container = bench.runtime().start(bench.launch(memory_limit=64 * 2**20))
    tell(container, "hoard = b'x' * 2**29")
    assert (read_all(container), container.stop(30)) == (b"", ContainerExit(137, out_of_memory=True))

    container = bench.runtime().start(bench.launch())
    bench.api.remove_container(bench.containers()[0], force=True)
    assert (read_all(container), container.stop(30)) == (b"", ContainerExit(137))


def test_stop_removes_an_agent_that_floods_and_never_reads(bench):
    container = bench.runtime().start(bench.launch())
    tell(container, "while True: print('x' * 100_000)")
    container.read()
    writer = threading.Thread(target=container.write, args=(b"x" * 50_000_000,))
    writer.start()
    assert container.stop(0.5).exit_code == 137
    assert bench.containers() == []
    writer.join()


def test_a_container_that_cannot_start_is_removed(bench):
    with pytest.raises(InfrastructureError, match="unable to find user absent"):
        bench.runtime().start(bench.launch(user="absent"))
    with pytest.raises(InfrastructureError, match="absent, which does not exist"):
        bench.runtime(mounts=(Mount(bench.folder / "absent", "/x"),)).start(bench.launch())


def test_an_engine_that_went_away_is_named(bench):
    gone = f"unix://{bench.folder}/gone.sock"
    engine = replace(connect(), address=gone, settings={**connect().settings, "base_url": gone})
    with pytest.raises(InfrastructureError, match=r"gone\.sock no longer answers"):
        bench.runtime(engine=engine).start(bench.launch())


def test_a_killed_host_leaves_no_container(bench):
    host = subprocess.Popen(bench.host_script("os.kill(os.getpid(), 9)"))
    assert host.wait() == -signal.SIGKILL
    eventually(lambda: not bench.containers())
    labels = {CONTAINER_LABEL: bench.label, OWNER_LABEL: f"{os.uname().nodename}:{host.pid}"}
    bench.api.create_container(bench.base, "never-started", labels=labels)
    bench.runtime().start(bench.launch()).stop(30)
    assert bench.containers() == []


@needs_root
def test_an_engine_that_sees_other_files_is_refused(bench):
    private_project = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', bench.root]
    host = subprocess.run([*private_project, *bench.host_script("")], capture_output=True, text=True)
    assert "InfrastructureError: the Docker engine at" in host.stderr
    assert "does not see this machine's files" in host.stderr


@needs_root
def test_it_runs_as_the_caller_with_a_home_and_lasting_caches(bench):
    write(bench.folder / "cache/huggingface/hub/model", "weights ")
    write(bench.folder / "cache/huggingface/token", "secret")
    runtime = bench.give_away(caches=("~/.cache/mine", "/var/cache/other"))
    folders = "$HF_HOME $TORCH_HOME $PIP_CACHE_DIR/wheels"
    folders += " ~/.cache/mine /var/cache/other"
    container = runtime.start(bench.launch())
    who = ask(container, "id -u; id -G; python3 -c 'import getpass; print(getpass.getuser())'")
    assert who == "4321\n4322 4323\nsomebody"
    ask(container, f"set -e; mkdir ~/new ~/.cache/new $PIP_CACHE_DIR/new; for f in {folders}; do echo 1 > $f/x; done")
    container.stop(30)
    container = runtime.start(bench.launch())
    assert ask(container, f"for f in {folders}; do cat $f/x; done").split() == ["1"] * 5
    assert ask(container, "cat $HF_HUB_CACHE/model; ! test -e $HF_HOME/token && ! test -e ~/new") == "weights"
    container.stop(30)
    container = runtime.start(bench.launch(user="nobody"))
    assert ask(container, f"set -e; for f in ~ {folders}; do touch $f/y; done; id -un") == "nobody"
    container.stop(30)


@needs_root
@pytest.mark.parametrize("how", ["agent", "killed", "shell"])
def test_root_leaves_no_files_of_its_own(bench, how):
    shutil.copy(chown.__file__, bench.boot.parent)
    roots = bench.folder / "roots"
    roots.mkdir()
    runtime = bench.give_away(mounts=(Mount(roots, "/workspace/roots"),))
    os.chown(roots, 0, 0)
    older = write(bench.root / "older", "")
    time.sleep(2.1)
    script = "mkdir -m 700 out && touch out/a $TORCH_HOME/b roots/c && ln -s older link"
    if how == "shell":
        assert runtime.shell(bench.launch(user="root"), f"{script}; exit $CODE", {"CODE": "4"}) == 4
    else:
        container = runtime.start(bench.launch(user="root"))
        ask(container, script)
        tell(container, "import chown; chown.hand_back()" if how == "agent" else "import time; time.sleep(600)")
        assert container.stop(30 if how == "agent" else 0).exit_code == (0 if how == "agent" else 137)
    assert {path for path in bench.folder.rglob("*") if path.lstat().st_uid == 0} == {older, roots, roots / "c"}
    assert (bench.root / "out/a").stat().st_gid == SOMEBODY.gid


COUNT_GPUS = """python3 -c "
import ctypes; cuda, count = ctypes.CDLL('libcuda.so.1'), ctypes.c_int()
cuda.cuInit(0); cuda.cuDeviceGetCount(ctypes.byref(count)); print(count.value)" """


def test_an_engine_whose_toolkit_is_missing_passes_the_driver_itself(bench, monkeypatch):
    fleet = Fleet(bench.folder / "fleet", ["L4", "H100", "H100"])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fleet.folder))
    write(bench.folder / "bin/nvidia-container-runtime-hook", "").chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{bench.folder / 'bin'}")
    launch = bench.launch(gpus=tuple(Gpu(name, "H100", (9, 0), 1, minor=200) for name in fleet.uuids[1:]))
    runtime = bench.runtime(mounts=(Mount(fleet.folder, "/fleet"),))
    assert runtime.shell(launch, f"exit $({COUNT_GPUS})", {}) == 2
    container = runtime.start(launch)
    assert ask(container, f"echo $CUDAARCHS; {COUNT_GPUS}") == "90\n2"
    container.stop(30)
    container = bench.runtime().start(launch)
    ask(container, "python3 -c \"import ctypes; ctypes.CDLL('libcuda.so.1').cuInit\"")
    container.stop(30)


@pytest.mark.parametrize(
    "refusal",
    [
        "invoking the NVIDIA Container Runtime Hook directly (e.g. specifying the docker --gpus flag) is not supported",
        "nvidia-container-cli: mount error: failed to add device rules: operation not permitted",
    ],
    ids=["cdi mode", "rootless"],
)
def test_a_toolkit_whose_hook_refuses_is_asked_through_its_runtime(bench, monkeypatch, refusal):
    create, asked = APIClient.create_container_from_config, []

    def with_a_toolkit(api, config):
        if config["HostConfig"]["DeviceRequests"]:
            raise APIError("", explanation=refusal)
        asked.append(config["HostConfig"].pop("Runtime"))
        return create(api, config)

    monkeypatch.setattr(APIClient, "create_container_from_config", with_a_toolkit)
    engine = replace(connect(), info={**connect().info, "Runtimes": {"nvidia": {}}})
    container = bench.runtime(engine=engine).start(bench.launch(gpus=(Gpu("GPU-a", "H100", (9, 0), 1),)))
    assert (ask(container, "echo $NVIDIA_VISIBLE_DEVICES"), asked) == ("GPU-a", ["nvidia"])
    container.stop(30)


def test_the_toolkits_variables_are_there_as_the_container_is_made(in_docker):
    env = {"NVIDIA_DRIVER_CAPABILITIES": "all", "OTHER": "1"}
    in_docker.matrix(env=env, commands="tr '\\0' '\\n' < /proc/1/environ > first")
    run = in_docker.run()
    assert run.code == 0, run
    assert "NVIDIA_DRIVER_CAPABILITIES=all" in in_docker.lines("first") and "OTHER=1" not in in_docker.lines("first")


def test_a_mounted_device_is_passed_as_one(bench):
    mounts = (Mount(Path("/dev/zero"), "/dev/more/zero"), Mount(Path("/dev/null"), "/etc/issue"))
    container = bench.runtime(mounts=mounts).start(bench.launch())
    assert ask(container, "cat /etc/issue; head -c 3 /dev/more/zero | wc -c") == "3"
    devices = bench.api.inspect_container(bench.containers()[0])["HostConfig"]["Devices"]
    assert [device["PathInContainer"] for device in devices] == ["/dev/more/zero"]
    container.stop(30)


def test_an_empty_image_runs_on_the_hosts_own_files(bench):
    shell = io.BytesIO()
    with tarfile.open(fileobj=shell, mode="w") as archive:
        for name in ("sbin", "tmp", "bin", "lib", "lib64"):
            entry = tarfile.TarInfo(name)
            entry.mode, entry.type = 0o1777, tarfile.DIRTYPE
            if name not in ("sbin", "tmp"):
                entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(entry)
    bench.api.import_image_from_data(shell.getvalue(), "gpumatrix-test-empty", changes=["ENV PATH=/usr/bin"])
    runtime = bench.runtime(SOMEBODY, mounts=(Mount(Path("/usr"), "/usr", read_only=True),))
    container = runtime.start(bench.launch(ImageSpec(name="gpumatrix-test-empty")))
    assert ask(container, "touch ~/x; command -v python3") == "/usr/bin/python3"
    assert container.stop(30) == ContainerExit(0)
