"""What `install` and `requirements` bring in: their layers, the installer, torch's index, and `build --refresh`."""

import io
import re
import subprocess
import uuid
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import yaml

from gpumatrix.changed_since import Triggers
from gpumatrix.ci.first_job import _decide
from gpumatrix.ci.jobs import CiEvent
from gpumatrix.ci.plan import PipelinePlan
from gpumatrix.images.engine import connect
from gpumatrix.images.recipe import make_recipe
from gpumatrix.images.torch_index import MIRROR_ARGUMENT, torch_index
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.load import load_matrix
from support.marks import SLOW_IN_DOCKER
from support.services import local_registry

# A build backend that needs no download. It takes the dependencies from a file, as vLLM's setup.py does.
BACKEND = """
    import pathlib, zipfile
    def build_wheel(folder, *_, **__):
        name = next(pathlib.Path("src").iterdir()).name
        needs = "".join(f"Requires-Dist: {line}\\n" for line in open("requirements.txt").read().splitlines())
        head = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\nProvides-Extra: test\\n"
        with zipfile.ZipFile(f"{folder}/{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.write(f"src/{name}/__init__.py", f"{name}/__init__.py")
            wheel.writestr(f"{name}-1.0.dist-info/METADATA", head + needs)
            wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
            wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")
        return f"{name}-1.0-py3-none-any.whl"
"""
SEEN = """
    import importlib.metadata
    def test_environment():
        found = {f"{d.name}=={d.version}" for d in importlib.metadata.distributions()}
        Path("seen").write_text("\\n".join(found))
"""


class Index:
    """Folders of wheels on loopback, and what was downloaded from them."""

    def __init__(self, folder):
        self.folder, self.downloads = folder, []
        downloads = self.downloads

        class Handler(SimpleHTTPRequestHandler):
            def log_message(self, *_):
                if self.command == "GET" and self.path.endswith(".whl"):
                    downloads.append(self.path)

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def release(self, name, version, where="links"):
        info = f"{name}-{version}.dist-info"
        (self.folder / where).mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(self.folder / where / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def index(tmp_path):
    index = Index(tmp_path / "index")
    Thread(target=index.server.serve_forever, daemon=True).start()
    yield index
    index.server.shutdown()
    index.server.server_close()


def image(project, **keys):
    matrix = yaml.safe_load((project.root / "matrix.yaml").read_text())
    matrix["image"] = {**matrix.get("image", {}), **keys}
    project.write("matrix.yaml", yaml.safe_dump(matrix))


def package(project, folder, name, *needs):
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    project.write(f"{folder}/pyproject.toml", system)
    project.write(f"{folder}/backend.py", BACKEND)
    project.write(f"{folder}/requirements.txt", "\n".join(needs))
    project.write(f"{folder}/src/{name}/__init__.py", "")


def seen(project, *arguments):
    project.suite(SEEN)
    project.patience = 300
    run = project.run(*arguments)
    assert run.code == 0, run
    return set(project.lines("seen"))


@SLOW_IN_DOCKER
def test_several_packages_get_their_dependencies_once_and_none_of_ours(anywhere, index):
    for name in ("gm_heavy", "gm_extra"):
        index.release(name, "1.0")
    package(anywhere, "a", "gm_first", "gm_second[test]==1.0")
    package(anywhere, "b", "gm_second", "gm_heavy", "gm_extra; extra == 'test'")
    options = f"--find-links {index.url}/links/"
    image(anywhere, install=[{"path": "a", "options": options}, "b"])
    found = seen(anywhere)
    assert {"gm_first==1.0", "gm_second==1.0", "gm_heavy==1.0", "gm_extra==1.0"} <= found
    assert not any(name.startswith(("gpumatrix=", "msgspec=")) for name in found)

    index.downloads.clear()
    anywhere.write("b/Makefile", "edited")
    assert "(built)" in anywhere.call("build").output and not index.downloads


@pytest.mark.parametrize(
    ("file", "installs", "downloads"),
    [
        ("Makefile", True, False),
        ("requirements.txt", True, True),
        ("plugin/requirements.txt", True, True),
        ("tests/extra.txt", True, True),
        ("requirements-docs.txt", False, False),
        ("plugin/src/second/__init__.py", False, False),
        ("data/results.csv", False, False),
        ("data/kernel.cu", False, False),
        ("data/table.csv", True, False),
    ],
)
def test_what_an_edit_costs(project, file, installs, downloads):
    package(project, ".", "first")
    package(project, "plugin", "second")
    project.write("setup.cfg", "[options.extras_require]\ntest = file: tests/extra.txt")
    project.write(file, "")
    project.matrix(paths="/nothing")
    image(project, install=[{"inputs": ["!data/", "!*-docs.txt", "data/table.csv"]}, "plugin"])
    for words in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *words], cwd=project.root, check=True)
    matrix = load_matrix(project.root / "matrix.yaml")

    def addresses():
        recipe = make_recipe(matrix.targets["cpu"], matrix.groups["unit"].images["cpu"], matrix.root)
        return recipe.address, recipe.parent.address

    before = addresses()
    project.write(file, "edited")
    assert [old != new for old, new in zip(before, addresses(), strict=True)] == [installs, downloads]
    assert (Triggers(matrix).untouched_by([file]) == []) == installs


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "installer"), [("PIP_RETRIES", "uv"), ("PIP_PREFER_BINARY", "pip")])
def test_uv_installs_unless_pip_has_a_setting_that_it_lacks(project, index, setting, installer):
    index.release("gm_heavy", "1.0")
    project.env |= {setting: "1", "PIP_FIND_LINKS": f"{index.url}/links/", "UV_NO_INDEX": "1"}
    project.write("requirements.txt", "gm_heavy\nsix")
    image(project, requirements="requirements.txt")
    assert "gm_heavy==1.0" in seen(project)
    (site,) = {path.resolve() for path in project.root.glob(".gpumatrix/environments/*/lib/*/site-packages")}
    assert (site / "gm_heavy-1.0.dist-info/INSTALLER").read_text().strip() == installer
    assert list(site.glob("__pycache__/gm_heavy.*.pyc"))


