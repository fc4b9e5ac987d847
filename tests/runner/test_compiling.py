"""Suites that are bound by compiling, with miniatures of Triton and CuPy. test_real_gpu.py has the real ones."""

import re
from collections import Counter

import pytest

# As the real ones do, it looks into its cache, compiles on a miss, and only then fills the cache.
CACHED = """
import os, time
from pathlib import Path
def note(text):
    with open("compiled", "a") as file: print(text, file=file)
def cached(variable, name):
    file = Path(os.environ[variable], name)
    if not file.exists():
        note(name)
        if name.startswith("fatal") and not os.path.exists("died"):
            Path("died").touch()
            os.abort()
        if name.startswith("wrong"): raise SyntaxError(name)
        time.sleep(0.3)
        file.touch()
    return name
"""
LIBRARIES = {
    "caching.py": CACHED,
    "triton/__init__.py": "from .compiler.compiler import compile\nfrom .runtime.autotuner import Autotuner",
    "triton/compiler/compiler.py": """
        from caching import cached
        def compile(src, target=None, options=None): return cached("TRITON_CACHE_DIR", src.hash())
    """,
    "triton/runtime/autotuner.py": """
        import time, types
        from caching import note
        class Autotuner:
            def __init__(self, function):
                self.base_fn, self.arg_names, self.keys = function, ["width"], ["width"]
                self.fn = types.SimpleNamespace(cache_key=function.__name__, params=[])
            def _bench(self, *args, config, **meta):
                note(f"{self.base_fn.__name__}-{args[0]}-{config}")
                time.sleep(0.1)
                return [float("inf") if config == 8 else 1 / config] * 3
            def tune(self, width):
                self.nargs = {"width": width}
                return min((2, 4, 8), key=lambda config: self._bench(width, config=config))
    """,
    "cupy/cuda/compiler.py": """
        from caching import cached
        def _compile_with_cache_cuda(source, options, arch): return cached("CUPY_CACHE_DIR", source)
    """,
}
TOGETHER = """
import cupy.cuda.compiler, triton, types
def kernel(name): return triton.compile(types.SimpleNamespace(hash=lambda: name))
@pytest.fixture(params=range(3))
def together(request):
    Path(f"{request.function.__name__}-{request.param}.here").touch()
    while len(list(Path().glob(f"{request.function.__name__}-*.here"))) < 3: time.sleep(0.01)
"""


@pytest.fixture
def compiling(project):
    for name, text in LIBRARIES.items():
        project.write(f"../site/{name}", text)
    project.env["PYTHONPATH"] = str(project.root.parent / "site")
    project.matrix(workers=3)
    return project


def test_a_kernel_that_several_workers_need_at_once_is_compiled_and_tuned_once(compiling):
    body = """
def wide(): pass
def test_it(together):
    assert kernel("add") == "add"
    assert cupy.cuda.compiler._compile_with_cache_cuda("sum", (), arch=None) == "sum"
    assert [triton.Autotuner(wide).tune(width) for width in (64, 128)] == [4, 4]
    def local(): pass
    assert triton.Autotuner(local).tune(1) == 4
"""
    compiling.suite(TOGETHER + body)
    run = compiling.run()
    once = ["add", "sum", *(f"wide-{width}-{config}" for width in (64, 128) for config in (2, 4, 8))]
    in_each = [f"local-1-{config}" for config in (2, 4, 8)]  # as each call would be in one process
    assert (run.code, Counter(compiling.lines("compiled"))) == (0, Counter(once + 3 * in_each)), run


def test_a_compiler_that_dies_or_fails_passes_its_turn_on(compiling):
    compiling.suite(TOGETHER + "def test_it(together):\n    kernel('fatal')\n    kernel('wrong')")
    run = compiling.run()
    assert Counter(run.outcomes.values()) == {"crashed": 1, "failed": 2}, run
    assert compiling.lines("compiled").count("fatal") == 2
    failed = next(name for name, outcome in run.outcomes.items() if outcome == "failed")
    assert ("SyntaxError: wrong" in run.log(failed), "kernel_turns" in run.log(failed)) == (True, False)


def test_the_report_says_where_the_time_went(compiling):
    compiling.with_gpus("H100")
    compiling.env["PYTHONPATH"] += f":{compiling.root.parent / 'site'}"
    compiling.matrix(setup="sleep 0.5")
    body = """
time.sleep(0.5)
@pytest.mark.parametrize("n", range(8))
def test_it(n):
    stub_gpu.allocate(1)
    kernel(f"kernel{n}")
    started = time.process_time()
    while time.process_time() < started + 0.05: pass
"""
    compiling.suite(TOGETHER + body)
    run = compiling.run("--durations=1")
    assert re.search(r"Where the time went\n.*start-up .*, collection .*, tests .* GPU\s", run.output, re.S), run
    spent = run.cell["time_spent"]
    assert (spent["startup"] >= 0.5, spent["collection"] >= 0.5, spent["tests"] >= 2.8) == (True, True, True), spent
    assert spent["startup"] + spent["collection"] + spent["tests"] == pytest.approx(run.cell["seconds"], abs=0.1)
    assert (spent["workers"], spent["compiling"] > 0.3, 0 < spent["cores_busy"] < 1) == (1, True, True), spent
    assert 0.1 < spent["gpu_busy"] <= 0.25


def test_a_warm_cache_that_renews_its_index_is_not_compiling(compiling):
    compiling.matrix()
    compiling.suite("""
        def test_it():
            folder = Path(os.environ["CUDA_CACHE_PATH"])
            for _ in range(50):
                (folder / "draft").touch()
                (folder / "draft").replace(folder / "index")
                time.sleep(0.05)
    """)
    assert compiling.run().cell["time_spent"]["compiling"] < 0.6
