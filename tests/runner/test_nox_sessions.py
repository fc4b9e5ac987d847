"""gpumatrix.nox in a user's noxfile."""

import json

import pytest

from support.marks import SLOW_IN_DOCKER


def prepare(project):
    groups = {"unit": {"tests": "tests/test_a.py"}, "dcp": {"tests": "tests/test_b.py"}}
    groups["nightly"] = {"tests": "tests/test_b.py", "optional": True, "targets": "cpu"}
    project.matrix({"targets": {"hopper": {"gpu": "hopper"}, "cpu": {"gpu": "none"}}, "groups": groups})
    project.write("noxfile.py", "import gpumatrix.nox\n\ngpumatrix.nox.sessions()\n")
    project.suite("def test_add(): pass\ndef test_mul(): assert not os.path.exists('broken')", "tests/test_a.py")
    project.suite("def test_merge(): pass", "tests/test_b.py")
    return project


@pytest.fixture
def project(project):
    return prepare(project)


def nox(project, *arguments, out=".gpumatrix/run"):
    return project.call(*arguments, program="nox", out=out)


def listed(project, *arguments):
    return [session["session"] for session in json.loads(nox(project, "--list", "--json", *arguments).output)]


def test_the_sessions_and_their_tags(project):
    assert listed(project) == ["matrix"]
    assert listed(project, "-t", "hopper") == ["build(hopper)", "test(hopper-unit)", "test(hopper-dcp)"]
    assert listed(project, "-t", "dcp") == ["test(hopper-dcp)", "test(cpu-dcp)"]
    assert "test(cpu-nightly)" in nox(project, "-l").output
    assert "test(cpu-nightly)" not in listed(project, "-t", "cpu")


@SLOW_IN_DOCKER
def test_plain_nox_builds_runs_and_prints_the_table(anywhere):
    run = nox(prepare(anywhere))
    assert (run.code, run.statuses["cpu/dcp"], run.statuses["hopper/dcp"]) == (0, "passed", "unavailable"), run
    assert run.cells["cpu/dcp"]["runtime"] == ("docker" if anywhere.base_image else "process")
    assert "unavailable" in run.output
    anywhere.write("broken", "")
    assert nox(anywhere).code == 1


def test_arguments_reach_gpumatrix_and_pytest(project):
    run = nox(project, "--", "-k", "add", "--workers", "2", "--out=here", out="here")
    assert (run.code, run.outcomes) == (0, {"test_add": "passed"})


def test_a_session_that_cannot_run_fails(project):
    run = nox(project, "-s", "test(hopper-dcp)")
    assert (run.code, "needs compute capability 9.0" in run.output) == (1, True)
    assert nox(project, "-s", "report", "--", "--all").code == 1


def test_a_filter_must_match_in_one_of_the_sessions(project):
    run = nox(project, "-t", "cpu", "--", "-k", "merge", out=".gpumatrix/report")
    assert (run.code, run.outcomes) == (0, {"test_merge": "passed"}), run
    assert nox(project, "-t", "cpu", "--", "-k", "nothing").code == 1


def test_report_merges_the_sessions_that_ran_on_this_source(project):
    assert nox(project, "-s", "report").code == 1
    assert nox(project, "-s", "test(cpu-unit)").code == nox(project, "-s", "test(cpu-dcp)").code == 0
    run = nox(project, "-s", "report", out=".gpumatrix/report")
    assert (run.code, len(run.outcomes)) == (0, 3)
    project.suite("def test_merge(): assert False", "tests/test_b.py")
    assert nox(project, "-s", "report").code == 1


def test_a_mistake_in_the_matrix_has_no_traceback(project):
    project.matrix(shard=2)
    run = nox(project, "-l")
    assert (run.code, 'Did you mean "shards"?' in run.output) == (2, True)


def test_sessions_share_a_folder_without_overwriting_each_other(project):
    run = nox(project, "-s", "test(cpu-unit)", "test(cpu-dcp)", "report", "--", "--out", "here", out="here")
    assert (run.code, len(run.outcomes)) == (0, 3), run
    assert nox(project, "-s", "test(cpu-unit)", "--", "--group", "dcp").code == 1
