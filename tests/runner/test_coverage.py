"""`--cov` under gpumatrix, held against plain pytest-cov on the same suite."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from support.ci.buildkite import Buildkite
from support.ci.site import commit_all
from support.project import wait_for

SCHEMA = json.loads((Path(__file__).parents[2] / "docs" / "report.schema.json").read_text())
COV = "-p pytest_cov --cov=lib --cov-report=json --cov-report=term-missing"
KERNELS = """
    import os
    SCALE = 2 if os.sep else 3

    def pick(n):
        if n == 0:
            return "none"
        for _ in range(n):
            if n > 2:
                break
        return "some"

    def in_fixture():
        yield 1
        return 2

    def in_thread():
        return 1

    def in_subprocess():
        return 1

    def not_measured():
        return 1

    def debugging():  # no GPU
        return 1
"""
SUITE = """
    import threading
    from lib import kernels

    @pytest.fixture(scope="session")
    def shared():
        yield from kernels.in_fixture()

    @pytest.mark.parametrize("n", range(4))
    def test_pick(n, shared): kernels.pick(n)

    def test_thread():
        thread = threading.Thread(target=kernels.in_thread)
        thread.start()
        thread.join()

    def test_subprocess():
        subprocess.run([sys.executable, "-c", "import lib.kernels as k; k.in_subprocess()"], check=True)

    @pytest.mark.no_cover
    def test_unmeasured(): kernels.not_measured()

    def test_late_import(): import late
"""
SETTINGS = """
    [run]
    branch = true
    omit = lib/vendored.py
    patch = subprocess
    [report]
    exclude_also = no GPU
    omit = lib/unreported.py
    precision = 2
"""


def library(project, folder="lib"):
    project.write(f"{folder}/__init__.py", "")
    project.write(f"{folder}/kernels.py", KERNELS)
    for name in ("never_imported", "vendored", "unreported"):
        project.write(f"{folder}/{name}.py", f"def {name}():\n    return 1\n")


def files_in(path):
    """coverage's own JSON report, which is removed so that the next must be a new one."""
    report = json.loads(path.read_text())
    path.unlink()
    return report["files"], report["totals"]


def plain_pytest(project, arguments):
    command = [sys.executable, "-m", "pytest", *arguments.split()]
    done = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return files_in(project.root / "coverage.json")


def missing_in(project, name="lib/kernels.py"):
    files, _ = files_in(project.root / "coverage.json")
    lines = project.lines(name)
    return [lines[number - 1].strip() for number in files[name]["missing_lines"]]


def test_lines_and_branches_equal_plain_pytests_however_the_tests_are_spread(project):
    library(project)
    project.write("late/__init__.py", "")
    project.write("late/unused.py", "x = 1\n")
    project.write(".coveragerc", SETTINGS)
    project.suite(SUITE)
    arguments = f"{COV} --cov=late --cov-report=xml:reports/c.xml --cov-report=html --cov-report=lcov"
    expected = plain_pytest(project, arguments)
    assert {"lib/never_imported.py", "late/unused.py"} <= expected[0].keys()
    for made in ("reports", "htmlcov"):
        shutil.rmtree(project.root / made)

    project.matrix(args=arguments, workers=2)
    run = project.run()
    assert files_in(project.root / "coverage.json") == expected
    assert "collects for itself" not in run.output
    total = expected[1]["percent_covered_display"]
    assert re.search(rf"^TOTAL .* {total}%$", run.output, re.MULTILINE)
    for text in (run.output, *((run.out / name).read_text() for name in ("report.md", "report.html"))):
        assert f"coverage is {total}%" in text
    jsonschema.validate(run.report, SCHEMA)
    assert run.report["coverage"]["percent"] == expected[1]["percent_covered"]
    assert run.report["coverage"]["files"].keys() == {"data", "html", "xml", "json", "lcov"}
    assert all((run.out / file).exists() for file in run.report["coverage"]["files"].values())
    assert all((project.root / name).exists() for name in ("reports/c.xml", "htmlcov/index.html"))
    assert not list(project.root.glob(".coverage.*"))
    assert project.call("json", program="coverage").code == 0
    assert files_in(project.root / "coverage.json") == expected

    project.write("conftest.py", "def pytest_sessionfinish(): pass\n")
    project.matrix(args=arguments, isolate="test")
    assert "collects for itself" in project.run().output
    assert files_in(project.root / "coverage.json") == expected

    run = project.run("--workers", "1", "--test", "tests/test_suite.py::test_thread", "--", "--no-cov")
    assert (run.code, "coverage" in run.report, (run.out / "gpumatrix-coverage").exists()) == (0, False, False)


