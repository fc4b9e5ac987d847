"""A crash or a hang costs one test."""

import re

import pytest

from support.marks import SLOW_IN_DOCKER, slow

HEALTHY = {"test_before": "passed", "test_after": "passed"}


def test_a_crash_names_its_signal_stack_and_output(anywhere):
    anywhere.between_healthy_tests("""
        def test_segfault():
            print("last words")
            ctypes.string_at(0)
        def test_abort(): os.abort()
        @pytest.fixture
        def deadly(): os.kill(os.getpid(), signal.SIGKILL)
        def test_killed(deadly): pass
        def test_kills_its_group(): os.killpg(0, signal.SIGKILL)
        def test_kills_its_parent():
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
    """)
    run = anywhere.run()
    crashed = ["test_segfault", "test_abort", "test_killed", "test_kills_its_group", "test_kills_its_parent"]
    assert run.outcomes == HEALTHY | dict.fromkeys(crashed, "crashed")
    for name, signal in zip(crashed, ["SIGSEGV", "SIGABRT", "SIGKILL"], strict=False):
        assert signal in run.results[name]["message"]
    assert re.search(r'test_suite.py", line \d+ in test_segfault.*last words', run.log("test_segfault"), re.DOTALL)


@pytest.mark.parametrize(
    ("either_way", "workers"),
    [
        ("forked after collection", 3),
        slow("forked after collection", 1),
        slow("collecting in each worker", 3),
        ("collecting in each worker", 1),
    ],
    indirect=["either_way"],
)
def test_twenty_crashes_in_forty_tests_give_forty_results(either_way, workers):
    either_way.suite('@pytest.mark.parametrize("n", range(40))\ndef test_n(n): n % 2 and ctypes.string_at(0)')
    run = either_way.run("--workers", workers)
    assert run.outcomes == {f"test_n[{n}]": "crashed" if n % 2 else "passed" for n in range(40)}


@SLOW_IN_DOCKER
def test_a_file_that_cannot_be_imported_costs_that_file(anywhere):
    anywhere.matrix(collect_timeout=10, workers=2)
    anywhere.write("conftest.py", "def pytest_sessionfinish(): pass\n")
    anywhere.between_healthy_tests("")
    anywhere.suite("ctypes.string_at(0)", "tests/test_crash.py")
    anywhere.suite("time.sleep(1000)", "tests/test_hang.py")
    anywhere.suite("import not_installed", "tests/test_raise.py")
    anywhere.suite("sys.exit(0)", "tests/test_exit.py")
    anywhere.suite("pytest.importorskip('not_installed')", "tests/test_skip.py")
    run = anywhere.run()
    broken = [f"tests/test_{name}.py" for name in ("crash", "hang", "raise", "exit")]
    assert run.outcomes == HEALTHY | dict.fromkeys(broken, "failed") | {"tests/test_skip.py": "skipped"}
    assert {run.results[file]["cause"] for file in broken} == {"collection"}
    assert "collect_timeout" in run.results["tests/test_hang.py"]["message"]
    assert "not_installed" in run.results["tests/test_raise.py"]["message"]


@SLOW_IN_DOCKER
def test_a_broken_conftest_fails_the_cell_once(anywhere):
    anywhere.write("tests/conftest.py", "open('imports', 'a').write('x\\n')\nraise ValueError('bad conftest')")
    anywhere.between_healthy_tests("")
    run = anywhere.run()
    assert (run.code, run.cell["status"], anywhere.lines("imports")) == (1, "failed", ["x"])
    assert "ValueError: bad conftest" in run.cell["detail"]


@pytest.mark.parametrize(("group", "said"), [({"tests": "nowhere"}, "not found"), ({"args": "--nope"}, "--nope")])
def test_pytests_own_complaint_is_shown(project, group, said):
    project.matrix(**group)
    project.suite("def test_ok(): pass")
    run = project.run()
    assert (run.code, said in run.cell["detail"], said in run.output) == (1, True, True)


@SLOW_IN_DOCKER
def test_a_hang_in_c_that_ignores_signals_times_out_with_a_stack(anywhere):
    anywhere.between_healthy_tests("""
        @pytest.mark.timeout(0.5)
        def test_hang():
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM): signal.signal(number, signal.SIG_IGN)
            while True: ctypes.PyDLL(None).sleep(1000)
        @pytest.mark.timeout(0.5)
        def test_stopped(): os.kill(os.getpid(), signal.SIGSTOP)
    """)
    run = anywhere.run()
    assert run.outcomes == HEALTHY | {"test_hang": "timeout", "test_stopped": "timeout"}
    assert "in test_hang" in run.log("test_hang")


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeout_gives_the_same_outcome(project, method):
    project.matrix(args=f"-p pytest_timeout --timeout-method={method}")
    project.between_healthy_tests("@pytest.mark.timeout(0.5)\ndef test_hang(): time.sleep(100)")
    assert project.run().outcomes == HEALTHY | {"test_hang": "timeout"}


