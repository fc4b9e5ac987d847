"""Runs on stub fleets, through the real NVML binding and the real agent."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from gpumatrix.hardware.gpus import Gpu, Inventory
from gpumatrix.matrix.load import load_matrix
from gpumatrix.planning.selection import Selection, place_on, select
from gpumatrix.runtimes.container import BOOT_SCRIPT
from gpumatrix.scheduling.ports import Job
from gpumatrix.scheduling.sessions import hello
from support.fleet import PRESETS
from support.project import wait_for

HEALTHY = {"test_before": "passed", "test_after": "passed"}
FAMILIES = {name: {"gpu": name} for name in ("ada", "hopper", "blackwell")}


def test_each_test_runs_on_its_targets_gpus_in_a_mixed_fleet(anywhere):
    l4, h100, other_h100, b200 = anywhere.with_gpus("L4", "H100", "H100", "B200").uuids
    anywhere.matrix({"targets": FAMILIES | {"cpu": {"gpu": "none"}, "ampere": {"gpu": "ampere"}}})
    anywhere.suite("""
        def seen(request):
            with open("seen", "a") as file:
                print(os.environ["GPUMATRIX_TARGET"], request.node.name, *stub_gpu.uuids(), file=file)
        def test_plain(request): seen(request)
        @pytest.mark.needs_gpu(count=2)
        def test_pair(request): seen(request)
        @pytest.mark.distributed(num_gpus=4)
        def test_four(): assert False
        @pytest.mark.needs_gpu(capability="9.0")
        def test_new(request): seen(request)
        @pytest.mark.needs_gpu(memory="100GB")
        def test_big(request): seen(request)
    """)
    run = anywhere.run()
    assert run.code == 0, run
    assert run.statuses["ampere/unit"] == "unavailable"
    results = {(r["target"], r["test"].rpartition("::")[2]): r for r in run.report["results"]}
    seen = {tuple(words[:2]): sorted(words[2:]) for words in map(str.split, anywhere.lines("seen"))}
    assert seen == {key: sorted(r["gpus"]) for key, r in results.items() if r["outcome"] == "passed"}
    assert seen.pop(("hopper", "test_plain")) in ([h100], [other_h100])
    assert seen.pop(("hopper", "test_new")) in ([h100], [other_h100])
    assert seen == {
        ("ada", "test_plain"): [l4],
        ("hopper", "test_pair"): sorted([h100, other_h100]),
        ("blackwell", "test_plain"): [b200],
        ("blackwell", "test_new"): [b200],
        ("blackwell", "test_big"): [b200],
        ("cpu", "test_plain"): [],
    }
    assert results["hopper", "test_four"]["message"] == "needs 4 GPUs, had 2"
    assert list(run.findings("never-ran")) == ["tests/test_suite.py::test_four"]
    assert all(name in run.output for name in ("L4", "H100 80GB HBM3", "B200"))


def test_gpus_lists_the_targets_that_each_serves(project):
    fleet = project.with_gpus("L4", "H100", "RTX5090")
    project.matrix({"targets": FAMILIES})
    listed = json.loads(project.call("gpus", "--json").output)["gpus"]
    assert [gpu["targets"] for gpu in listed] == [["ada"], ["hopper"], []]
    assert listed[0] == {
        "uuid": fleet.uuids[0],
        "name": "NVIDIA L4",
        "capability": "8.9",
        "memory_mib": 23034,
        "targets": ["ada"],
    }
    assert "NVIDIA L4" in project.call("gpus").output


def test_one_queue_feeds_all_matching_gpus_at_once(project):
    fleet = project.with_gpus("H100", "H100")
    project.matrix(split="test")
    project.suite("""
        @pytest.mark.parametrize("n", range(2))
        def test_meets_the_other(n):
            Path(str(n)).touch()
            while not Path(str(1 - n)).exists(): time.sleep(0.01)
    """)
    run = project.run()
    assert sorted(uuid for result in run.results.values() for uuid in result["gpus"]) == sorted(fleet.uuids)
    assert run.findings("no-gpu-use") == {None: "no test here touched the GPU"}


def test_collection_sees_the_groups_gpus(project):
    project.with_gpus("H100", "H100", "H100")
    project.matrix(gpus=2)
    project.suite('@pytest.mark.parametrize("n", [len(stub_gpu.uuids())])\ndef test_sees(n): pass')
    assert project.run().outcomes == {"test_sees[2]": "passed"}
    project.matrix(gpus=4)
    run = project.run()
    assert (run.code, run.cell["status"]) == (3, "unavailable")


def test_a_named_target_must_run_and_a_broken_driver_is_named(project):
    fleet = project.with_gpus("H100")
    project.matrix({"targets": FAMILIES | {"cpu": {"gpu": "none"}}})
    project.suite("def test_ok(): pass")
    run = project.run("--target", "blackwell")
    assert (run.code, run.statuses["blackwell/unit"], run.statuses["hopper/unit"]) == (3, "incomplete", "deselected")
    assert "9.0" in run.cells["blackwell/unit"]["reason"]
    assert project.run("--all").code == 3
    fleet.break_driver()
    run = project.run()
    assert (run.code, run.statuses["cpu/unit"], run.statuses["ada/unit"]) == (3, "passed", "incomplete")
    assert project.run("--target", "cpu").code == 0


@pytest.mark.parametrize(("shown", "said"), [([], "cannot use"), ([0], "but sees")], ids=["none", "another"])
def test_no_test_runs_without_the_leased_gpu(anywhere, shown, said):
    anywhere.with_gpus("L4", "H100").cuda_shows(shown)
    anywhere.suite("Path('imported').touch()\ndef test_ok(): pass")
    run = anywhere.run()
    assert (run.code, run.cell["status"], said in run.cell["reason"]) == (3, "incomplete", True), run
    assert not (anywhere.root / "imported").exists()


@pytest.mark.parametrize("on_import", ["", "stub_gpu.init()"], ids=["forked", "CUDA on import"])
def test_a_spoiled_context_costs_one_test(project, on_import):
    project.with_gpus("H100")
    project.suite(f"""
        {on_import}
        def test_before(): stub_gpu.allocate(10)
        def test_late_fault(): stub_gpu.spoil()
        def test_fault(): stub_gpu.spoil(); stub_gpu.synchronize()
        def test_too_big(): stub_gpu.allocate(100_000)
        def test_after(): stub_gpu.allocate(10)
    """)
    run = project.run()
    causes = {"test_late_fault": "cuda-fault", "test_fault": "cuda-fault", "test_too_big": "cuda-oom"}
    assert run.outcomes == HEALTHY | dict.fromkeys(causes, "failed"), run
    assert {name: run.results[name]["cause"] for name in causes} == causes
    assert run.findings("no-gpu-use") == {}


def test_peak_memory_is_charged_to_the_test_and_its_children(anywhere):
    anywhere.with_gpus("H100")
    anywhere.matrix(workers=2)
    anywhere.suite("""
        def test_own():
            stub_gpu.allocate(1000); time.sleep(2); stub_gpu.free()
        def test_child():
            code = "import stub_gpu, time; stub_gpu.allocate(5000); time.sleep(2)"
            subprocess.run([sys.executable, "-c", code], check=True)
    """)
    peaks = {name: result["peak_memory_mib"] for name, result in anywhere.run().results.items()}
    assert peaks == {"test_own": 1600, "test_child": 5600}


def test_a_leaked_server_does_not_starve_the_next_test(project):
    project.with_gpus("H100")
    project.suite("""
        def test_leaks():
            code = "import stub_gpu, time; stub_gpu.allocate(70000); print(flush=True); time.sleep(1000)"
            command = [sys.executable, "-c", code]
            subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True).stdout.readline()
        def test_needs_the_room(): stub_gpu.allocate(70000)
    """)
    run = project.run()
    assert (run.code, list(run.findings("leak"))) == (0, ["tests/test_suite.py::test_leaks"])


def test_running_out_of_memory_while_sharing_is_not_held_against_a_test(project):
    project.with_gpus("H100")
    project.matrix(workers=2)
    project.suite("""
        def test_holds():
            stub_gpu.allocate(50000)
            Path("held").touch()
            while not Path("tried").exists(): time.sleep(0.01)
        def test_wants():
            while not Path("held").exists(): time.sleep(0.01)
            try: stub_gpu.allocate(50000)
            finally: Path("tried").touch()
    """)
    run = project.run()
    assert (run.outcomes, run.results["test_wants"]["attempts"]) == (
        {"test_holds": "passed", "test_wants": "passed"},
        2,
    )


def test_an_exclusive_test_has_the_card_alone(project):
    project.with_gpus("H100")
    project.matrix(workers=3, retries=0)
    project.suite("""
        @pytest.mark.needs_gpu(exclusive=True)
        @pytest.mark.parametrize("n", range(2))
        def test_all_of_it(n):
            stub_gpu.free(); stub_gpu.allocate(80800); time.sleep(0.2)
        @pytest.mark.parametrize("n", range(6))
        def test_small(n): stub_gpu.allocate(1); time.sleep(0.1)
    """)
    run = project.run()
    assert (run.code, {result["attempts"] for result in run.results.values()}) == (0, {1}), run


LOSES_ITS_GPU_ONCE = """
    def test_loses():
        if not Path("lost").exists():
            Path("lost").touch()
            stub_gpu.lose()
            pytest.skip("no CUDA")
