"""Generated pipelines, carried out job by job."""

import pytest

from support.ci.buildkite import Buildkite, DynamicBuildkite
from support.ci.github import Github
from support.ci.gitlab import Gitlab
from support.ci.site import commit_all, git
from support.marks import slow

KERNELS = [("kernels", case, runner, "-") for case in range(4) for runner in ("h100", "l4")]
PAIR, SLOW = ("pair", 0, "h100x2", "sesame"), ("slow", 0, "l4", "-")


@pytest.fixture
def site(request, tmp_path):
    return request.param(tmp_path)


def on(*systems):
    return pytest.mark.parametrize("site", systems, indirect=True)


@on(Github, Gitlab, Buildkite)
def test_the_first_run_and_the_pull_requests_after_it(site):
    first = site.run()
    assert first.green and "no earlier report" in first.log
    assert site.executed() == [*KERNELS, PAIR]
    assert first.started == ["h100", "h100", "h100x2", "l4", "l4"]
    results = [(result["target"], result["test"], result["outcome"]) for result in first.report["results"]]
    assert sorted(results) == sorted(
        [
            *(
                (t, f"tests/kernels/test_kernels.py::test_kernels[{i}]", "passed")
                for t in ("ada", "hopper")
                for i in range(4)
            ),
            ("hopper", "tests/pair/test_pair.py::test_pair[0]", "passed"),
        ]
    )
    assert first.statuses["ada/slow"] == "deselected"

    site.propose("src/comm/ring.py")
    request = site.run("pull_request")
    assert request.green and "last report is the history" in request.log
    assert site.executed() == [PAIR]
    assert [cell for cell, status in request.statuses.items() if status != "deselected"] == ["hopper/pair"]
    assert request.started == (first.started if type(site) is Buildkite else ["h100x2"])
    assert site.compiled() == ["pair-0-1"] and "cache: restored 5 entries" in request.log  # of all hopper's three jobs


@on(Github, Gitlab, Buildkite, DynamicBuildkite)
@pytest.mark.slow
def test_only_the_default_branch_renews_the_cache_and_the_night_starts_afresh(site):
    def version(number):
        return sorted([f"kernels-{case}-{number}" for case in range(4)] * 2 + [f"pair-0-{number}"])

    assert (site.run().green, site.compiled()) == (True, version(0))
    site.propose("src/comm/ring.py")
    assert (site.run("pull_request").green, site.compiled()) == (True, ["pair-0-1"])
    git(site.root, "checkout", "-qB", "main")
    assert (site.run().green, site.compiled()) == (True, version(1))
    merged = site.run()
    assert site.compiled() == [] and "cache: restored 10 entries" in merged.log
    assert (site.run("schedule").green, site.compiled()) == (True, [*version(1), "slow-0-1"])
    morning = site.run()
    assert site.compiled() == [] and "cache: restored 5 entries" in morning.log and "restored 10" not in morning.log


@on(Github, slow(Gitlab), DynamicBuildkite)
def test_a_change_that_touches_no_group_is_green(site):
    site.propose("src/kernels/notes.md")
    request = site.run("pull_request")
    assert request.green
    assert (site.executed(), set(request.statuses.values())) == ([], {"deselected"})


@on(Github, slow(Gitlab), slow(Buildkite))
def test_a_lost_job_fails_the_last_one(site):
    site.propose("src/kernels/add.cu")
    request = site.run("pull_request", lose=("l4", 2))
    assert not request.green
    assert (request.statuses["ada/kernels"], request.statuses["hopper/kernels"]) == ("incomplete", "passed")
    assert [result["outcome"] for result in request.report["results"]].count("missing") == 2


@on(Github, Gitlab, Buildkite)
@pytest.mark.slow
def test_optional_groups_run_at_night(site):
    night = site.run("schedule")
    assert night.green and set(night.statuses.values()) == {"passed"}
    assert site.executed() == [*KERNELS, PAIR, SLOW]


@on(Gitlab, DynamicBuildkite)
@pytest.mark.slow
def test_a_button_runs_an_optional_group_beside_the_verdict(site):
    site.propose("README")
    request = site.run("pull_request", optional="slow")
    assert (request.green, site.executed(), request.statuses["ada/slow"]) == (True, [SLOW], "deselected")


