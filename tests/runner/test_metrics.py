"""Numbers from record_property and pytest-benchmark: how they are shown, judged and run."""

import json
import random

import pytest
from playwright.sync_api import expect

from gpumatrix.events.types import Attempt, CellListing, Outcome, RuleListing, RunEvent
from gpumatrix.verdict.metrics import EarlierMetrics, key_of, metrics_of
from gpumatrix.verdict.model import Result
from gpumatrix.verdict.runs import Run, RunPart

LATENCY = """
def test_kernel(record_property):
    record_property("latency", Path("latency-" + os.environ["GPUMATRIX_TARGET"]).read_text())
    record_property("backend", "flash")
def test_other(): pass
"""
FAILING = {"latency": {"worse": "higher", "by": "10%", "fail": True}}
BOTH = {"targets": {"ada": {"gpu": "ada"}, "hopper": {"gpu": "hopper"}}}


def outcomes(finished):
    return {each["target"]: each["outcome"] for each in finished.report["results"] if "kernel" in each["test"]}


def test_a_slower_kernel_fails_until_it_is_mended_or_accepted(project):
    project.with_gpus("L4", "H100")
    project.matrix(BOTH, metrics=FAILING)
    project.suite(LATENCY)
    project.write("latency-ada", "10")
    project.write("latency-hopper", "4")
    first = project.run(out="first")
    assert first.code == 0 and "latency: ada 10, hopper 4" in first.output
    assert "latency could not fail: no baseline has it for L4" in first.output

    project.write("latency-ada", "15")
    slower = project.run("--baseline", "first")
    assert (slower.code, outcomes(slower)) == (1, {"ada": "failed", "hopper": "passed"})
    (red,) = (each for each in slower.report["results"] if each["cause"] == "regression")
    assert red["message"].startswith("latency got worse: 15 (+50%), against 10 in the baseline on L4")
    assert "latency: ada 15 (+50%, worse), hopper 4 (no change)" in slower.output
    assert "latency got worse" in (slower.out / "junit.xml").read_text()
    # The log alone gives the same verdict, and so does the pasted command.
    assert project.merge("out").code == 1
    assert project.paste(red["repro"]).code == 1
    again = project.run("--failed")
    assert (again.code, outcomes(again)) == (1, {"ada": "failed"})

    project.matrix(BOTH | {"waivers": [{"test": "tests", "reason": "more exact"}]}, metrics=FAILING)
    accepted = project.run("--baseline", "out", "--target", "ada", out="accepted")
    assert (accepted.code, outcomes(accepted)) == (0, {"ada": "waived"})
    project.matrix(BOTH, metrics=FAILING)
    project.write("latency-hopper", "8")
    last = project.run("--baseline", "accepted", out="last")
    assert outcomes(last) == {"ada": "passed", "hopper": "failed"}, "hopper's past outlasts two runs without it"


def test_no_rule_holds_for_want_of_a_number_or_by_reuse(project):
    project.with_gpus("H100")
    project.matrix(metrics={"loss": {"worse": "higher", "fail": True, "timing": False}}, tolerances=True)
    recording = "def test_{0}(record_property): record_property('loss', Path('{0}').read_text())\n"
    project.suite("".join(map(recording.format, ("diverges", "vanishes", "grows"))))
    project.suite("import numpy\ndef test_close(): numpy.testing.assert_allclose(1, 1)", "tests/test_other.py")
    for name in ("diverges", "vanishes", "grows"):
        project.write(name, "1")
    project.write(".gitignore", "first\nout\n")
    project.commit()
    project.run("--reuse", ".gpumatrix/reuse", out="first")
    for name, text in {"diverges": "nan", "vanishes": "None", "grows": "200"}.items():
        project.write(name, text)
    for _ in range(2):
        finished = project.run("--baseline", "first", "--reuse", ".gpumatrix/reuse")
        red = {name: each["message"] for name, each in finished.results.items() if each["outcome"] != "passed"}
        assert red.keys() == {"test_diverges", "test_grows"} and red["test_diverges"] == "loss is nan"
    assert finished.findings("not-judged") == {
        "tests/test_suite.py::test_vanishes": "loss could not fail: the test no longer records it"
    }
    (reused,) = (each for each in finished.report["metrics"] if each.get("reused"))
    assert (reused["name"], reused["past"]) == ("tolerance", [0])


