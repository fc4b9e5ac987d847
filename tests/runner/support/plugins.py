"""Well-known pytest plugins. They lie in a folder of their own, since installed ones would load into every suite."""

from __future__ import annotations

import json
import subprocess
import sys
import zlib
from pathlib import Path

from filelock import FileLock

from support.libraries import lacking

# They are installed without their dependencies, so a later release could need one that is not listed.
PACKAGES = (
    "anyio<4.17 idna typing-extensions py-cpuinfo2 pytest-asyncio<1.6 pytest-benchmark<5.4 pytest-dependency<0.7 "
    "pytest-forked<1.8 pytest-mock<3.18 pytest-order<1.6 pytest-randomly<5.2 pytest-retry<1.8 syrupy<7.1 "
    "pytest-json-report<1.6 pytest-metadata<3.2 pytest-html<4.3 jinja2 markupsafe numpy<3"
)
PACKAGES += " backports.asyncio.runner" * (sys.version_info < (3, 11))

HELPERS = """
    import multiprocessing, os
    def note(*words):
        if multiprocessing.parent_process(): return  # pytest-forked's child tears down what it inherits
        with open("trace", "a") as file: file.write(" ".join(map(str, words)) + "\\n")
    def is_first(name):
        first = not os.path.exists(name)
        open(name, "w").close()
        return first
"""
RECORDER = """
    import json, pytest
    outcomes = {}
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(report):
        name = report.nodeid.rpartition("::")[2]
        if report.outcome in ("failed", "rerun"): outcomes[name] = "failed" if report.failed else "flaky"
        elif name in outcomes or hasattr(report, "context"): pass
        elif report.skipped: outcomes[name] = "xfailed" if hasattr(report, "wasxfail") else "skipped"
        elif report.when == "call": outcomes[name] = "passed"
    def pytest_unconfigure():
        with open("outcomes", "w") as file: json.dump(outcomes, file)
"""


def _installed() -> Path:
    # hypothesis reads the source of every module that is not in a folder of this name.
    folder = Path(sys.prefix, f"pytest-plugins-{zlib.crc32(PACKAGES.encode()):08x}", "site-packages")
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            install = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", f"{folder}.part"]
            done = subprocess.run([*install, *PACKAGES.split()], capture_output=True, text=True)
            if done.returncode:
                lacking(f"the plugins could not be installed: {done.stderr}")
            Path(f"{folder}.part").rename(folder)
    return folder


def use_plugins(project, *names):
    """Suites can then import `helpers`. With `-p each_collects`, workers are not forked after collection."""
    project.write("helpers.py", HELPERS)
    project.write("recorder.py", RECORDER)
    project.write("each_collects.py", "def pytest_sessionfinish(): pass")
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or pytest rewrites each plugin's assertions in every process
    project.env["PYTHONPATH"] = str(_installed())
    project.env["PYTEST_ADDOPTS"] = " ".join(f"-p {name}" for name in names)


def take_trace(project):
    """What the suite has noted since the last call."""
    lines = project.lines("trace")
    (project.root / "trace").unlink(missing_ok=True)
    return lines


def under_plain_pytest(project):
    """Each test's outcome, in gpumatrix's words."""
    finished = project.call("tests", "-p", "recorder", "--tb=no", program="pytest")
    assert finished.code in (0, 1), finished
    return json.loads((project.root / "outcomes").read_text())


def in_two_shards(project, *arguments):
    for shard in (1, 2):
        project.run("--shard", f"{shard}/2", *arguments, out=f"shards/{shard}")
    return project.merge("shards")
