"""Quantising and laying out scales, which every device can do."""

import itertools

import pytest
import torch

from models.quantised.layers import FP8, FP8_MX, INT8, RECIPES, swizzle

every_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)


@every_recipe
def test_round_trip_is_within_half_a_step(recipe, device):
    weight = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)).pow(3).to(device)  # heavy tails
    quantised = recipe.quantise_weight(weight)
    scales = quantised.expanded_scales()
    fp8 = torch.finfo(FP8)
    step = scales if recipe.dtype == INT8 else fp8.eps * torch.maximum(weight.abs(), fp8.smallest_normal * scales)
    assert ((quantised.dequantise() - weight).abs() <= 0.501 * step).all()


@every_recipe
def test_zeros_stay_zeros(recipe, device):
    """Padding rows are all zero, and a scale of zero would turn them into NaN."""
    assert (recipe.quantise_activations(torch.zeros(1, 512, device=device)).dequantise() == 0).all()


def test_mx_scales_survive_their_exponent_only_format():
    scales = FP8_MX.quantise_weight(torch.randn(128, 512, generator=torch.Generator().manual_seed(0))).scales
    assert torch.equal(scales.to(torch.float8_e8m0fnu).float(), scales)


def test_swizzle_puts_each_scale_where_cublas_reads_it():
    rows, columns = 256, 8
    scales = torch.arange(rows * columns).view(rows, columns)
    swizzled = swizzle(scales).tolist()
    for row, column in itertools.product(range(rows), range(columns)):
        tile = row // 128 * (columns // 4) + column // 4
        offset = row % 32 * 16 + row % 128 // 32 * 4 + column % 4
        assert swizzled[tile * 512 + offset] == row * columns + column
