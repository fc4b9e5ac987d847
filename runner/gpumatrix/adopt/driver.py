"""Which CUDA versions this machine's driver can run."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpumatrix.hardware.gpus import Gpu, Inventory
from gpumatrix.images.architectures import DEFAULT_CUDA
from gpumatrix.matrix.nvidia import CARDS, cuda_release

# The older driver branches that each nvidia/cuda image admits in NVIDIA_REQUIRE_CUDA, and brings a libcuda for.
_FORWARD_COMPATIBLE = {
    (12, 8): ("470", "535", "550", "560", "565"),
    (12, 9): ("535", "550", "560", "565", "570"),
    (13, 0): ("535", "550", "565", "570", "575"),
}
_DATA_CENTRE_CARDS = {card for card in CARDS if not card.startswith("RTX")} - {"GB10"}


def usual_cuda(inventory: Inventory) -> str:
    """The newest that works here in every runtime. One past the default would only ask more of every runner."""
    return min(inventory.cuda or DEFAULT_CUDA[0], DEFAULT_CUDA[0], key=cuda_release)


def is_forward_compatible(cuda: str, driver: str, gpus: Sequence[Gpu]) -> bool:
    """Whether NVIDIA's toolkit runs the nvidia/cuda image of this version on this older driver."""
    is_admitted = driver.partition(".")[0] in _FORWARD_COMPATIBLE.get(cuda_release(cuda), ())
    return is_admitted and all(_DATA_CENTRE_CARDS.intersection(re.split(r"[ -]", gpu.name)) for gpu in gpus)