@pytest.mark.parametrize(
    ("cuda", "text", "chosen"),
    [
        ("12.8.1", "torch==2.9.1", None),
        ("13.0.3", "torch==2.9.1", "cu130"),
        ("13.1.1", "torch", None),
        ("12.8.1", "torch>=2.4", "cu128"),
        ("12.5.1", "timm\ntorchvision", "cu124"),
        ("12.8.1", "numpy  # no torch", None),
        ("12.8.1", "--extra-index-url https://download.pytorch.org/whl/cu126\ntorch", None),
        ("12.8.1", "torch==2.13.0+cpu", None),
        (None, "torch==2.9.1", None),
    ],
)
def test_which_index_torch_gets(cuda, text, chosen):
    found = torch_index(ImageSpec(cuda=cuda), [text])
    assert (found and found["index"].rpartition("/")[2]) == chosen


def torch_releases(index):
    for version in ("2.9.1", "2.99.0"):
        index.release("torch", version)
    for build in ("cu128", "cu130"):
        index.release("torch", f"2.9.1+{build}", f"{build}/torch")
        for name in ("torchvision", "torchaudio"):
            (index.folder / build / name).mkdir()


@pytest.mark.slow
def test_an_unpinned_torch_is_the_newest_for_that_cuda(project, index):
    torch_releases(index)
    project.env["PIP_CONSTRAINT"] = str(project.write("constraints.txt", ""))
    project.write("requirements.txt", f"-f {index.url}/links/\ntorch")
    image(project, cuda="12.8", requirements="requirements.txt", args={MIRROR_ARGUMENT: index.url})
    assert "torch==2.9.1+cu128" in seen(project)


@pytest.mark.slow
def test_a_process_takes_a_list_of_cuda_versions_where_torch_brings_them(project, index):
    torch_releases(index)
    project.env["PIP_CONSTRAINT"] = str(project.write("constraints.txt", ""))
    project.write("requirements.txt", f"-f {index.url}/links/\ntorch==2.9.1")
    project.suite("import importlib.metadata as m\ndef test_a(): assert m.version('torch') == '2.9.1+cu130'")
    project.patience = 300
    image(project, cuda=["12.8", "13.0"], requirements="requirements.txt", args={MIRROR_ARGUMENT: index.url})
    assert project.run().statuses == {"cpu-cuda12.8/unit": "failed", "cpu-cuda13.0/unit": "passed"}
    image(project, flavor="devel")
    assert set(project.run().statuses.values()) == {"incomplete"}


@pytest.mark.slow
def test_torch_from_a_run_step_fits_the_cuda(in_docker, index):
    torch_releases(index)
    arguments = {MIRROR_ARGUMENT: index.url, "TORCH_VERSION": "2.9.1"}
    image(in_docker, cuda="13.0", args=arguments, run=f'pip install -f {index.url}/links/ "torch==$TORCH_VERSION"')
    assert "torch==2.9.1+cu130" in seen(in_docker)