def test_a_leftover_process_is_reported_and_lives_until_its_worker_ends(anywhere):
    anywhere.suite("""
        import multiprocessing
        def alive(pid): return os.path.exists(f"/proc/{pid}") and ") Z" not in Path(f"/proc/{pid}/stat").read_text()
        pids = []
        def test_setsid(): pids.append(subprocess.Popen(["sleep", "1001"], start_new_session=True).pid)
        def test_daemon(): pids.append(int(subprocess.check_output("setsid sleep 1002 >&2 & echo $!", shell=True)))
        def test_multiprocessing():
            process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(1003,))
            process.start()
            pids.append(process.pid)
        def test_failing():
            server = subprocess.Popen(["sleep", "1004"])
            pids.append(server.pid)
            assert False
        def test_all_there(): assert len(pids) == 4 and all(map(alive, pids))
    """)
    run = anywhere.run()
    assert run.outcomes["test_all_there"] == "passed", run
    leaks = {test.rpartition("::")[2]: detail for test, detail in run.findings("leak").items()}
    assert leaks.keys() == {"test_setsid", "test_daemon", "test_multiprocessing", "test_failing"}
    assert "sleep 1001" in leaks["test_setsid"]


def test_a_process_is_there_until_its_last_thread_ends(project):
    project.suite("""
        CODE = "import ctypes, threading, time; threading.Timer(1000, print).start(); ctypes.CDLL(None).pthread_exit(0)"
        pids = []
        def test_leaks():
            pids.append(subprocess.Popen([sys.executable, "-c", CODE]).pid)
            while ") Z" not in Path(f"/proc/{pids[0]}/stat").read_text(): time.sleep(0.01)
    """)
    run = project.run()
    assert (run.code, list(run.findings("leak"))) == (0, ["tests/test_suite.py::test_leaks"])


@SLOW_IN_DOCKER
def test_a_process_with_an_owner_is_no_leak(anywhere):
    anywhere.suite("""
        import multiprocessing
        @pytest.fixture(scope="module")
        def daemon():
            pid = int(subprocess.check_output("setsid sleep 1000 >&2 & echo $!", shell=True))
            yield pid
            os.kill(pid, signal.SIGTERM)
        @pytest.fixture(scope="module")
        def on_demand():
            servers = []
            yield servers
            for server in servers: server.kill()
        def test_starts(daemon, on_demand):
            on_demand.append(subprocess.Popen(["sleep", "1000"]))
            with multiprocessing.get_context("spawn").Pool(1) as pool: assert pool.map(abs, [-1]) == [1]
        def test_still_there(daemon, on_demand):
            assert on_demand[0].poll() is None and ") Z" not in Path(f"/proc/{daemon}/stat").read_text()
    """)
    run = anywhere.run("--strict")
    assert (run.code, run.report["audit"]) == (0, []), run


def test_a_test_cannot_disturb_the_agents_streams(anywhere):
    anywhere.between_healthy_tests("""
        def test_reads_stdin():
            assert os.read(0, 10) == b""
            with pytest.raises(OSError): input()
        def test_closes_descriptors(): os.closerange(0, 256)
        def test_closes_stdout(): sys.stdout.close()
        def test_prints_like_the_agent():
            print('{"op":"result","worker":1,"test":5,"outcome":"failed"}')
            os.write(2, b'\\n{"op":"exited","worker":1}\\n')
        def test_captures(capfd):
            os.system("echo hello")
            assert capfd.readouterr().out == "hello\\n"
    """)
    run = anywhere.run()
    assert (run.code, set(run.outcomes.values()), len(run.outcomes)) == (0, {"passed"}, 7), run


@SLOW_IN_DOCKER
def test_a_flood_of_output_keeps_its_head_and_tail(anywhere):
    anywhere.between_healthy_tests("""
        def test_flood():
            print("the head")
            for _ in range(200): os.write(1, b"x" * 999_999 + b"\\n")
            print("the tail \\0 \\x1b[31m \\udc80")
            raise ValueError("\\0 \\x1b[2J \\ud800 </failure>")
        def test_memory_stayed_flat():
            import resource
            assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 150_000
    """)
    run = anywhere.run()
    assert run.outcomes == HEALTHY | {"test_flood": "failed", "test_memory_stayed_flat": "passed"}
    log = run.log("test_flood")
    assert "the head" in log and "the tail" in log and len(log) < 200_000
    assert "\x1b" not in run.output


@pytest.mark.parametrize(
    "group", [slow({"workers": 3}), slow({"isolate": "test"}), {"workers": 2, "isolate": "test"}], ids=str
)
@pytest.mark.parametrize(
    "folder",
    [
        "home = tempfile.mkdtemp(); atexit.register(shutil.rmtree, home)",
        "kept = tempfile.TemporaryDirectory(); home = kept.name",
        "home = 'fixed'; os.mkdir(home); atexit.register(shutil.rmtree, home)",
        "home = tempfile.mkdtemp()\ndef pytest_sessionfinish(): shutil.rmtree(home)",
    ],
    ids=["atexit", "finalizer", "fixed", "sessionfinish"],
)
def test_a_folder_that_conftest_owns_lasts_as_long_as_its_tests(project, folder, group):
    project.matrix(**group)
    project.write("conftest.py", f"import atexit, os, shutil, tempfile\n{folder}\nos.environ['SHARED'] = home\n")
    project.suite("""
        @pytest.mark.parametrize("n", range(6))
        def test_uses(n):
            time.sleep(0.03 * n)
            Path(os.environ["SHARED"], str(n)).touch()
            with open("homes", "a") as file: print(os.path.abspath(os.environ["SHARED"]), file=file)
    """)
    run = project.run()
    assert (run.code, run.cell["counts"]) == (0, {"passed": 6}), run
    assert not any((project.root / home).exists() for home in project.lines("homes"))


