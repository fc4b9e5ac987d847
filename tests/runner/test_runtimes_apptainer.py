import os
import shutil
import signal
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.images.build_apptainer import read_sif
from gpumatrix.images.engine import connect
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Mount
from gpumatrix.runtimes.apptainer import ApptainerRuntime
from gpumatrix.runtimes.container import ContainerExit
from gpumatrix.runtimes.docker import DockerRuntime
from gpumatrix.runtimes.interface import Launch, choose_runtime
from support.containers import CPU, HOPPER, ask, matrix_in, read_all, tell, write, write_boot, write_wheel
from support.engine import require_engine
from support.project import wait_for
from support.services import apptainer_env, local_registry


class Bench:
    def __init__(self, folder, base):
        self.folder, self.base = folder, base
        self.root = folder / 'my "project", a:b'
        self.boot = write_boot(folder)

    def runtime(self, **keys):
        return ApptainerRuntime(matrix_in(self.root, **keys), self.boot)

    def launch(self, network="host", **keys):
        image = self.runtime().prepare(CPU, ImageSpec(base=self.base, network=network), print)
        return Launch(image, (), "label", **keys)

    def tiny(self, more="", **keys):
        """An image that converts at once, and that no earlier test has built."""
        write(self.root / "data", uuid.uuid4().hex)
        return ImageSpec(dockerfile=write(self.root / "Dockerfile", f"FROM scratch\nCOPY data /data\n{more}"), **keys)


