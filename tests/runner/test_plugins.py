"""A suite that leans on plugins and hooks gets plain pytest's outcomes, however it is spread."""

from collections import Counter

from support.plugins import in_two_shards, take_trace, under_plain_pytest, use_plugins

CONFTEST = """
    import pytest, pytest_forked
    from helpers import note

    # pytest-forked cannot send the reports of pytest 9.2 on its own.
    serialize = pytest_forked.serialize_report
    pytest_forked.serialize_report = lambda report: {
        **{key: value for key, value in serialize(report).items() if key != "_id"}, "nodeid": report.nodeid}

    @pytest.fixture(scope="session", params=[1, 2])
    def model(request):
        note("up model", request.param); yield; note("down model", request.param)

    class Case(pytest.Item):
        def runtest(self): assert self.name == "case_good"
    class Cases(pytest.File):
        def collect(self): return [Case.from_parent(self, name=name) for name in self.path.read_text().split()]
    def pytest_collect_file(parent, file_path):
        if file_path.suffix == ".cases": return Cases.from_parent(parent, path=file_path)

    def pytest_collection_modifyitems(items):
        items[:] = [item for item in items if item.name != "test_deselected"]
        for item in items:
            if item.name == "test_marked": item.add_marker(pytest.mark.xfail)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(item, call):
        report = (yield).get_result()
        if call.when == "call" and item.name == "test_pardoned": report.outcome = "passed"
        if call.when == "call" and item.name == "test_condemned": report.outcome, report.longrepr = "failed", "no"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(item):
        item.is_wrapped = True
        yield
"""
PACKAGE_CONFTEST = """
    import pytest
    from helpers import note
    @pytest.fixture(scope="package", autouse=True)
    def package():
        note("up package"); yield; note("down package")
"""
UNITTEST = '''
    import unittest
    from helpers import note
    def double(n):
        """
        >>> double(2)
        4
        """
        return 2 * n
    def setUpModule(): note("up module")
    def tearDownModule(): note("down module")
    class Sound(unittest.TestCase):
        @classmethod
        def setUpClass(cls): note("up class"); cls.addClassCleanup(note, "down class")
        def test_sub_test(self):
            for n in range(3):
                with self.subTest(n=n): self.assertNotEqual(n, 1)
        @unittest.expectedFailure
        def test_expected_failure(self): assert False
        @unittest.expectedFailure
        def test_unexpected_success(self): pass
    class Broken(unittest.TestCase):
        @classmethod
        def tearDownClass(cls): raise ValueError
        def test_class_teardown_error(self): pass
    def test_model_here(model): pass
'''
HOOKS_AND_PLUGINS = """
    from helpers import is_first
    from hypothesis import given, settings, strategies
    def test_model_there(model): pass
    def test_deselected(): assert False
    def test_marked(): assert False
    def test_pardoned(): assert False
    def test_condemned(): pass
    def test_wrapped(request): assert request.node.is_wrapped
    @settings(max_examples=3, database=None, deadline=None)
    @given(strategies.booleans())
    def test_hypothesis(value): assert value in (True, False)
    def test_mock(mocker):
        for name in ("os.getpid", "os.write", "time.monotonic", "builtins.open", "json.dumps"): mocker.patch(name)
    def test_benchmark(benchmark):
        benchmark.pedantic(list, rounds=2)
        assert benchmark.stats["rounds"] == 2
    @pytest.mark.flaky(reruns=1)
    def test_rerun(subtests):
        with subtests.test(): assert not is_first("tried")
"""
ASYNC = """
    import asyncio, pytest_asyncio
    from helpers import note
    @pytest_asyncio.fixture(scope="session", loop_scope="session")
    async def loop():
        note("up loop"); yield asyncio.get_running_loop(); note("down loop")
    @pytest.mark.asyncio(loop_scope="session")
    @pytest.mark.parametrize("n", range(2))
    async def test_asyncio(loop, n): assert loop is asyncio.get_running_loop()
    @pytest.fixture(scope="module")
    def anyio_backend(): return "asyncio"
    @pytest.fixture(scope="module")
    async def server(anyio_backend):
        note("up server"); yield; note("down server")
    @pytest.mark.parametrize("n", range(2))
    async def test_anyio(server, n): assert n
"""
# In two shards, a forked test is followed by one of another file, and not by its neighbour.
FORKED = """
    def test_unforked_{0}(): pass
    @pytest.mark.forked
    @pytest.mark.parametrize("n", range(3))
    def test_forked_{0}(n):
        print("the child's words")
        if n == 0: pytest.skip()
        if n == 1: os.kill(os.getpid(), signal.SIGKILL)
        assert False
    def test_last_{0}(): pass
"""


