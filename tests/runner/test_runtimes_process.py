import os
import shutil
import signal
import subprocess
import sys
import threading
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.hardware.gpus import Gpu
from gpumatrix.images import engine
from gpumatrix.images.image import Image
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Mount
from gpumatrix.runtimes.container import ContainerExit
from gpumatrix.runtimes.interface import Launch, choose_runtime
from gpumatrix.runtimes.process import ProcessRuntime
from support.containers import (
    CPU,
    HOPPER,
    ask,
    eventually,
    is_running,
    matrix_in,
    read_all,
    tell,
    write,
    write_boot,
    write_wheel,
)

OWN = Image(sys.executable, None, "present")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my project"


@pytest.fixture
def runtime(root, tmp_path):
    return ProcessRuntime(matrix_in(root), None, print, write_boot(tmp_path))


@pytest.fixture
def offline_spec(root):
    write_wheel(root / "vendor", "pytest")
    write_wheel(root / "vendor", "tool", "import sys\ndef main(): print(sys.prefix)")
    return ImageSpec(requirements=(write(root / "req.txt", "--no-index\n-f vendor\ntool\npytest==1.0\n"),))


@pytest.fixture
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "DEFAULT_SOCKET", tmp_path / "absent.sock")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker-config"))
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT"):
        monkeypatch.delenv(name, raising=False)


def test_auto_without_an_engine_takes_a_process_and_never_imports_the_sdk(no_engine, tmp_path):
    code = (
        "import pathlib, sys; from gpumatrix.images import engine; from gpumatrix.runtimes.interface import *\n"
        f"engine.DEFAULT_SOCKET = pathlib.Path({str(engine.DEFAULT_SOCKET)!r})\n"
        "runtime = choose_runtime('auto', Matrix(pathlib.Path('matrix.yaml'), {}, {}), None, print)\n"
        "print(runtime.name, sorted({'docker', 'filelock', 'requests'} & sys.modules.keys()))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output == "runtime: process, since no Docker engine is set up here\nprocess []\n"


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [("DOCKER_HOST", "unix://{}/dead.sock", "No such file"), ("DOCKER_CONTEXT", "gone", "'gone' does not exist")],
)
def test_only_auto_falls_back(no_engine, monkeypatch, tmp_path, name, value, why):
    monkeypatch.setenv(name, value.format(tmp_path))
    said = []
    assert choose_runtime("auto", matrix_in(tmp_path), None, said.append).name == "process"
    assert len(said) == 1 and why in said[0] and "\n" not in said[0]
    with pytest.raises(InfrastructureError, match=f"(?s){why}.*--runtime process"):
        choose_runtime("docker", matrix_in(tmp_path), None, print)


def test_python_means_a_process(no_engine, offline_spec, root):
    runtime = choose_runtime("auto", matrix_in(root), sys.executable, print)
    assert runtime.prepare(CPU, offline_spec, print).reference == sys.executable
    with pytest.raises(UsageError, match="--runtime process"):
        choose_runtime("docker", matrix_in(root), sys.executable, print)


