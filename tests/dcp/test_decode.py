"""Decoding over a KV cache that is split between ranks equals unsharded attention."""

import math

import pytest
import torch

from dcp.attention import merge_weights
from dcp.workload import HEADS, Workload, decode_on_rank, decode_unsharded
from models.accuracy import DTYPES, assert_rows_close, dtype_name, kernel_tolerance

# With one KV head, every rank is in one DCP group.
one_group = pytest.mark.parametrize("heads", ["gqa-1kv", "mla"])


def check(ranks, workload):
    actual = torch.cat(ranks.run(decode_on_rank, workload), dim=2)
    assert_rows_close(actual, decode_unsharded(workload), kernel_tolerance(workload.dtype))


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("interleave", [1, 4, 16])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_matches_unsharded_attention(ranks, heads, interleave, dtype):
    check(ranks, Workload(HEADS[heads], interleave=interleave, dtype=dtype))


@one_group
def test_rank_with_no_tokens(ranks, heads):
    """Rank 0 holds everything at first. The longer sequence then spills over to rank 1; the shorter never does."""
    check(ranks, Workload(HEADS[heads], prompt_lengths=(0, 13), interleave=16))


@one_group
def test_kernel_with_base_2_log_sum_exp(ranks, heads):
    check(ranks, Workload(HEADS[heads], log_base=2))


def plain_average(lse, log_base):
    return torch.full_like(lse, 1 / len(lse))


def mixed_log_bases(lse, log_base):
    return merge_weights(lse, math.e)


@pytest.mark.parametrize("merge", [plain_average, mixed_log_bases])
@one_group
def test_wrong_merge_is_caught(ranks, heads, merge):
    """In bfloat16, whose tolerance is the loosest."""
    with pytest.raises(AssertionError, match="rows are off"):
        check(ranks, Workload(HEADS[heads], dtype=torch.bfloat16, log_base=2, merge=merge))
