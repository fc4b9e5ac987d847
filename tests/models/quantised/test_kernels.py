"""8-bit matrix products. Each GPU generation adds a way to scale them, so these tests differ from target to target."""

import dataclasses

import pytest
import torch
from torch.nn.functional import linear
from transformers import LlamaConfig

from models.accuracy import assert_rows_close, kernel_tolerance
from models.architectures import LLAMA, TEXT, build, reference
from models.inference import logits, logits_in_steps, prefill_then_decode, random_tokens
from models.quantised import layers
from models.quantised.layers import FP8, INT8, QuantisedLinear

INPUTS, OUTPUTS = 512, 384

# The error of one product of normally distributed operands is about 1.1% in int8 and 3.7% in FP8.
NOISE = {INT8: 0.02, FP8: 0.06}

# Block-wise scaling needs inner dimensions that are multiples of 512.
WIDE = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
WIDE_LLAMA = dataclasses.replace(LLAMA, config=lambda: LlamaConfig(**TEXT | WIDE))


def native(recipe, capability):
    return pytest.param(recipe, id=recipe.name, marks=pytest.mark.needs_gpu(capability=capability))


def dequantising(recipe):
    return pytest.param(dataclasses.replace(recipe, kernel=layers.dequantising_kernel), id=f"{recipe.name}-dequantised")


KERNELS = [
    pytest.param(layers.INT8_ROW_WISE, id=layers.INT8_ROW_WISE.name),
    native(layers.FP8_PER_TENSOR, "8.9"),
    native(layers.FP8_ROW_WISE, "8.9"),
    native(layers.FP8_BLOCK_WISE, ">=9.0,<10.0"),  # cuBLAS has it on Hopper alone
    native(layers.FP8_MX, "10.0"),
]
LAYERS = KERNELS + [dequantising(recipe) for recipe in layers.RECIPES if recipe.dtype == FP8]

decode_and_prefill = pytest.mark.parametrize("tokens", [1, 17, 300])


def normal(rows, columns=INPUTS):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))


def uneven(rows):
    """Magnitudes vary by row and by block, so that a scale applied in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    gains = 2 ** (4 * torch.rand(rows // 128 + 1, INPUTS // 32, generator=generator))
    gains = gains.repeat_interleave(128, 0)[:rows].repeat_interleave(32, 1)
    return normal(rows) * gains * 2 ** (2 * torch.rand(rows, 1, generator=generator))


def check_kernel(recipe, tokens, device):
    """Both sides get the same 8-bit operands, so quantisation noise is no excuse."""
    x = recipe.quantise_activations(uneven(tokens).to(device))
    weight = recipe.quantise_weight(uneven(OUTPUTS).to(device))
    expected = linear(x.dequantise().cpu(), weight.dequantise().cpu())
    assert_rows_close(recipe.kernel(x, weight)[:tokens], expected[:tokens], kernel_tolerance(torch.bfloat16))


@decode_and_prefill
@pytest.mark.parametrize("recipe", KERNELS)
def test_kernel_matches_float32_product_of_its_operands(recipe, tokens, device):
    check_kernel(recipe, tokens, device)


@pytest.mark.parametrize("tokens", [1, 17])  # the CPU emulates FP8, and a prefill would take seconds
def test_per_tensor_fp8_kernel_on_the_cpu(tokens):
    check_kernel(layers.FP8_PER_TENSOR, tokens, "cpu")


def test_int8_accumulation_is_exact(device):
    """These sums pass 2**24, where a float32 accumulator would round."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randint(96, 128, (2, 32, 2048), generator=generator, dtype=INT8)
    actual = torch._int_mm(x.to(device), weight.to(device).T)
    assert torch.equal(actual.cpu().long(), x.long() @ weight.long().T)


@decode_and_prefill
@pytest.mark.parametrize("recipe", LAYERS)
def test_layer_is_within_its_format_noise(recipe, tokens, device):
    x, weight = normal(tokens), normal(OUTPUTS)
    actual = QuantisedLinear(weight.to(device), recipe)(x.to(device))
    assert_rows_close(actual, linear(x, weight), NOISE[recipe.dtype])


@pytest.mark.parametrize("recipe", [case for case in LAYERS if case.values[0].activation_block[0] == 1])
def test_per_token_scales_keep_an_outlier_from_its_neighbours(recipe, device):
    layer = QuantisedLinear(normal(OUTPUTS).to(device), recipe)
    x = normal(17).to(device)
    with_outlier = torch.cat([x, 1e6 * x[:1]])
    assert_rows_close(layer(with_outlier)[:-1], layer(x), kernel_tolerance(torch.bfloat16))


@pytest.mark.parametrize("recipe", LAYERS)
def test_quantised_llama_decodes_close_to_reference(recipe, device):
    model = build(WIDE_LLAMA, torch.bfloat16, device)
    for name, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(name, QuantisedLinear(module.weight, recipe))
    tokens = random_tokens(2, 24)
    actual = logits_in_steps(model, tokens, prefill_then_decode(24))
    # The noise of 14 products adds in quadrature.
    assert_rows_close(actual, logits(reference(WIDE_LLAMA), tokens), 14**0.5 * NOISE[recipe.dtype])
