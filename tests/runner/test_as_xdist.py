"""What is right under xdist is right with several workers."""

import json

import pytest

from support.marks import slow
from support.plugins import in_two_shards, take_trace, use_plugins

# Each test waits for the other, so that they are in two workers.
MEETING = """
    from helpers import note
    @pytest.mark.parametrize("n", range(2))
    def test_n(n, request):
        note(VALUE)
        while len(Path("trace").read_text().splitlines()) < 2: time.sleep(0.02)
"""


def in_each_worker(project, value, before=""):
    project.matrix(workers=2, timeout=60)
    project.suite(f"    {before}\n{MEETING.replace('VALUE', value)}")
    run = project.run()
    assert run.code == 0, run
    return run, take_trace(project)


@pytest.mark.parametrize(
    ("made", "deed"),
    [
        ("tempfile.mkdtemp(dir='.')", "makes a temporary file or folder"),
        ("os.getpid()", "reads its process id"),
        ("uuid.uuid4()", "draws a random number"),
        ("random.getrandbits(64)", "draws a random number"),
        ("random.Random().random()", "makes an unseeded generator"),
        ("numpy.random.default_rng().random()", "draws a random number"),
        ("(lambda s: (s.bind(('127.0.0.1', 0)), s.getsockname(), s.close())[1])(socket.socket())", "picks a port"),
    ],
)
def test_what_is_made_on_import_is_each_workers_own(project, made, deed):
    use_plugins(project)
    run, values = in_each_worker(project, "own", f"import numpy, random, socket, tempfile, uuid; own = {made}")
    assert (len(set(values)), f"{deed} on import" in run.output) == (2, True), run


@pytest.mark.parametrize("module", ["random", "numpy.random"])
@pytest.mark.parametrize(("seeding", "distinct"), [("pass", 2), ("{}.seed(1)", 1)])
def test_forks_draw_their_own_numbers_unless_the_suite_seeded_them(project, module, seeding, distinct):
    use_plugins(project)
    run, draws = in_each_worker(project, f"{module}.random()", f"import {module}; {seeding.format(module)}")
    assert (len(set(draws)), "collects for itself" in run.output) == (distinct, False), run


def test_a_seeded_generator_and_a_librarys_own_draws_do_not_rule_out_a_fork(project):
    use_plugins(project)
    project.env["PYTHONPATH"] += f":{project.root.parent / 'site-packages'}"
    project.write("../site-packages/styles.py", "import random\nlink, masks = random.getrandbits(24), random.Random()")
    run, draws = in_each_worker(project, "data.rand()", "import numpy, styles; data = numpy.random.RandomState(0)")
    assert (len(set(draws)), "collects for itself" in run.output) == (1, False), run


def test_workers_that_collect_draw_their_own_numbers_from_a_library_that_was_imported_ahead(project):
    use_plugins(project)
    project.matrix(workers=2, isolate="test")
    project.suite("""
        import numpy.random
        from helpers import note
        os.getpid()
        @pytest.mark.parametrize("n", range(4))
        def test_n(n): note(numpy.random.random())
    """)
    assert (project.run().code, len(set(take_trace(project)))) == (0, 4)


def test_a_fixture_finds_workerinput_in_a_fork(project):
    use_plugins(project)
    run, names = in_each_worker(project, "request.config.workerinput['workerid']")
    assert (sorted(names), "collects for itself" in run.output) == (["gw0", "gw1"], False), run


CONTROLLED = """
    import os, pytest
    def log(*words):
        with open("controller", "a") as file: print(*words, file=file)
    def pytest_configure(config):
        if not hasattr(config, "workerinput"):
            log("starts", "PYTEST_XDIST_WORKER" in os.environ)
            os.environ["SERVER"] = "up"
    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(node): node.workerinput["folder"] = "cache-" + node.gateway.id
    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(node): log("heard", node.workeroutput["said"])
    def pytest_sessionfinish(session):
        if hasattr(session.config, "workerinput"): session.config.workeroutput["said"] = "done"
        else: log("ends", len(session.config.pluginmanager.get_plugin("terminalreporter").stats["passed"]))
"""


