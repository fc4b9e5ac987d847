import pytest

from dcp.ranks import Ranks
from models.fixtures import device, strict_inference

__all__ = ["device", "strict_inference"]


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(("gloo", 2), id="gloo-2"),
        pytest.param(("gloo", 4), id="gloo-4"),
        pytest.param(("nccl", 2), id="nccl-2", marks=pytest.mark.needs_gpu(count=2)),
        pytest.param(("nccl", 4), id="nccl-4", marks=pytest.mark.needs_gpu(count=4)),
    ],
)
def ranks(request, device, tmp_path_factory):
    """Gloo's ranks share one GPU, or run on the CPU. NCCL's have a GPU each."""
    backend, size = request.param
    with Ranks(backend, size, device.type, tmp_path_factory.mktemp("ranks")) as started:
        yield started
