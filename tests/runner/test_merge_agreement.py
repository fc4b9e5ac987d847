"""What a merge or a resumed run must have, and agree on, to be green."""

import subprocess
import sys
import sysconfig

import pytest

from support.ci.site import commit_all
from support.marks import SLOW_IN_DOCKER, slow
from support.project import wait_for

TWO = "def test_a(): pass\n@pytest.mark.slow\ndef test_b(): pass"
COV = "-p pytest_cov --cov=lib --cov-fail-under=90"


def said(run):
    return " ".join(run.output.split())


def refused(project, *arguments):
    """What a resumed run and a merge with a second shard both say, after shard 1/2 has run."""
    resumed = project.run("--shard", "1/2", "--resume", *arguments, out="runs/1")
    assert (resumed.code, "Cannot resume" in resumed.output) == (2, True), resumed
    project.run("--shard", "2/2", *arguments, out="runs/2")
    merged = project.merge("runs")
    assert (merged.code, merged.cell["status"]) == (3, "incomplete"), merged
    return merged.cell["reason"]


@pytest.mark.parametrize(
    "narrowing",
    [
        "-- -k test_a",
        "--entry rest",
        slow("-- -m slow"),
        slow("--test tests/test_suite.py::test_a"),
        slow("-- --deselect tests/test_suite.py::test_b"),
        "-- --ignore tests/test_suite.py",
    ],
)
def test_all_needs_every_test(project, narrowing):
    entries = [{"name": "suite", "tests": "tests/unit"}, {"name": "rest", "tests": "tests"}]
    project.matrix(tests=entries if "entry" in narrowing else "tests")
    project.suite(TWO)
    project.suite("def test_c(): pass", "tests/unit/test_c.py")
    assert project.run(*narrowing.split(), out="runs/some").code == 0
    assert project.merge("runs").code == 0
    merged = project.merge("runs", "--all")
    assert (merged.code, "a filter left out" in merged.cell["reason"]) == (3, True), merged
    project.run(out="runs/all")
    assert project.merge("runs", "--all").code == 0


def test_all_is_not_met_by_the_failed_tests_or_by_part_of_what_it_names(project):
    project.suite("def test_a(): pass\ndef test_b(): assert 'FIXED' in os.environ")
    project.run()
    project.env["FIXED"] = "1"
    assert project.run("--failed").code == 0
    assert project.merge("out", "--all").code == 3
    assert project.merge("out", "--all", "--test", "tests/test_suite.py").code == 3
    assert project.merge("out", "--all", "--test", "tests/test_suite.py::test_b").code == 0


def test_filters_that_together_leave_nothing_out_are_whole_and_judged_for_coverage(project):
    project.matrix(args=COV)
    project.write("lib.py", "def f():\n    a = 1\n    b = 2\n    return a + b\n")
    project.suite(f"import lib\n{TWO}")
    assert project.run("--", "-m", "slow", out="runs/slow").code == 0
    assert project.merge("runs", "--all").code == 3
    project.run("--", "-m", "not slow", out="runs/fast")
    merged = project.merge("runs", "--all")
    assert (merged.code, merged.cell["status"], merged.report["coverage"]["status"]) == (1, "passed", "missed")


def test_one_filters_run_does_not_excuse_anothers_trouble(project):
    project.write("conftest.py", "import os\ndef pytest_sessionfinish():\n    if 'CRASH' in os.environ: os.abort()")
    project.suite(TWO)
    project.env["CRASH"] = "1"
    assert project.run("--", "-m", "slow", out="runs/slow").code == 1
    del project.env["CRASH"]
    project.run("--", "-m", "not slow", out="runs/fast")
    assert project.merge("runs", "--all").code == 1


def test_an_optional_group_that_could_not_run_does_not_defer_the_threshold(project):
    groups = {"unit": {"tests": "tests", "args": COV, "targets": "cpu"}}
    groups["nightly"] = {"tests": "tests", "optional": True, "targets": "hopper"}
    project.matrix({"targets": {"cpu": {"gpu": "none"}, "hopper": {"gpu": "hopper"}}, "groups": groups})
    project.write("lib.py", "def f():\n    return 1\n")
    project.suite(f"import lib\n{TWO}")
    project.run("--optional")
    assert project.merge("out", "--all").report["coverage"]["status"] == "missed"