def test_a_conftest_that_tells_workers_from_their_controller_gets_both(project):
    use_plugins(project)
    project.write("conftest.py", CONTROLLED)
    _, values = in_each_worker(project, "request.config.workerinput['folder'], os.environ['SERVER']")
    ours = sorted(values), project.lines("controller")
    assert ours == (["cache-gw0 up", "cache-gw1 up"], ["starts False", "heard done", "heard done", "ends 2"])
    (project.root / "controller").unlink()
    assert project.call("tests", "-p", "xdist", "-n2", program="pytest").code == 0
    assert (sorted(take_trace(project)), project.lines("controller")) == ours


def test_a_hook_can_judge_the_tests_of_all_workers(project):
    use_plugins(project)
    project.write(
        "conftest.py",
        """
        def pytest_terminal_summary(terminalreporter):
            if len(terminalreporter.stats.get("skipped", ())) > 1:
                terminalreporter.write_line("too many skips")
                terminalreporter._session.exitstatus = 9
        """,
    )
    project.matrix(workers=2, isolate="test")
    project.between_healthy_tests("def test_a(): pytest.skip()\ndef test_b(): pytest.skip()")
    run = project.run()
    assert (run.code, "too many skips" in run.cell["detail"]) == (1, True), run


@pytest.mark.parametrize(
    ("gpus", "group"),
    [(0, {"workers": 2}), (0, {"isolate": "test"}), (2, {})],
    ids=["workers", "isolate", "two GPUs"],
)
def test_the_files_that_plugins_write_hold_every_test(project, gpus, group):
    plugins = "pytest_jsonreport.plugin pytest_metadata.plugin pytest_html.plugin pytest_html.fixtures benchmark"
    if gpus:
        project.with_gpus(*["H100"] * gpus)
    before = project.env.get("PYTHONPATH", "")
    use_plugins(project, *plugins.split())
    project.env["PYTHONPATH"] += f":{before}"
    project.matrix(args="--json-report --html r.html --benchmark-json b.json", **group)
    for name in "abc":
        timed = f"def test_{name}(benchmark): benchmark.pedantic(time.sleep, (0.2,), rounds=2)"
        project.suite(timed, f"tests/test_{name}.py")
    project.suite("def test_red(): assert False\ndef test_crash(): os.abort()\ndef test_skip(): pytest.skip('no')")
    run = project.run()
    assert (run.cell["counts"], run.cell["reason"]) == ({"passed": 3, "failed": 1, "crashed": 1, "skipped": 1}, None)
    written = json.loads((project.root / ".report.json").read_text())
    counts = {"passed": 3, "failed": 2, "skipped": 1, "total": 6, "collected": 6}
    assert (written["summary"], written["exitcode"]) == (counts, 1)
    page = (project.root / "r.html").read_text()
    assert [name for name in run.outcomes if f"::{name}" not in page] == []
    timings = json.loads((project.root / "b.json").read_text())["benchmarks"]
    assert [(timing["name"], timing["stats"]["rounds"]) for timing in timings] == [(f"test_{n}", 2) for n in "abc"]


@pytest.mark.parametrize(("limit", "code"), [(4, 1), slow(5, 0)])
def test_warnings_are_added_up_over_workers_and_shards(project, limit, code):
    project.matrix(workers=2, args=f"--max-warnings {limit}")
    project.suite("""
        import warnings
        warnings.warn("on import")
        @pytest.mark.parametrize("n", "abcd")
        def test_n(n): warnings.warn(n)
    """)
    assert bool(project.call("tests", "--max-warnings", limit, program="pytest").code) == bool(code)
    merged = in_two_shards(project)
    assert (merged.code, merged.cell["reason"]) == (code, "5 warnings, and --max-warnings allows 4" if code else None)
