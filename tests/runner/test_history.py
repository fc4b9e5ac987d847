"""What a run learns, and what later runs and plans make of it."""

import json

import pytest

from gpumatrix.history.learning import KEPT_DAYS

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


def test_failures_and_new_tests_go_first(project):
    suite = f"{NOTING}\n    def test_a(): pass\n    def test_b(): pass\n    def test_red(): assert False\n"
    project.suite(suite)
    assert order_of(project)[1] == ["test_a", "test_b", "test_red"]
    project.suite(f"{suite}    def test_new(): pass\n")
    assert order_of(project)[1] == ["test_red", "test_new", "test_a", "test_b"]
    run, order = order_of(project, "--maxfail", "1")
    assert (run.code, order[0]) == (1, "test_red")


def test_going_first_fails_no_test_that_needs_those_before_it(project):
    suite = f"{NOTING}\n    made = []\n    def test_make(): made.append(1)\n    def test_other(): pass\n"
    project.suite(suite)
    project.run()
    project.suite(f"{suite}    def test_use(): assert made\n")
    run, order = order_of(project)
    assert (run.code, run.outcomes["test_use"], order[0], order[-1]) == (0, "flaky", "test_use", "test_use")
    assert "split: file" in json.dumps(run.results["test_use"])
    assert order_of(project)[1] == ["test_make", "test_other", "test_use"]


def test_going_first_hides_no_failure_that_an_earlier_test_causes(project):
    project.suite("left = []\ndef test_litters(): left.append(1)", "tests/test_a.py")
    project.suite("from test_a import left\ndef test_clean(): assert not left", "tests/test_b.py")
    assert project.run().code == 1
    for arguments in ((), ("--maxfail", "1")):
        run = project.run(*arguments)
        assert (run.code, run.outcomes) == (1, {"test_litters": "passed", "test_clean": "failed"})
        assert "passes when it runs first" in json.dumps(run.results["test_clean"])


def test_a_few_mended_tests_are_checked_in_their_place(project):
    project.suite(f"""{NOTING}
    def test_a(): pass
    @pytest.mark.parametrize("n", range(5))
    def test_n(n): assert os.path.exists("mended")
    """)
    project.run()
    project.write("mended", "")
    run, order = order_of(project)
    assert (set(run.outcomes.values()), "6 passed" in run.output) == ({"passed"}, True)
    assert order == [*(f"test_n[{n}]" for n in range(5)), "test_a", *(f"test_n[{n}]" for n in range(3))]


def test_a_mended_test_that_cannot_run_twice_is_not_red(project):
    project.suite("""
        registered = []
        def test_a(): pass
        def test_registers():
            if registered: raise RuntimeError("already registered")
            registered.append(1)
            assert os.path.exists("mended")
    """)
    project.run()
    project.write("mended", "")
    run = project.run()
    assert (run.code, run.outcomes["test_registers"], "running twice" in json.dumps(run.report)) == (0, "flaky", True)
    assert project.run().outcomes["test_registers"] == "passed"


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


def test_a_test_that_once_failed_without_those_before_it_does_not_stay_red(project):
    project.suite("made = []\ndef test_make(): made.append(1)\ndef test_use(): assert made")
    project.run()
    assert project.run("--", "-k", "use").code == 1
    for arguments in ((), ("--maxfail", "1")):
        early = project.run(*arguments)
        assert (early.code, "before its turn" in json.dumps(early.results["test_use"])) == (1, True)
    assert project.run().code == 0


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
