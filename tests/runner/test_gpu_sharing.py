"""Tests side by side on one GPU: sharing causes no red, and workers keep out of each other's way."""

import json
import os

import pytest

from support.marks import SLOW_IN_DOCKER

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="`auto` gives each worker a core")

MEETING = """
    def meet(name, count=2):
        "Waits until so many tests are here at once; alone, it does not wait."
        with open(name, "a") as file: print(os.getpid(), file=file)
        while len(Path(name).read_text().split()) < count: time.sleep(0.01)
"""


@needs_two_cores
def test_what_ran_out_of_memory_in_company_passes_alone_and_is_remembered(project):
    project.with_gpus("H100")
    project.matrix(workers="auto", timeout=60)
    project.suite(f"""{MEETING}
    @pytest.mark.parametrize("n", range(2))
    def test_large(n):
        meet("started")
        try: time.sleep(n * 0.3); stub_gpu.allocate(50_000); time.sleep(1.5)
        finally: stub_gpu.free()
    """)
    first, again = project.run(), project.run(out="again")
    assert [run.cell["counts"] for run in (first, again)] == [{"passed": 2}] * 2
    assert [sum(result["attempts"] for result in run.results.values()) for run in (first, again)] == [3, 2]


def test_a_timeout_in_company_is_remembered_as_a_need_for_solitude(project):
    project.with_gpus("H100")
    project.matrix(workers=2)
    project.suite("""
        def test_hog():
            Path("busy").touch(); time.sleep(4); os.remove("busy")
        @pytest.mark.timeout(1)
        def test_touchy():
            for _ in range(60):
                if Path("busy").exists(): time.sleep(99)
                time.sleep(0.01)
    """)
    results = [project.run().results["test_touchy"] for _ in range(2)]
    assert [(result["outcome"], result["attempts"]) for result in results] == [("passed", 2), ("passed", 1)]


def test_a_worker_whose_allocator_keeps_its_memory_is_replaced(project):
    project.with_gpus("H100")
    project.matrix(workers="auto", split="test")
    project.suite('@pytest.mark.parametrize("n", range(4))\ndef test_n(n): stub_gpu.allocate(45_000)')
    first, again = project.run(), project.run(out="again")
    assert first.cell["counts"] == again.cell["counts"] == {"passed": 4}
    assert {result["attempts"] for result in again.results.values()} == {1}


def test_a_clash_stays_red_with_a_note_and_only_a_few_failures_are_checked(project):
    project.matrix(workers=2, timeout=60)
    project.suite(f"""{MEETING}
    @pytest.mark.parametrize("n", range(2))
    def test_clash(n):
        try: os.mkdir("lock")
        except FileExistsError: meet("both"); raise
        meet("both"); os.rmdir("lock")
    @pytest.mark.parametrize("n", range(10))
    def test_wrong(n): meet("wrong", 1); assert False
    """)
    project.matrix(workers=2, timeout=60, args="-k clash")
    run = project.run()
    (red,) = (result for result in run.results.values() if result["outcome"] == "failed")
    assert (run.code, red["attempts"], "passes when it runs alone" in json.dumps(red)) == (1, 1, True)
    project.matrix(workers=2, timeout=60, args="-k wrong")
    run = project.run()
    assert (len(project.lines("wrong")), "runs alone" in json.dumps(run.report)) == (13, False)


@needs_two_cores
def test_groups_on_one_gpu_run_at_once_but_leave_an_exclusive_test_alone(project):
    project.with_gpus("H100")
    project.matrix({"groups": {name: {"tests": name, "workers": "auto", "timeout": 60} for name in "ab"}})
    for name in "ab":
        suite = f"""{MEETING}
    def test_shares_{name}(): os.mkdir("in-{name}"); meet("both"); time.sleep(0.3); os.rmdir("in-{name}")
    @pytest.mark.needs_gpu(exclusive=True)
    def test_alone_{name}():
        assert not list(Path().glob("in-*"))
        os.mkdir("in-alone"); time.sleep(0.3); os.rmdir("in-alone")
        """
        project.suite(suite, f"{name}/test_{name}.py")
    run = project.run()
    assert (run.code, {result["attempts"] for result in run.results.values()}) == (0, {1}), run


