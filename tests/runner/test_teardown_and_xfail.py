"""No failure is lost in a teardown, or excused by an xfail marker or a retry, and no case is left out."""

import signal

import pytest

from support.plugins import in_two_shards
from support.project import wait_for


@pytest.mark.parametrize(("teardown", "said"), [("time.sleep(600)", "still running after"), ("os.abort()", "SIGABRT")])
def test_a_teardown_that_never_ends_keeps_the_tests_own_error_and_cause(project, teardown, said):
    project.matrix(timeout=2)
    project.between_healthy_tests(f"""
        @pytest.fixture
        def group(): yield; {teardown}
        def test_a(group): raise RuntimeError("CUDA out of " + "memory")
    """)
    run = project.run()
    result = run.results["test_a"]
    assert (result["outcome"], result["cause"], run.cell["counts"]["passed"]) == ("failed", "cuda-oom", 2)
    assert (result["message"].startswith("RuntimeError: CUDA out of memory"), said in result["message"]) == (True, True)


def test_xfail_does_not_hide_a_spoiled_context(project):
    project.with_gpus("H100")
    project.between_healthy_tests("@pytest.mark.xfail\ndef test_known(): stub_gpu.spoil(); assert False")
    run = project.run()
    assert (run.code, run.results["test_known"]["cause"], run.cell["counts"]["passed"]) == (1, "cuda-fault", 2)


@pytest.mark.parametrize("scope", ["function", "class", "module", "session"])
def test_xfail_covers_the_teardown_of_the_tests_own_fixtures_only(project, scope):
    project.suite(f"""
        @pytest.fixture(scope="{scope}")
        def pool(): yield; assert False, "leaked memory"
        @pytest.fixture
        def other(): yield; assert False
        class TestIt:
            @pytest.mark.xfail
            def test_known(self, pool, other): assert False
    """)
    run = project.run()
    assert run.outcomes == {"test_known": "xfailed" if scope == "function" else "failed"}
    assert scope == "function" or "leaked memory" in run.log("test_known")


@pytest.mark.parametrize("group", [{}, {"isolate": "file"}, {"workers": 2, "split": "file"}], ids=str)
def test_a_retry_does_not_excuse_what_an_earlier_test_left(project, group):
    project.matrix(retries=1, **group)
    project.suite("""
        import socket
        @pytest.fixture(scope="module")
        def servers():
            held = []
            yield held
            for server in held: server.close()
        def test_start(servers): servers.append(socket.create_server(("127.0.0.1", 0)))
        def test_restart(servers): socket.create_server(servers[0].getsockname() if servers else ("127.0.0.1", 0))
    """)
    result = project.run().results["test_restart"]
    assert (result["outcome"], result["cause"], result["attempts"]) == ("failed", "port-in-use", 2)


@pytest.mark.parametrize(("earlier", "outcome"), [("def test_before(): pass", "crashed"), ("", "flaky")])
def test_a_new_worker_excuses_a_taken_port_only_if_no_test_can_have_left_it(project, earlier, outcome):
    project.suite(f"""
        {earlier}
        def test_dies():
            if not os.path.exists("tried"):
                Path("tried").touch()
                print("OSError: [Errno 98] Address already in use", file=sys.stderr, flush=True)
                os._exit(1)
    """)
    result = project.run().results["test_dies"]
    assert (result["outcome"], result["cause"]) == (outcome, "port-in-use")


def test_a_retry_keeps_its_place_and_its_fixtures_and_sets_up_again_the_one_that_failed(project):
    project.suite("""
        def note(word):
            with open("trace", "a") as file: print(word, file=file)
        @pytest.fixture(scope="session")
        def engine(): note("engine")
        @pytest.fixture(scope="session")
        def model(engine):
            note("model")
            if not os.path.exists("tried"):
                Path("tried").touch()
                raise OSError(98, "Address already in use")
        def test_a(model): note("a")
        def test_b(model): note("b")
    """)
    run = project.run()
    assert (run.code, run.outcomes) == (0, {"test_a": "flaky", "test_b": "passed"})
    assert project.lines("trace") == ["engine", "model", "model", "a", "b"]


def test_a_shared_fixtures_teardown_is_not_retried_without_its_other_users(project):
    project.suite("""
        @pytest.fixture(scope="module")
        def used():
            users = []
            yield users
            if len(users) > 1: raise OSError(98, "Address already in use")
        def test_a(used): used.append(1)
        def test_b(used): used.append(1)
    """)
    assert project.run().outcomes == {"test_a": "passed", "test_b": "failed"}


BY_DEVICE = """
    count = len(stub_gpu.uuids())
    def test_small(): pass
    @pytest.mark.needs_gpu(count=2)
    @pytest.mark.parametrize("device", range(count))
    def test_each(device): assert device == 0
    @pytest.mark.distributed(num_gpus=2)
    @pytest.mark.parametrize("world", [count])
    def test_world(world): pass
    @pytest.mark.needs_gpu(2)
    @pytest.mark.parametrize("peer", range(1, count))
    def test_peer(peer): pass
"""


@pytest.mark.parametrize("sharded", [False, True])
def test_a_test_of_several_gpus_has_the_cases_that_it_has_on_them(project, sharded):
    project.with_gpus("H100", "H100")
    project.suite(BY_DEVICE)
    run = in_two_shards(project) if sharded else project.run()
    passed = dict.fromkeys(["test_small", "test_each[0]", "test_world[2]", "test_peer[1]"], "passed")
    assert run.outcomes == {**passed, "test_each[1]": "failed"}, run
    assert {result["attempts"] for result in run.results.values()} == {1}


def test_a_case_that_only_several_gpus_have_can_be_run_again(project):
    project.with_gpus("H100", "H100")
    project.suite(BY_DEVICE)
    pasted = project.paste(project.run().results["test_each[1]"]["repro"])
    assert (pasted.code, pasted.outcomes) == (1, {"test_each[1]": "failed"}), pasted
    assert project.run("--failed").outcomes["test_each[1]"] == "failed"


def test_a_resumed_run_finds_a_case_that_only_several_gpus_have(project):
    project.with_gpus("H100", "H100")
    project.suite("""
        @pytest.mark.needs_gpu(count=2)
        @pytest.mark.parametrize("device", range(len(stub_gpu.uuids())))
        def test_each(device):
            if device and not os.path.exists("reached"): Path("reached").touch(); time.sleep(600)
    """)
    process = project.start("run", "--out", "out")
    wait_for((project.root / "reached").exists)
    process.send_signal(signal.SIGINT)
    assert project.finish(process).outcomes["test_each[1]"] == "missing"
    assert project.run("--resume").cell["counts"] == {"passed": 2}
