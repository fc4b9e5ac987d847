"""The faults that only a real GPU has. These need one, and torch in the interpreter that runs them."""

import importlib.metadata
import importlib.util

import pytest

pytestmark = [
    pytest.mark.needs_gpu,
    pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed"),
]
USES_THE_GPU = "assert torch.ones(3, device='cuda').sum().item() == 3"


@pytest.fixture
def project(on_real_gpu):
    return on_real_gpu


def matrix(project, **group):
    project.matrix({"targets": {"gpu": {"gpu": "any"}}}, **group)


@pytest.mark.parametrize("on_import", ["", "torch.cuda.is_available()"], ids=["forked", "CUDA on import"])
def test_each_cuda_fault_costs_one_test(project, on_import):
    matrix(project)
    project.suite(f"""
        import torch
        {on_import}
        def out_of_bounds(): return torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")]
        def most_of_the_card(): return int(torch.cuda.mem_get_info()[1] * 0.7)
        def test_before(): {USES_THE_GPU}
        def test_device_side_assert(): out_of_bounds().cpu()
        def test_between(): {USES_THE_GPU}
        def test_late_fault():
            values, index = torch.zeros(2, device="cuda"), torch.tensor([5], device="cuda")
            values[index - 5]
            torch.cuda._sleep(10**9)
            values[index]
        def test_out_of_memory(): torch.empty(2**42, device="cuda")
        def test_leaks_a_server():
            code = f"import time, torch; x = torch.empty({{most_of_the_card()}}, dtype=torch.int8, device='cuda')"
            command = [sys.executable, "-c", code + "; print(flush=True); time.sleep(1000)"]
            assert subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True).stdout.readline()
        def test_needs_the_room():
            held = torch.empty(most_of_the_card(), dtype=torch.int8, device="cuda")
            time.sleep(0.5)
        def test_graph_capture():
            graph, x = torch.cuda.CUDAGraph(), torch.ones(3, device="cuda")
            with torch.cuda.graph(graph): x += 1
            graph.replay()
        def test_after(): {USES_THE_GPU}
    """)
    run = project.run()
    red = {"test_device_side_assert": "cuda-fault", "test_late_fault": "cuda-fault", "test_out_of_memory": "cuda-oom"}
    assert {name: r["cause"] for name, r in run.results.items() if r["outcome"] != "passed"} == red, run.output
    assert "left the CUDA context spoiled" in run.results["test_late_fault"]["message"]
    assert list(run.findings("leak")) == ["tests/test_suite.py::test_leaks_a_server"]
    assert run.results["test_needs_the_room"]["peak_memory_mib"] > 0.7 * run.cell["gpus"][0]["memory_mib"] * 0.9


@pytest.mark.parametrize(
    ("on_import", "collections"), [("torch.cuda.is_available()", 1), ("torch.cuda.get_device_capability()", 4)]
)
def test_isolated_workers_reach_the_gpu_in_both_ways(project, on_import, collections):
    matrix(project, isolate="test", workers=2)
    project.suite(f"""
        import torch
        {on_import}
        with open("imports", "a") as file: print("x", file=file)
        @pytest.mark.parametrize("n", range(4))
        def test_n(n): {USES_THE_GPU}
    """)
    run = project.run()
    assert (run.code, min(4, len(project.lines("imports")))) == (0, collections), run  # spare workers import too


def test_a_cache_is_released_and_charged_to_the_test_that_filled_it(project):
    matrix(project, workers="auto", split="file")
    project.suite(f"""
        import torch
        pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        def test_large(): torch.empty(8 << 30, dtype=torch.int8, device="cuda")
        def test_small():
            {USES_THE_GPU}
            assert torch.cuda.memory_reserved() < 1 << 30
    """)
    run = project.run()
    peaks = [run.results[name]["peak_memory_mib"] for name in ("test_large", "test_small")]
    assert (run.code, "each worker collects" in run.output) == (0, False), run
    assert (8192 < peaks[0] < 10_000, peaks[1] < 2000) == (True, True), peaks


def test_the_line_that_starts_cuda_is_named(project):
    matrix(project, isolate="test")
    project.suite(f"import torch\ntorch.cuda.get_device_capability()\nx = 1\ndef test_a(): {USES_THE_GPU}")
    run = project.run()
    assert (run.code, "tests/test_suite.py:5 starts CUDA" in run.output) == (0, True), run


def test_lines_that_only_the_gpu_reaches_count_as_covered_despite_a_fault(project):
    targets = {"cpu": {"gpu": "none"}, "gpu": {"gpu": "any"}}
    project.matrix({"targets": targets}, workers=2, args="-p pytest_cov --cov=lib --cov-fail-under=100")
    project.write(
        "lib/__init__.py",
        """
        import torch
        def pick(index):
            if torch.cuda.is_available():
                return torch.ones(2, device="cuda")[torch.tensor([index], device="cuda")].item()
            return 1
        """,
    )
    project.suite("""
        import lib
        @pytest.mark.parametrize("index", [0, 5, 1])
        def test_pick(index): assert lib.pick(index) == 1
    """)
    run = project.run()
    red = [(r["target"], r["test"][-3:], r["cause"]) for r in run.report["results"] if r["outcome"] != "passed"]
    assert (red, run.report["coverage"]["status"]) == ([("gpu", "[5]", "cuda-fault")], "reached"), run