@pytest.mark.parametrize("when", ["on import", "in the test"])
@SLOW_IN_DOCKER
def test_workers_have_their_own_names_and_ports_and_one_folder_for_locks(anywhere, when):
    anywhere.matrix(workers=3, timeout=60)
    read = "os.environ['PYTEST_XDIST_WORKER'], os.environ['MASTER_PORT'], os.environ['GPUMATRIX_PORT']"
    anywhere.suite(f"""{MEETING}
    import socket
    mine = {read if when == "on import" else None}
    @pytest.mark.parametrize("n", range(3))
    def test_n(n, worker_id, tmp_path_factory):
        name, *ports = mine or ({read})
        held = [socket.create_server(("", int(port))) for port in ports]
        assert name == worker_id
        with open("names", "a") as file: print(name, file=file)
        meet(tmp_path_factory.getbasetemp().parent / "shared", 3)
    """)
    run = anywhere.run()
    assert (run.code, sorted(anywhere.lines("names"))) == (0, ["gw0", "gw1", "gw2"]), run
    assert ("tests/test_suite.py:11 reads PYTEST_XDIST_WORKER" in run.output) == (when == "on import"), run


def test_thread_pools_are_sized_to_the_workers_unless_the_user_says(project):
    project.matrix(workers=64, env={"MKL_NUM_THREADS": "7"})
    project.suite('def test_n(): assert [os.environ[f"{n}_NUM_THREADS"] for n in ("OMP", "MKL")] == ["1", "7"]')
    assert project.run().code == 0


def test_workers_that_must_each_collect_do_so_beside_the_collector(project):
    project.with_gpus("H100")
    project.matrix(workers=3, collect_timeout=60)
    project.suite("stub_gpu.init()", "tests/test_a.py")
    project.suite(f"{MEETING}\n    meet('importing', 3)\n    def test_b(): pass", "tests/test_b.py")
    assert project.run().cell["counts"] == {"passed": 1}


def test_a_spare_collects_while_an_isolated_test_runs(project):
    project.with_gpus("H100")
    project.matrix(isolate="test", timeout=60)
    project.suite(f"""{MEETING}
    stub_gpu.init()
    meet("imports", 1)
    def test_first():
        while len(Path("imports").read_text().split()) < 2: time.sleep(0.01)
    def test_second(): pass
    """)
    assert (project.run().code, len(project.lines("imports"))) == (0, 2)


def test_a_library_that_spoils_a_fork_server_costs_no_test(project):
    project.with_gpus("H100")
    project.env["PYTHONPATH"] += f":{project.root.parent / 'site'}"
    project.write("../site/triton/__init__.py", "import stub_gpu; stub_gpu.init()")
    project.matrix(workers=2, timeout=60)
    project.suite(f"""{MEETING}
    import triton
    @pytest.mark.parametrize("n", range(2))
    def test_n(n): stub_gpu.allocate(1); meet("both")
    """)
    assert project.run().cell["counts"] == {"passed": 2}


def test_kept_files_survive_a_crash_hold_no_secret_and_have_limits(anywhere):
    anywhere.env["TOKEN"] = "a-long-secret"
    anywhere.matrix(secrets="TOKEN")
    anywhere.suite("""
        def folder(): return Path(os.environ["GPUMATRIX_ARTIFACTS"])
        def keep(name, content): (folder() / name).write_bytes(content)
        def test_crash(): keep("a: b.bin", b"\\xff" + os.environb[b"TOKEN"]); os.abort()
        def test_large(): keep("large", bytes(33 << 20)); os.symlink(__file__, folder() / "l")
        def test_none(): assert not os.listdir(folder())
    """)
    run = anywhere.run()
    kept = {path.name: path.read_bytes() for path in run.out.glob("gpumatrix-logs/*/*/*")}
    assert (kept, run.outcomes["test_none"]) == ({"a_b.bin": b"\xff***"}, "passed")
    assert "l and 1 more left out" in json.dumps(run.results["test_large"])


def test_repeats_that_ran_out_of_memory_in_company_run_again_alone(project):
    project.with_gpus("H100")
    project.matrix(workers=2, timeout=60)
    project.suite(f"""{MEETING}
    def test_large():
        try: stub_gpu.allocate(50_000)
        finally: meet("tried"); stub_gpu.free()
    """)
    assert project.run("--repeat", "2").outcomes == {"test_large": "passed"}


