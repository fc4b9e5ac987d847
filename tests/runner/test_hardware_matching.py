import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.hardware.gpus import Gpu, Inventory, largest_set, matching, pick, why_unavailable
from gpumatrix.matrix.gpu_spec import GpuSpec, marker_spec

L4 = Gpu("GPU-l4", "NVIDIA L4", (8, 9), 23034)
H100_A, H100_B = (Gpu(f"GPU-{name}", "NVIDIA H100", (9, 0), 81559) for name in "ab")
B200 = Gpu("GPU-b200", "NVIDIA B200", (10, 0), 183359)
SLICE_A, SLICE_B = (Gpu(f"MIG-{name}", "NVIDIA H100 MIG 1g.10gb", (9, 0), 9984, parent="GPU-c") for name in "ab")
EVERY = [L4, H100_A, H100_B, B200, SLICE_A, SLICE_B]
HOPPER = GpuSpec(((9, 0),))


def machine(*gpus, **fields):
    return Inventory(gpus, driver="580.95.05", **fields)


def test_matching_weighs_capability_memory_and_mig():
    assert matching(HOPPER, EVERY) == (H100_A, H100_B, SLICE_A, SLICE_B)
    assert matching(marker_spec("80GB", None), EVERY) == (H100_A, H100_B, B200)
    assert matching(GpuSpec(mig=True), EVERY) == (SLICE_A, SLICE_B)


def test_slices_come_alone():
    assert [largest_set(gpus) for gpus in ([], [SLICE_A, SLICE_B], [L4, SLICE_A], EVERY)] == [0, 1, 1, 4]


def test_pick_keeps_the_order_and_prefers_one_model():
    assert pick([SLICE_B, L4], 1) == (SLICE_B,)
    assert pick([L4, H100_B, B200, H100_A], 2) == (H100_B, H100_A)
    assert pick([SLICE_A, B200, SLICE_B, L4, H100_A], 2) == (B200, L4)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(EVERY), unique=True), st.integers(0, 6))
def test_pick_gives_a_usable_set_exactly_when_one_exists(gpus, count):
    chosen = pick(gpus, count)
    assert (chosen is not None) == (count <= largest_set(gpus))
    if chosen is not None:
        assert len(chosen) == count
        assert list(chosen) == [gpu for gpu in gpus if gpu in chosen]
        assert count == 1 or not any(gpu.parent for gpu in chosen)


@pytest.mark.parametrize(
    ("spec", "count", "inventory", "reason"),
    [
        (HOPPER, 1, machine(L4, L4), "needs compute capability 9.0; this machine has 8.9 (NVIDIA L4)"),
        (HOPPER, 2, machine(L4, H100_A), "needs 2 GPUs, and this machine has 1 that matches"),
        (HOPPER, 1, Inventory(), "needs compute capability 9.0; this machine has no NVIDIA driver"),
        (GpuSpec(), 1, machine(), "needs a GPU; this machine has no GPU"),
        (GpuSpec(), 2, Inventory(broken="it is broken"), "needs 2 GPUs; it is broken"),
        (GpuSpec(), 1, machine(notes=("GPU 0 is lost",)), "needs a GPU; this machine has no usable GPU; GPU 0 is lost"),
        (marker_spec("80GB", None), 1, machine(L4), "needs at least 80 GB; this machine has 8.9 (NVIDIA L4, 24.1 GB)"),
        (
            HOPPER,
            2,
            machine(SLICE_A, SLICE_B),
            "needs 2 GPUs, and this machine has 1 that matches (MIG slices cannot be combined)",
        ),
    ],
)
def test_why_unavailable(spec, count, inventory, reason):
    assert why_unavailable(spec, count, inventory) == reason
