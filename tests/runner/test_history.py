"""What a run learns, and what later runs and plans make of it."""

import json

import pytest

from gpumatrix.history import KEPT_DAYS

NOTING = """
    @pytest.fixture(autouse=True)
    def note(request):
        with open("order", "a") as file: print(request.node.name, file=file)
"""


def order_of(project, *arguments):
    (project.root / "order").unlink(missing_ok=True)
    return project.run(*arguments), project.lines("order")


def learned(run):
    (session,) = run.report["history"]
    return {test.rpartition("::")[2]: row for test, row in session["tests"].items()}


def test_the_report_carries_time_ram_and_gpu_memory(project):
    project.with_gpus("H100")
    project.suite("""
        def test_idle(): pass
        def test_ram(): bytearray(b"x") * (300 << 20)
        def test_child(): subprocess.run([sys.executable, "-c", "import time; x = b'x' * (200 << 20); time.sleep(1)"])
        def test_gpu(): stub_gpu.allocate(5000); time.sleep(0.3)
    """)
    rows = learned(project.run())
    ram = {name: row[2] for name, row in rows.items()}
    assert (ram["test_idle"] < 50, 280 < ram["test_ram"] < 380, 180 < ram["test_child"] < 280) == (True,) * 3, ram
    assert (rows["test_gpu"][0] >= 0.3, rows["test_gpu"][3], rows["test_gpu"][2] < 50) == (True, 5600, True)


def test_tests_that_did_not_run_are_carried_forward_until_they_are_old(project):
    project.suite("def test_a(): pass\ndef test_recent(): pass\ndef test_old(): pass")
    report = project.run().report
    for test, row in report["history"][0]["tests"].items():
        row[1] -= KEPT_DAYS + 1 if test.endswith("old") else KEPT_DAYS - 1
    project.write("earlier.json", json.dumps(report))
    project.suite("def test_a(): pass")
    assert learned(project.run("--history", "earlier.json")).keys() == {"test_a", "test_recent"}


def test_a_merge_carries_every_shards_history(project):
    project.suite("def test_a(): pass\ndef test_b(): pass")
    for shard in (1, 2):
        project.run("--shard", f"{shard}/2", out=f"shards/{shard}")
    assert learned(project.merge("shards")).keys() == {"test_a", "test_b"}


def test_local_history_never_moves_a_test_between_shards(project):
    project.suite("def test_a(): time.sleep(0.5)\n" + "".join(f"def test_{name}(): pass\n" for name in "bcdef"))
    before = project.run("--shard", "1/2").outcomes
    project.run()
    assert project.run("--shard", "1/2").outcomes == before


def test_among_several_workers_failures_and_new_tests_go_first(project):
    project.matrix(workers=2)
    green = "".join(f"    def test_{name}(): time.sleep(0.3)\n" for name in "abcd")
    suite = f"{NOTING}\n{green}    def test_red(): time.sleep(0.3); assert False\n"
    project.suite(suite)
    project.run()
    project.suite(f"{suite}    def test_new(): time.sleep(0.3)\n")
    order = order_of(project)[1]
    assert {"test_red", "test_new"} <= set(order[:3])


def test_a_history_of_other_tests_is_pointed_out(project):
    project.suite("def test_a(): pass")
    for name, said in (("test_suite.py::test_a", True), ("tests/test_suite.py::test_a", False)):
        run = project.run("--history", project.write("durations.json", json.dumps({name: 1})))
        assert (run.code, "--history matches 0 of these 1 tests" in run.output) == (0, said), run


@pytest.mark.parametrize("content", ["{", '{"version": 99, "history": []}', '{"version": 1, "history": [7]}'])
def test_a_damaged_local_history_is_learned_anew(project, content):
    project.suite("def test_a(): pass")
    project.write(".gpumatrix/history.json", content)
    assert [(run.code, "anew" in run.output) for run in (project.run(), project.run())] == [(0, True), (0, False)]


def test_plan_gives_minutes_gpu_minutes_and_the_shards_for_a_deadline(project):
    project.with_gpus("H100", "H100")
    project.matrix(shards=2, gpus=2)
    project.suite('@pytest.mark.parametrize("n", range(12))\ndef test_n(n): pass')
    durations = project.write("d.json", json.dumps({f"tests/test_suite.py::test_n[{n}]": 300 for n in range(12)}))
    text = project.call("plan", "--history", durations, "--deadline", "16m").output
    assert ("30.0" in text, "hopper: 120.0 GPU-minutes" in text, "hopper/unit needs 4 shards" in text) == (True,) * 3
    text = project.call("plan", "--history", durations, "--deadline", "4m").output
    assert "hopper/unit cannot: its start-up and longest piece take 5m" in text


def test_a_waived_failure_does_not_stop_the_run(project):
    project.matrix({"waivers": [{"test": "tests/test_suite.py::test_known", "reason": "known"}]})
    project.suite("def test_known(): assert False\ndef test_slow(): time.sleep(0.5)")
    run = project.run("--maxfail", "1")
    assert (run.code, run.outcomes) == (0, {"test_known": "waived", "test_slow": "passed"})


@pytest.mark.parametrize("amount", ["1e308", "9" * 400])
@pytest.mark.parametrize(
    "form",
    [
        '{"tests/test_suite.py::test_a": N}',
        '{"version": 1, "history": [{"target": "cpu", "group": "unit", "entry": null, "overlap": 1, "startup": 0, '
        '"tests": {"tests/test_suite.py::test_a": [N]}}]}',
    ],
    ids=["durations", "report"],
)
def test_an_absurd_amount_is_refused(project, form, amount):
    project.suite("def test_a(): pass\ndef test_b(): pass\ndef test_c(): pass")
    run = project.run("--history", project.write("odd.json", form.replace("N", amount)))
    assert (run.code, "does not hold durations" in run.output) == (2, True), run
