"""`tolerances: true`, with the real numpy and torch."""

import pytest

from support.libraries import needs

TARGETS = {"targets": {"ada": {"gpu": "ada"}, "hopper": {"gpu": "hopper"}}}


def shares(finished):
    return {each["test"].rpartition("::")[2]: each["value"] for each in finished.report.get("metrics", ())}


def test_numpy_comparisons_give_their_worst_share_of_what_was_allowed(project):
    project.matrix(tolerances=True)
    project.suite(
        """
        import numpy as np
        from numpy.testing import assert_allclose, assert_array_equal

        def test_worst_of_several():
            assert_allclose([1.0, 2.002], [1.0, 2.0], rtol=0, atol=0.01)
            assert_allclose([1.0, 2.0098], [1.0, 2.0], rtol=0, atol=0.01)
            assert_allclose(1.001, 1.0, rtol=0, atol=0.01)
        def test_relative_to_the_expected(): assert_allclose([150.0], [100.0], 1.0)
        def test_both(): assert_allclose([[10.1], [10.0]], 10, rtol=0.01, atol=0.1)
        def test_unsigned(): assert_allclose(np.uint8([1]), np.uint8([3]), atol=8, rtol=0)
        def test_complex(): assert_allclose([3 + 4j], [0], atol=10)
        def test_nan_and_infinity(): assert_allclose([np.nan, np.inf, 0, 1.1], [np.nan, np.inf, 0, 1], rtol=0.5)
        def test_masked(): assert_allclose(np.ma.array([9.0, 1.1], mask=[1, 0]), [0, 1], atol=1, rtol=0)
        def test_large():
            actual = np.zeros((3, 2_000_000), np.float32)
            actual[2, -1] = 0.25
            assert_allclose(actual, 0, atol=1)
        def test_meant_to_fail():
            assert_allclose(1.3, 1, atol=1, rtol=0)
            with pytest.raises(AssertionError): assert_allclose(9, 1, atol=1, rtol=0)
        def test_in_a_fork():
            if not (child := os.fork()):
                assert_allclose(1.7, 1, atol=1, rtol=0)
                os._exit(0)
            os.waitpid(child, 0)
        def test_exact(): assert_allclose(1, 1, rtol=0); assert_array_equal([1], [1])
        def test_empty(): assert_allclose([], [])
        def test_too_far():
            assert_allclose(
                [0.975], [0.0], atol=0.01,
            )
        def test_fails_for_another_reason():
            assert_allclose(1.3, 1, atol=1, rtol=0)
            with pytest.raises(AssertionError): assert_allclose(9, 1, atol=1, rtol=0)
            assert False
        @pytest.mark.xfail
        def test_known(): assert_allclose(1.1, 1, atol=1); assert_allclose(9, 1)
        @pytest.fixture(scope="module")
        def shared(): yield assert_allclose(1.9, 1, atol=1); assert_allclose(1.9, 1, atol=1)
        def test_with_a_shared_fixture(shared): assert_allclose(1.1, 1, atol=1, rtol=0)
        def test_fails_earlier_in_a_loop():
            for turn in range(2):
                assert not turn
                with pytest.raises(AssertionError): assert_allclose(9, 1)
        def test_other_shapes(): assert_allclose([1, 2, 3], [1, 2])
        """
    )
    finished = project.run()
    expected = {
        "test_worst_of_several": 0.98,
        "test_relative_to_the_expected": 0.5,
        "test_both": 0.5,
        "test_unsigned": 0.25,
        "test_complex": 0.5,
        "test_nan_and_infinity": 0.2,
        "test_masked": 0.1,
        "test_large": 0.25,
        "test_meant_to_fail": 0.3,
        "test_in_a_fork": 0.7,
        "test_with_a_shared_fixture": 0.1,
        "test_too_far": 97.5,
    }
    assert shares(finished) == pytest.approx(expected)
    red = {name for name, outcome in finished.outcomes.items() if outcome == "failed"}
    assert red == {"test_too_far", "test_fails_for_another_reason", "test_fails_earlier_in_a_loop", "test_other_shapes"}
    assert "hopper" not in finished.output and "gpumatrix_agent" not in finished.log("test_too_far")
    assert "cpu 98%; off by 0.0098 where 0.01 is allowed, at tests/test_suite.py:10" in finished.output


def test_the_architectures_stand_side_by_side_with_what_moved(project):
    project.with_gpus("L4", "H100")
    project.matrix(TARGETS, tolerances=True)
    project.suite(
        """
        from numpy.testing import assert_allclose
        @pytest.mark.parametrize("kind", ["steady", "drifts"])
        def test_kernel(kind):
            is_off = kind == "drifts" and os.environ["GPUMATRIX_TARGET"] == "ada"
            assert_allclose(float(Path("error").read_text()) if is_off else 0.002, 0, atol=0.01)
        """
    )
    project.write("error", "0.003")
    calm = project.run(out="before").output
    assert "2 measured" in calm and "near the limit" not in calm
    project.write("error", "0.0098")
    finished = project.run("--baseline", "before")
    assert finished.code == 0
    for text in (finished.output, (finished.out / "report.md").read_text()):
        assert "1 near the limit" in text and "1 moved since the baseline" in text
        assert "ada 98% (was 30%), hopper 20%" in text and "steady" not in text


