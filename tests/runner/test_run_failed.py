"""`--failed` remembers each red or missing test until it passes."""

import shutil
from pathlib import Path

import pytest

from support.project import wait_for

FOUR = """
    @pytest.mark.parametrize("name", "abcd")
    def test_it(name):
        Path(os.environ["GPUMATRIX_ARTIFACTS"], "seen.txt").write_text(name)
        assert name in os.environ.get("FIXED", ""), f"{name} is broken"
    def test_healthy(): pass
"""


def cases(outcome, names):
    return {f"test_it[{name}]": outcome for name in names}


def test_a_repro_command_clears_only_its_own_test_and_the_other_logs_stay(project):
    project.suite(FOUR)
    first = project.call("run", out=".gpumatrix/run")
    logs = {name: first.out / first.results[f"test_it[{name}]"]["tries"][0]["log"] for name in "abcd"}
    project.env["FIXED"] = "a"
    assert project.paste(first.results["test_it[a]"]["repro"]).code == 0
    assert [name for name, log in logs.items() if log.exists()] == list("bcd")
    assert "b is broken" in logs["b"].read_text()

    project.env["FIXED"] = "ab"
    again = project.call("run", "--failed", out=".gpumatrix/run")
    assert (again.code, again.outcomes) == (1, cases("passed", "b") | cases("failed", "cd"))
    assert again.log("test_it[c]").count("=====") == 1
    project.env["FIXED"] = "abcd"
    assert project.call("run", "--failed", out=".gpumatrix/run").outcomes == cases("passed", "cd")
    assert project.call("run", "--failed", out=".gpumatrix/run").outcomes == {}
    assert not (first.out / "gpumatrix-logs").exists()


def test_no_narrower_run_makes_it_forget(project):
    project.matrix({"groups": {"unit": {"tests": "tests"}, "other": {"commands": ["true"]}}})
    project.suite(FOUR)
    project.run()
    for each in (
        "--group other",
        "-- -k healthy",
        "--failed -- -k zzz",
        "--failed -- -x",
        "--shard 2/3",
        "--target x",
    ):
        project.run(*each.split())
    assert project.run("--failed").outcomes == cases("failed", "abcd")


def test_missing_tests_are_run_and_a_killed_run_loses_nothing(project):
    project.suite("""
        def test_before(): pass
        def test_red(): assert False
        def test_blocks():
            if "BLOCK" in os.environ: Path("blocked").touch(); time.sleep(600)
        def test_after(): pass
        def test_skips(): pytest.skip("always")
    """)
    project.env["BLOCK"] = "1"
    for arguments in ([], ["--test", "tests/test_suite.py::test_blocks"]):
        process = project.start("run", "--out", "out", *arguments)
        wait_for((project.root / "blocked").exists)
        wait_for(lambda: arguments or '"outcome":"failed"' in "".join(project.lines("out/events.jsonl")))  # noqa: B023
        process.kill()
        project.finish(process)
        wait_for(lambda: not project.processes())
        (project.root / "blocked").unlink()
    del project.env["BLOCK"]
    expected = {"test_red": "failed", "test_blocks": "passed", "test_after": "passed", "test_skips": "skipped"}
    assert project.run("--failed").outcomes == expected
    assert project.run("--failed").outcomes == {"test_red": "failed"}


def test_a_skip_clears_no_failure(project):
    project.suite("def test_it():\n    if 'SKIP' in os.environ: pytest.skip('no')\n    assert False")
    project.run()
    project.env["SKIP"] = "1"
    assert project.run("--failed").code == 3
    del project.env["SKIP"]
    assert project.run("--failed").outcomes == {"test_it": "failed"}


def test_a_case_is_found_again_by_its_values_whatever_its_id(project):
    project.matrix(secrets="TOKEN")
    project.env["TOKEN"] = "hunter-two"
    project.suite("""
        import random
        class Named:
            def __init__(self, name): self.name = name
        @pytest.mark.parametrize("n", range(3), ids=lambda _: str(time.time_ns()))
        def test_timed(n): assert n != 1
        @pytest.mark.parametrize("token", [os.environ["TOKEN"], "other"])
        def test_masked(token): assert token == "other"
        @pytest.mark.parametrize("value", [Named(n) for n in random.sample(range(30), 30)])
        def test_shuffled(value): assert value.name != 7
        @pytest.mark.parametrize("n, seed", [(n, random.random()) for n in range(2)])
        def test_random(n, seed): assert n
    """)
    assert project.run().cell["counts"] == {"passed": 33, "failed": 4}
    for _ in range(2):
        run = project.run("--failed")
        assert run.cell["counts"] == {"failed": 4, "passed": 1}, run
    assert "hunter-two" not in (run.out / "events.jsonl").read_text()


def test_a_renamed_failure_is_not_taken_for_fixed(project):
    project.suite("def test_old(): assert False\ndef test_other(): assert False")
    project.run()
    project.suite("def test_new(): assert False\ndef test_other(): pass")
    run = project.run("--failed")
    assert (run.code, "test_old has not passed in cpu/unit" in run.report["problems"][0]) == (3, True), run
    assert project.run("--test", "tests/test_suite.py").code == 1
    assert project.run("--failed").outcomes == {"test_new": "failed"}