def test_a_retry_waits_for_the_rest_of_its_xdist_group(project):
    project.matrix(workers=2)
    project.suite("""
        pytestmark = pytest.mark.xdist_group("lock")
        def test_first():
            if not Path("tried").exists(): Path("tried").touch(); raise OSError(98, "Address already in use")
            assert not Path("lock").exists()
        def test_second(): os.mkdir("lock"); time.sleep(1.5); os.rmdir("lock")
    """)
    first = project.run().results["test_first"]
    assert (first["outcome"], first["attempts"]) == ("flaky", 2)


@needs_two_cores
@pytest.mark.parametrize("file", ["test_b.py", "conftest.py"])
def test_a_group_that_finds_no_room_to_import_waits_for_the_gpu(project, file):
    project.with_gpus("H100")
    project.matrix({"groups": {name: {"tests": name, "workers": "auto", "timeout": 60} for name in "ab"}})
    project.suite(
        f"""{MEETING}
    def test_a(): stub_gpu.allocate(70_000); meet("full"); meet("tried")
    """,
        "a/test_a.py",
    )
    importing = f"""{MEETING}
    meet("full")
    try: stub_gpu.allocate(20_000)
    finally: meet("tried")
    """
    project.suite("def test_b(): pass", "b/test_b.py")
    project.suite(f"{importing}def test_b(): pass", f"b/{file}")
    run = project.run()
    assert (run.code, run.outcomes) == (0, {"test_a": "passed", "test_b": "passed"}), run


def test_tests_that_one_worker_had_no_room_to_import_go_to_another(project):
    project.with_gpus("H100")
    project.matrix(workers=2, timeout=60)
    project.suite("""
        try: os.mkdir("first")
        except FileExistsError:
            try: stub_gpu.allocate(50_000)
            except RuntimeError: Path("refused").touch(); raise
        else: stub_gpu.allocate(50_000)
        @pytest.mark.parametrize("n", range(2))
        def test_n(n):
            while not Path("refused").exists(): time.sleep(0.01)
            time.sleep(0.5)
    """)
    run = project.run()
    assert run.cell["counts"] == {"passed": 2}, run


def test_a_variable_that_is_read_through_a_helper_is_each_workers_own(project):
    project.matrix(workers=2, timeout=60)
    project.suite(f"""{MEETING}
    def setting(name): return os.environ.get(name)
    port = setting("MASTER_PORT")
    @pytest.mark.parametrize("n", range(2))
    def test_n(n): meet("both"); assert port == setting("MASTER_PORT")
    """)
    assert project.run().cell["counts"] == {"passed": 2}


def test_a_library_that_was_only_looked_for_is_not_imported_early(project):
    project.with_gpus("H100")
    project.env["PYTHONPATH"] += f":{project.root.parent / 'site'}"
    project.write("../site/triton/__init__.py", "import os; mode = os.environ.get('MODE')")
    project.matrix(isolate="test")
    project.suite("""
        import importlib.util
        if importlib.util.find_spec("triton"): os.environ["MODE"] = "interpret"
        import triton
        stub_gpu.init()
        @pytest.mark.parametrize("n", range(2))
        def test_n(n): assert triton.mode == "interpret"
    """)
    assert project.run().cell["counts"] == {"passed": 2}


def test_a_broken_conftest_is_not_blamed_on_the_watch_for_cuda(project):
    project.with_gpus("H100")
    project.matrix(workers=2)
    project.write("tests/conftest.py", "raise ValueError")
    assert "exited with code 4" in project.run().cell["reason"]


def test_a_test_that_skips_for_want_of_memory_in_company_runs_alone(project):
    project.with_gpus("H100")
    project.matrix(workers=2, timeout=60)
    project.suite(f"""{MEETING}
    @pytest.mark.parametrize("n", range(2))
    def test_large(n):
        try: stub_gpu.allocate(50_000)
        except RuntimeError: pytest.skip("Insufficient GPU memory")
        finally: meet("tried"); stub_gpu.free()
    @pytest.mark.skipif(True, reason="needs more memory")
    def test_marked(): pass
    """)
    run = project.run()
    assert (run.cell["counts"], run.results["test_marked"]["attempts"]) == ({"passed": 2, "skipped": 1}, 1)