def test_nothing_is_measured_unless_asked_and_asking_in_vain_is_said(project):
    project.matrix(
        {"groups": {"a": {"tests": "tests/test_a.py"}, "b": {"tests": "tests/test_b.py", "tolerances": True}}}
    )
    project.suite("import numpy\ndef test_a(): numpy.testing.assert_allclose(1, 1)", "tests/test_a.py")
    project.suite("def test_b(): assert 1 == pytest.approx(1)", "tests/test_b.py")
    finished = project.run()
    assert shares(finished) == {}
    assert [finding["group"] for finding in finished.report["audit"] if finding["kind"] == "not-judged"] == ["b"]


TORCH_SUITE = """
import pickle
import torch
from torch import allclose
from torch.testing import assert_close

def on(values, **options):
    return torch.tensor(values, device="cuda" if torch.cuda.is_available() else "cpu", **options)

def test_defaults_of_the_dtype(): assert_close(on([0.000005]), on([0.0]))
def test_half(): assert_close(on([1.25], dtype=torch.bfloat16), on([1], dtype=torch.bfloat16), rtol=0.5, atol=0)
def test_nested(): assert_close({"a": [on([1.1]), on([1.6])]}, {"a": [on([1.0]), on([1.0])]}, rtol=0, atol=1)
def test_numbers(): assert_close(1.4, 1.0, rtol=0, atol=1)
def test_tolerance_of_another_type(): assert_close(1.25, 1.0, rtol=0, atol=torch.tensor(1.0))
def test_no_share(): assert_close(0.0, 0.0, rtol=torch.inf, atol=1)
def test_operations_are_as_many():
    from torch.utils._python_dispatch import TorchDispatchMode
    class Counts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})
    seen, x = [], on([1.0])
    with Counts(): assert_close(x, x); allclose(x, x)
    Path(f"operations-{os.environ['GPUMATRIX_GROUP']}").write_text(str(seen))
def test_sparse(): assert_close(on([0, 1.2]).to_sparse(), on([0, 1.0]).to_sparse(), rtol=0, atol=1)
def test_with_gradients(): assert_close(on([1.3], requires_grad=True), on([1.0]), rtol=0, atol=1)
def test_nan(): assert_close(on([torch.nan, 1.1]), on([torch.nan, 1]), rtol=0, atol=1, equal_nan=True)
def test_integers(): assert_close(on([1]), on([1]))
def test_allclose(): assert allclose(on([1.0, 1.9]), on(1.0), 0, 1)
def test_method(): assert on([0.5e-8]).allclose(on([0.0]))
def test_not_close(): assert not allclose(on([1.0]), on([2.0]))
def test_large():
    actual = on(0.0).repeat(3, 2_000_000).t()
    actual[-1, 2] = 0.25
    assert_close(actual, torch.zeros_like(actual), rtol=0, atol=1)
def test_errors_stay():
    with pytest.raises(RuntimeError, match="did not match"): allclose(on([1.0]), on([1.0]).double())
def test_too_far():
    assert allclose(
        on([3.0]), on([1.0]), rtol=0, atol=1
    )
def test_the_functions_are_the_same_objects():
    class Knows(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return "handled" if function is torch.allclose else NotImplemented
    assert torch.allclose(torch.ones(1).as_subclass(Knows), torch.ones(1)) == "handled"
    assert pickle.loads(pickle.dumps(torch.allclose)) is allclose
@pytest.mark.filterwarnings("error")
def test_a_librarys_own_kernel_is_the_one_that_runs():
    library = torch.library.Library("aten", "IMPL")
    library.impl("allclose", lambda *args, **kwargs: True, on(0).device.type.upper())
    assert allclose(on([1.0]), on([2.0]))
    library._destroy()
@pytest.mark.filterwarnings("error")
def test_compiled_code_is_left_alone():
    graphs = []
    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def check(x):
        y = x + 0.5
        assert_close(y, x, rtol=0, atol=1)
        return allclose(y, x, rtol=0, atol=2)
    assert check(on([1.0]))
    Path(f"graphs-{os.environ['GPUMATRIX_GROUP']}").write_text(str([graph.code for graph in graphs]))
"""
TORCH_SHARES = {
    "test_defaults_of_the_dtype": 0.5,
    "test_half": 0.5,
    "test_nested": 0.6,
    "test_numbers": 0.4,
    "test_tolerance_of_another_type": 0.25,
    "test_operations_are_as_many": 0,
    "test_sparse": 0.2,
    "test_with_gradients": 0.3,
    "test_nan": 0.1,
    "test_allclose": 0.9,
    "test_method": 0.5,
    "test_large": 0.25,
    "test_too_far": 2,
    "test_compiled_code_is_left_alone": 0.5,
}


@needs("torch")
@pytest.mark.parametrize("gpu", ["none", "any"])
def test_torch_comparisons_are_measured_and_behave_as_before(on_real_gpu, gpu):
    project, groups = on_real_gpu, {"plain": {"tests": "tests"}, "measured": {"tests": "tests", "tolerances": True}}
    project.matrix({"targets": {"here": {"gpu": gpu}}, "groups": groups})
    project.suite(TORCH_SUITE)
    finished = project.run()
    if "unavailable" in finished.statuses.values():
        pytest.skip("it needs a GPU")
    assert shares(finished) == pytest.approx(TORCH_SHARES, rel=1e-5), finished
    red = [(each["test"], each["message"]) for each in finished.report["results"] if each["outcome"] != "passed"]
    assert [test.rpartition("::")[2] for test, _ in red] == ["test_too_far"] * 2, finished
    for seen in ("graphs", "operations"):
        assert project.lines(f"{seen}-measured") == project.lines(f"{seen}-plain") != []
