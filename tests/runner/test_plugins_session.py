"""What plugins and hooks decide about a whole session, or about a test's time."""

import pytest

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