def test_contexts_name_each_test_and_hide_secrets(project):
    library(project)
    project.write(".coveragerc", "[run]\nrelative_files = true\n[json]\nshow_contexts = true\n[html]\ntitle = $TOKEN\n")
    project.write("pytest.ini", f"[pytest]\naddopts = -p xdist -n 2 {COV} --cov-context=test\n")
    project.suite("""
        from lib import kernels
        @pytest.mark.parametrize("n", [0, 1, 3, os.environ["TOKEN"]])
        def test_pick(n): kernels.pick(n == 1)
    """)
    project.env["TOKEN"] = "hunter-two"
    expected = json.loads(json.dumps(plain_pytest(project, "-n 0")).replace("hunter-two", "***"))
    project.matrix(workers=2, secrets="TOKEN")
    run = project.run()

    def contexts(files):
        return {line: sorted(names) for line, names in files["lib/kernels.py"]["contexts"].items()}

    assert contexts(files_in(project.root / "coverage.json")[0]) == contexts(expected[0])
    assert "hunter-two" not in (run.out / "events.jsonl").read_text()
    with sqlite3.connect(run.out / run.report["coverage"]["files"]["data"]) as data:
        assert ("lib/kernels.py",) in data.execute("select path from file").fetchall()


def test_a_crash_or_timeout_loses_only_its_own_lines_and_resuming_keeps_the_rest(project):
    names = ("before", "crash", "hang", "retried", "stop", "after")
    project.write("lib/kernels.py", "".join(f"def {name}():\n    return '{name}'\n" for name in names))
    project.suite("""
        from lib import kernels
        def first_time(name):
            return not Path(name).exists() and not Path(name).touch()
        def test_before(): kernels.before()
        def test_crash(): kernels.crash(), os._exit(9)
        @pytest.mark.timeout(0.3)
        def test_hang(): kernels.hang(), time.sleep(600)
        def test_retried():
            if first_time("tried"):
                kernels.retried()
                raise ConnectionResetError("Connection reset by peer")
        def test_stop():
            if first_time("stopping"):
                time.sleep(600)
            kernels.stop()
        def test_after(): kernels.after()
    """)
    project.matrix(args=COV)
    process = project.start("run", "--out", "out")
    wait_for((project.root / "stopping").exists)
    wait_for(lambda: "Connection reset" in "".join(project.lines("out/events.jsonl")))
    process.kill()
    project.finish(process)
    assert project.run("--resume").code == 1
    assert missing_in(project) == ["return 'crash'", "return 'hang'"]


def test_a_line_that_runs_on_one_target_counts_and_only_the_whole_is_judged(project, tmp_path):
    project.with_gpus("L4", "H100")
    project.write(
        "lib/kernels.py",
        """
        def attention(target, n):
            if target == "hopper" and n:
                return "wgmma"
            if n:
                return "mma"
            return "nothing"
        """,
    )
    project.suite("""
        from lib import kernels
        @pytest.mark.parametrize("n", range(2))
        def test_attention(n): kernels.attention(os.environ["GPUMATRIX_TARGET"], n)
    """)
    groups = {
        "unit": {"tests": "tests", "args": f"{COV} --cov-fail-under=100"},
        "nightly": {"tests": "tests", "optional": True},
    }
    project.matrix({"targets": {"ada": {"gpu": "ada"}, "hopper": {"gpu": "hopper"}}, "groups": groups})

    def judged(run):
        return run.code, run.report["coverage"]["status"]

    run = project.run("--target", "ada", out="runs/ada")
    assert (judged(run), missing_in(project)) == ((0, "deferred"), ['return "wgmma"'])
    assert "hopper/unit did not run" in run.report["coverage"]["summary"]
    home = project.root
    for index in (1, 2):
        project.root = shutil.copytree(home, tmp_path / f"checkout-{index}", ignore=shutil.ignore_patterns("runs"))
        run = project.run("--target", "hopper", "--shard", f"{index}/2", out=home / f"runs/hopper-{index}")
        assert (judged(run), (project.root / "coverage.json").exists()) == ((0, "deferred"), False)
        shutil.rmtree(project.root)
    project.root = home
    (home / "runs" / ".coverage").write_text("somebody else's")
    assert (judged(project.merge("runs", "--all")), missing_in(project)) == ((0, "reached"), [])
    assert judged(project.merge("runs/ada", "runs/hopper-1", "--all")) == (3, "deferred")

    # Whatever is lacking, the threshold is never met by what is left.
    log = home / "runs/hopper-2/events.jsonl"
    sound = log.read_text()
    piece = re.findall(r'.*"event":"covered".*\n', sound)[-1]
    for damaged in (
        sound.replace(piece, ""),
        sound.replace(piece, piece.replace('"data":"', '"data":"AAAA')),
        sound.replace('"fail_under":100', '"fail_under":"much"'),
    ):
        log.write_text(damaged)
        assert judged(project.merge("runs", "--all")) == (3, "unknown")
    log.write_text(sound.replace(piece, ""))
    project.run("--target", "hopper", "--shard", "2/2", out="runs/retried")
    assert judged(project.merge("runs", "--all")) == (0, "reached")

    project.write("lib/kernels.py", "def attention(target, n): pass\n")
    run = project.merge("runs", "--all")
    assert (judged(run), "lib/kernels.py is not in this checkout" in run.output) == ((3, "unknown"), True)


