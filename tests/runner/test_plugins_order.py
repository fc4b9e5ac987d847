"""An order or a seed that a plugin or a conftest chooses is kept."""

import json
import signal

from support.plugins import in_two_shards, take_trace, use_plugins
from support.project import wait_for

NOTING = """
    import pytest
    from helpers import note
    @pytest.fixture(autouse=True)
    def noting(request): note(request.node.name)
"""


def test_one_worker_keeps_a_conftests_order_though_a_test_failed_last_time(project):
    use_plugins(project)
    project.with_gpus("H100")
    project.write("tests/conftest.py", NOTING + "    def pytest_collection_modifyitems(items): items.reverse()")
    project.suite("""
        @pytest.mark.xdist_group("ends")
        def test_a(): assert False
        def test_b(): pass
        @pytest.mark.needs_gpu(exclusive=True)
        def test_c(): pass
        @pytest.mark.xdist_group("ends")
        def test_d(): pass
    """)
    for _ in range(2):
        project.run()
        assert take_trace(project) == ["test_d", "test_c", "test_b", "test_a"]


def test_files_with_order_and_dependency_markers_stay_together_even_in_isolation(project):
    use_plugins(project, "pytest_order", "dependency")
    project.matrix(workers=3, isolate="test")
    project.write("tests/conftest.py", NOTING)
    project.suite("def test_first(): time.sleep(0.3); Path('made').touch()", "tests/test_z.py")
    project.suite(
        "@pytest.mark.order(after='test_z.py::test_first')\ndef test_second(): assert Path('made').exists()",
        "tests/test_y.py",
    )
    project.suite("""
        @pytest.mark.dependency()
        def test_sound(): time.sleep(0.3)
        @pytest.mark.dependency(name="broken")
        @pytest.mark.xfail
        def test_broken(): assert False
        @pytest.mark.dependency(depends=["test_sound"])
        def test_after_sound(): pass
        @pytest.mark.dependency(depends=["broken"])
        def test_after_broken(): pass
    """)
    run = project.run()
    unusual = {name: outcome for name, outcome in run.outcomes.items() if outcome != "passed"}
    assert (len(run.outcomes), unusual) == (6, {"test_broken": "xfailed", "test_after_broken": "skipped"})
    project.matrix(shards=4)
    shards = json.loads(project.call("plan", "--json", stderr=None).output)["shards"]
    assert sorted(len(shard["tests"]) for shard in shards if shard["tests"]) == [2, 4]


def test_a_test_that_runs_later_is_not_skipped_for_want_of_its_dependency(project):
    use_plugins(project, "dependency")
    project.matrix(workers=1)
    project.suite("def test_unrelated(): pass", "tests/test_a.py")
    project.suite("""
        @pytest.mark.dependency()
        def test_base(): pass
        def test_interrupted():
            if not os.path.exists("reached"): Path("reached").touch(); time.sleep(600)
        @pytest.mark.dependency(depends=["test_base"])
        def test_dependent(): assert False
        @pytest.mark.dependency()
        def test_last(): pass
    """)
    process = project.start("run", "--out", "out")
    wait_for((project.root / "reached").exists)
    # A result that is still on its way at Ctrl-C counts as missing.
    wait_for(lambda: sum('"event":"attempt"' in line for line in project.lines("out/events.jsonl")) == 2)
    process.send_signal(signal.SIGINT)
    assert project.finish(process).outcomes["test_dependent"] == "missing"
    resumed = project.run("--resume")
    assert resumed.outcomes["test_dependent"] == "failed", resumed
    again = [name for name, result in resumed.results.items() if result["attempts"] > 1]
    assert again == ["test_base"]
    failed = project.run("--failed")
    assert failed.outcomes == {"test_base": "passed", "test_dependent": "failed"}


def test_all_workers_and_shards_of_a_commit_draw_the_same_random_cases(project):
    use_plugins(project, "randomly", "each_collects")
    project.matrix(workers=2)
    project.suite("""
        import random
        from helpers import note
        @pytest.mark.parametrize("n", random.sample(range(10**9), 8))
        def test_n(n, pytestconfig): note(n, pytestconfig.option.randomly_seed); time.sleep(0.1)
    """)
    project.commit()
    merged = in_two_shards(project)
    cases, seeds = zip(*map(str.split, take_trace(project)), strict=True)
    assert (merged.code, merged.outcomes) == (0, {f"test_n[{n}]": "passed" for n in cases}), merged
    assert seeds == (str(int(merged.report["commit"][:7], 16)),) * 8
