"""A rank that goes wrong costs one test, and says why."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from dcp.ranks import RankError, Ranks


def sum_of_ranks(device, fault=None):
    if fault and dist.get_rank() == 1:
        fault()
    total = torch.tensor([dist.get_rank() + 1.0], device=device)
    dist.all_reduce(total)
    return total.item()


def raises():
    raise ValueError("a bad shard")


def dies():
    os.kill(os.getpid(), signal.SIGKILL)


def hangs():
    time.sleep(600)


@pytest.fixture(scope="module")
def expendable_ranks(tmp_path_factory):
    with Ranks("gloo", 2, "cpu", tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        pytest.param(raises, r"(?s)rank 1: Traceback.*in raises.*ValueError: a bad shard", id="raises"),
        pytest.param(dies, r"rank 1: its process ended", id="dies"),
        pytest.param(hangs, r"(?s)Timeout.*in hangs", id="hangs"),
    ],
)
def test_fault_is_reported_and_the_next_call_works(expendable_ranks, fault, report):
    assert expendable_ranks.run(sum_of_ranks) == [3, 3]
    with pytest.raises(RankError, match=report):
        expendable_ranks.run(sum_of_ranks, fault, seconds=2)
    assert expendable_ranks.run(sum_of_ranks) == [3, 3]
