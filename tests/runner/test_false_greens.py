"""Suites that plain pytest calls green, and should not."""

import pytest

from support.marks import SLOW_IN_DOCKER, slow

HEALTHY = {"test_before": "passed", "test_after": "passed"}


@SLOW_IN_DOCKER
def test_a_test_that_ends_the_process_or_the_session_is_red(anywhere):
    anywhere.between_healthy_tests("""
        def test_os_exit(): os._exit(0)
        def test_c_exit(): ctypes.CDLL(None).exit(0)
        def test_pytest_exit(): pytest.exit("enough", returncode=0)
        def test_sys_exit(): sys.exit(0)
        def test_interrupt(): raise KeyboardInterrupt
    """)
    run = anywhere.run()
    assert run.code == 1
    assert run.outcomes == HEALTHY | {
        "test_os_exit": "crashed",
        "test_c_exit": "crashed",
        "test_pytest_exit": "failed",
        "test_sys_exit": "failed",
        "test_interrupt": "failed",
    }
    assert "enough" in run.results["test_pytest_exit"]["message"]


def test_an_exit_handler_cannot_hide_a_failure(either_way):
    either_way.suite("import atexit; atexit.register(os._exit, 0)\ndef test_bad(): assert False")
    run = either_way.run()
    assert (run.code, run.outcomes) == (1, {"test_bad": "failed"})


@pytest.mark.parametrize(
    ("handler", "reason"), [("ctypes.string_at, 0", "SIGSEGV"), ("time.sleep, 1000", "hung"), ("os._exit, 7", "code 7")]
)
@pytest.mark.parametrize(
    ("either_way", "registered"),
    [
        ("forked after collection", "on import"),
        slow("forked after collection", "in a test"),
        slow("collecting in each worker", "on import"),
        ("collecting in each worker", "in a test"),
    ],
    indirect=["either_way"],
)
def test_trouble_at_exit_fails_the_cell(either_way, handler, reason, registered):
    either_way.matrix(timeout=5)
    line = f"import atexit; atexit.register({handler})"
    either_way.suite(f"{line}\ndef test_ok(): pass" if registered == "on import" else f"def test_ok(): {line}")
    run = either_way.run()
    assert (run.code, run.outcomes, run.cell["status"]) == (1, {"test_ok": "passed"}, "failed")
    assert reason in run.cell["reason"] and "shutting down" in run.cell["reason"]


def test_a_hook_that_fails_the_session_fails_the_cell(project):
    project.write("conftest.py", "def pytest_sessionfinish(session): print('memory grew'); session.exitstatus = 1")
    project.suite("def test_ok(): pass")
    run = project.run()
    assert (run.code, run.cell["status"]) == (1, "failed")
    assert "memory grew" in run.cell["detail"]


def test_a_cell_that_only_skips_is_incomplete(project):
    project.suite("""
        @pytest.mark.parametrize("n", range(3))
        def test_a(n): pytest.skip("no CUDA")
        def test_b(): pytest.skip("other")
    """)
    run = project.run()
    assert (run.code, run.cell["status"]) == (3, "incomplete")
    assert run.cell["reason"] == "no test ran: 3 of 4 skipped (no CUDA)"
    project.matrix(allow_empty=True)
    assert project.run().code == 0


def test_an_xfail_that_is_never_called_did_not_run(project):
    project.suite("@pytest.mark.xfail(run=False)\ndef test_never(): pass")
    assert project.run().code == 3


def test_a_cell_without_tests_is_incomplete(project):
    project.suite("")
    run = project.run()
    assert (run.code, run.cell["reason"]) == (3, "no test was collected")


def test_a_retry_that_skips_or_xfails_clears_nothing(project):
    project.matrix(retry_any=True, retries=1)
    project.between_healthy_tests("""
        @pytest.mark.parametrize("then", ["skip", "xfail"])
        def test_shy(then):
            if Path(then).exists(): getattr(pytest, then)("not today")
            Path(then).touch()
            assert False
    """)
    run = project.run()
    assert run.outcomes == HEALTHY | {"test_shy[skip]": "failed", "test_shy[xfail]": "failed"}
    assert run.results["test_shy[skip]"]["attempts"] == 2


def test_every_phase_and_subtest_counts(project):
    project.between_healthy_tests("""
        import unittest
        class Cases(unittest.TestCase):
            def test_subtests(self):
                for n in range(3):
                    with self.subTest(n=n): self.assertNotEqual(n, 1)
        @pytest.fixture
        def before(): raise ValueError("early")
        @pytest.fixture
        def after():
            yield
            raise ValueError("late")
        def test_setup(before): pass
        def test_teardown(after): pass
        @pytest.mark.xfail
        def test_xfail(): assert False
        @pytest.mark.xfail(strict=True)
        def test_strict(): pass
    """)
    run = project.run()
    red = dict.fromkeys(["test_subtests", "test_setup", "test_teardown", "test_strict"], "failed")
    assert run.outcomes == HEALTHY | red | {"test_xfail": "xfailed"}
    assert run.results["test_teardown"]["message"] == "in teardown: ValueError: late"


