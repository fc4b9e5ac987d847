"""gpumatrix as a user gets it: installed into a clean environment, far from this checkout.

`.ci/pythons` runs these again for each supported Python and pytest.
"""

import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from gpumatrix import __version__
from support.engine import require_engine

ROOT = Path(__file__).parents[2]
SUITE = """
    import unittest

    @pytest.fixture(scope="module")
    def shared(): yield 1

    @pytest.mark.parametrize("size", [1, "a b"])
    def test_passes(shared, size, tmp_path):
        Path("versions").write_text("%d.%d " % sys.version_info[:2] + pytest.__version__)
    def test_fails(): assert 1 + 1 == 3
    def test_crashes(): os.kill(os.getpid(), signal.SIGSEGV)
    @pytest.mark.timeout(0.5)
    def test_hangs(): time.sleep(600)
    def test_skips(): pytest.skip("not today")
    @pytest.mark.xfail
    def test_known(): assert False
    @pytest.mark.needs_gpu(count=2)
    def test_too_big(): pass

    class Old(unittest.TestCase):
        def test_parts(self):
            for part in (1, 2):
                with self.subTest(part): self.assertEqual(part, 2)
"""
OUTCOMES = {
    "test_passes[1]": "passed",
    "test_passes[a b]": "passed",
    "test_fails": "failed",
    "test_crashes": "crashed",
    "test_hangs": "timeout",
    "test_skips": "skipped",
    "test_known": "xfailed",
    "test_too_big": "unfit",
    "test_parts": "failed",
}


def call(*command, **options):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST_", "COV_"))}
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(kind, source, folder):
    call(sys.executable, "-m", "hatchling", "build", "--target", kind, "--directory", folder, cwd=source)
    (built,) = folder.iterdir()
    return built


def install(requirement, folder):
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    call(sys.executable, "-m", "pip", "--python", folder, "install", "--quiet", "--no-compile", requirement)
    return folder / "bin"


def repository(folder):
    """The working tree as one commit, whether or not this checkout is a repository."""
    with tarfile.open(build("sdist", ROOT, folder / "sdist")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder / "source")
    (source,) = (folder / "source").iterdir()
    (source / "PKG-INFO").unlink()
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "x"]):
        call("git", *arguments, cwd=source)
    return source


def run_the_suite(project, program, *flags):
    project.suite(SUITE)
    env = {**project.env, "PATH": os.pathsep.join([str(program.parent), os.defpath])}
    process = subprocess.Popen(
        [program, "run", "--out", "out", *flags],
        cwd=project.root,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    finished = project.finish(process)
    assert finished.code == 1, finished
    assert finished.outcomes == OUTCOMES
    assert (finished.out / "report.html").stat().st_size > 0


def check_plain_pytest(programs, folder):
    (folder / "test_plain.py").write_text("import sys\ndef test_a(): assert 'gpumatrix.matrix' not in sys.modules\n")
    for flags in (["--help"], ["--fixtures"], ["--markers"], ["-rA", "--setup-show", "--no-summary"]):
        with_it, without = (
            call(programs / "pytest", "-qq", *flags, *more, cwd=folder).splitlines()
            for more in ([], ["-pno:gpumatrix"])
        )
        ours = ("@pytest.mark.needs_gpu", "@pytest.mark.no_reuse")
        assert [line for line in with_it if line and not line.startswith(ours)] == [line for line in without if line]
        assert (with_it != without) == (flags == ["--markers"])


# One test for each install, since that is most of the time.
@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_a_clean_install_runs_a_suite_in_docker_and_as_a_process(in_docker, tmp_path, way):
    wanted = build("wheel", ROOT, tmp_path / "dist") if way == "wheel" else f"git+{repository(tmp_path).as_uri()}"
    programs = install(wanted, tmp_path / "clean")
    assert call(programs / "gpumatrix", "--version", cwd=tmp_path) == f"gpumatrix {__version__}\n"
    if way == "wheel":  # first, since they leave bytecode for the runs
        check_every_module_imports(programs, tmp_path)
        (tmp_path / "plain").mkdir()
        check_plain_pytest(programs, tmp_path / "plain")
    in_docker.with_gpus("H100")
    for runtime in ("docker", "process"):
        run_the_suite(in_docker, programs / "gpumatrix", "--runtime", runtime)


@pytest.mark.slow
def test_the_launcher_needs_neither_pip_nor_root(tmp_path):
    source = repository(tmp_path)
    script = """
        rm -r /usr/lib/python3*/ensurepip /usr/share/python-wheels && cp -r /source /tmp/clone && cd /tmp/clone &&
        chown -R nobody . && HOME=/tmp/clone PIP_COMPILE=0 setpriv --reuid nobody ./nox --list
    """
    docker = ["docker", "run", "--rm", "--network=host", f"--volume={source}:/source:ro", require_engine()]
    assert "selftest" in call(*docker, "sh", "-c", script)


def check_every_module_imports(programs, folder):
    """Most imports are lazy, so a run alone would not show a dependency that only the test extra brings."""
    code = """if True:
        import importlib, pathlib, gpumatrix
        home = pathlib.Path(gpumatrix.__file__).parent
        for file in home.rglob("*.py"):
            if file.stem not in ("__main__", "__init__", "boot", "overlay_maker"):
                importlib.import_module(".".join(file.relative_to(home.parent).with_suffix("").parts))
        print(home)
    """
    assert Path(call(programs / "python", "-c", code, cwd=folder).strip()).is_relative_to(programs.parent)


def test_the_wheel_has_every_file_of_the_package_and_the_licence(tmp_path):
    package = ROOT / "runner" / "gpumatrix"
    files = {file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts}
    with zipfile.ZipFile(build("wheel", ROOT, tmp_path)) as wheel:
        names = set(wheel.namelist())
        metadata = wheel.read(f"gpumatrix-{__version__}.dist-info/METADATA").decode()
    assert {str(file.relative_to(package.parent)) for file in files} < names
    assert {name.partition("/")[0] for name in names} == {"gpumatrix", f"gpumatrix-{__version__}.dist-info"}
    assert f"gpumatrix-{__version__}.dist-info/licenses/LICENSE" in names
    assert "License-Expression: Apache-2.0" in metadata


def test_the_oldest_pytest_in_an_image(in_docker):
    wanted = os.environ.get("GPUMATRIX_TEST_PYTEST", "7.0.0")
    in_docker.with_gpus("H100")
    in_docker.write("requirements.txt", f"pytest=={wanted}\n")
    in_docker.matrix(workers=2, image={"requirements": "requirements.txt"})
    program = Path(sys.executable).with_name("gpumatrix")
    run_the_suite(in_docker, program)
    in_docker.write("conftest.py", "def pytest_sessionfinish(): pass\n")  # now each worker collects
    run_the_suite(in_docker, program)
    python, found = in_docker.lines("versions")[0].split()
    print(f"Python {python}, pytest {found}")
    assert found.startswith(wanted.rstrip("*"))
    assert python == os.environ.get("GPUMATRIX_TEST_PYTHON", python)