@pytest.mark.parametrize("in_git", [True, False])
def test_an_edit_anywhere_in_the_checkout_is_seen(project, in_git):
    project.matrix(tests="../tests", workdir="..")
    project.write("ci/matrix.yaml", (project.root / "matrix.yaml").read_text())
    (project.root / "matrix.yaml").unlink()
    project.suite(TWO)
    project.write("lib.py", "x = 1")
    if in_git:
        commit_all(project.root)
    names = ["data/golden.json", ".env", "tests/dist/cases.txt", "lib.py"]
    for name in names:
        project.write(name, "x = 2")
    assert project.run("--matrix", "ci", "--shard", "1/2", out="runs/1").code == 0
    for name in names[:-1]:
        project.write(name, "x = 3")
        resumed = project.run("--matrix", "ci", "--shard", "1/2", "--resume", out="runs/1")
        assert (resumed.code, f"({name}" in said(resumed)) == (2, True), resumed
        project.write(name, "x = 2")
    project.write("lib.py", "x = 3")
    assert "(lib.py;" in refused(project, "--matrix", "ci")


@pytest.mark.parametrize("change", ["edit", slow("untracked"), slow("commit")])
def test_a_change_in_a_submodule_is_seen(project, change):
    project.suite(TWO)
    project.write("vendor/kernel.cu", "one")
    project.write("vendor/edited.cu", "one")
    commit_all(project.root / "vendor")
    commit_all(project.root)
    project.write("vendor/edited.cu", "so it is dirty from the start")
    project.run("--shard", "1/2", out="runs/1")
    project.write("vendor/table.csv" if change == "untracked" else "vendor/kernel.cu", "two")
    if change == "commit":
        commit_all(project.root / "vendor")
    assert "(vendor" in refused(project)


def test_an_edit_within_a_large_file_is_seen(project):
    project.suite(TWO)
    with project.write("weights.bin", "").open("r+b", buffering=0) as file:
        file.truncate(1 << 30)
        project.run("--shard", "1/2", out="runs/1")
        file.seek(100_000)
        file.write(b"x")
    assert "weights.bin" in refused(project)


def test_cells_must_be_of_one_source_but_may_have_their_own_arguments(project):
    project.matrix({"groups": {name: {"tests": "tests"} for name in ("one", "two")}})
    project.suite(TWO)
    project.run("--group", "one", out="runs/1")
    project.run("--group", "two", "--", "--runxfail", out="runs/2")
    assert project.merge("runs", "--all").code == 0
    project.write("lib.py", "x = 1")
    project.run("--group", "two", out="runs/2")
    merged = project.merge("runs", "--all")
    assert (merged.code, "lib.py" in said(merged)) == (3, True)


@pytest.mark.parametrize("in_git", [True, False])
@SLOW_IN_DOCKER
def test_what_tests_and_ci_write_is_no_change(anywhere, in_git):
    anywhere.suite("""
        @pytest.mark.parametrize("n", range(4))
        def test_n(n):
            os.makedirs(f"generated/{n}", exist_ok=True)
            for name in ("timings.csv", f"trace-{n}.json", f"generated/{n}/kernel.py"):
                with open(name, "a") as file: print(f"# {time.time()}", file=file)
    """)
    anywhere.write(".gitignore", "ignored/\n")
    anywhere.write("timings.csv", "from a plain pytest\n")
    if in_git:
        anywhere.commit()
    for shard in (1, 2):
        anywhere.run(
            "--shard", f"{shard}/2", "--", f"--junitxml=junit-{shard}.xml", "-" + "v" * shard, out=f"runs/{shard}"
        )
        for name in (".cache/pip/wheel", "ignored/data.json", "job.log", "cache/entry"):
            anywhere.write(name, f"after {shard}")
        anywhere.write("cache/CACHEDIR.TAG", "Signature")
        anywhere.write(f"job-{shard}.lock", "")
        anywhere.write(f"last-{shard}.json", (anywhere.root / f"runs/{shard}/report.json").read_text())
    resumed = anywhere.run("--shard", "1/2", "--resume", "--", "--junitxml=junit-1.xml", "-v", out="runs/1")
    assert resumed.code == 0, resumed
    merged = anywhere.merge("runs", "--all")
    assert merged.code == 0, merged


