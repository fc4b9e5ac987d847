"""One measure of error for the whole suite, and what each dtype is allowed."""

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# Far above float32's summation-order noise, and below what TF32's 10-bit mantissa costs.
FLOAT32_TOLERANCE = 5e-5


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def kernel_tolerance(dtype):
    """For one operation, which accumulates in float32 and rounds a few times."""
    return max(2 * torch.finfo(dtype).eps, FLOAT32_TOLERANCE)


def model_tolerance(dtype):
    """For a few layers, whose roundings add up."""
    return max(10 * torch.finfo(dtype).eps, FLOAT32_TOLERANCE)


def row_errors(actual, expected):
    """The relative L2 error of each row. One bad token cannot hide in a mean, nor a value near zero raise an alarm."""
    if actual.shape != expected.shape:
        raise ValueError(f"cannot compare shape {tuple(actual.shape)} with {tuple(expected.shape)}")
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)


def assert_rows_close(actual, expected, tolerance):
    __tracebackhide__ = True
    errors = row_errors(actual, expected)
    # A comparison of torch's own, so that gpumatrix sees how much of the tolerance it uses. NaN fails it too.
    torch.testing.assert_close(
        errors, torch.zeros_like(errors), rtol=0, atol=tolerance, msg=lambda _: _describe(errors, tolerance)
    )


def _describe(errors, tolerance):
    wrong = ~(errors <= tolerance)
    return (
        f"{int(wrong.sum())} of {wrong.numel()} rows are off by more than {tolerance:.1e}: "
        f"the worst by {errors.max():.1e}, the first at {wrong.nonzero()[0].tolist()}"
    )
