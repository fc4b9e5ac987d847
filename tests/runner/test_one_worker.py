"""With no `workers` or `isolate`, a suite cannot tell gpumatrix from plain pytest."""

import json

import pytest

from support.marks import SLOW_IN_DOCKER
from support.plugins import take_trace, use_plugins

NOTING = """
    from helpers import note
    @pytest.fixture(autouse=True)
    def noting(request): note(request.node.name)
"""


def test_history_never_changes_the_order_and_so_no_result(project):
    use_plugins(project)
    suite = f"{NOTING}    cache = {{}}\n    def test_fills(): cache['m'] = 32\n    def test_red(): assert False\n"
    project.suite(suite)
    project.run()
    take_trace(project)
    project.suite(f"{suite}    def test_new(): assert cache.setdefault('m', 16) == 16\n")
    run = project.run()
    assert (take_trace(project), run.outcomes["test_new"]) == (["test_fills", "test_red", "test_new"], "failed")


@SLOW_IN_DOCKER
def test_the_process_is_the_one_that_imported_and_may_make_its_own_group(anywhere):
    anywhere.suite("""
        importer, forks = os.getpid(), []
        os.register_at_fork(before=lambda: forks.append(1))
        def test_same(): assert (os.getpid(), forks) == (importer, [])
        def test_group(): assert os.getsid(0) != os.getpid(); os.setpgrp(); assert os.getpgrp() == os.getpid()
    """)
    assert anywhere.run().outcomes == {"test_same": "passed", "test_group": "passed"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), ["tests", "-q"]),
        (("--test", "tests/test_suite.py::test_a"), ["tests/test_suite.py::test_a", "-q"]),
        (("--", "-k", "a"), ["tests", "-q", "-k", "a"]),
    ],
)
def test_the_arguments_are_those_that_a_person_would_type(project, flags, words):
    project.matrix(args="-q")
    project.suite(f"""
        def test_a(pytestconfig):
            assert sys.argv[1:] == list(pytestconfig.invocation_params.args) == {words}
            assert pytestconfig.getoption("capture") == "fd"
    """)
    run = project.run(*flags)
    assert run.outcomes == {"test_a": "passed"}, run


@pytest.mark.parametrize(("verdict", "code"), [("pass", 0), ("session.exitstatus = pytest.ExitCode.TESTS_FAILED", 1)])
def test_hooks_see_the_true_status_and_a_waiver_does_not_cover_their_verdict(project, verdict, code):
    project.matrix({"waivers": [{"test": "*::test_known", "reason": "known"}]})
    project.write(
        "conftest.py",
        f"""
        import pytest
        def pytest_sessionfinish(session, exitstatus):
            with open("seen", "w") as file: print(int(exitstatus), int(session.exitstatus), file=file)
            {verdict}
        """,
    )
    project.suite("def test_known(): assert False")
    run = project.run()
    assert (run.code, run.outcomes, project.lines("seen")) == (code, {"test_known": "waived"}, ["1 1"]), run


RESTARTS = """
    import os, sys
    def pytest_configure():
        if "PRELOADED" not in os.environ: os.execve(sys.executable, WORDS, {**os.environ, "PRELOADED": "1"})
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_a_conftest_may_start_python_anew(project, workers):
    project.write("conftest.py", RESTARTS.replace("WORDS", "[sys.executable, *sys.argv]"))
    project.between_healthy_tests("def test_crash(): os.abort()\ndef test_a(): assert os.environ['PRELOADED']")
    run = project.run("--workers", workers)
    assert run.cell["counts"] == {"passed": 3, "crashed": 1}, run


def test_a_conftest_that_starts_another_program_is_told_so(project):
    project.write("conftest.py", RESTARTS.replace("WORDS", "[sys.executable, '-c', 'pass']"))
    project.suite("def test_a(): pass")
    run = project.run()
    assert (run.code, "pytest replaced itself with" in run.output) == (1, True), run


@pytest.mark.parametrize(("group", "is_whole"), [({}, True), ({"split": "test"}, False)])
def test_several_gpus_get_whole_files_unless_the_group_asks_for_more(project, group, is_whole):
    project.with_gpus("H100", "H100")
    project.matrix(**group)
    project.suite(
        """
        @pytest.mark.parametrize("n", [0, pytest.param(1, marks=pytest.mark.needs_gpu(exclusive=True)), 2, 3])
        def test_n(n):
            with open("ran", "a") as file: print(n, stub_gpu.uuids()[0], file=file)
            while SPREAD and len(set(Path("ran").read_text().split()[1::2])) < 2: time.sleep(0.02)
    """.replace("SPREAD", str(not is_whole))
    )
    assert project.run().code == 0
    order, gpus = zip(*map(str.split, project.lines("ran")), strict=True)
    assert (order == tuple("0123") and len(set(gpus)) == 1) == is_whole


@pytest.mark.parametrize("ending", ["def test_last(): pass", ""], ids=["in the middle", "at the end"])
def test_a_plugins_file_is_whole_after_a_crash(project, ending):
    use_plugins(project, "pytest_jsonreport.plugin")
    project.matrix(args="--json-report")
    project.suite(f"def test_a(): pass\ndef test_red(): assert False\ndef test_crash(): os.abort()\n{ending}")
    project.run()
    written = json.loads((project.root / ".report.json").read_text())
    outcomes = [test["outcome"] for test in written["tests"]]
    assert (outcomes, written["exitcode"]) == (["passed", "failed", "failed"] + ["passed"] * bool(ending), 1)
