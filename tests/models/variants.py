"""Every pairing of dtype and attention back end that can run an architecture, as pytest parameters."""

import contextlib
from dataclasses import dataclass

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from models.accuracy import DTYPES, dtype_name, model_tolerance
from models.architectures import Architecture, build

# "sdpa" lets torch choose. These force one CUDA kernel, and are an error rather than a silent fallback if it refuses.
FUSED = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
PORTABLE = ("eager", "sdpa")


@dataclass(frozen=True)
class Variant:
    architecture: Architecture
    dtype: torch.dtype
    attention: str

    def __repr__(self):
        return f"{self.architecture.name}-{dtype_name(self.dtype)}-{self.attention}"

    @property
    def tolerance(self):
        return model_tolerance(self.dtype)

    @contextlib.contextmanager
    def on(self, device):
        """The model, with its attention kernel in force."""
        model = build(self.architecture, self.dtype, device, "eager" if self.attention == "eager" else "sdpa")
        with sdpa_kernel(FUSED[self.attention]) if self.attention in FUSED else contextlib.nullcontext():
            yield model

    def is_supported(self, padded):
        half = self.dtype != torch.float32
        masked = padded or self.architecture.sliding_window
        same_head_sizes = not self.architecture.narrow_values
        return {
            "flash": half and same_head_sizes and not masked,
            # It has no grouped-query mode, and transformers repeats the KV heads only when there is a mask.
            "efficient": masked or not self.architecture.grouped_query,
            "cudnn": half and same_head_sizes,
        }.get(self.attention, True)


def variants(*architectures, attention=(*PORTABLE, *FUSED), padded=False, same_inputs_as_reference=False):
    """Parametrise `variant`.

    A test that gives the model and the reference the same inputs says so: float32 with eager attention then needs a
    GPU, since on the CPU it is the reference.
    """

    def marks(variant):
        if variant.attention in FUSED:
            return pytest.mark.needs_gpu(capability="8.0")
        if same_inputs_as_reference and (variant.dtype, variant.attention) == (torch.float32, "eager"):
            return pytest.mark.needs_gpu()
        return ()

    every = (Variant(model, dtype, kernel) for model in architectures for dtype in DTYPES for kernel in attention)
    cases = [pytest.param(each, id=repr(each), marks=marks(each)) for each in every if each.is_supported(padded)]
    return pytest.mark.parametrize("variant", cases)
