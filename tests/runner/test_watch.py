"""`run --watch`, in a real terminal."""

import os
import signal
import subprocess

import pytest
import yaml

from gpumatrix.runtimes.standby import _may_outdate
from support.containers import write_wheel
from support.marks import SLOW_IN_DOCKER
from support.project import wait_for
from support.terminal import Watch

# Stands in for a heavy library, and notes each time that it is really imported.
LIBRARY = """
import os
with open("imports.log", "a") as log:
    log.write("imported\\n")
PLATFORM, VERSION = os.environ.get("PLATFORM"), 1
"""


def with_library(project, folder="vendor/site-packages", **group):
    project.matrix(env={"PYTHONPATH": folder}, **group)
    project.write(".gitignore", "/vendor/\n")
    return project.write(f"{folder}/jax/__init__.py", LIBRARY)


def once_loaded(watch):
    """On a busy machine the library may be loaded only in the second round. Returns how often it was imported."""
    watch.enter()
    watch.round()
    return len(watch.project.lines("imports.log"))


@SLOW_IN_DOCKER
def test_the_daily_loop(anywhere):
    project = anywhere
    with_library(project)
    project.write("kernels.py", "ANSWER = 1")
    project.suite("""
        import jax, kernels
        def test_answer(): assert kernels.ANSWER == 2
        def test_writes(): Path("tests/result.txt").write_text(str(time.time()))
        def test_held():
            if os.path.exists("hold.log"):
                Path("held.log").touch()
                while os.path.exists("hold.log"): time.sleep(0.02)
    """)
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    with Watch(project) as watch:
        first = watch.round()
        assert first.outcomes == {"test_answer": "failed", "test_writes": "passed", "test_held": "passed"}
        assert "tests/result.txt changed during the round" in first.output
        imports, containers = once_loaded(watch), project.containers()

        for name in (".kernels.py.swp", "4913", "#kernels.py#", "vendor/ignored.py"):
            project.write(name, "x")
        still_red = watch.after_saving("kernels.py", "ANSWER = 3")
        assert "watch: kernels.py changed; running the failed tests" in still_red.output
        assert still_red.outcomes == {"test_answer": "failed"}

        # Of the same size and in the same second as the version whose bytecode was just cached.
        before = (project.root / "kernels.py").stat().st_mtime_ns
        draft = project.write("kernels.py~", "ANSWER = 2")
        os.utime(draft, ns=(before, before ^ 1))
        draft.rename(project.root / "kernels.py")
        green = watch.round()
        assert "Passed: 1 test ran" in green.output and "Passed: 3 tests ran" in green.output
        assert (len(project.lines("imports.log")), project.containers()) == (imports, containers)

        hold, held = project.write("hold.log", ""), project.root / "held.log"
        watch.type("a")
        wait_for(held.exists)
        watch.save("kernels.py", "ANSWER = 44")
        hold.unlink()
        assert watch.round().outcomes["test_answer"] == "failed"

        held.unlink()
        hold.touch()
        watch.type("a")
        wait_for(held.exists)
        watch.control("c")
        assert watch.round().report["interrupted"]
        assert (len(project.lines("imports.log")), project.containers()) == (imports, containers)

        watch.control("c")
        assert watch.finish().code == 130
    assert project.processes() == {}


def test_it_holds_nothing_of_a_gpu_while_it_waits(anywhere):
    project = anywhere
    fleet = project.with_gpus("H100")
    project.suite("""
        def test_takes_memory():
            stub_gpu.allocate(5000)
            subprocess.Popen([sys.executable, "-c", "import stub_gpu, time; stub_gpu.allocate(9); time.sleep(999)"])
            Path("running.log").touch()
            while os.path.exists("hold.log"): time.sleep(0.02)
    """)
    used = """
from gpumatrix.hardware.leases import Leases
from gpumatrix.hardware.monitor import Monitor
usage = Monitor().sample({0!r})
print(len(usage.processes), usage.free_mib, Leases().acquire({0!r}, "a test"))
""".format(*fleet.uuids)
    idle = fleet.python(used)
    assert idle.startswith("0 ") and idle.endswith("True")
    with Watch(project) as watch:
        assert watch.round().outcomes == {"test_takes_memory": "passed"}
        assert fleet.python(used) == idle

        (project.root / "running.log").unlink()
        hold = project.write("hold.log", "")
        watch.enter()
        wait_for((project.root / "running.log").exists)
        assert fleet.python(used).endswith("False")
        watch.control("c")
        watch.round()
        assert fleet.python(used) == idle

        hold.unlink()
        watch.enter()
        assert watch.round().cell["gpus"][0]["uuid"] == fleet.uuids[0]
        watch.type("q")
        assert watch.finish().code == 0
    assert project.processes() == {}


