"""Decoding over a KV cache that is split between ranks equals unsharded attention."""

import math

import pytest
import torch

from dcp.attention import merge_weights
from dcp.workload import HEADS, Workload, decode_on_rank, decode_unsharded
from models.accuracy import DTYPES, assert_rows_close, dtype_name, kernel_tolerance

every_shape = pytest.mark.parametrize("heads", HEADS)


def check(ranks, workload):
    actual = torch.cat(ranks.run(decode_on_rank, workload), dim=2)
    assert_rows_close(actual, decode_unsharded(workload), kernel_tolerance(workload.dtype))


@every_shape
@pytest.mark.parametrize("interleave", [1, 4, 16])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_matches_unsharded_attention(ranks, heads, interleave, dtype):
    check(ranks, Workload(HEADS[heads], interleave=interleave, dtype=dtype))


@every_shape
def test_rank_with_no_tokens(ranks, heads):
    """Rank 0 holds everything at first. Then the longer sequence spills over, and the other still has not."""
    check(ranks, Workload(HEADS[heads], prompt_lengths=(0, 13), interleave=16))


@every_shape
def test_kernel_with_base_2_log_sum_exp(ranks, heads):
    check(ranks, Workload(HEADS[heads], log_base=2))


def plain_average(lse, log_base):
    return torch.full_like(lse, 1 / len(lse))


def mixed_log_bases(lse, log_base):
    return merge_weights(lse, math.e)


@pytest.mark.parametrize("merge", [plain_average, mixed_log_bases])
@pytest.mark.parametrize("heads", ["gqa-1kv", "mla"])
def test_wrong_merge_is_caught(ranks, heads, merge):
    """In bfloat16, whose tolerance is the loosest."""
    with pytest.raises(AssertionError, match="rows are off"):
        check(ranks, Workload(HEADS[heads], dtype=torch.bfloat16, log_base=2, merge=merge))