@pytest.mark.slow
def test_githubs_button_makes_an_optional_group_due(tmp_path):
    site = Github(tmp_path)
    asked = site.run(optional="slow", lose=("l4", 1))
    assert (asked.green, asked.statuses["ada/slow"]) == (False, "incomplete")


@on(Github, Gitlab, DynamicBuildkite)
def test_a_fork_gets_no_secret(site):
    site.propose("src/comm/ring.py")
    request = site.run("pull_request", fork=True)
    assert (request.green, site.executed()) == (True, [(*PAIR[:3], "-")])
    assert request.started == ["h100x2"]


@pytest.mark.slow
def test_a_retried_shard_keeps_its_plan_though_the_default_branch_moved_on(tmp_path):
    site = DynamicBuildkite(tmp_path)
    broken = tmp_path / "broken"
    site.project.write(
        "tests/kernels/conftest.py",
        f"""
        import os, time
        def pytest_runtest_call(item):
            time.sleep(0.3 * item.name.endswith("[3]"))
            assert not (item.name.endswith("[0]") and os.path.exists({str(broken)!r}))
        """,
    )
    commit_all(site.root)
    assert site.run().green
    broken.touch()

    def before_the_retry():
        broken.unlink()
        site.finished.clear()

    site.propose("src/kernels/add.cu")
    request = site.run("pull_request", retry=before_the_retry)
    assert request.green
    assert sorted(result["outcome"] for result in request.report["results"]) == ["flaky", *["passed"] * 7]
    assert [case for _, case, runner, _ in site.executed() if runner == "l4"] == [0, 1, 2, 3]


@on(Github, Gitlab, Buildkite)
@pytest.mark.slow
def test_a_job_whose_machine_is_taken_away_goes_on_where_it_was(site):
    site.change_matrix(setup=[f". {site.folder}/machine.sh", "export JOB_SHELL=$BASHPID"])
    site.project.write(
        "tests/pair/test_rest.py",
        f"""
        import os, pathlib, time
        def test_is_cut_short():
            if not os.path.exists(mark := {str(site.folder / "taken")!r}):
                os.mkdir(mark)
                while '"event":"attempt"' not in next(pathlib.Path(".gpumatrix/ci").rglob("events.jsonl")).read_text():
                    time.sleep(0.1)
                shell = os.environ["JOB_SHELL"]
                for child in pathlib.Path("/proc/{{0}}/task/{{0}}/children".format(shell)).read_text().split():
                    os.kill(int(child), 15)
                time.sleep(60)
        """,
    )
    git(site.root, "checkout", "-qB", "change")
    commit_all(site.root)
    request = site.run("pull_request")
    if type(site) is Gitlab:
        assert (request.green, site.executed()) == (False, [PAIR])
        request = site.run("pull_request", retry=True)
    assert (request.green, site.executed()) == (True, [PAIR] * (type(site) is not Gitlab))
    assert [result["outcome"] for result in request.report["results"]] == ["passed"] * 2
    assert "going on from this job's earlier try" in request.log


@on(Github, Gitlab, Buildkite, DynamicBuildkite)
@pytest.mark.parametrize("wait_for", ["ready", {"label": "ci/gpu"}, "merge-queue"], ids=["ready", "label", "queue"])
@pytest.mark.slow
def test_gpu_jobs_wait_and_the_others_run(site, wait_for):
    site.change_matrix(cpu=True, wait_for=wait_for)
    site.propose("src/kernels/add.cu")
    is_queued, on_cpu = wait_for == "merge-queue", [("kernels", case, "cpu", "-") for case in range(4)]
    held = site.run("pull_request", draft=wait_for == "ready", labels=["ci/gpu2"])
    assert (held.green, held.started, site.executed()) == (is_queued, [], on_cpu)
    assert held.statuses["ada/kernels"] == ("deselected" if is_queued else "incomplete")
    started = site.run("merge_group") if is_queued else site.run("pull_request", labels=["bug", "ci/gpu"])
    assert (started.green, site.executed()) == (True, sorted([*KERNELS, *on_cpu, *[PAIR] * is_queued]))