def test_a_library_is_imported_again_when_the_suite_would_get_another(project):
    library = with_library(project)
    project.write("conftest.py", "import os, jax\nos.environ['PLATFORM'] = 'cpu'")
    project.suite("import jax\ndef test_it(): assert (jax.PLATFORM, jax.VERSION) == ('cpu', 2), vars(jax)['PLATFORM']")
    with Watch(project) as watch:
        watch.round()
        once_loaded(watch)
        moved = watch.after_saving("conftest.py", "import os\nos.environ['PLATFORM'] = 'cpu'\nimport jax")
        assert "since PLATFORM has changed" in moved.output
        assert moved.results["test_it"]["message"].startswith("AssertionError: cpu")

        once_loaded(watch)
        library.write_text(LIBRARY.replace(", 1", ", 2"))
        watch.enter()
        assert watch.round().outcomes == {"test_it": "passed"}

        project.write("own/jax.py", "PLATFORM, VERSION = 'own', 3")
        conftest = "import os, sys\nos.environ['PLATFORM'] = 'cpu'\nsys.path.insert(0, 'own')\nimport jax"
        watch.round()
        assert "own" in watch.after_saving("conftest.py", conftest).results["test_it"]["message"]

        # Now the project is itself one of the heavy libraries.
        assert watch.after_saving("own/jax.py", "PLATFORM, VERSION = 'cpu', 2").outcomes == {"test_it": "passed"}


def test_a_kept_library_does_not_outlast_its_import_or_its_settings(project):
    with_library(project).write_text(LIBRARY + "SETTING = open('jax.cfg').read()")
    project.write("vendor/site-packages/jax/extra.py", "")
    project.write("jax.cfg", "first")
    project.write("helper.py", "import jax.extra")
    project.suite("import jax, helper\ndef test_it(): assert jax.extra")
    with Watch(project) as watch:
        watch.round()
        imports = once_loaded(watch)
        assert "SyntaxError" in watch.after_saving("helper.py", "def (").output
        assert watch.after_saving("helper.py", "from jax import extra").outcomes == {"test_it": "passed"}
        assert len(project.lines("imports.log")) == imports
        assert "no attribute 'extra'" in watch.after_saving("helper.py", "").results["test_it"]["message"]

        once_loaded(watch)
        late = "import os\ndef test_it(): os.environ['PLATFORM'] = 'late'; import jax; assert jax.PLATFORM == 'late'"
        assert watch.after_saving("tests/test_suite.py", late).outcomes == {"test_it": "passed"}

        watch.after_saving("tests/test_suite.py", "import jax\ndef test_it(): assert jax.SETTING == 'first'")
        once_loaded(watch)
        assert watch.after_saving("jax.cfg", "second").outcomes == {"test_it": "failed"}

        broken = watch.after_saving("conftest.py", "raise ValueError")
        assert broken.output.count("watch: ") == 2 and broken.statuses == {"cpu/unit": "failed"}


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["plugin.py", "src/plugin.py"])
def test_project_code_that_a_library_imports(project, plugin):
    with_library(project).write_text(LIBRARY + "try: from plugin import VERSION\nexcept ImportError: pass")
    project.write("pytest.ini", "[pytest]\npythonpath = src")
    project.write(plugin, "VERSION = 2")
    project.suite("import jax\ndef test_it(): assert jax.VERSION == 2")
    with Watch(project) as watch:
        for _ in range(3):
            assert watch.round().outcomes == {"test_it": "passed"}
            watch.enter()
        watch.round()
        assert "3 == 2" in watch.after_saving(plugin, "VERSION = 3").results["test_it"]["message"]


