"""How workers start, and what they share."""

import subprocess
import sys

import pytest

from gpumatrix.agent.supervisor.child import Child
from gpumatrix.agent.supervisor.console import Console

PIDS = """
    def note(name):
        with open(name, "a") as file: print(os.readlink("/proc/self"), file=file)  # os.getpid rules out a fork
    note("imports")
    @pytest.mark.parametrize("n", range(3))
    def test_n(n): note("tests-" + __name__)
"""


@pytest.mark.parametrize(("isolate", "processes"), [("none", 1), ("file", 2), ("test", 6)])
def test_isolation_forks_one_collection(project, isolate, processes):
    project.matrix(isolate=isolate)
    project.suite(PIDS, "tests/test_a.py")
    project.suite(PIDS, "tests/test_b.py")
    assert project.run().code == 0
    assert len(set(project.lines("tests-test_a") + project.lines("tests-test_b"))) == processes
    assert len(set(project.lines("imports"))) == 1


@pytest.mark.parametrize(
    ("hazard", "reason"),
    [
        ("stub_gpu.init()", "tests/test_suite.py:5 starts CUDA on import"),
        (
            "import threading; threading.Thread(target=time.sleep, args=(99,), name='w', daemon=True).start()",
            "tests/test_suite.py:5 starts the thread w",
        ),
        ("data = open(__file__)", "test_suite.py was opened on import"),
        ("pytest_plugins = 'hooks'", "hooks has a pytest_sessionfinish hook"),
    ],
    ids=["cuda", "thread", "file", "hook"],
)
def test_a_suite_that_cannot_be_forked_collects_in_each_worker(project, hazard, reason):
    project.with_gpus("H100")
    project.matrix(isolate="test")
    project.write("hooks.py", "def pytest_sessionfinish(): pass")
    project.suite(f"    {hazard}\n{PIDS}\n    def test_gpu(): stub_gpu.allocate(1)")
    run = project.run()
    assert (run.code, reason in run.output, len(set(project.lines("imports")))) == (0, True, 4), run


@pytest.mark.parametrize(("library", "imports"), [("", 2), ("stub_gpu.init()", 5)], ids=["safe", "starts CUDA"])
def test_heavy_libraries_are_imported_once_more_as_the_suite_imported_them(project, library, imports):
    project.with_gpus("H100")
    project.env["PYTHONPATH"] += f":{project.root.parent / 'site'}"
    project.matrix(isolate="test")
    noting = "import os, stub_gpu\nmode = os.environ.get('MODE')\nwith open('heavy', 'a') as f: f.write('x\\n')\n"
    project.write("../site/triton/__init__.py", noting + library)
    project.write("conftest.py", "import os\nos.environ['MODE'] = 'interpret'\nimport triton")
    project.suite("""
        import triton
        stub_gpu.init()
        @pytest.mark.parametrize("n", range(4))
        def test_n(n): stub_gpu.allocate(1); assert triton.mode == "interpret"
    """)
    run = project.run()
    assert (run.code, len(project.lines("heavy"))) == (0, imports), run


def test_a_library_that_replaces_itself_is_imported_ahead_only_until_then(project):
    project.env["PYTHONPATH"] = str(project.root.parent / "site")
    project.matrix(isolate="test")
    slow = "import time\ntime.sleep(1.1)\nwith open('heavy', 'a') as f: f.write('x\\n')\nfirst = True"
    project.write("../site/transformers/__init__.py", slow)
    project.write("../site/transformers/models.py", "import sys\nsys.modules['transformers'] = type(sys)('second')")
    project.suite("""
        import transformers as held
        import transformers.models
        os.getpid()
        @pytest.mark.parametrize("n", range(3))
        def test_n(n): assert held.first
    """)
    assert project.run().cell["counts"] == {"passed": 3}
    assert len(project.lines("heavy")) == 2  # what came before is not imported yet again


def test_fixtures_are_set_up_and_torn_down_as_under_pytest(either_way):
    either_way.write(
        "tests/conftest.py",
        """
        import pytest
        def noting(scope):
            def fixture(request):
                with open("trace", "a") as file: print("up", scope, request.node.nodeid, file=file)
                yield
                with open("trace", "a") as file: print("down", scope, file=file)
            return pytest.fixture(scope=scope, autouse=True, name=scope + "_fixture")(fixture)
        a, b, c, d = map(noting, ["session", "module", "class", "function"])
        def pytest_runtest_teardown(item, nextitem):
            with open("trace", "a") as file: print("next", nextitem and nextitem.name, file=file)
        """,
    )
    for name in "ab":
        either_way.suite(
            "class TestX:\n  def test_1(self): time.sleep(0.15)\n  def test_2(self): pass\ndef test_3(): pass",
            f"tests/test_{name}.py",
        )
    assert either_way.call("tests", program="pytest").code == 0
    expected = either_way.lines("trace")
    (either_way.root / "trace").unlink()
    assert either_way.run().code == 0
    assert either_way.lines("trace") == expected


