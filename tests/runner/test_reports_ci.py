"""Inside a CI system: folded sections, annotations and the job summary."""

import io
import os
import re
from urllib.parse import unquote

import pytest

from gpumatrix.reports.ci_summary import publish_to_ci
from gpumatrix.reports.progress import open_progress
from support import verdicts
from support.baselines import hostile_with_baseline
from support.verdicts import assert_inert

GITHUB = {"GITHUB_ACTIONS": "true"}
SUITE = r"""
    def test_fine(): pass

    def test_loud():
        print("::warning::mine\n##[error]mine\n--- mine\n\x1b[0Ksection_start:1:mine\r\x1b[0K")
        raise ValueError("100% wrong\n::error::mine ##[error]mine")
"""


def commands(text):
    """As GitHub's runner reads them: name, properties and message."""
    found = re.findall(r"^\s*::(\S+?)(?: (.*?))?::(.*)$", text, re.MULTILINE)
    return [
        (name, dict(map(unquote, pair.split("=", 1)) for pair in listed.split(",") if pair), unquote(message))
        for name, listed, message in found
    ]


@pytest.fixture
def loud(project):
    project.suite(SUITE)
    return project


def test_github_gets_a_group_annotations_and_the_summary(loud):
    summary = loud.write("summary", "From an earlier command.\n")
    loud.env |= GITHUB | {"GITHUB_STEP_SUMMARY": str(summary), "GITHUB_WORKSPACE": str(loud.root.parent)}
    run = loud.run()
    group, end, verdict, failure = commands(run.output)
    assert (group, end) == (("group", {}, "Running tests"), ("endgroup", {}, ""))
    assert run.output.index("::group::") < run.output.index("FAILED") < run.output.index("::endgroup::")
    assert run.output.index("::endgroup::") < run.output.index("Failures")
    assert verdict == ("error", {"title": "gpumatrix"}, "Failed: 1 of 2 tests on cpu failed.")
    line = loud.lines("tests/test_suite.py").index("def test_loud():") + 3
    assert failure[1] == {"file": "project/tests/test_suite.py", "line": str(line), "title": "Failed on cpu"}
    assert "100% wrong\n" in failure[2] and failure[2].endswith(run.results["test_loud"]["repro"])
    assert "##[" not in run.output
    assert summary.read_text() == "From an earlier command.\n\n" + (run.out / "report.md").read_text()

    loud.env["GPUMATRIX_CI_SUMMARY"] = "false"
    before = summary.read_text()
    assert (commands(loud.merge("out").output), summary.read_text()) == ([], before)


def test_gitlab_gets_a_collapsed_section(loud):
    loud.env["GITLAB_CI"] = "true"
    process = loud.start("run")
    output = process.stdout.buffer.read().decode()
    assert process.wait() == 1
    marks = re.findall(r"\x1b\[0Ksection_(\w+):\d{10}:([\w.-]+)(\S*)\r\x1b\[0K(.*)", output)
    name = "gpumatrix_running_tests"
    assert marks == [("start", name, "[collapsed=true]", "Running tests"), ("end", name, "", "")]
    assert output.count("\x1b") == 4


def test_buildkite_gets_sections_and_an_annotation(loud):
    agent = loud.write("bin/buildkite-agent", '#!/bin/sh\necho "$@" >arguments\ncat >annotation\n')
    agent.chmod(0o755)
    loud.env |= {
        "BUILDKITE": "true",
        "BUILDKITE_STEP_ID": "s1",
        "PATH": f"{agent.parent}{os.pathsep}{loud.env['PATH']}",
    }
    run = loud.run()
    assert re.findall(r"^(?:---|\+\+\+|~~~) .*", run.output, re.MULTILINE) == ["--- Running tests", "+++ gpumatrix"]
    assert loud.lines("arguments") == ["annotate --style error --context gpumatrix-s1"]
    assert loud.lines("annotation") == loud.lines("out/report.md")

    loud.write("bin/buildkite-agent", "#!/bin/sh\necho no access token >&2\nexit 1\n")
    merged = loud.merge("out", "--test", "tests/test_suite.py::test_fine")
    assert merged.code == 0
    assert re.search("no job summary was published.*no access token", merged.output)


def test_builds_fold_apart_from_tests_and_an_error_is_left_in_view():
    stream = io.StringIO()
    with pytest.raises(KeyError), open_progress(stream, GITHUB) as progress:
        progress.build_started("ada", None)
        progress.build_line("::endgroup::")
        progress.cell_started("ada/unit", 1)
        progress.build_line("Step 1/2")
        raise KeyError
    assert [name + title for name, _, title in commands(stream.getvalue())] == [
        "groupBuilding images",
        "endgroup",
        "groupRunning tests",
        "endgroup",
    ]


@pytest.mark.parametrize(
    ("make", "count"), [(verdicts.green, 0), (verdicts.incomplete, 1), (verdicts.many_failures, 10)]
)
def test_annotations_keep_to_githubs_limit(make, count, tmp_path):
    found = commands("\n".join(publish_to_ci(make(), tmp_path, None, GITHUB)))
    assert len(found) == count
    if make is verdicts.incomplete:
        assert "ada/*: the image did not build" in found[0][2]


def test_users_text_cannot_leave_an_annotation(tmp_path):
    judged = hostile_with_baseline("a,file=x.py::" + verdicts.HOSTILE + "%0A", tmp_path)
    lines = list(publish_to_ci(judged, tmp_path, None, GITHUB))
    assert len(lines) == 2
    for line in lines:
        ((name, properties, message),) = commands(line)
        assert (name, len(line.splitlines())) == ("error", 1)
        assert_inert(message)
    assert (list(properties), properties["file"], "%0A" in message) == (["file", "title"], "a,file=x.py", True)


def test_a_summary_that_would_be_too_large_is_left_as_it_was(tmp_path):
    (tmp_path / "summary").write_text("x" * (2**20 - 5))
    (tmp_path / "report.md").write_text("## Passed")
    environ = GITHUB | {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    (line,) = publish_to_ci(verdicts.green(), tmp_path / "report.md", None, environ)
    assert "limit of 1 MiB" in line and (tmp_path / "summary").stat().st_size == 2**20 - 5
