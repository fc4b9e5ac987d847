"""--baseline: what is new, what changed underneath, and each test's past."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import msgspec
import pytest

from gpumatrix.errors import UsageError
from gpumatrix.events.types import Outcome
from gpumatrix.reports.baseline import load_baseline
from gpumatrix.reports.formats import write_reports
from gpumatrix.reports.terminal import render_summary
from gpumatrix.reports.wording import describe_change, result_details
from support import verdicts
from support.baselines import hostile_with_baseline, nights
from support.fleet import Fleet
from support.verdicts import H100, L4, assert_inert, attempt, cell, result, verdict

SUITE = """
    NOW = Path("now").exists()
    def test_breaks(): assert not NOW
    def test_mends(): assert NOW
    def test_broken(): raise KeyError("always")
    def test_stops(): NOW and pytest.skip("not today")
    def test_slows(): time.sleep(2.5 * NOW)
    if not NOW:
        def test_vanishes(): pass
"""


def kinds(judged):
    return {each.test: [kind.value for kind in each.change.kinds] for each in judged.results if each.change}


def one_test(*outcomes):
    return [verdict([result("t", outcome)]) for outcome in outcomes]


def test_every_format_says_what_changed_since_the_report_that_the_run_replaces(project):
    fleet = project.with_gpus("H100")
    project.matrix({"targets": {"any": {"gpu": {"capability": ">=8.0"}}}})
    project.suite(SUITE)
    assert project.run().report["baseline"] is None
    project.write("now", "")
    Fleet(fleet.folder, ["L4"], driver="590.1")
    run = project.run("--baseline", "out/report.json")
    assert run.code == 1
    assert {name: each["change"]["kinds"] for name, each in run.results.items()} == {
        "test_breaks": ["new-failure"],
        "test_mends": ["fixed"],
        "test_broken": ["still-failing"],
        "test_stops": ["no-longer-runs"],
        "test_slows": ["slower"],
    }
    assert sorted(each["reason"] for each in run.report["no_longer_run"]) == [
        "no longer collected",
        "now skipped: not today",
    ]
    junit = "".join(ElementTree.parse(run.out / "junit.xml").getroot().itertext())
    for text in (run.output, (run.out / "report.md").read_text(), junit):
        for fact in (
            "passed on H100 80GB HBM3 in the baseline, now fails on L4",
            "GPU: H100 80GB HBM3 -> L4",
            "driver: 580.95.05 -> 590.1",
            "has never passed on this target",
            "had been failing since",
            "test_vanishes",
            "s in the baseline, now 2.",
        ):
            assert fact in " ".join(text.split())
    markdown = (run.out / "report.md").read_text()
    assert markdown.index("| Group |") < markdown.index("### New failures") < markdown.index("### Still failing")

    merged = project.merge("out", "--baseline", "out")
    assert (merged.code, merged.output.splitlines()[-1]) == (
        1,
        "Failed: 2 of 4 tests that ran on any failed (none new).",
    )
    assert merged.results["test_breaks"]["past"] == run.results["test_breaks"]["past"]  # one run counts once


def test_a_baseline_that_cannot_be_read_stops_the_run_before_it_starts(project):
    project.suite("def test_it(): Path('ran').touch()")
    run = project.run("--baseline", "absent.json")
    assert (run.code, (project.root / "ran").exists()) == (2, False)
    assert "--baseline absent.json cannot be read: No such file" in run.output


def test_a_test_that_passed_on_another_target_is_set_beside_it(tmp_path):
    before = verdict([result("t", gpus=(H100.uuid,))])
    now = nights(tmp_path, before, verdict([result("t", "failed", target="ada", gpus=(L4.uuid,))]))
    assert result_details(now.results[0]) == "passed on hopper (H100 80GB HBM3) in the baseline, now fails on L4"
    assert [describe_change(shift) for shift in now.comparison.environment_changes] == ["GPU: H100 80GB HBM3 -> L4"]
    assert [absence.reason for absence in now.comparison.absences] == [
        "the matrix no longer has its group on this target"
    ]


def test_images_and_packages_that_changed_are_listed_with_the_likeliest_first(tmp_path):
    def on(digest, **packages):
        judged = verdict([result("t", group=group) for group in "ab"])
        setting = {"image": "ci:latest", "image_digest": f"sha256:{digest * 64}", "packages": packages}
        return replace(judged, cells=[replace(each, **setting) for each in judged.cells])

    now = nights(
        tmp_path,
        on("a", attrs="1", six="1", torch="2.10", same="1"),
        on("b", attrs="2", new="3", torch="2.11", same="1"),
    )
    assert [describe_change(shift) for shift in now.comparison.environment_changes] == [
        "image digest: sha256:aaaaaaaaaaaa -> sha256:bbbbbbbbbbbb",
        "torch: 2.10 -> 2.11",
        "attrs: 1 -> 2",
        "new: 3 added",
        "six: 1 removed",
    ]
    assert "torch: 2.10 -> 2.11  (hopper/*)" in render_summary(now, width=80, colour=False)
    assert (
        nights(tmp_path, on("a"), on("a", torch="2.11")).comparison.environment_changes == []
    )  # unknown is not changed


@pytest.mark.parametrize(
    ("outcomes", "told"),
    [
        (["passed", "passed"], ""),
        (["passed", "failed"], "passed in the baseline"),
        (
            ["waived", "failed"],
            "was waived in the baseline; failing since commit c0 of 2023-11-14; has never passed on this target",
        ),
        (["passed", "failed", "skipped", "crashed"], "failing since commit c1 of 2023-11-15"),
        (["passed"] + ["failed"] * 30, "failing since commit c1 of 2023-11-15"),
        (["failed"] * 30, "failing since commit c0 of 2023-11-14; has never passed on this target"),
        (["flaky"] * 9 + ["passed"] * 17, "flaky in 3 of 20 runs"),
        (["failed", "passed", "timeout"], "passed in the baseline; failed in 2 of 3 runs"),
        (["passed", "failed", "missing", "passed"], "had been failing since commit c1 of 2023-11-15"),
    ],
)
def test_a_tests_past_is_handed_from_report_to_report(outcomes, told, tmp_path):
    assert result_details(nights(tmp_path, *one_test(*outcomes)).results[0]) == told


def test_the_past_is_bounded(tmp_path):
    def size_after(count):
        nights(tmp_path, *(verdict([result("t"), result(f"only-{night:03}")]) for night in range(count)))
        return (tmp_path / "report.json").stat().st_size

    assert size_after(25) == size_after(60)


def test_a_nightly_groups_past_outlasts_the_reports_that_leave_it_out(tmp_path):
    failing, left_out = verdict([result("t", "failed")]), verdict(cells=[cell("hopper", "dcp", "deselected")])
    moved = replace(failing, cells=[replace(failing.cells[0], gpus=(L4,))])
    assert nights(tmp_path, failing, left_out).comparison.counts == {}
    now = nights(tmp_path, failing, left_out, left_out, moved)
    assert (kinds(now), now.results[0].past.outcomes) == ({"t": ["still-failing"]}, "ff")
    assert [shift.what for shift in now.comparison.environment_changes] == ["GPU"]
    assert kinds(nights(tmp_path, failing, left_out, left_out, moved, days_apart=20)) == {"t": ["new-failure"]}


def test_tests_of_a_cell_that_lost_its_gpu_no_longer_run(tmp_path):
    now = nights(tmp_path, *one_test("passed"), verdict(cells=[cell("hopper", "dcp", "unavailable")]))
    assert [(each.test, each.reason) for each in now.comparison.absences] == [
        ("t", "its group is unavailable on this target")
    ]


def test_what_only_seems_gone_is_not_reported(tmp_path):
    def run(address, *more):
        cases = [result(f"a.py::t[<C at 0x7f{address}{n}>]", outcome) for n, outcome in enumerate(["passed", "failed"])]
        return verdict([*cases, result("\udc80.py::t"), *more])

    now = nights(tmp_path, run("aaaa", result("b.py", "failed", cause="collection")), run("bbbb", result("b.py::t")))
    assert (now.comparison.absences, kinds(now)) == ([], {"a.py::t[<C at 0x7fbbbb1>]": ["still-failing"]})


@pytest.mark.parametrize(
    ("before", "now", "found"),
    [
        ({"duration": 0.01}, {"duration": 1.5}, []),
        ({"duration": 100}, {"duration": 150}, []),
        ({"duration": 2}, {"duration": 60, "setup_seconds": 58}, []),
        ({"duration": 60, "setup_seconds": 58}, {"duration": 6}, ["slower"]),
        ({"peak_memory_mib": 100}, {"peak_memory_mib": 500}, []),
        ({"peak_memory_mib": 4000}, {"peak_memory_mib": 5000}, []),
        ({}, {"peak_memory_mib": 5000}, []),
        ({"peak_memory_mib": 1000}, {"peak_memory_mib": 9000, "inherited_peak": True}, []),
        ({"peak_memory_mib": 1000}, {"peak_memory_mib": 2000, "duration": 9}, ["slower", "hungrier"]),
    ],
)
def test_only_large_growth_of_its_own_is_held_against_a_test(before, now, found, tmp_path):
    def run(fields):
        tried = attempt("passed", **fields)
        return verdict([result("t", attempts=(tried,), duration=tried.duration, peak_memory_mib=tried.peak_memory_mib)])

    assert kinds(nights(tmp_path, run(before), run(now))).get("t", []) == found


def test_a_thousand_changes_stay_short_in_a_terminal(tmp_path):
    now = verdicts.many_failures()
    before = [
        msgspec.structs.replace(each, outcome=each.outcome if number % 4 < 2 else Outcome.PASSED)
        for number, each in enumerate(now.results)
    ]
    gone = [result(f"gone{number}") for number in range(1000)]
    text = render_summary(nights(tmp_path, verdict(before + gone), now), width=80, colour=False)
    assert text.endswith("Failed: 1,000 of 2,200 tests on all 8 targets failed (500 new).")
    assert len(text.splitlines()) < 150


@pytest.mark.parametrize("text", [verdicts.HOSTILE, "::error::x", "--- @name"])
def test_a_baselines_text_stays_text(text, tmp_path):
    judged = hostile_with_baseline(text, tmp_path)
    assert judged.comparison.environment_changes and judged.comparison.absences
    write_reports(judged, tmp_path)
    ElementTree.parse(tmp_path / "junit.xml")
    assert_inert((tmp_path / "report.md").read_text())
    assert_inert(render_summary(judged, width=60, colour=False))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: json.dumps(json.loads(text), indent=1, sort_keys=True).encode(),
        lambda text: json.dumps(json.loads(text), indent=2).encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.rstrip().encode("utf-8-sig"),
    ],
)
def test_a_baseline_reads_alike_however_it_was_saved(saved, tmp_path):
    nights(tmp_path, verdicts.green(), verdicts.red())
    (tmp_path / "other.json").write_bytes(saved((tmp_path / "report.json").read_text()))
    expected = load_baseline(tmp_path)
    (tmp_path / "other.json").replace(tmp_path / "report.json")
    assert load_baseline(tmp_path) == expected


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda text: "", "is cut off, or is not JSON"),
        (lambda text: "".join(text.splitlines(keepends=True)[:30]), "is cut off, or is not JSON"),
        (lambda text: "[]", "is not a gpumatrix report"),
        (lambda text: '{"tests/test_a.py::test_b": 1.5}', "it lacks 'version'"),
        (lambda text: text.replace('"duration":0.5', '"duration":"long"'), "is not a gpumatrix report"),
        (lambda text: text.replace('"started":1700000000.0', '"started":1e99'), "is not a gpumatrix report"),
    ],
)
def test_a_spoilt_baseline_is_refused(spoil, complaint, tmp_path):
    write_reports(verdicts.red(), tmp_path)
    (tmp_path / "report.json").write_text(spoil((tmp_path / "report.json").read_text()))
    with pytest.raises(UsageError, match=complaint):
        load_baseline(tmp_path)