def test_another_model_of_gpu_is_not_held_against_the_first(project):
    project.with_gpus("H200")
    project.matrix(metrics=FAILING | {"latncy": {"worse": "higher", "fail": True}})
    project.suite(LATENCY)
    project.write("latency-hopper", "4")
    first = project.run("--strict", out="first")
    assert first.code == 3 and 'no test recorded a number for "latncy"' in first.output
    report = first.report
    report["metrics"][0] |= {"gpu": "H100", "value": 1}
    project.write("edited.json", json.dumps(report))
    second = project.run("--baseline", "edited.json")
    assert second.code == 0 and "reference" not in second.report["metrics"][0]
    assert [each["gpu"] for each in second.report["carried_metrics"]] == ["H100"]


def test_a_timing_that_is_judged_has_its_gpu_to_itself(project):
    project.with_gpus("H100")
    rules = {"latency*": {"worse": "higher"}, "loss": {"worse": "higher", "timing": False}}
    project.matrix(workers=3, metrics=rules, args="-p pytest_benchmark.plugin --benchmark-max-time=0.01")
    project.suite(
        """
        @pytest.fixture(autouse=True)
        def span(request):
            started = time.time()
            yield
            time.sleep(0.1)
            with open("spans", "a") as file: print(request.node.name, started, time.time(), file=file)
        def test_hidden(request): request.node.user_properties.append(("latency_ms", 1))
        @pytest.mark.xdist_group("pair")
        @pytest.mark.parametrize("n", range(2))
        def test_tied(request, n): request.node.user_properties.append(("latency_tied", 1))
        def test_loss(request): request.node.user_properties.append(("loss", 0.5))
        def test_property(record_property): record_property("latency_ms", 1)
        def test_benchmark(benchmark):
            benchmark.extra_info["tflops"] = 700
            benchmark(time.sleep, 0.001)
        @pytest.mark.parametrize("n", range(6))
        def test_filler(n): pass
        """
    )
    finished = project.run()
    assert set(finished.outcomes.values()) == {"passed"}
    spans = [(name, float(start), float(end)) for name, start, end in map(str.split, project.lines("spans"))]
    for timed in ("test_hidden", "test_property", "test_benchmark"):
        _, start, end = [span for span in spans if span[0] == timed][-1]
        assert [name for name, began, ended in spans if began < end and ended > start] == [timed]
    tries = {name: result["attempts"] for name, result in finished.results.items() if "filler" not in name}
    assert {name: count for name, count in tries.items() if count != 1} == {"test_hidden": 2}
    metrics = {each["name"]: each for each in finished.report["metrics"]}
    assert metrics["benchmark"]["value"] >= 0.001 and metrics["benchmark"]["samples"] >= 5
    assert metrics["tflops"]["value"] == 700
    assert {name for name in metrics if "unjudged" in metrics[name]} == {"latency_tied"}
    assert "was run again alone, for its timing" in (finished.out / "report.html").read_text()
    again = project.run()
    assert again.results["test_hidden"]["attempts"] == 1, "history knows them now"
    assert not any("unjudged" in each for each in again.report["metrics"])


def test_the_page_sets_the_targets_side_by_side_and_keeps_text_as_text(visit, project):
    project.with_gpus("L4", "H100")
    project.matrix(BOTH, tolerances=True, metrics={"*": {"worse": "higher"}})
    project.suite(
        """
        from numpy.testing import assert_allclose
        @pytest.mark.parametrize("kind", ["steady", "<b>drifts</b>"])
        def test_kernel(record_property, kind):
            is_off = "drifts" in kind and os.environ["GPUMATRIX_TARGET"] == "ada"
            is_off = is_off and Path("first/report.json").exists()
            record_property("<img src=x>", 15 if is_off else 10)
            assert_allclose(0.0098 if is_off else 0.002, 0, atol=0.01)
        """
    )
    project.run(out="first")
    finished = project.run("--baseline", "first")
    assert finished.code == 0 and finished.output.rstrip().endswith("; 1 metric got worse.")
    page = visit(finished, viewport={"width": 1280, "height": 720})
    expect(page.locator("section", has_text="Metrics: 1 worse").locator("tbody")).to_contain_text("<img src=x>15")
    page.get_by_text("Tolerances: 1 near the limit").click()
    expect(page.locator("main tbody .reading strong")).to_have_text(["98%", "20%"])
    page.get_by_text("2 measured").click()
    page.get_by_role("searchbox").fill("steady")
    expect(page.locator("main tbody .reading strong")).to_have_text(["20%", "20%"])
    page.get_by_role("searchbox").fill("")
    page.locator("main tbody .reading").first.click()
    expect(page.locator("dialog h2")).to_contain_text("<b>drifts</b>")
    expect(page.locator("dialog")).to_contain_text("On ada: off by 0.0098 where 0.01 is allowed")
    expect(page.locator("dialog .sparkline title").nth(2)).to_have_text("Oldest first: 10, 15")


