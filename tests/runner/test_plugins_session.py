"""What plugins and hooks decide about a whole session, or about a test's time."""

import pytest

from support.marks import slow
from support.plugins import use_plugins

NO_SKIPS = """
    def pytest_sessionfinish(session):
        if session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"): session.exitstatus = 9
"""
GIVES_UP = "def pytest_runtest_call(item): item.session.shouldfail = 'out of budget'"


@pytest.mark.parametrize(
    ("conftest", "args", "status"),
    [("", "--fail-on-flaky", 7), (NO_SKIPS, "", 9), (GIVES_UP, "", 1)],
    ids=["a known plugin", "by the reporter's counts", "shouldfail"],
)
def test_a_verdict_on_the_session_fails_the_cell_from_any_worker(project, conftest, args, status):
    use_plugins(project, "rerunfailures")
    project.matrix(workers=2, args=f"--reruns 1 {args}")
    project.write("conftest.py", conftest)
    project.suite("""
        from helpers import is_first
        def test_flaky(): assert not is_first("tried")
        def test_skip(): pytest.skip()
    """)
    run = project.run()
    assert (run.code, run.outcomes) == (1, {"test_flaky": "flaky", "test_skip": "skipped"})
    assert f"a plugin or conftest failed the pytest session, with exit status {status}" in run.cell["reason"]


def test_a_limit_in_pytest_timeouts_options_is_a_timeout_with_its_stack(project):
    use_plugins(project, "timeout")
    project.matrix(args="--timeout 0.5 --timeout-method thread")
    project.suite("def test_hang(): time.sleep(60)")
    run = project.run()
    assert (run.outcomes, "Stack of MainThread" in run.log("test_hang")) == ({"test_hang": "timeout"}, True)


def test_each_rerun_has_the_whole_timeout(project):
    use_plugins(project, "rerunfailures")
    project.matrix(timeout=3, args="--reruns 20")
    project.suite("def test_slow(request): time.sleep(0.25); assert request.node.execution_count == 18")
    assert project.run().outcomes == {"test_slow": "flaky"}


LATE_ERRORS = {
    "ResourceWarning": "gc.disable(); cycle = [open(os.devnull)]; cycle.append(cycle)",
    "in a thread": "request.config.add_cleanup(lambda: [(t := threading.Thread(target=fail)).start(), t.join()])",
    "in a clean-up": "request.config.add_cleanup(lambda: fail('clean-up'))",
}


@pytest.mark.parametrize("group", [{}, {"workers": 2}, slow({"isolate": "test"})], ids=str)
@pytest.mark.parametrize("said", LATE_ERRORS)
def test_an_error_in_pytests_last_clean_up_fails_the_cell(project, group, said):
    project.matrix(args="-W error", **group)
    project.suite(f"""
        import gc, threading
        def fail(where="thread"): raise ValueError(f"in a {{where}}")
        def test_a(request): {LATE_ERRORS[said]}
        def test_b(): pass
    """)
    run = project.run()
    assert (run.code, run.outcomes) == (1, {"test_a": "passed", "test_b": "passed"})
    assert said in run.cell["detail"]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_failure_that_a_hook_only_counts_fails_the_cell(project, workers):
    project.write("conftest.py", "def pytest_runtest_call(item): item.session.testsfailed += item.name == 'test_a'")
    project.suite("def test_a(): pass\ndef test_b(): pass")
    run = project.run("--workers", workers)
    assert (run.code, "failed the pytest session" in run.cell["reason"]) == (1, True)


NO_SKIPPED_FILES = """
    import pytest
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report():
        report = (yield).get_result()
        if report.skipped: report.outcome, report.longrepr = "failed", "no skips in CI"
"""


@pytest.mark.parametrize(
    ("conftest", "args", "line", "said"),
    [
        ("", "--doctest-modules --doctest-ignore-import-errors", "import absent", "No module named 'absent'"),
        (NO_SKIPPED_FILES, "", "pytest.importorskip('absent')", "no skips in CI"),
    ],
    ids=["its doctests are skipped", "a conftest forbids skips"],
)
def test_a_file_that_pytest_fails_is_not_taken_for_skipped(project, conftest, args, line, said):
    project.matrix(args=args)
    project.write("tests/conftest.py", conftest)
    project.suite("def test_a(): pass")
    project.suite(line, "tests/test_broken.py")
    run = project.run()
    assert (run.code, run.outcomes) == (1, {"test_a": "passed", "tests/test_broken.py": "failed"})
    assert said in run.results["tests/test_broken.py"]["message"]