def test_a_missed_threshold_fails_the_run_and_says_so(project):
    library(project)
    project.write("pyproject.toml", "[tool.coverage.report]\nfail_under = 90\n")
    project.suite("from lib import kernels\ndef test_pick(): kernels.pick(0)")
    run = project.run(
        "--", "-p", "pytest_cov", "--cov", "lib", "--cov-report=xml:../elsewhere.xml", "--cov-report=lcov:tests/kept"
    )
    (problem,) = run.report["problems"]
    assert (run.code, run.report["status"], run.cell["status"]) == (1, "failed", "passed")
    assert re.fullmatch(r"coverage is \d\d%, below the required 90%", problem)
    assert problem in run.output and problem in (run.out / "junit.xml").read_text()

    # Only a run may write outside the project, or over its files: a merge reads logs that came from anywhere.
    (project.root.parent / "elsewhere.xml").unlink()
    project.write("tests/kept", "mine")
    project.commit()
    merged = project.merge("out")
    assert project.lines("tests/kept") == ["mine"]
    assert (merged.code, (project.root.parent / "elsewhere.xml").exists()) == (1, False)
    assert "outside the project" in merged.report["coverage"]["notes"][0]

    run = project.run("--", "-p", "pytest_cov", "--cov=misspelt")
    assert (run.code, "no file was measured" in run.output) == (1, True)


@pytest.mark.parametrize("copied", ["alike", "edited, and named in [paths]"])
def test_an_installed_copy_counts_as_its_original(project, copied):
    library(project, "src/lib")
    site = project.root.parent / "env" / "site-packages"
    shutil.copytree(project.root / "src", site)
    if copied != "alike":
        (site / "lib/kernels.py").write_text(project.write("src/lib/kernels.py", KERNELS).read_text() + "# built\n")
        project.write(".coveragerc", "[paths]\nsource =\n  src\n  */site-packages\n")
    project.suite("from lib import kernels\ndef test_pick(): kernels.pick(0)")
    project.matrix(args=COV, env={"PYTHONPATH": str(site)})
    assert project.run().report["coverage"]["notes"] == []
    files, _ = files_in(project.root / "coverage.json")
    assert {"src/lib/__init__.py", "src/lib/kernels.py"} <= files.keys()
    assert all(name.startswith("src/lib/") for name in files)
    assert files["src/lib/kernels.py"]["functions"]["pick"]["executed_lines"] == [6, 7]


@pytest.mark.slow
def test_a_project_installed_in_its_image_is_measured_in_the_checkout(in_docker):
    """A built file, and a module that resolves its own path, make it import through links and copies."""
    library(in_docker, "src/lib")
    in_docker.write("src/lib/__init__.py", "import pathlib\nHERE = pathlib.Path(__file__).resolve()\n")
    in_docker.write("src/lib/deep/__init__.py", "x = 1\n")
    in_docker.write(
        "setup.py",
        """
        from setuptools import setup
        open("src/lib/_built.py", "w").write("x = 1")
        setup(name="lib", package_dir={"": "src"})
        """,
    )
    in_docker.write("requirements.txt", "pytest-cov\n")
    in_docker.suite("from lib import _built, kernels\ndef test_pick(): kernels.pick(0)")
    image = {"base": in_docker.base_image, "network": "host", "requirements": "requirements.txt", "install": True}
    in_docker.matrix({"image": image}, args="--cov=lib --cov-report=json", workers=2)
    run = in_docker.run()
    assert (run.code, run.report["coverage"]["notes"]) == (0, []), run
    files, _ = files_in(in_docker.root / "coverage.json")
    assert files["src/lib/__init__.py"]["executed_lines"] == [1, 2]
    assert files["src/lib/deep/__init__.py"]["missing_lines"] == [1]
    assert files["src/lib/kernels.py"]["functions"]["pick"]["executed_lines"] == [6, 7]


