"""Linear layers with 8-bit weights and activations. The recipes differ in how many values share one scale."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import linear, pad

INT8, FP8 = torch.int8, torch.float8_e4m3fn
ALL = None  # a block that spans the whole dimension


@dataclass(frozen=True)
class Quantised:
    values: torch.Tensor  # [rows, columns]
    scales: torch.Tensor  # float32, one for each block

    def expanded_scales(self):
        (rows, columns), (row_blocks, column_blocks) = self.values.shape, self.scales.shape
        return self.scales.repeat_interleave(rows // row_blocks, 0).repeat_interleave(columns // column_blocks, 1)

    def dequantise(self):
        return self.values.float() * self.expanded_scales()


@dataclass(frozen=True)
class Recipe:
    name: str
    dtype: torch.dtype
    activation_block: tuple
    weight_block: tuple
    kernel: Callable[[Quantised, Quantised], torch.Tensor]
    row_multiple: int = 32  # kernels refuse some batch sizes: torch._int_mm wants more than 16 rows
    power_of_two: bool = False

    def quantise(self, matrix, block):
        rows, columns = matrix.shape
        height, width = block[0] or rows, block[1] or columns
        blocks = matrix.float().reshape(rows // height, height, columns // width, width)
        limit = 127 if self.dtype == INT8 else torch.finfo(self.dtype).max
        scales = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp_min(1e-12) / limit
        if self.power_of_two:  # round up: carry into the exponent, then clear the mantissa
            scales = ((scales.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
        values = (blocks / scales).clamp(-limit, limit).reshape(rows, columns)
        values = values.round() if self.dtype == INT8 else values
        return Quantised(values.to(self.dtype), scales.reshape(rows // height, columns // width))

    def quantise_weight(self, weight):
        return self.quantise(weight, self.weight_block)

    def quantise_activations(self, rows):
        return self.quantise(pad(rows, (0, 0, 0, -len(rows) % self.row_multiple)), self.activation_block)


class QuantisedLinear(torch.nn.Module):
    """Quantises its weight once, and its activations on every call."""

    def __init__(self, weight, recipe):
        super().__init__()
        self.recipe = recipe
        self.weight = recipe.quantise_weight(weight)

    def forward(self, activations):
        rows = activations.flatten(end_dim=-2)
        output = self.recipe.kernel(self.recipe.quantise_activations(rows), self.weight)[: len(rows)]
        return output.unflatten(0, activations.shape[:-1]).to(activations.dtype)


def dequantising_kernel(x, weight):
    """What a device with no 8-bit matrix unit does."""
    return linear(x.dequantise().bfloat16(), weight.dequantise().bfloat16())


def int8_kernel(x, weight):
    return (torch._int_mm(x.values, weight.values.T) * x.scales * weight.scales.T).bfloat16()


def per_tensor_kernel(x, weight):
    return _scaled_mm(x, weight, x.scales.reshape(()), weight.scales.reshape(()))


def row_wise_kernel(x, weight):
    return _scaled_mm(x, weight, x.scales, weight.scales.view(1, -1))


def block_wise_kernel(x, weight):
    # cuBLAS wants both scale matrices column-major, and the inner dimension to have a multiple of four blocks.
    return _scaled_mm(x, weight, x.scales.T.contiguous().T, weight.scales.T)


def mx_kernel(x, weight):
    x_scales, weight_scales = (swizzle(each.scales).to(torch.float8_e8m0fnu) for each in (x, weight))
    return _scaled_mm(x, weight, x_scales, weight_scales)


def _scaled_mm(x, weight, x_scales, weight_scales):
    return torch._scaled_mm(x.values, weight.values.T, x_scales, weight_scales, out_dtype=torch.bfloat16)


def swizzle(scales):
    """The order in which Blackwell reads MX scales: tiles of 128 x 4, with rows 32 apart side by side."""
    rows, columns = scales.shape
    return scales.reshape(rows // 128, 4, 32, columns // 4, 4).permute(0, 3, 2, 1, 4).flatten()


INT8_ROW_WISE = Recipe("int8-row-wise", INT8, (1, ALL), (1, ALL), int8_kernel)
FP8_PER_TENSOR = Recipe("fp8-per-tensor", FP8, (ALL, ALL), (ALL, ALL), per_tensor_kernel)
FP8_ROW_WISE = Recipe("fp8-row-wise", FP8, (1, ALL), (1, ALL), row_wise_kernel)
FP8_BLOCK_WISE = Recipe("fp8-block-wise", FP8, (1, 128), (128, 128), block_wise_kernel, row_multiple=128)
FP8_MX = Recipe("fp8-mx", FP8, (1, 32), (1, 32), mx_kernel, row_multiple=128, power_of_two=True)

RECIPES = (INT8_ROW_WISE, FP8_PER_TENSOR, FP8_ROW_WISE, FP8_BLOCK_WISE, FP8_MX)