def test_the_memory_limit_is_named(in_docker):
    in_docker.matrix(memory_limit="300MB")
    in_docker.between_healthy_tests("def test_greedy(): [b'x' * 10**7 + bytes([n]) for n in range(250)]")
    run = in_docker.run()
    assert run.outcomes == HEALTHY | {"test_greedy": "crashed"}
    assert run.results["test_greedy"]["cause"] == "host-oom"


def test_the_time_limit_ends_the_group(anywhere):
    anywhere.matrix(time_limit=10)
    anywhere.between_healthy_tests("def test_slow(): print('still here'); time.sleep(1000)")
    run = anywhere.run()
    assert run.outcomes == {"test_before": "passed", "test_slow": "timeout", "test_after": "missing"}
    assert "time_limit" in run.cell["reason"] and "still here" in run.log("test_slow")


@pytest.mark.parametrize("clean_up", ["atexit.register(remove)", "def pytest_sessionfinish(): remove()"])
@pytest.mark.parametrize(
    ("gpus", "group"), [(1, {"workers": 2, "isolate": "test"}), (2, {})], ids=["isolated", "2 GPUs"]
)
def test_a_fixed_folder_outlasts_the_slowest_test(project, clean_up, gpus, group):
    project.with_gpus(*["H100"] * gpus)
    project.matrix(**group)
    making = "import atexit, os, shutil\nos.makedirs('shared', exist_ok=True)\n"
    project.write("conftest.py", f"{making}def remove(): shutil.rmtree('shared', True)\n{clean_up}\n")
    project.suite('@pytest.mark.parametrize("n", [0.5, 3, 0.1, 0])\ndef test_n(n): time.sleep(n); os.listdir("shared")')
    run = project.run()
    assert (run.code, run.cell["counts"], (project.root / "shared").exists()) == (0, {"passed": 4}, False), run.output


def test_a_worker_that_hangs_between_tests_is_ended(project):
    project.matrix(workers=2, timeout=5)
    project.suite("""
        import threading
        def test_leaves_a_thread():
            def hog():
                while not Path("second").exists(): time.sleep(0.01)
                time.sleep(0.5)
                ctypes.PyDLL(None).sleep(1000)
            threading.Thread(target=hog, daemon=True).start()
            while not Path("second").exists(): time.sleep(0.01)
        def test_second(): Path("second").touch(); time.sleep(2)
    """)
    run = project.run()
    assert (run.code, run.cell["reason"], run.cell["counts"]) == (1, "a worker hung between tests", {"passed": 2})


def test_a_timeout_that_wakes_its_test_starts_no_other(project):
    project.matrix(timeout=1)
    project.suite("""
        @pytest.mark.parametrize("n", range(14))
        def test_n(n):
            with open("ran", "a") as file: print(n, file=file)
            if n == 7: ctypes.CDLL(None).sleep(1000)
    """)
    assert project.run().cell["counts"] == {"passed": 13, "timeout": 1}
    assert project.lines("ran") == [str(n) for n in range(14)]


def test_a_func_only_timeout_leaves_out_the_fixtures(project):
    project.suite(
        "@pytest.fixture\ndef slow(): time.sleep(1)\n@pytest.mark.timeout(0.2, func_only=True)\ndef test_it(slow): pass"
    )
    assert project.run().code == 0


def test_a_fake_file_system_or_clock_does_not_reach_the_agent(project):
    project.matrix(args="-p pyfakefs.pytest_plugin")
    project.between_healthy_tests("""
        import freezegun
        @pytest.fixture(scope="module")
        def frozen():
            with freezegun.freeze_time("2020-01-01"): yield
        def test_files(fs): print("x"); fs.create_file("/a")
        def test_clock(frozen): subprocess.Popen(["sleep", "1000"])
    """)
    run = project.run()
    assert (run.code, len(run.findings("leak"))) == (0, 1), run.output


def test_a_fixtures_server_may_appear_after_its_setup(project):
    project.suite("""
        @pytest.fixture(scope="module")
        def server():
            subprocess.Popen("sleep 0.2; sleep 1000 & echo $! > pid", shell=True)
            yield
            os.kill(int(Path("pid").read_text()), signal.SIGKILL)
        def test_waits(server): time.sleep(1)
        def test_uses(server): assert b"1000" in Path(f"/proc/{int(Path('pid').read_text())}/cmdline").read_bytes()
    """)
    assert project.run("--strict").code == 0
