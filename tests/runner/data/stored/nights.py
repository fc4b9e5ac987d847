"""A small inference library's nightly runs on a stub fleet, with a little of everything that a report can show."""

from support.fleet import Fleet
from support.project import Project

MATRIX = {
    "targets": {name: {"gpu": name} for name in ("ada", "hopper", "blackwell")} | {"rtx": {"gpu": "blackwell-rtx"}},
    "defaults": {"workers": 2, "isolate": "test", "metrics": {"tokens_per_s": {"worse": "lower"}}},
    "groups": {
        "kernels": {"tests": "tests/kernels", "tolerances": True},
        "models": {"tests": "tests/models", "targets": ["ada", "hopper", "blackwell"]},
    },
    "waivers": [{"test": "*::test_sparse", "targets": "ada", "reason": "the sparse kernel needs capability 9.0"}],
}
WORK = """
    TARGET, BROKEN = os.environ["GPUMATRIX_TARGET"], Path("broken").exists()

    def work(mib, steps=1):
        try:
            stub_gpu.allocate(mib)
            time.sleep(0.3 * steps)
        finally:
            stub_gpu.free()
"""
KERNELS = """
    from numpy.testing import assert_allclose

    @pytest.mark.parametrize("dtype", ["fp16", "bf16"])
    @pytest.mark.parametrize("heads", [8, 32, 64])
    def test_attention(heads, dtype):
        work(heads * 40, heads / 16)
        error = heads / 64 * {"ada": 0.0098 if BROKEN else 0.004, "hopper": 0.0041, "blackwell": 0.0037}[TARGET]
        assert_allclose(1 + error * (1 if dtype == "bf16" else 0.125), 1, rtol=0, atol=0.01)

    def test_rope():
        work(300)
        error = 0.031 if BROKEN else 0.001
        print("largest error at position 4095")
        Path(os.environ["GPUMATRIX_ARTIFACTS"], "errors.csv").write_text(f"4095,{error}")
        assert error < 0.01

    def test_gemm():
        work(900)
        if TARGET == "blackwell":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    def test_softmax():
        work(200)
        assert BROKEN or TARGET != "hopper"

    def test_sparse():
        work(200)
        assert TARGET != "ada"

    @pytest.mark.needs_gpu(capability="12.0")
    def test_fp4(): pass
"""
MODELS = """
    @pytest.mark.parametrize("batch", [1, 8, 16, 32])
    def test_generate(batch):
        work((19_000 if batch < 16 else 30_000) if BROKEN and batch > 1 else 4000, 3)

    def test_decode_speed(record_property):
        work(100)
        record_property("tokens_per_s", {"ada": 1210 if BROKEN else 1815, "hopper": 4105, "blackwell": 7920}[TARGET])

    def test_download():
        tried = Path(f"tried-{TARGET}")
        if TARGET == "hopper" and not tried.exists():
            tried.touch()
            raise ConnectionResetError(104, "Connection reset by peer")
        tried.unlink(missing_ok=True)
        work(100)

    def test_beam_search():
        if BROKEN:
            pytest.skip("being rewritten")
        work(2000, 2)
"""


def two_nights(folder):
    """The runs, in the folders `first` and `second`. The second, after a bad commit, has the first for its baseline."""
    project = Project(folder)
    fleet = project.with_gpus("L4", "H100", "B200")
    project.matrix(MATRIX)
    project.suite(WORK + KERNELS, "tests/kernels/test_kernels.py")
    project.suite(WORK + MODELS, "tests/models/test_llama.py")
    project.commit()
    first = project.run(out="first")
    project.write("broken", "")
    project.commit()
    Fleet(fleet.folder, fleet.cards, driver="590.44.01", cuda="13.1")
    return first, project.run("--baseline", "first", out="second")
