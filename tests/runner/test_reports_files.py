import json
import multiprocessing
import os
import resource
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

from gpumatrix.events.types import Outcome
from gpumatrix.reports.files import REPORT_FILES
from gpumatrix.reports.formats import starting_reports, write_junit, write_reports
from gpumatrix.reports.markdown import render_markdown
from gpumatrix.reports.terminal import render_summary
from gpumatrix.verdict.model import CellStatus, Finding, FindingKind, RunStatus
from support import verdicts
from support.baselines import hostile_with_baseline, nights
from support.junit_schema import junit_schema
from support.verdicts import assert_inert, attempt, cell, passes, result, verdict

SCHEMA = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())
MARKDOWN = MarkdownIt("commonmark").enable("table")


def every_kind():
    return verdict(
        [result(f"t.py::{outcome.value}", outcome.value) for outcome in Outcome],
        [cell("ada", status.value, status.value) for status in CellStatus],
        audit=tuple(Finding(kind, None, "why") for kind in FindingKind),
    )


def closed(schema):
    """The published schema lets fields be added. This one finds those that it does not describe."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "required" in schema else {}
    return {key: closed(value) for key, value in schema.items()} | strict


def report(judged, folder):
    write_reports(judged, folder)
    return json.loads((folder / "report.json").read_text(encoding="utf-8"))


def junit(judged, folder):
    write_junit(judged, folder / "junit.xml")
    return ElementTree.parse(folder / "junit.xml").getroot()


def shapes(root):
    return {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}


@pytest.mark.parametrize(
    "make", [verdict, every_kind, verdicts.green, verdicts.red, verdicts.incomplete, verdicts.hostile]
)
@pytest.mark.parametrize("with_baseline", [False, True])
def test_json_and_junit_follow_their_schemas_and_add_up(make, with_baseline, tmp_path):
    judged = nights(tmp_path, verdicts.red(), verdicts.green(), make()) if with_baseline else make()
    written = report(judged, tmp_path / "new")
    junit_schema().validate(str(tmp_path / "new/junit.xml"))
    jsonschema.validate(written, closed(SCHEMA))
    json.dumps(written, ensure_ascii=False).encode()  # raises on a lone surrogate
    assert sorted(os.listdir(tmp_path / "new")) == sorted(REPORT_FILES)
    root = ElementTree.parse(tmp_path / "new/junit.xml").getroot()
    for suite in (root, *root):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            assert int(suite.get(total)) == len(list(suite.iter(tag)))


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("data/stored/**/report.json")))
def test_a_stored_report_follows_the_schema(stored):
    jsonschema.validate(json.loads(stored.read_text()), closed(SCHEMA))


def test_json_holds_the_run(tmp_path):
    written = report(verdicts.red(), tmp_path)
    assert [written[key] for key in ("version", "status", "exit_code", "commit")] == [1, "failed", 1, "0123abcd"]
    first = written["cells"][0]
    assert first["counts"] == {"passed": 20, "failed": 2, "crashed": 1}
    assert (first["driver"], first["gpus"][0]["name"]) == ("580.10", "NVIDIA H100 80GB HBM3")
    by_outcome = {each["outcome"]: each for each in written["results"]}
    assert [name for name, each in by_outcome.items() if "tries" not in each] == ["passed"]
    assert by_outcome["flaky"]["attempts"] == 2
    assert [each["outcome"] for each in by_outcome["flaky"]["tries"]] == ["failed", "passed"]
    assert by_outcome["failed"]["tries"][0]["traceback"] == verdicts.TRACEBACK


def test_json_keeps_text_as_it_is_but_for_lone_surrogates(tmp_path):
    written = report(verdict([result("t", "failed", message="\x00\x1b日\\\udc80")]), tmp_path)
    assert written["results"][0]["message"] == "\x00\x1b日\\\\udc80"


def test_a_remark_is_shown_wherever_its_failure_is(tmp_path):
    judged = verdict([result("t", "failed", attempts=(attempt(remark="it passes alone"),))])
    write_reports(judged, tmp_path)
    assert [name for name in REPORT_FILES if "it passes alone" not in (tmp_path / name).read_text()] == []
    assert "it passes alone" in render_summary(judged, width=80, colour=False)


def test_a_failed_write_leaves_the_earlier_files_whole(tmp_path):
    write_reports(verdicts.red(), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_reports(verdicts.green(), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_large_verdict_gets_the_same_reports_from_two_processes(tmp_path):
    judged = verdict([*passes(10_000), result("red", "failed")])
    write_reports(judged, tmp_path / "one")
    with starting_reports(judged, tmp_path / "two", skip=["report.md"]) as finish:
        assert multiprocessing.active_children()
        finish(judged)
    one, two = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("one", "two"))
    del one["report.md"]
    assert one == two


def test_what_the_second_process_cannot_write_is_an_error(tmp_path):
    judged = verdict(passes(10_000))
    (tmp_path / "junit.xml").mkdir()
    with starting_reports(judged, tmp_path, skip=[]) as finish, pytest.raises(IsADirectoryError):
        finish(judged)


def test_junit_can_go_to_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_junit(verdict(passes(1)), tmp_path / "pipe")
        assert ElementTree.fromstring(reader.read()).get("tests") == "1"


def test_junit_outcomes(tmp_path):
    found = shapes(junit(verdict([result(outcome.value, outcome.value) for outcome in Outcome]), tmp_path))
    assert found == {
        "passed": [],
        "flaky": [],
        "failed": ["failure"],
        **{name: ["skipped"] for name in ("xfailed", "skipped", "waived", "unfit")},
        **{name: ["error"] for name in ("crashed", "timeout", "missing")},
    }


def test_junit_retries_are_in_surefires_form(tmp_path):
    results = [
        result("flaky", "flaky", attempts=(attempt("crashed"), attempt(), attempt("passed"))),
        result("failed", "failed", attempts=(attempt(traceback="first"), attempt("timeout"), attempt())),
        result("crowded", attempts=(attempt(crowded=True), attempt("passed"))),
    ]
    root = junit(verdict(results), tmp_path)
    assert shapes(root) == {
        "flaky": ["flakyFailure", "flakyError"],
        "failed": ["failure", "rerunFailure", "rerunError"],
        "crowded": [],
    }
    assert root.find(".//failure").text == f"first\n\nRepro: {results[1].repro}"


def test_junit_names(tmp_path):
    results = [
        result("tests/a.py::TestB::test_c[x::y/z.py]"),
        result("tests/a.py::test_c", entry="eager"),
        result("tests/broken.py"),
        result("pytest tests/a.py::test_c"),
    ]
    assert [
        (case.get("classname"), case.get("name")) for case in junit(verdict(results), tmp_path).iter("testcase")
    ] == [
        ("hopper.dcp.tests.a.TestB", "test_c[x::y/z.py]"),
        ("hopper.dcp.eager.tests.a", "test_c"),
        ("hopper.dcp", "tests/broken.py"),
        ("hopper.dcp", "pytest tests/a.py::test_c"),
    ]


@pytest.mark.parametrize(
    ("judged", "tags"),
    [
        (verdict(cells=[cell("a", "b", "incomplete", "all skipped")]), ["error"]),
        (verdict(cells=[cell("a", "b", "failed", "setup failed")]), ["error"]),
        (verdict(cells=[cell("a", "b", "unavailable", "no GPU")]), ["skipped"]),
        (verdict(cells=[cell("a", "b", "deselected")]), []),
        (verdict(passes(1), problems=("commits differ",)), ["error"]),
        (replace(verdict(passes(1)), status=RunStatus.INCOMPLETE), ["error"]),
    ],
)
def test_junit_is_green_only_if_the_run_is(judged, tags, tmp_path):
    assert [child.tag for case in junit(judged, tmp_path).iter("testcase") for child in case] == tags


def test_junit_stays_under_gitlabs_limit(tmp_path):
    results = [result(f"t{number}", "failed", traceback="x" * 50_000) for number in range(2000)]
    assert junit(verdict(results), tmp_path).get("failures") == "2000"
    assert (tmp_path / "junit.xml").stat().st_size < 30_000_000


def test_markdown_has_the_grid_and_what_went_wrong():
    judged = verdicts.red()
    tokens = MARKDOWN.parse(render_markdown(judged))
    assert tokens[1].content == "Failed: 3 of 65 tests on `ada` and `hopper` failed."
    assert sum(token.type == "td_open" for token in tokens) == 2 * 3
    commands = [token.content.strip() for token in tokens if token.info == "sh"]
    assert commands == [each.repro for each in judged.results if each.outcome in ("failed", "crashed")]
    green = render_markdown(verdicts.green())
    assert "**unavailable** `blackwell/*`: `needs compute capability 10.0; this host has 9.0`" in green
    assert "**never-ran**" in green


@pytest.mark.parametrize(
    "text", [verdicts.HOSTILE, "@name", "`@name", "@name\\", "a\\|@name", "```\n@name", "~~~\n@name"]
)
def test_markdown_shows_users_text_only_as_code(text, tmp_path):
    markdown = render_markdown(hostile_with_baseline(text, tmp_path))
    assert_inert(markdown)
    tokens = MARKDOWN.parse(markdown)
    assert sum(token.type == "td_open" for token in tokens) == 2 * 2
    leaves = [leaf for token in tokens for leaf in token.children or [token]]
    assert {leaf.type for leaf in leaves if "@name" in leaf.content} <= {"code_inline", "fence"}
    assert "Problems with the run" in [leaf.content for leaf in leaves]


def test_markdown_fits_a_comment_and_keeps_every_section():
    long = "語" * 30_000
    results = [
        result(
            f"t.py::{long[:900]}{number}",
            outcome,
            group=f"g{number}",
            message=verdicts.word(number) + long,
            traceback=long,
        )
        for number in range(1500)
        for outcome in ("failed", "missing")[: 1 + (number < 50)]
    ]
    markdown = render_markdown(verdict(results, problems=("commits differ",)))
    assert 40_000 < len(markdown.encode()) <= 65_536
    for part in ("| `g0` |", "### Failures", "### Missing", "commits differ", "Cut to fit"):
        assert part in markdown