def test_code_that_is_saved_while_the_tests_run_is_a_change(project):
    project.suite("def test_a():\n    Path('began').touch()\n    while not Path('go').exists(): time.sleep(0.01)")
    process = project.start("run", "--out", "out")
    wait_for((project.root / "began").exists)
    project.write("tests/conftest.py", "x = 1")
    project.write("go", "")
    assert project.finish(process).code == 0
    run = project.run("--resume")
    assert (run.code, "tests/conftest.py" in run.output) == (2, True)


def test_an_edit_to_what_the_tests_wrote_is_a_change(project):
    project.suite("def test_a(): Path('golden.txt').exists() or Path('golden.txt').write_text('1')\ndef test_b(): pass")
    project.run()
    project.run("--shard", "1/2", out="runs/1")
    project.write("golden.txt", "2")
    assert "golden.txt" in refused(project)


def test_a_pipelines_own_files_are_no_change(project):
    project.suite(TWO)
    project.commit()
    project.write(".gpumatrix/plan/plan.json", '{"version": 1, "groups": ["unit"], "left_out": {}, "fork": false}')
    for shard in (1, 2):
        project.write("credentials.json", f"of job {shard}")
        project.run("--shard", f"{shard}/2", "--ci-plan", ".gpumatrix/plan", out=f"runs/{shard}")
    assert project.merge("runs", "--all").code == 0


def test_other_arguments_do_not_agree(project):
    project.suite(TWO)
    project.run("--shard", "1/2", out="runs/1")
    assert "pytest arguments (none and --runxfail)" in refused(project, "--", "--runxfail")


def environment(folder):
    """One that sees this interpreter's packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "outer.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin" / "python", site


def test_another_interpreter_does_not_agree(project, tmp_path):
    project.suite(TWO)
    project.run("--shard", "1/2", "--python", environment(tmp_path / "one")[0], out="runs/1")
    assert "different interpreters" in refused(project, "--python", environment(tmp_path / "two")[0])


def test_an_upgraded_package_does_not_agree(project, tmp_path):
    project.suite(TWO)
    python, site = environment(tmp_path / "env")
    (site / "kernels-1.0.dist-info").mkdir()
    project.run("--shard", "1/2", "--python", python, out="runs/1")
    (site / "kernels-1.0.dist-info").rename(site / "kernels-2.0.dist-info")
    assert "kernels 1.0 and 2.0" in refused(project, "--python", python)


def test_a_resumed_cell_stops_before_a_test_if_it_finds_other_packages(project, tmp_path):
    (tmp_path / "site/kernels-1.0.dist-info").mkdir(parents=True)
    project.matrix(env={"PYTHONPATH": str(tmp_path / "site")})
    project.suite("def test_a(): Path('began').touch(); time.sleep(600)")
    process = project.start("run", "--out", "out")
    wait_for((project.root / "began").exists)
    process.terminate()
    project.finish(process)
    (tmp_path / "site/kernels-1.0.dist-info").rename(tmp_path / "site/kernels-2.0.dist-info")
    run = project.run("--resume")
    assert (run.code, "kernels 1.0 and 2.0" in run.output, project.processes()) == (2, True, {})


def test_a_tag_that_has_moved_does_not_agree(in_docker):
    from gpumatrix.images.engine import connect

    in_docker.suite(TWO)
    built = in_docker.run().cell["image"]
    name = f"gpumatrix-moved:{in_docker.env['MARK']}"
    with connect().client() as api:
        api.tag(built, name)
        container = api.create_container(built, "true", network_disabled=True)
        try:
            assert in_docker.run("--shard", "1/2", "--image", name, out="runs/1").code == 0
            api.commit(container, *name.split(":"), changes=["ENV MOVED=1"])
            assert f"different images ({name})" in refused(in_docker, "--image", name)
        finally:
            api.remove_container(container)
            api.remove_image(name)