"""


def test_a_lost_gpu_is_set_aside_and_the_rest_runs_elsewhere(project):
    project.with_gpus("H100", "H100")
    project.between_healthy_tests(LOSES_ITS_GPU_ONCE)
    run = project.run()
    assert (run.code, run.outcomes["test_loses"], run.results["test_loses"]["cause"]) == (0, "flaky", "gpu-lost"), run
    assert "set aside" in run.output


def test_with_no_gpu_left_the_rest_is_missing(project):
    project.with_gpus("H100")
    project.between_healthy_tests(LOSES_ITS_GPU_ONCE)
    run = project.run()
    assert run.outcomes == {"test_before": "passed", "test_loses": "failed", "test_after": "missing"}
    assert "no GPU is left" in run.cell["reason"]


def test_two_runs_never_hold_one_gpu_and_a_dead_ones_lease_is_free(project):
    project.with_gpus("H100")
    project.suite("""
        def test_holds():
            if not Path("first").exists():
                Path("first").touch()
                time.sleep(1000)
    """)
    first = project.start("run", "--out", "one")
    wait_for((project.root / "first").exists)
    second = project.start("run", "--out", "out")
    shell = project.start("shell")
    for waiting in (second.stdout.readline(), shell.stdout.readline()):
        assert "waiting for" in waiting and str(first.pid) in waiting
    first.kill()
    project.finish(first)
    assert (project.finish(second).code, project.finish(shell).code) == (0, 0)


def test_a_strangers_gpu_is_avoided_or_named(project):
    fleet = project.with_gpus("H100", "H100")
    fleet.occupy(0, 79000)
    project.suite('@pytest.mark.parametrize("n", range(4))\ndef test_n(n): stub_gpu.allocate(1)')
    assert {uuid for result in project.run().results.values() for uuid in result["gpus"]} == {fleet.uuids[1]}
    fleet.occupy(1, 79000)
    run = project.run()
    assert (run.code, "another process holds the rest" in run.output) == (0, True)


def test_wrong_arch_quotes_both_capabilities(project):
    project.with_gpus("H100")
    project.suite(
        "def test_kernel(): raise ValueError('FastKernel requires capability 100, current compute capability is 90')"
    )
    result = project.run().results["test_kernel"]
    assert result["cause"] == "wrong-arch"
    assert "needs capability 10.0; NVIDIA H100 80GB HBM3 has capability 9.0" in result["message"]


def test_a_mistaken_marker_fails_its_test(project):
    project.between_healthy_tests("@pytest.mark.needs_gpu(memory=80)\ndef test_marked(): pass")
    run = project.run()
    assert run.outcomes == HEALTHY | {"test_marked": "failed"}
    assert "80GB" in run.results["test_marked"]["message"]


def test_an_error_message_alone_sets_no_gpu_aside(project):
    project.with_gpus("H100")
    project.between_healthy_tests("""
        @pytest.mark.parametrize("n", range(4))
        def test_n(n): raise RuntimeError("Failed to initialize NVML: Unknown Error")
    """)
    assert project.run("--retries", "0").cell["counts"] == {"passed": 2, "failed": 4}


def test_a_broken_entry_costs_only_itself_on_several_gpus(project):
    project.with_gpus("H100", "H100")
    project.matrix(tests=[{"name": name, "tests": name} for name in "ab"])
    project.write("a/conftest.py", "import not_installed")
    project.suite("time.sleep(3)\ndef test_ok(): pass", "b/test_b.py")
    run = project.run()
    assert (run.code, run.outcomes) == (1, {"test_ok": "passed"})


def test_a_gpu_that_takes_one_process_gets_one_at_a_time(project):
    project.with_gpus(replace(PRESETS["H100"], compute_mode=3))
    groups = {name: {"tests": "tests", "workers": "auto", "isolate": name} for name in ("none", "test")}
    project.matrix({"groups": groups})
    project.suite("""
        @pytest.mark.parametrize("n", range(3))
        def test_case(n): stub_gpu.allocate(1); time.sleep(0.2)
    """)
    run = project.run()
    assert [(r["outcome"], r["attempts"]) for r in run.report["results"]] == [("passed", 1)] * 6, run

    # The proof has a context too, so pytest must not start beside it.
    gpu = Gpu(project.fleet.uuids[0], "H100", (9, 0), 1, one_process=True)
    choice = place_on(Inventory((gpu,)), select(load_matrix(project.root / "matrix.yaml"), Selection()))[0]
    command = [sys.executable, BOOT_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=project.env, text=True) as agent:
        print(json.dumps(hello(Job(choice), [gpu.uuid])), file=agent.stdin, flush=True)
        said = (json.loads(line)["op"] for line in agent.stdout)
        assert next(op for op in said if op in ("proven", "ready")) == "proven"


def test_jetson_orin_whose_uuid_has_no_prefix_passes_the_proof(project):
    fleet = project.with_gpus("Orin")
    project.matrix({"targets": {"orin": {"gpu": "8.7"}}})
    project.suite("def test_gpu(): stub_gpu.allocate(1)")
    run = project.run()
    assert run.code == 0 and run.results["test_gpu"]["gpus"] == fleet.uuids, run