@pytest.mark.slow
def test_a_pipelines_last_job_combines_and_judges(tmp_path):
    site = Buildkite(tmp_path)
    site.project.write("pytest.ini", "[pytest]\naddopts = -p pytest_cov --cov=lib --cov-fail-under=100\n")
    site.project.write("lib/__init__.py", "def on(cell):\n    if cell == 'pair':\n        return 2\n    return 1\n")
    site.project.write(
        "tests/conftest.py", "import os, lib\ndef pytest_runtest_call(): lib.on(os.environ['GPUMATRIX_GROUP'])\n"
    )
    commit_all(site.root)
    outcome = site.run()
    assert (outcome.green, outcome.report["coverage"]["status"]) == (True, "reached")
    assert outcome.log.count("combining coverage") == 1


def test_a_bare_cov_in_addopts_takes_no_path_of_the_groups(project):
    library(project)
    project.write("pytest.ini", "[pytest]\naddopts = -p pytest_cov --cov")
    project.write(".coveragerc", "[run]\nsource = lib\n[report]\nfail_under = 90")
    project.matrix(tests=["tests/unit", "tests/gpu"])
    for name in ("unit", "gpu"):
        project.suite(f"def test_{name}(): import lib.kernels", f"tests/{name}/test_{name}.py")
    run = project.run()
    assert (run.code, run.outcomes.keys(), run.report["coverage"]["status"]) == (1, {"test_unit", "test_gpu"}, "missed")


@pytest.mark.parametrize(("least", "code", "status"), [(90, 2, "failed"), (1, 0, "passed")])
def test_failed_does_not_turn_a_missed_threshold_green(project, least, code, status):
    library(project)
    project.matrix(args=f"{COV} --cov-fail-under={least}")
    project.suite("def test_it(): import lib.kernels")
    project.run()
    run = project.run("--failed")
    assert (run.code, run.report["status"], "below the required 90%" in run.output) == (code, status, bool(code)), run


@pytest.mark.parametrize(("given", "chosen", "code", "status"), [(0, 90, 1, "missed"), (90, 0, 0, "measured")])
def test_a_conftest_may_set_the_threshold(project, given, chosen, code, status):
    library(project)
    project.write(
        "conftest.py",
        f"def pytest_configure(config): config.pluginmanager.get_plugin('_cov').options.cov_fail_under = {chosen}",
    )
    project.matrix(args=f"{COV} --cov-fail-under={given}")
    project.suite("def test_it(): import lib.kernels")
    run = project.run()
    assert (run.code, run.report["coverage"]["status"]) == (code, status)


def test_a_secret_is_not_in_the_sources_that_reports_show(project):
    project.env["TOKEN"] = "hunter<two"
    project.suite("import lib.keys\ndef test_it(): pass")
    setup = ["""mkdir -p lib && echo "KEY = '$TOKEN'" > lib/keys.py"""]
    project.matrix(args=f"{COV} --cov-report=html --cov-report=annotate", secrets="TOKEN", setup=setup)
    for run in (project.run(), project.merge("out")):
        stored = [
            path.read_bytes()
            for top in (run.out, project.root / "htmlcov")
            for path in top.rglob("*.*")
            if path.is_file()
        ]
        assert any(b"KEY = '***'" in content for content in stored)
        assert not any(b"hunter" in content for content in stored)


def test_a_release_of_coverage_without_the_private_names_is_named(project):
    library(project)
    project.write("newer.py", "from coverage.inorout import InOrOut\ndel InOrOut.find_possibly_unexecuted_files")
    project.matrix(args=f"-p newer {COV}")
    project.suite("def test_it(): pass")
    run = project.run()
    assert (run.code, "gpumatrix cannot measure with coverage" in run.output) == (1, True), run