@pytest.mark.parametrize("user", ["nobody", "driver probe", "server"])
def test_a_torch_without_cuda_is_incomplete_unless_something_used_the_gpu(project, user):
    """The tests import a torch that has no CUDA. The server has the real one, and is no worker's child."""
    project.write("cpu_only/torch/__init__.py", "")
    project.write("cpu_only/torch/version.py", "__version__ = '2.0.0+cpu'\ncuda = None")
    project.write("server.py", f"import time, torch\n{USES_THE_GPU}\nopen('up', 'w').close()\ntime.sleep(1000)")
    setup = "python server.py & until [ -e up ]; do kill -0 $!; sleep 0.1; done" if user == "server" else "true"
    matrix(project, setup=setup)
    probe = "ctypes.CDLL('libcuda.so.1').cuInit(0)"
    project.suite(f"""
        sys.path.insert(0, "cpu_only")
        import torch
        def test_falls_back(): {probe if user == "driver probe" else "pass"}; time.sleep(1)
    """)
    run = project.run()
    assert (run.code, "torch 2.0.0+cpu" in run.output) == (0 if user == "server" else 3, True), run


def test_a_fit_torch_that_leaves_the_gpu_idle_is_only_remarked_on(project):
    matrix(project, commands="python -c 'import torch'")
    run = project.run()
    assert (run.code, len(run.findings("no-gpu-use")), "cannot use" in run.output) == (0, 1, False), run
    assert f'"torch {importlib.metadata.version("torch")}' in (run.out / "events.jsonl").read_text()


@pytest.mark.parametrize(
    ("library", "code", "sign"),
    [
        ("torch", USES_THE_GPU, "torch"),
        ("cupy", "assert int((cupy.arange(3) * 2).sum()) == 6", "libnvrtc"),
        ("jax", "assert jax.numpy.ones(3).sum().device.platform == 'gpu'", "libcudart"),
    ],
    ids=["torch", "cupy", "jax"],
)
def test_the_loaded_cuda_is_reported_and_held_against_the_stated_one(project, library, code, sign):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    targets = {"old": {"gpu": "any", "image": {"cuda": "11.8"}}, "default": {"gpu": "any"}}
    project.matrix({"targets": targets})
    project.suite(f"import {library}\ndef test_a(): {code}")
    run = project.run()
    assert (run.statuses, run.findings("other-cuda")) == ({"old/unit": "incomplete", "default/unit": "passed"}, {}), run
    libraries = run.cells["default/unit"]["cuda_libraries"]
    (version,) = {version for name, version in libraries.items() if name.startswith(sign)}
    assert ("." in version, version in run.cells["default/unit"]["loaded_cuda"]) == (True, True), libraries


def test_a_hung_kernel_is_a_timeout_and_xfail_hides_no_fault(project):
    matrix(project, timeout=15)
    project.suite(f"""
        import torch
        def test_hangs(): torch.cuda._sleep(10**13); torch.cuda.synchronize()
        @pytest.mark.xfail
        def test_known(): torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")].cpu()
        def test_after(): {USES_THE_GPU}
    """)
    run = project.run()
    assert run.outcomes == {"test_hangs": "timeout", "test_known": "failed", "test_after": "passed"}, run
    assert (run.results["test_known"]["cause"], "in synchronize" in run.log("test_hangs")) == ("cuda-fault", True)


@pytest.mark.parametrize(("seeding", "distinct"), [("", 3), ("torch.manual_seed(1)", 1)])
def test_forks_draw_their_own_numbers_unless_torch_was_seeded(project, seeding, distinct):
    matrix(project, isolate="test")
    project.suite(f"""
        import torch
        {seeding}
        @pytest.mark.parametrize("n", range(3))
        def test_n(n):
            with open("draws", "a") as file: print(torch.rand(1).item(), torch.rand(1, device="cuda").item(), file=file)
    """)
    run = project.run()
    draws = [len(set(column)) for column in zip(*map(str.split, project.lines("draws")), strict=True)]
    assert (draws, "collects for itself" in run.output) == ([distinct] * 2, False), run


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("triton", "cupy"))), reason="it needs Triton and CuPy")
def test_workers_compile_and_tune_each_kernel_once(project):
    matrix(project, workers=3)
    project.suite("""
        import cupy, torch, triton, triton.language as tl
        def noting(word, function):
            def call(*args, **kwargs):
                with open("work", "a") as file: print(word, file=file)
                return function(*args, **kwargs)
            return call
        save = cupy.cuda.compiler._kernel_cache_backend.save
        cupy.cuda.compiler._kernel_cache_backend.save = noting("cupy", save)
        triton.compiler.ASTSource.make_ir = noting("triton", triton.compiler.ASTSource.make_ir)
        configs = [triton.Config({"BLOCK": block}) for block in (128, 256)]
        @triton.autotune(configs, key=["count"], do_bench=noting("tune", triton.testing.do_bench))
        @triton.jit
        def fill(out, count, BLOCK: tl.constexpr):
            tl.store(out + tl.arange(0, BLOCK), 1.0, mask=tl.arange(0, BLOCK) < count)
        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            out = torch.zeros(100, device="cuda")
            Path(f"{n}.here").touch()
            while len(list(Path().glob("*.here"))) < 3: time.sleep(0.001)
            cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")((1,), (1,), ())
            fill[(1,)](out, 100)
            time.sleep(1)
            assert out.sum().item() == 100
    """)
    run = project.run()
    assert (run.code, sorted(project.lines("work"))) == (0, ["cupy", "triton", "triton", "tune", "tune"]), run
    assert run.cell["time_spent"]["gpu_busy"] is not None