@pytest.mark.slow
def test_a_wheels_library_comes_before_the_toolkits(in_docker):
    """As libcublas of a wheel finds libcublasLt: by RUNPATH. What only the toolkit has must still be found."""

    def library(file, source, *flags):
        (in_docker.root / file).parent.mkdir(exist_ok=True)
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", file, f"-Wl,-soname,{file.partition('/')[2]}", *flags]
        subprocess.run(command, input=source, text=True, cwd=in_docker.root, check=True)

    library("toolkit/liblt.so", "int lt(void) { return 1; }")
    library("toolkit/libonly.so", "")
    library("wheel/liblt.so", "int lt(void) { return 2; }")
    linking = ("-Lwheel", "-llt", "-Wl,--enable-new-dtags,-rpath,$ORIGIN")
    library("wheel/libblas.so", "int lt(void); int blas(void) { return lt(); }", *linking)
    steps = "COPY toolkit /usr/local/cuda/lib64\nENV LD_LIBRARY_PATH=/driver:/usr/local/cuda/lib64"
    in_docker.write("Dockerfile", f"FROM {in_docker.base_image}\n{steps}")
    in_docker.write("requirements.txt", "")
    in_docker.matrix({"image": {"dockerfile": "Dockerfile", "requirements": "requirements.txt", "network": "host"}})
    in_docker.suite("""
        def test_libraries():
            assert ctypes.CDLL("wheel/libblas.so").blas() == 2 and ctypes.CDLL("libonly.so")
            assert os.environ["LD_LIBRARY_PATH"] == "/driver"
    """)
    in_docker.patience = 300
    run = in_docker.run()
    assert run.code == 0, run


def unpinned(project, index, **keys):
    index.release("gm_heavy", "1.0")
    index.release("pytest", "99.0")  # which is quick to install, and enough for a command
    project.write("tools.txt", f"--no-index -f {index.url}/links/\ngm_heavy\npytest  # {uuid.uuid4()}")
    project.matrix(commands="python -c 'import importlib.metadata as m; print(m.version(\"gm_heavy\"))' > seen")
    image(project, requirements="tools.txt", **keys)


@pytest.mark.slow
def test_refresh_takes_new_releases_below_the_project_too(anywhere, index):
    package(anywhere, ".", "gm_first")
    unpinned(anywhere, index, install=True)
    assert seen(anywhere) == {"1.0"}
    index.release("gm_heavy", "2.0")
    assert "(present)" in anywhere.call("build").output
    assert "(built)" in anywhere.call("build", "--refresh").output
    assert seen(anywhere) == {"2.0"}


@pytest.mark.slow
def test_refresh_follows_a_base_whose_tag_has_moved(in_docker, tmp_path):
    with local_registry(tmp_path) as registry, connect().client() as api:
        old = None
        for release in ("1", "2"):
            steps = f"FROM {in_docker.base_image}\nENV RELEASE={release}".encode()
            list(api.build(fileobj=io.BytesIO(steps), tag=f"{registry}:latest", rm=True))
            list(api.push(registry, "latest", stream=True))
            old = old or api.inspect_image(registry)["Id"]
        api.tag(old, registry, "latest")
        in_docker.write("Dockerfile", f"ARG BASE={registry}\nFROM $BASE AS first\nFROM first")
        in_docker.matrix({"image": {"dockerfile": "Dockerfile", "network": "host"}}, commands="echo $RELEASE > seen")
        assert seen(in_docker) == {"1"}
        assert "(built)" in in_docker.call("build", "--refresh").output
        assert seen(in_docker) == {"2"}
    assert "is not refreshed, since it cannot be pulled" in in_docker.call("build", "--refresh").output


@pytest.mark.slow
def test_a_pipelines_jobs_agree_on_the_refreshed_image(in_docker, index, tmp_path):
    def job(refresh, *arguments):
        PipelinePlan(["unit"], {}, False, refresh=refresh).write(tmp_path)
        done = in_docker.call(*arguments, "--ci-plan", tmp_path)
        assert done.code == 0, done
        return done.output

    with local_registry(tmp_path) as registry, connect().client() as api:
        unpinned(in_docker, index, registry=registry)
        reference = re.search(r"(\S+) \(built, pushed", job(None, "build", "--push"))[1]
        tag, old = reference.rpartition(":")[2], api.inspect_image(reference)["Id"]
        api.tag(old, "gpumatrix-kept", tag)
        index.release("gm_heavy", "2.0")
        assert "(built, pushed)" in job("tonight", "build", "--push")
        index.release("gm_heavy", "3.0")
        for refresh in ("tonight", None):
            for name in ("gpumatrix", registry):  # as on a runner that has yesterday's image
                api.tag(old, name, tag)
            job(None, "build", "--push")
            job(refresh, "run")
            assert in_docker.lines("seen") == ["2.0"]
        api.remove_image(f"gpumatrix-kept:{tag}")


def test_only_a_scheduled_pipeline_refreshes(project):
    matrix = load_matrix(project.root / "matrix.yaml")
    first, second, push = (_decide(matrix, "gitlab", CiEvent(nightly=night)).refresh for night in (True, True, False))
    assert first and second and first != second and push is None