def test_every_way_of_running_gives_plain_pytests_outcomes_and_fixtures(project):
    plugins = "anyio asyncio benchmark pytest_forked pytest_mock rerunfailures xdist _hypothesis_pytestplugin"
    use_plugins(project, *plugins.split())
    project.write("pytest.ini", "[pytest]\naddopts = --doctest-modules")
    project.write("tests/conftest.py", CONFTEST)
    project.write("tests/all.cases", "case_good case_bad")
    project.write("tests/test_text.txt", ">>> 1 + 1\n3\n")
    project.write("tests/package/__init__.py", "")
    project.write("tests/package/conftest.py", PACKAGE_CONFTEST)
    project.write("tests/package/test_unittest.py", UNITTEST)
    project.suite(HOOKS_AND_PLUGINS, "tests/package/test_hooks.py")
    project.suite(ASYNC, "tests/test_async.py")
    for name in "ab":
        project.suite(FORKED.format(name), f"tests/test_forked_{name}.py")
    expected, fixtures = under_plain_pytest(project), take_trace(project)
    assert Counter(expected.values()) == {"passed": 18, "failed": 11, "skipped": 2, "xfailed": 2, "flaky": 1}

    ways = [{}, {"workers": 2}, {"workers": 2, "args": "-p each_collects"}, {"isolate": "test"}, {"shards": 2}]
    for way in ways:
        (project.root / "tried").unlink()
        project.matrix(**way)
        run = in_two_shards(project) if "shards" in way else project.run()
        assert (run.outcomes, run.cell["reason"]) == (expected, None), way
        assert ("each worker collects" in run.output) == ("args" in way), run
        assert all("the child's words" in run.results[f"test_forked_a[{n}]"]["tries"][0]["output"] for n in (1, 2))
        trace = take_trace(project)
        ups, downs = (Counter(line.split(" ", 1)[1] for line in trace if line.startswith(w)) for w in ("up", "down"))
        assert ups == downs and {*trace} == {*fixtures}, way
        assert way or trace == fixtures


def test_a_repeat_finds_doctests_and_methods_as_new(project):
    project.matrix(args="--doctest-modules")
    project.suite('''
        import unittest
        from hypothesis import given, settings, strategies
        def helper():
            """
            >>> helper()
            """
        class TestFresh:
            def test_instance(self): assert not vars(self); self.used = True
            @settings(database=None, deadline=None)
            @given(strategies.booleans())
            def test_given(self, value): pass
        class Unit(unittest.TestCase):
            def test_unit(self): assert not hasattr(self, "used"); self.used = True
    ''')
    run = project.run("--repeat", 2)
    assert [(result["outcome"], result["attempts"]) for result in run.results.values()] == [("passed", 2)] * 4, run


def test_a_pass_on_pytest_retrys_second_try_is_flaky(project):
    use_plugins(project, "pytest-retry")
    project.matrix(args="--retries 1")
    project.suite("from helpers import is_first\ndef test_n(): assert not is_first('tried')")
    assert project.run().outcomes == {"test_n": "flaky"}