@SLOW_IN_DOCKER
def test_a_skip_in_a_forked_child_does_not_count_as_a_run(anywhere):
    anywhere.between_healthy_tests("""
        def forked(test):
            def wrapper():
                if not (pid := os.fork()):
                    try: test()
                    except pytest.skip.Exception: pass
                    os._exit(0)
                assert os.waitpid(pid, 0)[1] == 0
            return wrapper
        @forked
        def test_hidden(): pytest.skip("needs 8 GPUs")
        @forked
        def test_honest(): pass
    """)
    run = anywhere.run()
    assert run.outcomes == HEALTHY | {"test_hidden": "skipped", "test_honest": "passed"}
    assert "needs 8 GPUs" in run.findings("hidden-skip")["tests/test_suite.py::test_hidden"]
    assert (run.code, anywhere.run("--strict").code) == (0, 3)


@SLOW_IN_DOCKER
def test_a_forked_child_does_not_run_the_rest_of_the_suite(anywhere):
    anywhere.suite("""
        @pytest.mark.parametrize("how", ["return", "raise", "exit"])
        def test_forks(how):
            if pid := os.fork():
                assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == {"return": 0, "raise": 1, "exit": 4}[how]
            elif how == "raise": raise ValueError
            elif how == "exit": sys.exit(4)
        def test_counted():
            with open("count", "a") as file: file.write("once\\n")
    """)
    run = anywhere.run()
    assert (run.code, len(run.outcomes), anywhere.lines("count")) == (0, 4, ["once"]), run


def test_an_earlier_green_report_never_stands_for_a_run_that_died(project):
    project.suite("def test_ok(): pass")
    project.write("out/notes.txt", "mine")
    assert project.run().code == 0
    project.write("matrix.yaml", "version: 1\ntargets: 3\n")
    assert project.run().code == 2
    assert not (project.root / "out/report.json").exists()
    project.matrix()
    project.env["DOCKER_HOST"] = f"unix://{project.root}/no.sock"
    run = project.run("--runtime", "docker")
    assert (run.code, run.report["status"], project.merge("out").code) == (3, "incomplete", 3)
    assert project.lines("out/notes.txt") == ["mine"]


@pytest.mark.parametrize("addopts", ["-n auto", "-x", "--lf", "--sw", "-p no:cacheprovider", "--strict-markers -qq -s"])
def test_addopts_cannot_change_what_runs(project, addopts):
    del project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
    project.write("pytest.ini", f"[pytest]\naddopts = {addopts}\n")
    project.write(".pytest_cache/v/cache/lastfailed", '{"tests/test_suite.py::test_bad": true}')
    project.between_healthy_tests("def test_bad(): assert False\n@pytest.mark.needs_gpu\ndef test_gpu(): pass")
    assert project.run().outcomes == HEALTHY | {"test_bad": "failed", "test_gpu": "unfit"}


def test_an_option_that_calls_no_test_is_not_green(project):
    project.matrix(args="--setup-only")
    project.suite("def test_ok(): pass")
    assert "never called" in project.run().results["test_ok"]["message"]


def test_a_pass_on_a_plugins_rerun_is_flaky(project):
    project.matrix(args="-p pytest_rerunfailures --reruns 2")
    project.between_healthy_tests("""
        tries = []
        def test_second_time():
            tries.append(1)
            assert len(tries) == 2
        def test_never(): assert False
    """)
    run = project.run()
    assert run.outcomes == HEALTHY | {"test_second_time": "flaky", "test_never": "failed"}
    assert [run.results[name]["attempts"] for name in ("test_second_time", "test_never")] == [2, 3]


@pytest.mark.parametrize(
    "conftest",
    [
        "def pytest_sessionfinish(): pytest.exit('leak', returncode=7)",
        "def pytest_sessionfinish(session): session.exitstatus = 1",
        "def pytest_unconfigure(): assert not USED",
        "atexit.register(lambda: USED and os.abort())",
    ],
    ids=["exit", "exitstatus", "unconfigure", "atexit"],
)
def test_checks_at_the_end_see_what_the_tests_did(project, conftest):
    project.matrix({"waivers": [{"test": "*::test_known", "reason": "known"}]})
    project.write("conftest.py", f"import atexit, os, pytest\nUSED = []\n{conftest}\n")
    project.suite("import conftest\ndef test_uses(): conftest.USED.append(1)\ndef test_known(): assert False")
    run = project.run()
    assert (run.code, run.outcomes) == (1, {"test_uses": "passed", "test_known": "waived"})


def test_a_hang_that_goes_away_alone_is_shown(project):
    project.matrix(workers=2)
    project.between_healthy_tests("""
        @pytest.mark.timeout(1)
        def test_deadlocks_once():
            if not Path("hung").exists():
                Path("hung").touch()
                time.sleep(1000)
    """)
    assert project.run().outcomes == HEALTHY | {"test_deadlocks_once": "flaky"}
