"""syrupy, in processes that each run only some of the tests."""

from support.plugins import in_two_shards, use_plugins

SUITE = """
    from syrupy.extensions.json import JSONSnapshotExtension
    @pytest.mark.parametrize("n", {cases})
    def test_amber(snapshot, n): assert snapshot == n; assert snapshot(name="named") == n
    @pytest.mark.parametrize("n", ["a/b", "c" * 300])
    def test_json(snapshot, n): assert snapshot.use_extension(JSONSnapshotExtension) == n
    class TestOther:
        def test_method(self, snapshot): assert snapshot == 1
"""


def snapshots(project):
    files = (path for path in (project.root / "tests/__snapshots__").rglob("*") if path.is_file())
    return {path.name: path.read_text() for path in files}


def test_snapshots_are_written_by_all_judged_by_their_names_and_deleted_only_by_one_that_saw_all(project):
    use_plugins(project, "syrupy")
    project.suite(SUITE.format(cases=range(6)))
    project.matrix(workers=3)
    assert project.run("--", "--snapshot-update").code == 0
    written = snapshots(project)
    assert project.call("tests", "--snapshot-update", program="pytest").code == 0
    assert (len(written), written) == (3, snapshots(project))

    project.matrix(isolate="test")
    assert in_two_shards(project).code == 0

    project.suite(SUITE.format(cases=range(5)))
    project.matrix()
    for part in (["--shard", "1/2"], ["--test", "tests/test_suite.py::TestOther"]):
        assert project.run(*part, "--", "--snapshot-update").code == 0
        assert snapshots(project) == written

    project.matrix(workers=2, isolate="test")
    run = project.run()
    named = [line.split()[0] for line in run.cell["detail"].splitlines() if line.endswith("test_suite.ambr")]
    assert (run.code, run.cell["counts"], named) == (1, {"passed": 8}, ["test_amber[5]", "test_amber[5][named]"]), run

    project.matrix()
    assert project.run("--", "--snapshot-update").code == 0
    assert "test_amber[5]" not in snapshots(project)["test_suite.ambr"]


def test_a_crash_loses_no_snapshot_and_a_failure_is_not_told_twice(project):
    use_plugins(project, "syrupy")
    project.suite("""
        def test_before(snapshot): assert snapshot == 1
        def test_crash(): os._exit(1)
        def test_after(snapshot): assert snapshot == 2
        def test_failure(): assert False
    """)
    run = project.run("--", "--snapshot-update")
    assert (run.cell["counts"], run.cell["reason"]) == ({"passed": 2, "crashed": 1, "failed": 1}, None)
    assert all(name in snapshots(project)["test_suite.ambr"] for name in ("test_before", "test_after"))
