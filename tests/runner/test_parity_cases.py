"""Small copies of what public suites do, where gpumatrix once gave other answers than plain pytest."""


def test_an_installed_test_keeps_its_id_when_pytest_puts_its_folder_on_the_path(project):
    project.env["PYTHONPATH"] = str(project.root.parent / "site")
    project.write("../site/library/__init__.py", "")
    for name in ("a", "b"):  # as in numpy, their folder is no package
        project.write(f"../site/library/tests/test_{name}.py", f"def test_{name}(): assert '{name}' == 'a'")
    project.matrix(tests=["library.tests.test_a", "library.tests.test_b"], args="--pyargs")
    run = project.run()
    assert [result["test"] for result in run.report["results"]] == [
        "library/tests/test_a.py::test_a",
        "library/tests/test_b.py::test_b",
    ]
    assert project.paste(run.results["test_b"]["repro"]).outcomes == {"test_b": "failed"}


def test_a_library_that_is_imported_ahead_leaves_the_warning_filters_that_it_would_under_pytest(project):
    project.env |= {"PYTHONPATH": str(project.root.parent / "site"), "PYTEST_PLUGINS": "scipy"}
    for library in ("numpy", "scipy"):
        project.write(f"../site/{library}.py", f"import warnings; warnings.filterwarnings('ignore', '{library}')")
    project.write("conftest.py", "def pytest_sessionfinish(): pass")
    project.suite("""
        import numpy, warnings
        @pytest.mark.parametrize("n", range(3))
        def test_n(n):
            with warnings.catch_warnings(record=True) as seen:
                warnings.warn("numpy was imported by a test")
                warnings.warn("scipy was imported as a plugin")
            with open("seen", "a") as file: print(*(str(warning.message)[:5] for warning in seen), sep="+", file=file)
    """)
    assert project.call("-q", program="pytest").code == 0
    project.matrix(isolate="test")
    assert project.run().code == 0
    assert project.lines("seen") == project.lines("seen")[:1] * 6


def test_standard_input_has_a_name_and_outlives_a_test_that_closes_it(project):
    project.suite("""
        def test_closes(): sys.stdin.name, sys.stdin.mode, sys.stdin.close()
        def test_asks(): assert not sys.stdin.isatty()
    """)
    assert project.run().cell["counts"] == {"passed": 2}


def test_a_forked_worker_writes_to_its_own_log_through_a_copy_that_was_made_on_import(project):
    project.matrix(isolate="test")
    project.suite("""
        copy = os.dup(2)
        @pytest.mark.parametrize("n", range(2))
        def test_n(n): assert not os.write(copy, b"through the copy %d" % (40 + n))
    """)
    run = project.run()
    assert [f"through the copy {40 + n}" in run.log(f"test_n[{n}]") for n in range(2)] == [True, True]


def test_the_garbage_collector_sees_what_was_made_on_import(either_way):
    """Hypothesis asks who refers to a library's random generator, and objects if nobody does."""
    either_way.matrix(workers=2)
    either_way.suite("""
        import gc, weakref
        class Model: pass
        kept, dropped = [Model()], [Model()]
        dropped[0].cycle = dropped[0]
        def test_referrers(): assert any(holder is kept for holder in gc.get_referrers(kept[0]))
        def test_objects(): assert any(thing is kept for thing in gc.get_objects())
        def test_freed():
            model = weakref.ref(dropped.pop())
            gc.collect()
            assert model() is None
    """)
    assert either_way.run().cell["counts"] == {"passed": 3}
