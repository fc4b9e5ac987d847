import uuid
from dataclasses import replace

import pytest

from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.images.engine import IMAGE_LABEL, connect
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.runtimes.docker import DockerRuntime
from gpumatrix.runtimes.interface import Launch
from support.containers import ADA, CPU, HOPPER, ask, eventually, matrix_in, write, write_boot, write_wheel
from support.engine import require_engine
from support.services import local_registry


@pytest.fixture
def base(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return require_engine()


@pytest.fixture
def api(base):
    with connect().client() as api:
        yield api


@pytest.fixture
def root(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def runtime(base, root, tmp_path):
    return DockerRuntime(matrix_in(root), connect(), write_boot(tmp_path))


@pytest.fixture
def registry(base, tmp_path):
    with local_registry(tmp_path) as repository:
        yield repository


def dockerfile(root, text):
    """With a line of its own, so that no earlier run has built it."""
    return ImageSpec(dockerfile=write(root / "Dockerfile", f"{text}\nLABEL test={uuid.uuid4()}\n"))


def run_in(runtime, image, command):
    container = runtime.start(Launch(image, (), "images"))
    try:
        return ask(container, command)
    finally:
        container.stop(30)


def test_the_shipped_dockerfile(runtime, api, base, root, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "file:///host-only-setting")
    monkeypatch.setenv("FTP_PROXY", "host-only-setting")
    write_wheel(root / "vendor", "one", "value = 1")
    write(root / "tests/more.txt", f"# {uuid.uuid4()}\r\nvendor/one-1.0-py3-none-any.whl\r\n".encode("utf-16"))
    spec = ImageSpec(
        base=base,
        requirements=(write(root / "tests/req.txt", "-r more.txt\n"),),
        args={"WORD": "it's $HOME"},
        run=("cd /srv", 'echo "$TORCH_CUDA_ARCH_LIST $WORD" > built'),
    )
    logged = []
    ada, hopper = (runtime.prepare(target, spec, logged.append) for target in (ADA, HOPPER))
    assert (ada.origin, hopper.origin, hopper.reference) == ("built", "built", f"gpumatrix:{hopper.address}")
    assert logged.count("Successfully installed one-1.0") == 1
    report = "cat /srv/built; python -c 'import one, pytest; print(one.value)'; echo $CUDAARCHS"
    assert run_in(runtime, hopper, report) == "9.0 it's $HOME\n1\n90"
    ada_layers, hopper_layers = (api.inspect_image(image.digest)["RootFS"]["Layers"] for image in (ada, hopper))
    assert ada_layers[:-2] == hopper_layers[:-2] and ada_layers[-1] != hopper_layers[-1]
    assert api.inspect_image(ada.digest)["Config"]["Labels"][IMAGE_LABEL] == ada.address
    assert "host-only-setting" not in str([api.history(ada.digest), api.inspect_image(ada.digest)])

    write(root / "tests/test_new.py", "")
    assert runtime.prepare(HOPPER, spec, print) == replace(hopper, origin="present")
    write_wheel(root / "vendor", "one", "value = 2")
    assert run_in(runtime, runtime.prepare(HOPPER, spec, print), report) == "9.0 it's $HOME\n2\n90"


@pytest.mark.slow
def test_a_base_without_python_gets_it_with_apt_packages(runtime, base, root):
    text = f"FROM {base}\nRUN apt-get purge --yes --auto-remove 'python3*' && ! command -v python3\nUSER nobody"
    bare = runtime.prepare(CPU, ImageSpec(dockerfile=write(root / "Dockerfile", text)), print)
    ending = runtime.start(Launch(bare, (), "images")).stop(30)
    assert ending.exit_code == 127 and "neither python3 nor python" in ending.detail
    image = runtime.prepare(CPU, ImageSpec(base=bare.reference, apt=("hello",)), print)
    assert run_in(runtime, image, "hello; pytest --version").startswith("Hello, world!\npytest ")


@pytest.mark.slow
def test_requirements_go_into_the_environment_that_an_own_dockerfile_made(runtime, base, root):
    spec = dockerfile(root, f"FROM {base}\nRUN python3 -m venv --without-pip /env\nENV PATH=/env/bin:$PATH")
    spec = replace(spec, requirements=(write(root / "req.txt", write_wheel(root, "pytest").name),))
    where = run_in(runtime, runtime.prepare(CPU, spec, print), "python -c 'import pytest; print(pytest.__file__)'")
    assert where.startswith("/env/")


def test_an_own_dockerfile_rebuilds_only_for_what_it_copies(runtime, base, root):
    spec = dockerfile(root, f"FROM {base}\nCOPY . /src")
    write(root / ".dockerignore", "tests\nDockerfile\n")
    write(root / "lib/run.sh", "echo one").chmod(0o700)
    first = runtime.prepare(CPU, spec, print)
    assert run_in(runtime, first, "ls -A /src; /src/lib/run.sh") == "lib\none"
    write(root / "tests/test_a.py", "")
    assert runtime.prepare(CPU, spec, print).origin == "present"
    write(root / "lib/run.sh", "echo two")
    assert run_in(runtime, runtime.prepare(CPU, spec, print), "/src/lib/run.sh") == "two"


def test_a_failed_build_gives_the_reason_and_the_last_lines(runtime, api, base, root):
    spec = ImageSpec(base=base, run=("seq 100", "echo 'error: no such kernel' >&2; false && true", "echo never"))
    before = {container["Id"] for container in api.containers(all=True)}
    with pytest.raises(InfrastructureError) as raised:
        runtime.prepare(CPU, spec, print)
    reason, *lines = str(raised.value).splitlines()
    assert reason == "the image did not build: error: no such kernel"
    assert "100" in lines and "1" not in lines and "never" not in lines
    assert not [c for c in api.containers(all=True) if c["Id"] not in before and "run.sh" in c["Command"]]
    with pytest.raises(InfrastructureError, match=r"\Athe image did not build: .*unknown instruction: WRONG"):
        runtime.prepare(CPU, dockerfile(root, "FROM scratch\nWRONG word"), print)
    with pytest.raises(InfrastructureError, match=r'no network "absent".*host'):
        runtime.prepare(CPU, ImageSpec(base=base, network="absent"), print)


def test_cancel_ends_a_build(runtime, api, base, root):
    spec = dockerfile(root, f"FROM {base}\nRUN echo asleep && sleep 987")
    with pytest.raises(InfrastructureError, match="cancelled"):
        runtime.prepare(CPU, spec, lambda line: line == "asleep" and runtime.cancel())
    eventually(lambda: not any("sleep 987" in container["Command"] for container in api.containers(all=True)))


def test_buildkit_goes_through_the_command_line(runtime, api, root, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")  # the client that was installed with the engine
    write(root / "data", "x")
    image = runtime.prepare(CPU, dockerfile(root, "FROM scratch\nCOPY --chmod=600 data /data"), print)
    assert api.inspect_image(image.reference)["Config"]["Labels"][IMAGE_LABEL] == image.address


def test_push_and_pull(runtime, api, root, registry):
    write(root / "data", uuid.uuid4().hex)
    local = dockerfile(root, "FROM scratch\nCOPY data /data")
    with pytest.raises(UsageError, match=r"image\.registry"):
        runtime.prepare(CPU, local, print, push=True)
    spec = replace(local, registry=registry)
    built = runtime.prepare(CPU, spec, print, push=True)
    assert (built.origin, built.reference) == ("built", f"{registry}:{built.address}")
    api.remove_image(built.digest, force=True)
    assert runtime.prepare(CPU, spec, print, push=True).origin == "present" and not api.images(built.reference)
    assert runtime.prepare(CPU, spec, print) == replace(built, origin="pulled")
    api.remove_image(built.digest, force=True)

    named = ImageSpec(name=built.reference)
    assert [runtime.prepare(HOPPER, named, print).origin for _ in range(2)] == ["pulled", "present"]
    with pytest.raises(InfrastructureError, match="cannot be pulled"):
        runtime.prepare(CPU, ImageSpec(name=f"{registry}:absent"), print)
