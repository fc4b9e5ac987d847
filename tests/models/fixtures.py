"""Fixtures that the model and DCP groups share."""

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    """CUDA if it is visible. Asked here, never at import, so that workers can be forked after collection."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session", autouse=True)
def strict_inference():
    """No autograd and no silent loss of precision: cuDNN convolutions use TF32 unless told not to."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.set_num_threads(1)  # the tensors are small, and other workers want the cores
    with torch.no_grad():
        yield
