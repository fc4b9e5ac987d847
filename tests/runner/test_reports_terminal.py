import re
from dataclasses import replace
from pathlib import Path

import pytest

from gpumatrix.events.types import Outcome
from gpumatrix.reports.terminal import render_summary
from gpumatrix.verdict.model import Finding, FindingKind, RunStatus
from support import verdicts
from support.verdicts import H100, L4, assert_inert, attempt, cell, passes, result, verdict


def summary(judged, width=80, colour=False, out=Path("out")):
    return render_summary(judged, width=width, colour=colour, out=out)


GREEN = """\
group       ada          hopper                 blackwell    cpu
                         H100 80GB HBM3
----------  -----------  ---------------------  -----------  ------------
dcp         -            passed 1m02s           unavailable  passed 1m02s
                         24 passed                           20 passed
language    unavailable  passed 1m02s           unavailable  passed 1m02s
                         118 passed, 1 skipped               40 passed
pretrained  deselected   deselected             -            deselected

Not run
  unavailable ada/language: needs compute capability 8.9; this host has 9.0
  unavailable blackwell/*: needs compute capability 10.0; this host has 9.0
  deselected */pretrained: optional

Audit
  never-ran: skipped: needs capability 10.0
    tests/test_moe.py::test_fp4

Report: out/report.html
Passed: 142 tests ran on hopper and cpu (202 results); none ran on ada or blackwell."""


def test_a_green_run():
    assert summary(verdicts.green()) == GREEN


def test_a_red_run_says_why_and_how_to_repeat_it():
    judged = verdicts.red()
    text = summary(judged)
    lines = [line.strip() for line in text.splitlines()]
    for failure in (each for each in judged.results if each.outcome in ("failed", "crashed")):
        assert failure.repro in lines
    assert "2 failed on hopper (H100 80GB HBM3); ran on no other target" in lines
    assert "assert 0.25 < 0.01" in lines
    assert lines.count("| >       assert error(merged) < 0.01") == 1
    assert "log: out/logs/merge-4.log" in lines
    assert "1 crashed (cuda-fault) on hopper" in text
    assert "killed by SIGSEGV" in lines
    assert "Advice: Run it again with `CUDA_LAUNCH_BLOCKING=1`" in text
    assert "1 flaky (network): ConnectionResetError" in text
    assert "1 waived: needs capability 9.0" in lines
    assert lines[-1] == "Failed: 3 of 65 tests on ada and hopper failed."


def test_an_incomplete_run_folds_alike_cells():
    text = summary(verdicts.incomplete())
    assert "incomplete ada/*: the image did not build" in text
    assert text.count("No matching distribution") == 1
    assert "12 missing: shard 2/2 is absent" in text
    assert "different commits" in text
    assert text.endswith(
        "12 tests ran on hopper; 12 missing; none ran on ada; ada/dcp and 2 more are incomplete; 1 problem."
    )


@pytest.mark.parametrize("width", [40, 60, 80, 120, 200])
def test_eight_targets_and_a_thousand_failures_fit(width):
    judged = verdicts.many_failures()
    text = summary(judged, width)
    lines = text.splitlines()
    assert [
        line for line in lines[:-1] if len(line) > width and not re.search(r"test_big|report.json|^ +\|", line)
    ] == []
    assert lines[-1] == "Failed: 1,000 of 2,200 tests on all 8 targets failed."
    assert len(lines) < (110 if width >= 80 else 160)
    assert {name for line in lines if line.startswith("group") for name in line.split()[1:]} == set(judged.targets)
    assert "500 failed (cuda-oom)" in text
    assert "and 493 more" in text


@pytest.mark.parametrize(
    ("ada", "hopper", "pattern"),
    [
        (("failed", "alike"), ("failed", "alike"), "2 failed on every target: alike"),
        (("failed", "alike"), ("passed", None), "1 failed only on ada (L4): alike"),
        (("failed", "alike"), ("crashed", "other"), "1 failed on ada (L4); fails in another way on hopper: alike"),
        (("failed", "alike"), ("waived", "alike"), "1 failed on ada (L4); fails under a waiver on hopper: alike"),
        (("failed", "alike"), ("skipped", "why"), "1 failed on ada (L4); ran on no other target: alike"),
    ],
)
def test_a_failure_says_where_it_happens(ada, hopper, pattern):
    fates = {"ada": ada, "hopper": hopper}
    results = [result("t", outcome, target=target, message=message) for target, (outcome, message) in fates.items()]
    assert pattern in summary(verdict([*results, *passes(1)]))


def test_tests_that_fail_alike_on_different_targets_do_not_fail_on_every_target():
    def fares(test, target):
        return result(test, "failed", target=target, message="alike") if test == target else result(test, target=target)

    results = [fares(test, target) for test in ("ada", "hopper") for target in ("ada", "hopper")]
    assert "2 failed on ada, hopper, but not each test on each" in summary(verdict(results))


def test_a_test_whose_file_cannot_be_imported_elsewhere_does_not_fail_only_here():
    unimported = result("k/a.py", "failed", target="ada", cause="collection", message="ImportError")
    text = summary(verdict([unimported, result("k/a.py::C::test_b[x/y::z]", "failed", message="wrong")]))
    assert "(collection) only on ada" in text and "; cannot be imported on ada" in text


