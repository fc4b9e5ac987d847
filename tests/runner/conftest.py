import compileall
import contextlib
import os
import re
import shutil
import signal
from importlib.util import find_spec

import pytest

from support.engine import require_engine
from support.libraries import IN_CI
from support.marks import slow
from support.project import Project
from support.services import apptainer_env, folder_of_all_workers, use_podman

# What `-m quick` runs: the files that start few processes, and one that runs gpumatrix from end to end.
QUICK = re.compile(
    "test_(matrix_(?!schema|saved)|causes_(messages|parts)|hardware_|scheduler_|images_recipes|runtimes_gpu_access|events"
    "|reports_(terminal|escaping)|generated_docs|parity_cases)"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if QUICK.match(item.path.name):
            item.add_marker("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Many tests start git or the C compiler, which a bare machine lacks."""
    report, error = (yield), call.excinfo and call.excinfo.value
    program = isinstance(error, FileNotFoundError) and error.filename
    if program in ("git", "cc") and not (IN_CI or shutil.which(program)):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"Skipped: it needs {program}")
    return report


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would every program that a test interrupts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    """The runs write no bytecode, so each of them would compile these anew."""
    if not hasattr(session.config, "workerinput"):
        for package in filter(None, map(find_spec, ("gpumatrix", "pip"))):
            compileall.compile_dir(os.path.dirname(package.origin), quiet=2)


@pytest.fixture(scope="session", autouse=True)
def compiled_pip(tmp_path_factory):
    """New environments link to one compiled pip. A copy of their own would be compiled each time that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIRTUALENV_OVERRIDE_APP_DATA", str(folder_of_all_workers(tmp_path_factory) / "virtualenv"))
        patch.setenv("VIRTUALENV_SYMLINK_APP_DATA", "1")
        yield


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def on_real_gpu(tmp_path):
    project = Project(tmp_path)
    del project.env["CUDA_VISIBLE_DEVICES"]
    project.env.update({name: value for name, value in os.environ.items() if name.startswith("CUDA_")})
    return project


@pytest.fixture
def in_docker(tmp_path):
    project = Project(tmp_path, require_engine())
    yield project
    assert project.containers() == []


@pytest.fixture
def in_podman(tmp_path, monkeypatch):
    project = Project(tmp_path, use_podman(monkeypatch))
    yield project
    assert project.containers() == []


@pytest.fixture
def in_apptainer(tmp_path, tmp_path_factory):
    project = Project(tmp_path, require_engine())
    (tmp_path / "tmp").mkdir(exist_ok=True)
    project.env |= apptainer_env(project.env["PATH"], tmp_path_factory) | {"TMPDIR": str(tmp_path / "tmp")}
    return project


def project_in(runtime, request):
    return request.getfixturevalue("project" if runtime == "process" else f"in_{runtime}")


@pytest.fixture(params=["process", "docker"])
def anywhere(request):
    return project_in(request.param, request)


@pytest.fixture(params=["process", "docker", slow("apptainer")])
def in_each_runtime(request):
    """Its matrix names the runtime."""
    project = project_in(request.param, request)
    project.matrix({"runtime": request.param})
    return project


@pytest.fixture(params=["forked after collection", "collecting in each worker"])
def either_way(request, project):
    """A project whose workers start in one of the two ways."""
    if request.param == "collecting in each worker":
        project.write("conftest.py", "def pytest_sessionfinish(): pass\n")
    return project


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request):
    from support.browser import launched

    with launched(request.param) as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a real run's page, or that of a verdict built by hand. A console message or a request fails the test."""
    from support.browser import Visits

    with contextlib.closing(Visits(browser, tmp_path)) as visits:
        yield visits.open
    assert visits.trouble == []
