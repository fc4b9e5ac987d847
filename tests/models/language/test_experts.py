"""The two halves of a mixture-of-experts layer: the router, and the kernels that run the experts."""

import pytest
import torch
from torch.nn.functional import linear, silu

from models.accuracy import DTYPES, assert_rows_close, dtype_name, kernel_tolerance
from models.architectures import EXPERTS, EXPERTS_PER_TOKEN, MIXTRAL, build, reference

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)

# Tokens, and the experts that they may go to.
LOADS = {
    "balanced": (67, range(EXPERTS)),
    "idle-experts": (67, (1, 4, 6)),
    "one-token": (1, range(EXPERTS)),
}


def first_mixture(model):
    return model.model.layers[0].mlp


def random_rows(count, generator):
    return torch.randn(count, MIXTRAL.config().hidden_size, generator=generator).bfloat16().float()


def run_token_by_token(experts, hidden, chosen, weights):
    output = torch.zeros_like(hidden)
    for token, row in enumerate(hidden):
        for expert, weight in zip(chosen[token], weights[token], strict=True):
            gate, up = linear(row, experts.gate_up_proj[expert]).chunk(2)
            output[token] += weight * linear(silu(gate) * up, experts.down_proj[expert])
    return output


@every_dtype
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm"])
def test_expert_kernel_matches_a_loop_over_tokens(kernel, load, dtype, device):
    tokens, allowed = LOADS[load]
    generator = torch.Generator().manual_seed(0)
    hidden = random_rows(tokens, generator)
    weights, picks = torch.rand(tokens, len(allowed), generator=generator).topk(EXPERTS_PER_TOKEN)
    chosen = torch.tensor(allowed)[picks]

    experts = first_mixture(build(MIXTRAL, dtype, device, experts=kernel)).experts
    actual = experts(hidden.to(device, dtype), chosen.to(device), weights.to(device))

    expected = run_token_by_token(first_mixture(reference(MIXTRAL)).experts, hidden, chosen, weights)
    assert_rows_close(actual, expected, kernel_tolerance(dtype))


@every_dtype
def test_router_picks_the_best_experts_up_to_rounding(dtype, device):
    """With random weights, near-ties do occur: either expert will do, but only within the dtype's rounding."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = random_rows(512, generator), random_rows(EXPERTS, generator) / 16
    router = first_mixture(build(MIXTRAL, dtype, device)).gate
    router.weight.copy_(weight)

    _, shares, chosen = router(hidden.to(device, dtype))

    scores = linear(hidden.double(), weight.double())
    chosen_scores = scores.gather(1, chosen.cpu())
    shortfall = scores.topk(EXPERTS_PER_TOKEN).values - chosen_scores
    rounding = kernel_tolerance(dtype) * scores.abs().amax(dim=1, keepdim=True)
    assert (shortfall.abs() <= rounding).all()
    assert_rows_close(shares, chosen_scores.softmax(dim=1), kernel_tolerance(dtype))
