"""Only what must be killed is, and it runs its `finally` blocks first."""

import signal

import pytest

from support.marks import SLOW_IN_DOCKER
from support.project import wait_for

LOCKING = """
    import contextlib, os, time
    @contextlib.contextmanager
    def lock(name):
        open(name, "x").close()
        try: yield
        finally: time.sleep(0.4); os.remove(name)
    def hold(name):
        with lock(name): time.sleep(600)
"""


def locks(project):
    return sorted(path.name for path in project.root.glob("*.lock"))


@SLOW_IN_DOCKER
def test_a_test_that_times_out_unwinds_with_its_fixtures_and_children(anywhere):
    anywhere.matrix(timeout=3)
    anywhere.write("locking.py", LOCKING)
    anywhere.between_healthy_tests("""
        from locking import hold, lock
        @pytest.fixture(scope="module")
        def built():
            with lock("fixture.lock"): yield
        def test_slow(built):
            print("compiling")
            with lock("test.lock"):
                if not os.fork(): hold("child.lock")
                os.wait()
    """)
    run = anywhere.run()
    assert (run.outcomes["test_slow"], run.cell["counts"]["passed"], locks(anywhere)) == ("timeout", 2, [])
    log = run.log("test_slow")
    assert (log.split()[-1], "in test_slow" in log, "KeyboardInterrupt" in log) == ("compiling", True, False)


def test_a_test_that_swallows_the_interruption_has_still_timed_out(project):
    project.matrix(timeout=1)
    project.between_healthy_tests("""
        def test_once():
            try: time.sleep(600)
            except BaseException: pass
        def test_for_ever():
            while True:
                try: time.sleep(600)
                except BaseException: pass
    """)
    assert project.run().cell["counts"] == {"passed": 2, "timeout": 2}


def test_a_spare_that_is_not_needed_unwinds_its_import(project):
    project.matrix(workers=2)
    project.write("locking.py", LOCKING)
    project.suite("""
        from locking import hold
        if os.environ["PYTEST_XDIST_WORKER"] == "gw2": hold("import.lock")
        @pytest.mark.parametrize("n", range(40))
        def test_n(n):
            while not os.path.exists("import.lock"): time.sleep(0.02)
    """)
    assert (project.run().code, locks(project)) == (0, [])


def test_ctrl_c_lets_the_running_test_unwind(anywhere):
    anywhere.write("locking.py", LOCKING)
    anywhere.suite("from locking import hold\ndef test_slow(): hold('test.lock')")
    process = anywhere.start("run", "--out", "out")
    wait_for(lambda: locks(anywhere))
    process.send_signal(signal.SIGINT)
    assert (anywhere.finish(process).outcomes, locks(anywhere)) == ({"test_slow": "missing"}, [])


def test_a_daemon_that_a_library_starts_serves_later_tests_and_is_reported_once(project):
    project.suite("""
        import functools
        @functools.cache
        def daemon(): return os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
        @pytest.mark.parametrize("n", range(2))
        def test_n(n): assert os.waitpid(daemon(), os.WNOHANG) == (0, 0)
    """)
    run = project.run()
    assert (run.code, list(run.findings("leak"))) == (0, ["tests/test_suite.py::test_n[0]"]), run


def test_a_leftover_is_ended_only_when_a_test_lacks_its_gpu_memory(project):
    project.with_gpus("H100")
    project.write("server.py", "import stub_gpu, time\nstub_gpu.allocate(50000); open('up', 'w'); time.sleep(600)")
    project.suite("""
        left = []
        def lives(pid): return os.waitpid(pid, os.WNOHANG) == (0, 0)
        def test_leaves():
            left.append(os.posix_spawn(sys.executable, [sys.executable, "server.py"], os.environ))
            left.append(os.posix_spawnp("sleep", ["sleep", "600"], os.environ))
            while not os.path.exists("up"): time.sleep(0.02)
        def test_small(): stub_gpu.allocate(100); assert all(map(lives, left))
        def test_large(): stub_gpu.allocate(50000)
        def test_after(): assert list(map(lives, left)) == [False, True]
    """)
    run = project.run()
    assert (run.cell["counts"], len(run.findings("leak"))) == ({"passed": 4}, 1), run


@pytest.mark.parametrize("hanging", ["sleep 600", "python -c 'import locking; locking.hold(\"setup.lock\")'"])
def test_setup_shows_as_setup_and_has_a_time_limit(project, hanging):
    project.env["CI"] = "true"
    project.matrix(setup=["true", hanging], setup_timeout=2)
    project.write("locking.py", LOCKING)
    project.suite("def test_a(): pass")
    run = project.run()
    assert (run.code, run.cell["reason"]) == (1, f"setup was still running after 2 s (setup_timeout): {hanging}")
    assert ("running setup" in run.output, "collecting" in run.output, locks(project)) == (True, False, [])