def test_an_unusable_python_is_refused(tmp_path):
    venv.create(tmp_path / "bare")
    for python, complaint in [
        ("absent-python", "no such program"),
        ("true", "not Python"),
        (tmp_path / "bare", "no pytest"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            choose_runtime("process", matrix_in(tmp_path), str(python), print)


def test_what_a_process_cannot_do_is_said(tmp_path):
    said, logged = [], []
    runtime = ProcessRuntime(matrix_in(tmp_path, mount="/src", mounts=(Mount(tmp_path, "/x"),)), None, said.append)
    runtime.prepare(CPU, ImageSpec(apt=("git",), run=("true",)), logged.append)
    runtime.prepare(HOPPER, ImageSpec(name="prebuilt"), logged.append)
    assert len(said) == 1 and "`mount`, `mounts`" in said[0]
    assert "image.apt, image.run" in logged[0] and "image.name" in logged[1]
    with pytest.raises(InfrastructureError, match="memory_limit"):
        runtime.start(Launch(OWN, (), "x", memory_limit=2**30))
    with pytest.raises(InfrastructureError, match="user: somebody"):
        runtime.start(Launch(OWN, (), "x", user="somebody"))
    with pytest.raises(UsageError, match="no image to push"):
        runtime.prepare(CPU, ImageSpec(), print, push=True)


@pytest.mark.parametrize("uuids", [(), ("GPU-a", "GPU-b")])
def test_the_agent_starts_in_the_project_with_its_gpus(runtime, root, uuids):
    image = runtime.prepare(HOPPER, ImageSpec(), print)
    container = runtime.start(Launch(image, tuple(Gpu(uuid, "H100", (9, 0), 1) for uuid in uuids), "x"))
    seen = ask(container, 'pwd; echo "${CUDA_VISIBLE_DEVICES-unset}"; echo $CUDAARCHS ${PATH%%:*}').splitlines()
    assert seen == [str(root), ",".join(uuids), f"90 {os.path.dirname(sys.executable)}"]
    assert os.getsid(container.host_pid) == container.host_pid
    assert container.stop(30) == container.stop(0) == ContainerExit(0)
    assert container.read() == b""


def test_stop_ends_a_hung_agent_and_wakes_its_writer(runtime):
    container = runtime.start(Launch(OWN, (), "x"))
    tell(container, "print('stuck', file=sys.stderr); print(flush=True); import time; time.sleep(600)")
    container.read()
    writer = threading.Thread(target=container.write, args=(b"x" * 10_000_000,))
    writer.start()
    assert container.stop(0.1) == ContainerExit(137, detail="stuck")
    writer.join()


def test_daemons_neither_hide_the_agents_death_nor_outlive_it(runtime):
    container = runtime.start(Launch(OWN, (), "x"))
    tell(
        container,
        "import os; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid,"
        " subprocess.Popen(['/bin/sleep', '600'], env={}).pid, flush=True); os._exit(7)",
    )
    daemons = [int(pid) for pid in read_all(container).split()]
    assert [is_running(pid) for pid in daemons] == [True, True]
    container.write(b"to the dead\n")
    assert container.stop(1).exit_code == 7
    assert not any(map(is_running, daemons))


def test_an_environment_is_made_once_for_all_targets_and_runs(runtime, offline_spec, root):
    logged = []
    with ThreadPoolExecutor() as pool:
        images = list(pool.map(lambda target: runtime.prepare(target, offline_spec, logged.append), [CPU, HOPPER]))
    assert sorted(image.origin for image in images) == ["built", "present"]
    assert images[0].reference == images[1].reference
    assert any(line.startswith("Successfully installed") for line in logged)

    moved = shutil.copytree(root, root.with_name("copy"), symlinks=True)
    copy = ProcessRuntime(matrix_in(moved), None, print).prepare(
        CPU, ImageSpec(requirements=(moved / "req.txt",)), print
    )
    assert (copy.origin, copy.address) == ("built", images[0].address)
    assert Path(copy.reference).is_relative_to(moved)


@pytest.mark.slow
def test_pytest_is_added_within_the_constraints(runtime, root, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", write_wheel(root / "vendor", "pytest").parent.as_uri())
    spec = ImageSpec(requirements=(write(root / "req.txt", "-c pins.txt\n"),))
    write(root / "pins.txt", "pytest==1.0\n")
    assert subprocess.call([runtime.prepare(CPU, spec, print).reference, "-I", "-c", "import pytest"]) == 0
    write(root / "pins.txt", "pytest==2.0\n")
    with pytest.raises(InfrastructureError, match="could not install pytest"):
        runtime.prepare(CPU, spec, print)


def test_a_failed_or_cancelled_environment_leaves_nothing(runtime, root):
    spec = ImageSpec(requirements=(write(root / "req.txt", "--no-index\nabsent-package\n"),))
    with pytest.raises(InfrastructureError, match=r"\Apip could not install the requirements: .*absent-package\n"):
        runtime.prepare(CPU, spec, print)
    with pytest.raises(InfrastructureError, match="cancelled"):
        runtime.prepare(CPU, spec, lambda line: "absent-package" in line and runtime.cancel())
    assert [path for path in (root / ".gpumatrix/environments").glob("[!.]*") if path.suffix != ".lock"] == []


def test_an_overlay_sees_its_base_and_keeps_installs_to_itself(runtime, offline_spec, root):
    image = runtime.prepare(CPU, offline_spec, print)
    write_wheel(root / "extra", "first", "def main(): print('first')")
    write_wheel(root / "extra", "second")
    write_wheel(root / "extra", "tool", "def main(): print('replaced')")
    container = runtime.start(Launch(image, (), "x", user="root", disposable=True))
    overlay = ask(container, "tool")
    assert overlay == ask(container, "echo $VIRTUAL_ENV") and "overlays" in overlay
    ask(container, "pip install --no-index --force-reinstall extra/first* extra/tool*")
    ask(container, "python -m pip install --no-index extra/second*")
    assert ask(container, "first; tool; python -c 'import second, pytest'") == "first\nreplaced"
    container.stop(30)
    assert not Path(overlay).exists()

    container = runtime.start(Launch(image, (), "x"))
    assert ask(container, "tool; ! python -c 'import first'") == str(Path(image.reference).parents[1])
    container.stop(30)


def test_an_overlay_has_its_bases_files_and_brings_pip_to_one_without_it(runtime, root, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    files = ("include/a/a.h", "lib/liba.so", "nvvm/libdevice.bc", "bin/activate_this.py")
    for name in files:
        write(tmp_path / "bare" / name, "1")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.glob("bare/**/*")}
    write(
        next(tmp_path.glob("bare/lib/*/site-packages")) / "editable.pth",
        str(write(tmp_path / "src/mine.py", "").parent),
    )
    write_wheel(root, "first")
    container = runtime.start(
        Launch(Image(str(tmp_path / "bare/bin/python"), None, "present"), (), "x", disposable=True)
    )
    assert ask(container, "pip install -q --no-index first* && python -c 'import first, mine; print(1)'") == "1"
    assert ask(container, f'cd "$VIRTUAL_ENV" && touch include/a/new.h && cat {" ".join(files[:3])}') == "111"
    container.stop(30)
    assert all((path.is_file() and path.read_bytes()) == content for path, content in before.items())
    assert not (tmp_path / "bare/include/a/new.h").exists()


def test_a_killed_host_leaves_no_agent_and_its_overlay_is_swept(runtime, root, tmp_path):
    code = (
        "import os, sys; from gpumatrix.runtimes.process import *\n"
        f"matrix = Matrix(Path({str(root)!r}, 'matrix.yaml'), {{}}, {{}})\n"
        f"runtime = ProcessRuntime(matrix, None, print, Path({str(write_boot(tmp_path))!r}))\n"
        "launch = Launch(Image(sys.executable, None, 'present'), (), 'x', disposable=True)\n"
        "print(runtime.start(launch).host_pid, flush=True); os.kill(os.getpid(), 9)"
    )
    host = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert host.returncode == -signal.SIGKILL
    eventually(lambda: not is_running(int(host.stdout)))
    first, second = (runtime.start(Launch(OWN, (), "x", disposable=True)) for _ in range(2))
    assert len(list((root / ".gpumatrix/overlays").iterdir())) == 2
    assert (first.stop(30), second.stop(30)) == (ContainerExit(0), ContainerExit(0))


def test_shell(runtime, root):
    assert runtime.shell(Launch(OWN, (), "x"), 'echo "$WORD" > said; exit 4', {"WORD": "$hello"}) == 4
    assert (root / "said").read_text() == "$hello\n"


def test_architecture_flags_suit_this_machines_nvcc_unless_the_caller_has_set_them(project):
    project.with_gpus("B200")
    project.write("cuda/bin/nvcc", "#!/bin/sh\necho 'Cuda compilation tools, release 12.8, V12.8.93'").chmod(0o755)
    project.env |= {"CUDA_HOME": str(project.root / "cuda"), "TORCH_CUDA_ARCH_LIST": "10.0a", "CUDAARCHS": ""}
    targets = {"blackwell": {"gpu": "blackwell"}}
    project.matrix({"targets": targets}, commands="echo $TORCH_CUDA_ARCH_LIST $CUDAARCHS > flags")
    assert project.run().code == 0 and project.lines("flags") == ["10.0a 100"]
