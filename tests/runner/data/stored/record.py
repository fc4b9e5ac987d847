"""Stores one of each file that a release writes, for every later version to open (see test_released_files.py).

    python tests/runner/data/stored/record.py

Run it once for each release, with the Python that has that release installed, and with `.ci/slurm` started.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

import gpumatrix  # noqa: E402
from support.project import Project  # noqa: E402

GROUPS = {
    "unit": {"tests": "tests/test_suite.py", "shards": 2},
    "script": {"commands": ["true"]},
    "nightly": {"tests": "tests/test_suite.py", "optional": True},
}
SUITE = """
    @pytest.mark.parametrize("size", [1, 2, 3])
    def test_passes(size): time.sleep(0.3 * size)
    def test_fails(): assert Path("mended").exists()
    def test_crashes():
        if not Path("mended").exists(): os.abort()
    def test_skips(): pytest.skip("not today")
    @pytest.mark.needs_gpu
    def test_unfit(): pass
"""

stored = HERE / f"release-{gpumatrix.__version__}"
stored.mkdir()
with tempfile.TemporaryDirectory() as folder:
    project = Project(Path(folder))
    project.matrix({"groups": GROUPS, "ci": {"install": False}})
    project.suite(SUITE)
    project.commit()
    project.env |= {"SLURM_CONF": os.environ["GPUMATRIX_TEST_SLURM"]}
    assert project.run(out="run").code == 1
    assert project.call("submit", "--out", "submit", "--history", "run/report.json", "--", "-k", "not 3").code == 1
    project.env |= {"GITHUB_EVENT_NAME": "push", "GITHUB_OUTPUT": f"{folder}/output"}
    project.env |= {"GITHUB_EVENT_PATH": str(project.write("event.json", "{}"))}
    assert project.call("ci", "github", "--start", "plan").code == 0
    for name in ("run", "submit/gpumatrix-jobs", "plan", "tests"):
        unread = shutil.ignore_patterns("*.html", "*.xml", "*.md", "__pycache__")
        shutil.copytree(project.root / name, stored / name, ignore=unread)
    for name in ("matrix.yaml", ".gpumatrix/history.json"):
        shutil.copy(project.root / name, stored)
    (stored / "tests/test_suite.py").rename(stored / "tests/test_suite.py.txt")  # or pytest would collect it
    for path in (path for path in stored.rglob("*") if path.is_file()):
        text = path.read_text(encoding="utf-8").replace(folder, "/home/ci").replace(sys.prefix, "/venv")
        path.write_text(text, encoding="utf-8")
