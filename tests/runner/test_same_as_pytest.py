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