def test_a_file_that_did_not_import_stands_until_all_its_tests_have_run(project):
    tests = "def test_good(): pass\ndef test_bad(): assert False"
    project.suite("def test_elsewhere(): pass", "tests/test_other.py")
    project.suite(f"import not_installed\n{tests}")
    project.run()
    assert project.run("--failed").outcomes == {"tests/test_suite.py": "failed"}
    project.suite(tests)
    assert project.run("--test", "tests/test_suite.py::test_good").code == 0
    assert project.run("--failed").outcomes == {"test_good": "passed", "test_bad": "failed"}
    assert project.run("--failed").outcomes == {"test_bad": "failed"}


def test_a_cell_that_failed_as_a_whole_and_a_script_run_whole(project):
    unit = {"tests": "tests", "setup": ["test -e ready"]}
    project.matrix({"groups": {"unit": unit, "script": {"commands": ["true", "test -e ready"]}}})
    project.suite("def test_a(): pass\ndef test_b(): pass")
    assert project.run().code == 1
    project.write("ready", "")
    assert project.run("--test", "tests/test_suite.py::test_a").code == 0
    run = project.run("--failed")
    assert (run.code, run.outcomes.keys()) == (0, {"test_a", "test_b", "true", "test -e ready"})
    assert project.run("--failed").outcomes == {}


def test_a_shards_failures_are_not_split_again(project):
    project.suite(FOUR)
    red = {name: "failed" for name, outcome in project.run("--shard", "1/2").outcomes.items() if outcome == "failed"}
    assert len(red) == 2
    for _ in range(2):
        assert project.run("--shard", "1/2", "--failed").outcomes == red


@pytest.mark.slow
def test_very_many_failures_run_and_nothing_else(project):
    project.suite("def test_ok(): pass\n" + "".join(f"def test_{n}(): assert False\n" for n in range(210)))
    project.run("--", "--tb=no")
    assert project.run("--failed", "--", "--tb=no").cell["counts"] == {"failed": 210}


def test_a_failure_on_a_gpu_that_is_gone_is_not_green(project):
    project.with_gpus("H100")
    project.matrix({"targets": {"hopper": {"gpu": "hopper"}, "cpu": {"gpu": "none"}}})
    project.suite("def test_it(): assert 'FIXED' in os.environ")
    project.run()
    project.env |= {"FIXED": "1", "CUDA_VISIBLE_DEVICES": ""}
    run = project.run("--failed")
    assert (run.code, run.statuses) == (3, {"hopper/unit": "incomplete", "cpu/unit": "passed"})


def test_the_failures_in_a_log_of_the_first_format_are_remembered(project):
    shutil.copytree(Path(__file__).parent / "data/stored/1/run", project.root / "out")
    project.matrix({"targets": {"ada": {"gpu": "none"}}, "groups": {"kernels": {"tests": "tests"}}})
    project.suite("def test_rope(): assert False\ndef test_other(): pass", "tests/kernels/test_kernels.py")
    assert project.run("--test", "tests/kernels/test_kernels.py::test_other").code == 0
    assert project.run("--failed").outcomes == {"test_rope": "failed"}


def test_a_repro_command_finds_its_case_by_its_values(project):
    project.matrix(secrets="TOKEN")
    project.env["TOKEN"] = "hunter-two"
    project.suite("""
        class Named:
            def __init__(self, name): self.name = name
        order = sorted(range(4), reverse="REVERSED" in os.environ)
        @pytest.mark.parametrize("value", [Named(n) for n in order])
        def test_shuffled(value): assert value.name
        @pytest.mark.parametrize("token", [os.environ["TOKEN"], "other"])
        def test_masked(token): assert token == "other"
    """)
    results = project.run().results
    project.env["REVERSED"] = "1"
    assert project.paste(results["test_shuffled[value0]"]["repro"]).outcomes == {"test_shuffled[value3]": "failed"}
    assert project.paste(results["test_masked[***]"]["repro"]).outcomes == {"test_masked[***]": "failed"}
    function = ["--test", "tests/test_suite.py::test_shuffled"]
    assert project.run(*function, "--case", "edited").cell["counts"] == {"passed": 3, "failed": 1}
    assert project.run("--case", "edited").code == 2


def test_only_the_failed_cases_of_a_test_on_several_gpus_run_again(project):
    project.with_gpus("H100", "H100")
    project.suite("""
        @pytest.mark.needs_gpu(count=2)
        @pytest.mark.parametrize("device", range(2 * len(stub_gpu.uuids())))
        def test_each(device): assert str(device) not in os.environ["BROKEN"]
    """)
    project.env["BROKEN"] = "03"
    project.run()
    project.env["BROKEN"] = "3"
    assert project.run("--failed").outcomes == {"test_each[0]": "passed", "test_each[3]": "failed"}
    project.env["BROKEN"] = ""
    assert project.run("--failed").outcomes == {"test_each[3]": "passed"}
    assert project.run("--failed").outcomes == {}


def test_a_pass_that_could_not_use_the_gpu_clears_nothing(project):
    project.with_gpus("H100")
    project.write("cpu_only/torch/__init__.py", "")
    project.write("cpu_only/torch/version.py", "__version__ = '2.11.0+cpu'\ncuda = None\n")
    project.suite("""
        def test_it():
            assert "FALL_BACK" in os.environ
            sys.path.insert(0, "cpu_only")
            import torch
    """)
    project.run()
    project.env["FALL_BACK"] = "1"
    assert project.run("--failed").code == 3
    del project.env["FALL_BACK"]
    assert project.run("--failed").outcomes == {"test_it": "failed"}
