"""The arithmetic of sharding and merging, in one process."""

import math

import pytest
import torch

from dcp.attention import Sharding, merge_weights, weigh
from models.accuracy import assert_rows_close, kernel_tolerance


def merged(outputs, lse, device):
    return weigh(torch.tensor(outputs, device=device), merge_weights(torch.tensor(lse, device=device), math.e)).sum(0)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("interleave", [1, 3, 16])
def test_closed_form_counts_the_tokens_that_a_rank_owns(size, interleave):
    sharding, positions = Sharding(size, interleave), torch.arange(200)
    for rank in range(size):
        assert torch.equal(sharding.held(rank, positions + 1), (sharding.owner(positions) == rank).cumsum(0))


@pytest.mark.parametrize("offset", [-1000.0, 0.0, 1000.0])
def test_merge_neither_overflows_nor_underflows(offset, device):
    actual = merged([[1.0, 0.0], [0.0, 1.0]], [offset, offset + 1], device)
    assert_rows_close(actual, torch.tensor([1, math.e]) / (1 + math.e), kernel_tolerance(torch.float32))


@pytest.mark.parametrize("empty", [-math.inf, math.inf, math.nan])
def test_empty_shard_adds_nothing_whatever_its_kernel_wrote(empty, device):
    assert merged([[1.0, 2.0], [math.nan, math.inf]], [0.5, empty], device).tolist() == [1, 2]


def test_all_shards_empty_gives_zero(device):
    assert merged([[math.nan], [math.nan]], [-math.inf, -math.inf], device).tolist() == [0]