def test_only_numbers_are_metrics_and_no_secret_is(project):
    project.env["ACCOUNT"] = "123456789012"
    project.matrix(secrets=["ACCOUNT"])
    project.suite(
        """
        import numpy
        def test_values(record_property):
            odd = {"nan": float("nan"), "huge": 1e300, "flag": True, "none": None, "version": "1.2.3", "list": [1]}
            for name, value in {**odd, "text": " 2.50 ", "numpy": numpy.float32(0.1), "tolerance": -1e-3}.items():
                record_property(name, value)
            record_property("account", int(os.environ["ACCOUNT"]))
            for sample in range(300): record_property("loop", 1 if sample < 120 else 2 if sample < 290 else 90)
        """
    )
    finished = project.run()
    found = {each["name"]: each["value"] for each in finished.report["metrics"]}
    assert found == {"text": 2.5, "numpy": 0.1, "tolerance (property)": -0.001, "loop": 2}


@pytest.mark.parametrize(
    ("metrics", "complaint"),
    [
        ({"latency": {"by": "10%"}}, '"worse"'),
        ({"latency": {"worse": "up"}}, "one of higher, lower"),
        ({"latency": {"worse": "higher", "by": "10 ms"}}, "a share such as 10%, or an amount such as 0.5"),
        ({"tolerance": {"worse": "higher", "by": 10}}, "such as 10% for ten points"),
        (["latency"], "a mapping from each metric's name to its rule"),
    ],
)
def test_a_mistake_in_a_rule_is_named(project, metrics, complaint):
    project.matrix(metrics=metrics)
    finished = project.call("run")
    assert finished.code == 2 and complaint in finished.output


# Chains of nightly runs, which would take too long as processes


def nights(values, *, fails_from=0, ruled=True):
    """What each night makes of its value, or of its list of samples."""
    earlier, changes = EarlierMetrics("", {}), []
    for night, value in enumerate(values):
        rules = {"latency": RuleListing("higher", 0.1, True, night >= fails_from, True)} if ruled else {}
        listing = CellListing("ada", "unit", 0, "selected", None, True, False, False, False, metrics=rules)
        given = dict.fromkeys(RunEvent.__struct_fields__) | {"id": str(night), "time": 0, "repeat": 1, "gpus": []}
        samples = tuple(("latency", str(each)) for each in (value if isinstance(value, list) else [value]))
        attempts = (Attempt(Outcome.PASSED, properties=samples),)
        result = Result("ada", "unit", None, "test", Outcome.PASSED, attempts=attempts)
        (metric,) = metrics_of(result, RunPart(Run(RunEvent(**given), "."), listing), earlier)
        earlier = EarlierMetrics("", {key_of(metric): metric})
        changes.append((metric.change or ".")[0])
    return "".join(changes)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([10, 11, 10, 10], {}, "...."),  # exactly what is allowed
        ([10, 10, *[15] * 12, 10, 15], {}, f"..{'w' * 12}.w"),  # it stays red, and leaves no mark on the noise
        ([10, 15, 15.1, 14.9, 15, 15.2, 10, 15], {}, ".wwwww.w"),  # even against a single earlier run
        ([10, 10, 10, 15, 20, 30, 30], {}, "...wwww"),  # getting worse still is no noise
        ([10, 10.9, 16, 16], {}, "..ww"),  # nor does one gap show the noise
        ([10 * 1.05**night for night in range(8)], {}, "....wwww"),  # nor a drift
        ([10, 10, *[15] * 5], {"fails_from": 99}, "..www.."),  # a report gets used to it
        ([10, 10, 5, 5, 5, 5, 7.5], {}, "..bbb.w"),  # a gain is kept
        ([10, 10, 5, 10, 10], {}, "..b.."),  # one lucky night is not
        ([[8, 10, 12], [11, 13, 15]], {}, ".."),  # within the noise of its own samples
        ([10, 30, 10, 10, 30], {"ruled": False}, "....m"),
    ],
)
def test_a_chain_of_runs(values, options, expected):
    assert nights(values, **options) == expected


@pytest.mark.parametrize(("noise", "most_alarms"), [(0.02, 0), (0.05, 0.01), (0.15, 0.02)])
def test_noise_seldom_raises_an_alarm_and_a_real_change_does(noise, most_alarms):
    draw, alarms, caught = random.Random(1), 0, 0
    for _ in range(100):
        levels = [1] * 30 + [1 + max(0.5, 6 * noise)]
        changes = nights([draw.gauss(level, noise) for level in levels], fails_from=10 * (noise > 0.1))
        alarms, caught = alarms + changes[10:30].count("w"), caught + (changes[30] == "w")
    assert alarms <= most_alarms * 100 * 20 and caught >= 90, (alarms, caught)