def test_tests_behind_a_slow_one_go_to_an_idle_worker(project):
    project.matrix(workers=2, timeout=60)
    project.suite("""
        @pytest.mark.parametrize("n", range(300))
        def test_n(n):
            with open("ran", "a") as file: print(n, file=file)
            while n == 100 and len(Path("ran").read_text().split()) < 300: time.sleep(0.02)
    """)
    run = project.run()
    assert (run.cell["counts"], sorted(map(int, project.lines("ran")))) == ({"passed": 300}, list(range(300)))


def test_forked_workers_keep_the_seed_and_get_their_own_folders_and_output(project):
    project.matrix(workers=2, isolate="test")
    project.suite("""
        import logging, random
        random.seed(1)
        log = logging.getLogger("x"); log.propagate = False; log.addHandler(logging.StreamHandler(sys.stderr))
        @pytest.mark.parametrize("n", range(3))
        def test_n(n, tmp_path_factory):
            with open("seen", "a") as file: print(random.random(), tmp_path_factory.getbasetemp(), file=file)
            log.warning(f"from {n}")
            assert False
    """)
    run = project.run()
    draws, folders = zip(*map(str.split, project.lines("seen")), strict=True)
    assert (set(draws), len(set(folders))) == ({"0.13436424411240122"}, len(folders))
    assert [run.results[f"test_n[{n}]"]["tries"][0]["output"].split()[-2:] for n in range(3)] == [
        ["from", str(n)] for n in range(3)
    ]


def test_auto_workers_run_everything_once(project):
    project.matrix(workers="auto")
    project.suite('@pytest.mark.parametrize("n", range(30))\ndef test_n(n): time.sleep(0.02)')
    run = project.run()
    assert (run.cell["counts"], {result["attempts"] for result in run.results.values()}) == ({"passed": 30}, {1})


def test_tests_in_an_installed_package_have_distinct_ids(project):
    project.env["PYTHONPATH"] = str(project.root.parent / "site")
    for name in ("__init__", "test_a", "test_b"):
        project.write(f"../site/library/{name}.py", "def test_same(): pass" * (name != "__init__"))
    project.matrix(tests=["library.test_a", "library.test_b"], args="--pyargs")
    ids = [result["test"] for result in project.run().report["results"]]
    assert ids == ["library/test_a.py::test_same", "library/test_b.py::test_same"]


def test_isolated_tests_of_one_xdist_group_never_overlap(project):
    project.matrix(workers=3, isolate="test")
    project.suite("""
        @pytest.mark.xdist_group("lock")
        @pytest.mark.parametrize("n", range(4))
        def test_n(n): os.mkdir("lock"); time.sleep(0.2); os.rmdir("lock")
    """)
    assert project.run().cell["counts"] == {"passed": 4}


def test_a_spare_that_is_given_up_before_its_birth_is_heard_of_ends(tmp_path):
    spare = Child(str(tmp_path / "spare"), on_message=None, observer=Console(host=None))
    fork_server = """if True:
        import os, sys
        from gpumatrix.agent import channel, reaper
        told = os.dup(1)
        if reaper.fork_under_reaper(sys.argv[1]):
            opened = channel.open_channel(sys.argv[1])
            os.write(told, b"born\\n")
            opened.next_order()
        os.wait()
    """
    with subprocess.Popen([sys.executable, "-c", fork_server, spare.folder], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"born\n"
            spare.discard()
            assert process.wait(30) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(("pipes", "forks"), [(2, True), (3, False)])
def test_only_what_nvml_opens_on_import_is_safe_to_fork(project, pipes, forks):
    project.with_gpus("H100")
    project.matrix(workers=2)
    project.suite(f"""
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        held = [os.eventfd(0), os.eventfd(0), *(os.pipe() for _ in range({pipes}))]
        def test_a(): stub_gpu.allocate(1)
    """)
    run = project.run()
    assert (run.code, "was opened on import" not in run.output) == (0, forks), run