@pytest.mark.slow
def test_coverage_is_each_rounds_own_and_keeps_the_libraries(project):
    with_library(project, args="-p pytest_cov --cov=kernels")
    project.write("kernels.py", "def f():\n    return 1")
    project.suite("import jax, kernels\ndef test_it(): kernels.f()")
    with Watch(project) as watch:
        assert watch.round().report["coverage"]["percent"] == 100
        imports = once_loaded(watch)
        less = watch.after_saving("tests/test_suite.py", "import jax, kernels\ndef test_it(): pass")
        assert (less.report["coverage"]["percent"], len(project.lines("imports.log"))) == (50, imports)


@pytest.mark.parametrize(
    ("setup", "runs_again"),
    [
        ("export A=$HOME/a && mkdir -p a\n# a comment", False),
        ("pip install -q 'a>=1' \\\n -r tests/needs.txt; python -m pip install -e . https://example.org/a.whl", False),
        ("pip install .", True),
        ("uv pip install plugins/mine", True),
        ("export A=$(python -m tools.version)", True),
        ("export A=1\nmake", True),
    ],
)
def test_which_setups_may_depend_on_the_projects_code(setup, runs_again):
    assert _may_outdate(setup, "src/kernels.py") == runs_again


def test_mistakes_are_shown_and_setup_runs_again_only_where_it_may_matter(project):
    project.write("kernels.py", "")
    project.write("kernel.cu", "1")
    project.write("build.py", "import kernels\nprint(open('kernel.cu').read(), file=open('built.log', 'a'))")
    project.matrix(setup=["python build.py"])
    project.suite("import kernels\ndef test_it(): pass")
    matrix = (project.root / "matrix.yaml").read_text()
    with Watch(project) as watch:
        watch.round()
        assert "SyntaxError" in watch.after_saving("tests/test_suite.py", "def (").output
        assert watch.after_saving("tests/test_suite.py", "import kernels\ndef test_it(): pass").outcomes == {
            "test_it": "passed"
        }
        assert project.lines("built.log") == ["1"]

        watch.after_saving("kernel.cu", "2")
        watch.after_saving("kernels.py", "x = 1")
        watch.enter()
        watch.round()
        assert project.lines("built.log") == ["1", "2", "2", "2"]

        broken = watch.after_saving("matrix.yaml", matrix + "grups: {}\n")
        assert 'Did you mean "groups"' in broken.output
        assert not (broken.out / "report.json").exists()
        assert watch.after_saving("matrix.yaml", matrix.replace("unit", "other")).statuses == {"cpu/other": "passed"}
        assert project.lines("built.log") == ["1", "2", "2", "2", "2"]

        project.suite("def test_it(): Path('running.log').touch(); time.sleep(999)")
        wait_for((project.root / "running.log").exists)
        watch.child.kill(signal.SIGTERM)
        assert watch.finish().code == 130
    assert project.processes() == {}


def test_through_nox_ctrl_c_stops_only_the_round(project):
    project.write("noxfile.py", "import gpumatrix.nox\ngpumatrix.nox.sessions()")
    project.suite("def test_it(): Path('running.log').touch(); time.sleep(999)")
    with Watch(project, "--", "--watch", "--out", "out", program="nox") as watch:
        wait_for((project.root / "running.log").exists)
        watch.control("c")
        assert watch.round().report["interrupted"]
        assert watch.after_saving("tests/test_suite.py", "def test_it(): pass").outcomes == {"test_it": "passed"}
        watch.type("q")
        assert watch.finish().code == 0


@pytest.mark.parametrize("flags", [["--resume"], ["--target", "absent"]])
def test_a_mistake_that_no_save_mends_ends_it(project, flags):
    assert project.run("--watch", *flags).code == 2


@pytest.mark.slow
def test_new_requirements_get_a_new_image(anywhere):
    project = anywhere
    write_wheel(project.root / "wheels", "helper")
    project.write("requirements.txt", "")
    top = yaml.safe_load((project.root / "matrix.yaml").read_text())
    project.matrix({"image": {**top.get("image", {}), "requirements": "requirements.txt"}})
    project.suite("def test_it(): import helper")
    with Watch(project) as watch:
        assert watch.round().outcomes == {"test_it": "failed"}
        mended = watch.after_saving("requirements.txt", "./wheels/helper-1.0-py3-none-any.whl")
        assert mended.outcomes == {"test_it": "passed"}
        assert len(project.containers()) == bool(project.base_image)
        watch.type("q")
        assert watch.finish().code == 0