def test_assertions_in_different_places_are_different_failures():
    results = [
        result(f"t.py::test_{line}", "failed", message="assert 1 == 2", traceback=f"t.py:{line}: AssertionError")
        for line in (3, 9)
    ]
    assert summary(verdict(results)).count("1 failed: assert 1 == 2") == 2


@pytest.mark.parametrize(
    ("traceback", "wanted"),
    [
        ("Current thread 0x1 (most recent call first):\n  File mine.py\n" + "  File runner.py\n" * 50, "File mine.py"),
        (">       compare(a, b)\n" + "E       difference\n" * 50 + "t.py:3: Error", "compare(a, b)"),
        ("noise\n" * 50 + "ValueError: last", "ValueError: last"),
    ],
)
def test_among_many_failures_the_excerpt_holds_the_line_at_fault(traceback, wanted):
    others = [result(f"t.py::test_{number}", "failed", message=verdicts.word(number)) for number in range(40)]
    text = summary(verdict([result("t.py::test", "failed", message="m", traceback=traceback), *others]))
    assert wanted in text
    assert text.count("    | ") <= 8


def test_one_failure_is_whole_up_to_a_limit_and_shown_once():
    def shown(lines):
        tried = (
            attempt(message="m", output="[Captured stdout call]\n" + "".join(f"line {n}\n" for n in range(lines))),
        )
        targets = ("ada", "hopper", "cpu")
        return summary(verdict([result("t", "failed", target=each, message="m", attempts=tried) for each in targets]))

    assert re.findall(r"\| line (\d+)", shown(200)) == list(map(str, range(200)))
    flood = shown(5000)
    assert "more lines are in the log" in flood and "| line 4999" in flood and len(flood.splitlines()) < 280


def test_the_audit_takes_a_line_for_each_kind_unless_it_decides_the_run():
    findings = [Finding(FindingKind.NEVER_RAN, f"t.py::test_{n}", f"hopper: reason {n}") for n in range(900)]
    assert "\nAudit\n  never-ran (900): ran on no target (t.py::test_0, ...)\n\n" in summary(
        verdict(passes(1), audit=tuple(findings))
    )
    assert "reason 7" in summary(verdict(passes(1), audit=(*findings[:7], replace(findings[7], blocking=True))))
    partly = (*(replace(finding, expected=True) for finding in findings[:899]), findings[899])
    assert "(t.py::test_899, ...); 899 waived" in summary(verdict(passes(1), audit=partly))


def test_repeats_are_counted_without_crowded_attempts():
    attempts = (attempt(), attempt(crowded=True), *[attempt("passed")] * 3, attempt())
    text = summary(verdict([*passes(2), result("t.py::test_race", "flaky", attempts=attempts)], repeat=5))
    assert "t.py::test_race  (hopper/dcp, 2 of 5 runs failed)" in text
    assert "test_ok" not in text


def test_log_paths_open_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert "log: out/logs/merge-2.log" in summary(verdicts.red(), out=Path.cwd() / "out")
    assert f"log: {tmp_path}/logs/merge-2.log" in summary(verdicts.red(), out=tmp_path)


def test_a_cell_names_its_gpu_where_a_column_has_several():
    cells = [
        cell("any", group, "passed", counts={Outcome.PASSED: 1}, gpus=(gpu,))
        for group, gpu in [("a", H100), ("12.0", L4)]
    ]
    lines = [line.split() for line in summary(verdict(cells=cells)).splitlines()]
    assert lines[1] == ["H100", "80GB", "HBM3,", "L4"]
    assert lines[3:5] == [["12.0", "passed", "1", "passed"], ["L4"]]


@pytest.mark.parametrize(
    ("judged", "sentence"),
    [
        (verdict(), "Passed: no test ran on any target."),
        (verdict(cells=[cell("a", "b", "failed", "setup failed")]), "Failed: no test ran on any target; a/b failed."),
        (verdict([result("t", "waived")]), "Passed: 1 test ran on hopper (1 waived)."),
        (
            verdict([result("t"), result("t", "skipped", target="ada")], [cell("hopper", "big", "unavailable")]),
            "Passed: 1 test ran on hopper; none ran on ada; hopper/big could not run here.",
        ),
        (
            verdict(passes(3, target="cpu"), [cell(f"gpu{number}", "dcp", "unavailable") for number in range(9)]),
            "Passed: 3 tests ran on cpu, and no GPU was used; none ran on gpu0, gpu1 or 7 other targets.",
        ),
        (
            verdict([result("t", "missing")], interrupted=True),
            "Interrupted: no test ran on any target; 1 missing; hopper/dcp is incomplete.",
        ),
        (
            replace(
                verdict(passes(2), audit=(Finding(FindingKind.LEAK, "t", "a daemon", blocking=True),)),
                status=RunStatus.INCOMPLETE,
            ),
            "Incomplete: 2 tests ran on hopper; 1 audit finding.",
        ),
    ],
)
def test_the_last_line(judged, sentence):
    assert summary(judged).splitlines()[-1] == sentence


@pytest.mark.parametrize("make", [verdicts.green, verdicts.red, verdicts.incomplete, verdicts.hostile])
def test_colour_changes_nothing_else(make):
    coloured = summary(make(), colour=True)
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[\d+m", "", coloured) == summary(make())


@pytest.mark.parametrize("text", [verdicts.HOSTILE, "::error::x", "---", "+++ x", "x ::error::y " * 30, "##[a]", " "])
def test_users_text_stays_text(text):
    for width in (40, 61, 80):
        assert_inert(summary(verdicts.hostile(text), width))