@pytest.fixture
def bench(tmp_path, tmp_path_factory, monkeypatch):
    env = apptainer_env(os.environ["PATH"], tmp_path_factory)
    env |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "APPTAINER_CACHEDIR": str(tmp_path / "layers")}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "tmp").mkdir(exist_ok=True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    yield Bench(tmp_path, require_engine())
    assert list((tmp_path / "tmp").glob("gpumatrix-scratch-*")) == []


@pytest.fixture
def no_engine(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")


def test_auto_takes_it_after_docker(bench, no_engine, monkeypatch):
    matrix, said = matrix_in(bench.root), []
    assert choose_runtime("auto", matrix, None, print).name == "docker"
    no_engine()
    assert choose_runtime("auto", matrix, None, said.append).name == "apptainer"
    assert said[0].startswith("runtime: apptainer, since no Docker engine answers")
    with pytest.raises(UsageError, match="--python"):
        choose_runtime("apptainer", matrix, sys.executable, print)
    monkeypatch.setenv("PATH", str(bench.folder))
    assert choose_runtime("auto", matrix, None, print).name == "process"
    with pytest.raises(InfrastructureError, match="module load apptainer"):
        choose_runtime("apptainer", matrix, None, print)


def test_the_container(bench, monkeypatch):
    for name in ("LEAK", "APPTAINERENV_LEAK"):
        monkeypatch.setenv(name, "leaked")
    data = write(bench.folder / "data/file", "mounted")
    mounts = (Mount(data.parent, "/src/deep/data", read_only=True), Mount(data, "/src/single"))
    runtime = bench.runtime(mount="/src", mounts=mounts, caches=("~/.cache/mine",))
    container = runtime.start(bench.launch())
    assert ask(container, "pwd; cat deep/data/file single; echo made > made") == "/src\nmountedmounted"
    assert (bench.root / "made").read_text() == "made\n"
    ask(container, f"! touch deep/data/new && ! touch /gpumatrix/agent/new && ! test -e {bench.folder}")
    assert ask(container, 'echo "[$LEAK][${CUDA_VISIBLE_DEVICES-unset}]"; cat /proc/1/comm') == "[][]\nappinit"
    ask(container, "touch ~/new /tmp/new $PIP_CACHE_DIR/new $TORCH_HOME/kept ~/.cache/mine/kept")
    assert ask(container, "head -c 3000000 /dev/zero | tr '\\0' x") == "x" * 3_000_000
    assert container.stop(30) == container.stop(0) == ContainerExit(0)

    container = runtime.start(bench.launch(network="none"))
    ask(container, "ls $TORCH_HOME/kept ~/.cache/mine/kept && ! ls ~/new && ! ls /tmp/new")
    assert ask(container, "tail -n +3 /proc/net/dev | cut -d: -f1") == "lo"
    tell(container, "print('last'); sys.exit('went wrong')")
    assert (read_all(container), container.stop(30)) == (b"last\n", ContainerExit(1, detail="went wrong"))


def test_a_shell_gets_variables_as_they_are(bench):
    value = "a $(exit) `exit` \"b\" 'c',\nd"
    assert bench.runtime().shell(bench.launch(), 'printf %s "$VALUE" > seen; exit 4', {"VALUE": value}) == 4
    assert (bench.root / "seen").read_text() == value


def test_what_it_cannot_do_is_refused(bench):
    for keys, words in (({"user": "nobody"}, "`user: nobody`"), ({"memory_limit": 2**30}, "`memory_limit`")):
        with pytest.raises(InfrastructureError, match=words):
            bench.runtime().start(bench.launch(**keys))
    with pytest.raises(InfrastructureError, match="`apptainer exec` does not work here"):
        bench.runtime().start(Launch(bench.runtime().prepare(CPU, bench.tiny(), print), (), "no shell"))


def test_an_image_is_converted_once_and_then_needs_no_engine(bench, no_engine, monkeypatch):
    monkeypatch.setenv("GPUMATRIX_SIF_DIR", str(bench.folder / "sif"))  # where no other test leaves a .part
    spec = bench.tiny("WORKDIR /app")
    built = bench.runtime().prepare(HOPPER, spec, print)
    in_docker = DockerRuntime(matrix_in(bench.root), connect()).prepare(HOPPER, spec, print)
    assert (built.origin, in_docker.origin, built.address) == ("built", "present", in_docker.address)
    assert read_sif(Path(built.reference)).workdir == "/app"
    no_engine()
    assert bench.runtime().prepare(HOPPER, spec, print) == replace(built, origin="present")
    with pytest.raises(InfrastructureError, match=r"(?s)cannot be had: no Docker engine.*image\.registry"):
        bench.runtime().prepare(HOPPER, bench.tiny(), print)
    assert not list(Path(built.reference).parent.glob("*.part"))


def test_without_an_engine_it_is_pulled_from_the_registry(bench, no_engine):
    with local_registry(bench.folder) as registry:
        spec = bench.tiny(registry=registry)
        pushed = DockerRuntime(matrix_in(bench.root), connect()).prepare(CPU, spec, print, push=True)
        no_engine()
        for wanted in (spec, ImageSpec(name=pushed.reference)):
            assert [bench.runtime().prepare(CPU, wanted, print).origin for _ in range(2)] == ["pulled", "present"]
        with pytest.raises(InfrastructureError, match=r"(?s)cannot be pulled.*gpumatrix build --push"):
            bench.runtime().prepare(CPU, bench.tiny(registry=registry), print)


def test_a_name_follows_the_engines_image(bench):
    name, seen = f"gpumatrix-test-{uuid.uuid4().hex}", []
    with connect().client() as api:
        for _ in range(2):
            api.tag(DockerRuntime(matrix_in(bench.root), connect()).prepare(CPU, bench.tiny(), print).digest, name)
            seen += [bench.runtime().prepare(CPU, ImageSpec(name=name), print) for _ in range(2)]
        api.remove_image(name)
    assert [image.origin for image in seen] == ["built", "present"] * 2
    assert seen[0].digest == seen[1].digest != seen[2].digest


def test_a_sif_file_is_checked(bench):
    whole = Path(bench.runtime().prepare(CPU, bench.tiny(), print).reference).read_bytes()
    file = bench.folder / "named.sif"
    for content, words in ((None, "No such file"), (b"", "not an Apptainer image"), (whole[:-10], "cut off")):
        if content is not None:
            write(file, content)
        with pytest.raises(InfrastructureError, match=words):
            bench.runtime().prepare(CPU, ImageSpec(name=str(file)), print)
    write(file, whole)
    assert bench.runtime().prepare(HOPPER, ImageSpec(name=str(file)), print).env["CUDAARCHS"] == "90"


def test_a_suite_on_gpus(in_apptainer, bench):
    fleet = in_apptainer.with_gpus("L4", "H100")
    in_apptainer.between_healthy_tests("""
        def test_sees_its_gpu(): print(os.environ["CUDA_VISIBLE_DEVICES"], file=open("seen", "w"))
        def test_crash(): os.abort()
    """)
    run = in_apptainer.run("--runtime", "apptainer", "--image", bench.launch().image.reference)
    assert run.code == 1, run
    assert run.outcomes == dict.fromkeys(run.outcomes, "passed") | {"test_crash": "crashed"} and len(run.outcomes) == 4
    assert in_apptainer.lines("seen") == run.results["test_after"]["gpus"] == [fleet.uuids[1]]
    assert run.cell["runtime"] == "apptainer"


def test_what_setup_installs_ends_with_the_group(in_apptainer):
    write_wheel(in_apptainer.root, "extra")
    groups = {
        "with": {"user": "root", "setup": "pip install --no-index extra-*.whl", "commands": "python -c 'import extra'"},
        "without": {"commands": "! python -c 'import extra'"},
    }
    in_apptainer.matrix({"groups": groups})
    run = in_apptainer.run("--runtime", "apptainer")
    assert run.statuses == {"cpu/with": "passed", "cpu/without": "passed"}, run


def test_a_sif_name_chooses_it_and_a_killed_run_leaves_nothing(in_apptainer, bench):
    shutil.copy(bench.launch().image.reference, in_apptainer.root / "own.sif")
    in_apptainer.matrix({"runtime": "auto", "image": {"name": "own.sif"}})
    in_apptainer.suite("""
        def test_waits():
            if not Path("started").exists():
                subprocess.Popen(["setsid", "sleep", "600"])
                Path("started").touch()
                time.sleep(600)
    """)
    host = in_apptainer.start("run", "--out", "out")
    wait_for((in_apptainer.root / "started").exists)
    host.send_signal(signal.SIGKILL)
    assert "runtime: apptainer, since the matrix names a .sif file" in in_apptainer.finish(host).output
    wait_for(lambda: not in_apptainer.processes())
    assert in_apptainer.run("--resume").outcomes == {"test_waits": "passed"}