@pytest.mark.slow
def test_a_server_of_setups_is_not_kept(project):
    project.matrix(setup=["sleep 999 &"])
    project.suite("def test_it(): pass")
    with Watch(project) as watch:
        assert watch.round().outcomes == {"test_it": "passed"}
        assert list(project.processes()) == [watch.child.pid]


@pytest.mark.slow
def test_several_workers_and_tests_that_rewrite_code(project):
    with_library(project, workers=2)
    project.write("conftest.py", "def pytest_sessionfinish(): pass")
    project.suite("""
        import jax
        @pytest.mark.parametrize("n", range(4))
        def test_it(n, testrun_uid):
            assert testrun_uid == os.environ["PYTEST_XDIST_TESTRUNUID"]
            print(testrun_uid, file=open("ids.log", "a"))
            Path("tests/generated.py").write_text(f"# {time.time()}")
    """)
    with Watch(project) as watch:
        settled = watch.round()
        assert set(settled.outcomes.values()) == {"passed"}
        assert len(set(project.lines("ids.log"))) == settled.output.count("Passed:") == 2


@pytest.mark.slow
def test_a_kept_server_hides_no_trouble_at_exit_and_no_object(project):
    with_library(project)
    # As gcov writes its counts.
    source = '#include <stdio.h>\n__attribute__((destructor)) void f() { fputs("x\\n", fopen("ends.log", "a")); }'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", project.root / "../counted.so"], input=source.encode())
    project.suite("""
        import gc, jax
        ctypes.CDLL("../counted.so")
        left_open = open("unflushed.log", "w")
        def test_it():
            jax.held = held = []
            assert any(found is vars(jax) for found in gc.get_referrers(held))
            left_open.write("written")
            if os.path.exists("crash.log"):
                libc = ctypes.CDLL(None)
                libc["__cxa_atexit"](libc.abort, None, None)
    """)
    with Watch(project) as watch:
        watch.round()
        once_loaded(watch)
        watch.enter()
        assert watch.round().statuses == {"cpu/unit": "passed"}
        assert project.lines("unflushed.log") == ["written"]
        assert len(project.lines("ends.log")) == 3
        project.write("crash.log", "")
        watch.enter()
        assert "SIGABRT" in watch.round().cell["reason"]


def test_a_debugger_and_live_output_work_in_every_round(project):
    with_library(project)
    project.write("kernels.py", "ANSWER = 1")
    project.suite("import jax, kernels\ndef test_it(): print('it is', kernels.ANSWER); assert kernels.ANSWER == 3")
    with Watch(project, "run", "--watch", "--out", "out", "--pdb", "-s") as watch:
        for answer, command in ((1, "c"), (2, "q")):
            assert f"it is {answer}" in watch.wait_for(r"\(Pdb\) ")
            watch.enter("p kernels.ANSWER * 111")
            watch.wait_for(str(answer * 111))
            watch.enter(command)
            assert watch.round().outcomes == {"test_it": "failed"}
            watch.save("kernels.py", f"ANSWER = {answer + 1}")
        assert watch.round().outcomes == {"test_it": "passed"}
        watch.type("q")
        assert watch.finish().code == 0


@pytest.mark.slow
def test_under_apptainer(in_apptainer):
    project = in_apptainer
    with_library(project)
    project.suite("import jax\ndef test_it(): assert 0")
    with Watch(project, "run", "--watch", "--out", "out", "--runtime", "apptainer") as watch:
        assert watch.round().outcomes == {"test_it": "failed"}
        imports = once_loaded(watch)
        mended = watch.after_saving("tests/test_suite.py", "import jax\ndef test_it(): pass")
        assert (mended.outcomes, len(project.lines("imports.log"))) == ({"test_it": "passed"}, imports)
        watch.control("c")
        assert watch.finish().code == 130
    assert project.processes() == {}
