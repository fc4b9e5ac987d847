"""Each block gives the same under torch.compile as in eager mode."""

import pytest
import torch
from blocks import BLOCKS, WIDTH

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
pytestmark = [
    pytest.mark.parametrize("length", [48, 200]),
    pytest.mark.parametrize("dtype", TOLERANCES, ids=str),
    pytest.mark.parametrize("name", BLOCKS),
]


@pytest.fixture
def case(name, dtype, length):
    torch.compiler.reset()
    torch.manual_seed(0)
    return BLOCKS[name]().to(DEVICE, dtype), torch.randn(4, length, WIDTH, device=DEVICE, dtype=dtype)


def assert_near(actual, expected):
    assert (actual - expected).float().norm() <= TOLERANCES[expected.dtype] * expected.float().norm()


def test_inference(case):
    block, x = case
    with torch.no_grad():
        assert_near(torch.compile(block.eval(), fullgraph=True)(x), block(x))


def test_training(case):
    block, x = case

    def gradient(module):
        return torch.autograd.grad(module(x.requires_grad_()).float().sin().sum(), x)[0]

    assert_near(gradient(torch.compile(block, fullgraph=True)), gradient(block))
