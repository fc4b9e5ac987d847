"""A target's own `env` and `optional`."""

import json

import pytest

from gpumatrix.errors import UsageError
from gpumatrix.planning.selection import Selection, select
from support.ci.buildkite import Buildkite, DynamicBuildkite
from support.ci.github import Github
from support.ci.gitlab import Gitlab
from support.ci.site import runners
from support.matrices import load_text, matrix_text, mistakes_in

TARGETS = {"usual": {"gpu": "none"}, "rare": {"gpu": "none", "optional": True}}
OPTIONAL = """
version: 1
targets:
  usual: {gpu: none}
  rare: {gpu: none, optional: true, image: {python: [3.12, 3.13]}}
groups:
  unit: {tests: t, tags: quick, targets: [usual, rare-py3.12]}
  slow: {tests: t, optional: true, targets: [usual, rare-py3.12]}
  odd: {tests: t, targets: rare-py3.13}
"""


def test_a_targets_variables_come_between_the_defaults_and_the_groups(project):
    entries = [{"name": "e", "tests": "tests", "env": {"D": "defaults"}}]
    project.matrix(
        {
            "defaults": {"env": dict.fromkeys("ABCD", "defaults")},
            "targets": {"plain": {"gpu": "none"}, "own": {"gpu": "none", "env": dict.fromkeys("BCD", "target")}},
            "groups": {
                "unit": {"tests": entries, "env": {"C": "group"}},
                "shell": {"commands": 'echo "shell $A $B $C $D" >> seen', "targets": "own"},
            },
        }
    )
    project.suite("def test_a(): print('unit', *map(os.getenv, 'ABCD'), file=open('seen', 'a'), flush=True)")
    assert project.run().code == 0
    assert sorted(project.lines("seen")) == [
        "shell defaults target target target",
        "unit defaults defaults group defaults",
        "unit defaults target group defaults",
    ]


def test_a_target_may_not_set_a_secret(tmp_path):
    (mistake,) = mistakes_in(tmp_path, matrix_text(target="gpu: any, env: {KEY: x}", group="tests: t, secrets: KEY"))
    assert 'KEY is set in "env" too' in mistake


@pytest.mark.parametrize(
    ("selection", "cells"),
    [
        (Selection(all=True), ["usual/unit"]),
        (Selection(groups=("slow",), tags=("quick",)), ["usual/unit", "usual/slow"]),
        (Selection(targets=("rare",)), ["rare-py3.12/unit", "rare-py3.13/odd"]),
        (Selection(targets=("rare-py3.12",), groups=("slow",)), ["rare-py3.12/slow"]),
        (Selection(groups=("unit",), optional=True), ["usual/unit", "rare-py3.12/unit"]),
    ],
)
def test_all_that_is_optional_in_a_cell_must_be_asked_for(tmp_path, selection, cells):
    assert [c.label for c in select(load_text(tmp_path, OPTIONAL), selection) if c.state == "selected"] == cells


def test_a_group_with_only_optional_targets_says_so(tmp_path):
    with pytest.raises(UsageError, match="Name one with --target"):
        select(load_text(tmp_path, OPTIONAL), Selection(groups=("odd",)))


def test_a_merge_requires_an_optional_target_only_on_request_and_judges_it_if_it_ran(project):
    project.matrix({"targets": TARGETS})
    project.suite("def test_a(): assert not Path('../broken').exists()")
    assert project.run(out="jobs/usual").statuses == {"usual/unit": "passed", "rare/unit": "deselected"}
    assert [project.merge("jobs", "--all", *flags).code for flags in ([], ["--optional"])] == [0, 3]
    project.write("../broken", "")
    project.run("--target", "rare", out="jobs/rare")
    assert project.merge("jobs", "--all").statuses == {"usual/unit": "passed", "rare/unit": "failed"}


def test_only_its_own_name_is_a_nox_tag_for_it(project):
    project.write("matrix.yaml", OPTIONAL)
    project.write("noxfile.py", "import gpumatrix.nox\ngpumatrix.nox.sessions()\n")
    listed = json.loads(project.call("--list", "--json", "-s", "test", program="nox").output)
    tags = {session["session"]: set(session["tags"]) for session in listed}
    assert (tags["test(rare-py3.12-unit)"], tags["test(rare-py3.12-slow)"]) == ({"rare", "rare-py3.12"}, set())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "button"),
    [(DynamicBuildkite, "on ada"), (Buildkite, "on ada"), (Gitlab, "unit"), (Github, "ada")],
)
def test_a_pipeline_runs_an_optional_target_at_night_and_on_request(tmp_path, system, button):
    site = system(tmp_path)
    targets = {
        "ada": {"gpu": "ada", "optional": True, "runners": runners("l4")},
        "hopper": {"gpu": "hopper", "runners": runners("h100")},
    }
    ci = {"install": False, "setup": f". {tmp_path / 'machine.sh'}"}
    site.project.matrix({"ci": ci, "targets": targets}, tests="tests/slow")
    site.generate()
    push = site.run()
    assert (push.green, push.started, push.statuses["ada/unit"]) == (True, ["h100"], "deselected")
    site.run(optional=button)
    assert [runner for _, _, runner, _ in site.executed()] == ["h100", "l4"]
    assert site.run("schedule").statuses == {"ada/unit": "passed", "hopper/unit": "passed"}
