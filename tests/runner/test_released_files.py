"""What a release stored opens whole. data/stored/record.py had each release write these files."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

from support.services import require_service

RELEASES = sorted((Path(__file__).parent / "data/stored").glob("release-*"))
RED = {"test_fails": "failed", "test_crashes": "crashed"}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def upgraded(project, request):
    """The project in which the release ran, with all that it left there."""
    shutil.copytree(request.param, project.root, dirs_exist_ok=True)
    (project.root / "tests/test_suite.py.txt").rename(project.root / "tests/test_suite.py")
    return project


def read(project, name):
    return json.loads((project.root / name).read_text())


def by_cell(history):
    return {(each["target"], each["group"]): each for each in history}


def test_a_run_folder_gives_the_report_that_it_gave_then(upgraded):
    then, merged = read(upgraded, "run/report.json"), upgraded.merge("run")
    assert merged.code == then["exit_code"] == 1
    for key in ("cells", "results", "audit"):
        assert len(merged.report[key]) == len(then[key]) > 0
        for now, old in zip(merged.report[key], then[key], strict=True):
            # A merge moves the logs that `tries` names, and gives its own reason for a cell that it lacks.
            kept = old.keys() - {"reason" if old.get("status") == "deselected" else "tries"}
            assert {field: now[field] for field in kept} == {field: old[field] for field in kept}
    for result in then["results"]:
        for tried in result.get("tries", ()):
            name = result["test"].rpartition("::")[2]
            assert merged.log(name) == (upgraded.root / "run" / tried["log"]).read_text()


def test_a_run_folders_failures_run_again(upgraded):
    upgraded.write("mended", "")
    assert upgraded.run("--failed", out="run").outcomes == dict.fromkeys(RED, "passed")


def test_the_same_command_has_the_digest_that_resume_looks_for(upgraded):
    upgraded.run()
    then, now = (json.loads(upgraded.lines(f"{folder}/events.jsonl")[0]) for folder in ("run", "out"))
    assert now["request"] == then["request"]


def test_a_report_is_a_baseline(upgraded):
    upgraded.write("mended", "")
    run = upgraded.run("--baseline", "run/report.json")
    changes = {name: result["change"]["kinds"] for name, result in run.results.items() if result.get("change")}
    assert {name for name, kinds in changes.items() if "fixed" in kinds} == RED.keys()
    assert run.report["baseline"]["commit"] == read(upgraded, "run/report.json")["commit"]


@pytest.mark.parametrize("name", ["history.json", "run/report.json"])
def test_history_keeps_every_time(upgraded, name):
    then = by_cell(read(upgraded, name)["history"])["cpu", "unit"]
    today = int(time.time() // 86400)
    text = (upgraded.root / name).read_text()
    day = next(iter(then["tests"].values()))[1]
    upgraded.write(name, re.sub(rf"(?<=[ ,]){day}(?=[],])", str(today), text))  # history forgets after 90 days
    carried = by_cell(upgraded.run("--group", "script", "--history", name).report["history"])["cpu", "unit"]
    assert carried == then | {"tests": {test: [row[0], today, *row[2:]] for test, row in then["tests"].items()}}


def test_a_pipelines_plan_is_followed(upgraded):
    plan = read(upgraded, "plan/plan.json")
    run = upgraded.run("--ci-plan", "plan")
    assert [cell["group"] for cell in run.report["cells"] if cell["status"] != "deselected"] == plan["groups"]
    assert run.cells["cpu/nightly"]["reason"] == plan["left_out"]["nightly"]


def test_a_slurm_submission_is_attached_to(upgraded):
    upgraded.env["SLURM_CONF"] = require_service("slurm")
    path = upgraded.root / "submit/gpumatrix-jobs/submission.json"
    # The stored job ids could be those of other tests' jobs on this cluster.
    text = re.sub(r'"(\d+(_\d+)?)"', r'"900000\1"', path.read_text())
    path.write_text(text.replace("/home/ci/project", str(upgraded.root)))
    run = upgraded.call("submit", "--attach", "--out", "submit", out="submit")
    passed = {"test_passes[1]": "passed", "test_passes[2]": "passed"}
    assert run.outcomes == RED | passed | {"test_skips": "skipped", "test_unfit": "unfit"}, run
    assert (run.code, run.statuses["cpu/script"]) == (1, "deselected")
