import os
import sys
from pathlib import Path

import nox

try:
    import gpumatrix.nox
except ModuleNotFoundError as error:
    # Somebody's own nox: hand over to the launcher, which installs the project.
    if error.name != "gpumatrix" or Path(sys.prefix).name == "launcher":
        raise
    os.execv(sys.executable, [sys.executable, str(Path(__file__).with_name("nox")), *sys.argv[1:]])

gpumatrix.nox.sessions()

BENCHMARK_NEEDS = {
    "overhead": ["torch"],
    "watch": ["torch"],
    "shards": [],
    "remote": [],
    "report": ["playwright"],
    "gpu": ["--requirement", "tests/requirements.txt", "scikit-learn", "cupy-cuda13x"],
    "caches": ["--requirement", "tests/requirements.txt", "cupy-cuda13x"],
    "reuse": ["attrs", "click", "linkify-it-py", "pygments==2.19.2", "pytest-regressions"],
    "tolerances": ["--requirement", "tests/requirements.txt"],
    "causes": [],
    "vllm_import": ["check-jsonschema"],
}


def install(session, *arguments):
    """With uv, which is much the quicker. nox's own uv backend would set variables that reach the tests' uv."""
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", session.virtualenv.location]
    session.run_install(*uv, *arguments, external=True)


@nox.session(default=False, reuse_venv=True)
def selftest(session):
    """Test the runner itself. Arguments after -- go to pytest."""
    install(session, "--compile-bytecode", "--editable", ".[test]")
    workers = min(8, 2 * (os.cpu_count() or 1))  # the tests spend much of their time waiting
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # or every process rewrites the plugins' assertions again
    session.run("pytest", "-rfEs", "--no-fold-skipped", f"-n{workers}", "--dist=worksteal", *session.posargs)


@nox.session(default=False, reuse_venv=True)
def bench(session):
    """Measure beside the peers. After --, name one script of benchmarks/ and give its arguments."""
    chosen = [session.posargs] if session.posargs else [["overhead"], ["watch"], ["shards"], ["report"]]
    session.install("--quiet", ".", "pytest-xdist")
    for name, *arguments in chosen:
        if name not in BENCHMARK_NEEDS:
            session.error(f"there is no benchmark {name!r}; choose from {', '.join(BENCHMARK_NEEDS)}")
        if BENCHMARK_NEEDS[name]:
            session.install("--quiet", *BENCHMARK_NEEDS[name])
        session.run("python", f"benchmarks/{name}.py", *arguments)


@nox.session(default=False, python=False)
def parity(session):
    """Compare each test's outcome with plain pytest's on public suites. After --, name suites or ask for --help."""
    session.run(sys.executable, "benchmarks/parity.py", *session.posargs)


@nox.session(default=False, reuse_venv=True)
def lint(session):
    """Check style, types and the direction of imports."""
    install(session, "--editable", ".[lint]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")
