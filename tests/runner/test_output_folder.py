"""No other program's file is lost, and no older verdict stands for a command that failed to start."""

import json
import shutil
from pathlib import Path

import pytest

from gpumatrix.reports.files import REPORT_FILES
from support.project import wait_for


@pytest.fixture
def project(project):
    project.suite("def test_it(): assert 'BROKEN' not in os.environ")
    return project


def reports(folder):
    return [name for name in REPORT_FILES if (folder / name).exists()]


def test_a_file_that_replaced_one_of_ours_survives_every_command(project):
    other, out = project.run(out="other").out, project.root / "out"
    for name in (*REPORT_FILES, "events.jsonl"):
        shutil.copytree(other, out)
        project.write(f"out/{name}", "## Passed: my notes")
        for command in ("run", "run --resume", "run --target nope", "run --shard 3/2", "report other"):
            assert project.call(*command.split(), "--out", "out").code == 2, (name, command)
            assert project.lines(f"out/{name}") == ["## Passed: my notes"], command
        assert set(reports(out)) <= {name}
        shutil.rmtree(out)


@pytest.mark.parametrize("suite", ["def test_it(): pass", "def test_it(): assert False", ""])
def test_each_report_is_known_for_ours_whatever_its_verdict(project, suite):
    project.suite(suite)
    first = project.run()
    assert project.run().code == first.code != 2


def test_a_file_that_a_test_writes_there_is_not_overwritten(project):
    project.suite("def test_it(): Path('out/report.html').write_text('a plugin wrote this')")
    run = project.run()
    assert (run.code, "report.html is not gpumatrix's" in run.output) == (2, True)
    assert (project.lines("out/report.html"), run.outcomes) == (["a plugin wrote this"], {"test_it": "passed"})


def test_other_files_among_the_logs_and_the_coverage_stay(project):
    project.env["BROKEN"] = "1"
    project.matrix(args="-p pytest_cov --cov=tests --cov-report=html")
    project.run(out="other")
    out = project.run().out
    mine = ["gpumatrix-logs/cpu-unit/notes.txt", "gpumatrix-logs/merged/dmesg.log", "gpumatrix-coverage/badge.svg"]
    for name in mine:
        project.write(f"out/{name}", "mine")
    assert project.call("report", "other", "--out", "out").code == 1
    del project.env["BROKEN"]
    assert project.run("--", "--no-cov").code == 0
    left = {str(path.relative_to(out)) for path in out.glob("*/**/*") if path.is_file()}
    assert left == set(mine)


@pytest.mark.parametrize("name", ["plan.json", "history.json"])
def test_a_pipelines_first_job_keeps_others_files(project, name):
    assert project.call("ci", "buildkite", "--start", "plan").code == 0
    assert project.call("ci", "buildkite", "--start", "plan").code == 0
    project.write(f"plan/{name}", "mine")
    assert (project.call("ci", "buildkite", "--start", "plan").code, project.lines(f"plan/{name}")) == (2, ["mine"])


@pytest.mark.parametrize(
    ("out", "mistakes"),
    [
        (
            "out",
            ["--shard 3/2", "--shrad 1/2", "--ci-plan absent", "--resume -- -k it", "--failed --workers", "-- -n 2"],
        ),
        (".gpumatrix/run", ["--shard 3/2", "--shrad 1/2"]),
    ],
)
def test_a_run_that_cannot_start_leaves_nothing_green(project, tmp_path, out, mistakes):
    where = ["--out", out] * (out == "out")
    assert project.call("run", *where).code == 0
    green = shutil.copytree(project.root / out, tmp_path / "green")
    for mistake in mistakes:
        shutil.rmtree(project.root / out)
        shutil.copytree(green, project.root / out)
        assert project.call("run", *where, *mistake.split()).code == 2, mistake
        assert reports(project.root / out) == [], mistake
        merged = project.merge(out)
        assert (merged.code, "failed to start" in merged.report["problems"][0]) == (3, True), mistake
    assert project.call("run", *where, "--resume").code == project.merge(out).code == 0


def test_a_broken_matrix_leaves_nothing_green(project):
    project.write("noxfile.py", "import gpumatrix.nox\ngpumatrix.nox.sessions()\n")
    green = project.run().out
    project.write("matrix.yaml", "oops: [")
    for program, command, out in [
        ("gpumatrix", "report out", ".gpumatrix/report"),
        ("gpumatrix", "submit", ".gpumatrix/submit"),
        ("gpumatrix", "--matrix matrix.yaml run", ".gpumatrix/run"),
        ("nox", "", ".gpumatrix/run"),
        ("nox", "-- --out there", "there"),
    ]:
        shutil.copytree(green, project.root / out)
        assert project.call(*command.split(), program=program).code != 0, command
        assert (reports(project.root / out), reports(green)) == ([], list(REPORT_FILES)), command
        shutil.rmtree(project.root / out)


def test_a_command_that_writes_no_report_removes_none(project):
    out = project.run().out
    for command in ("run --help", "submit --dry-run --target nope", "submit --attach", "plan"):
        project.call(*command.split(), "--out", "out")
        assert reports(out) == list(REPORT_FILES), command


@pytest.mark.parametrize("reformatted", [False, True])
def test_a_report_that_is_the_baseline_stays_but_is_not_green(project, reformatted):
    run = project.run()
    report, before = run.out / "report.json", run.report
    if reformatted:
        report.write_text(json.dumps(before, indent=2))
    assert project.run("--baseline", "out", "--target", "nope").code == 2
    kept = json.loads(report.read_text())
    assert (reports(run.out), kept["status"], kept["exit_code"]) == (["report.json"], "incomplete", 3)
    assert kept["results"] == before["results"]
    project.env["BROKEN"] = "1"
    assert project.run("--baseline", "out").report["baseline"]["counts"] == {"new-failure": 1}


def test_a_mistake_does_not_spoil_the_run_that_is_under_way(project):
    project.suite("def test_it():\n    Path('began').touch()\n    while not Path('go').exists(): time.sleep(0.01)")
    process = project.start("run", "--out", "out")
    wait_for((project.root / "began").exists)
    assert project.call("run", "--out", "out", "--shard", "3/2").code == 2
    project.write("go", "")
    assert project.finish(process).code == 0


def test_a_report_of_the_first_format_is_ours(project):
    (project.root / "out").mkdir()
    shutil.copy(Path(__file__).parent / "data/stored/1/report.json", project.root / "out")
    assert project.run().outcomes == {"test_it": "passed"}
