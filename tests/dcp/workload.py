"""A batch of requests to decode, both over ranks and unsharded."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from dcp.attention import ShardedCache, Sharding, decode_step, merge_weights


@dataclass(frozen=True)
class Heads:
    query_heads: int
    kv_heads: int
    key_width: int
    value_width: int
    scale: float
    latent: bool = False  # MLA: the values are the leading channels of the keys


HEADS = {
    "gqa-1kv": Heads(8, 1, 128, 128, 128**-0.5),
    "gqa-2kv": Heads(16, 2, 128, 128, 128**-0.5),
    "mla": Heads(16, 1, 576, 512, 192**-0.5, latent=True),
}


@dataclass(frozen=True)
class Workload:
    heads: Heads
    prompt_lengths: tuple = (37, 64, 131)
    steps: int = 5
    interleave: int = 1
    dtype: torch.dtype = torch.float32
    log_base: float = math.e
    merge: Callable = merge_weights

    def tensors(self):
        """Seeded, so every process makes the same: queries for each step, and keys and values for each position."""
        heads, batch, positions = self.heads, len(self.prompt_lengths), max(self.prompt_lengths) + self.steps
        normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        queries = normal(self.steps, batch, heads.query_heads, heads.key_width)
        keys = normal(batch, heads.kv_heads, positions, heads.key_width)
        values = keys[..., : heads.value_width] if heads.latent else normal(*keys.shape[:-1], heads.value_width)
        return queries.to(self.dtype), keys.to(self.dtype), values.to(self.dtype)


def decode_unsharded(workload):
    """The float32 CPU reference: [steps, batch, heads, width]."""
    queries, keys, values = (tensor.float() for tensor in workload.tensors())
    output = torch.empty(*queries.shape[:-1], values.shape[-1])
    for step in range(workload.steps):
        for sequence, prompt_length in enumerate(workload.prompt_lengths):
            seen = (sequence, slice(None), slice(prompt_length + step + 1))
            output[step, sequence] = scaled_dot_product_attention(
                queries[step, sequence, :, None], keys[seen], values[seen], scale=workload.heads.scale, enable_gqa=True
            )[:, 0]
    return output


def decode_on_rank(device, workload):
    """One tensor-parallel rank's heads of the same. The ranks that share a KV head form one DCP group."""
    rank, world = dist.get_rank(), dist.get_world_size()
    sharding = Sharding(world // workload.heads.kv_heads, workload.interleave)
    kv_head, dcp_rank = divmod(rank, sharding.size)
    queries, keys, values = (tensor.to(device) for tensor in workload.tensors())
    queries, keys, values = queries.chunk(world, dim=2)[rank], keys[:, kv_head], values[:, kv_head]

    slots = int(sharding.held(0, torch.tensor(keys.shape[1])))  # rank 0 holds the most
    cache = ShardedCache(sharding, dcp_rank, torch.zeros_like(keys[:, :slots]), torch.zeros_like(values[:, :slots]))
    for sequence, length in enumerate(workload.prompt_lengths):
        cache.append(sequence, keys[sequence, :length], values[sequence, :length])

    outputs, group = [], _dcp_group(sharding.size)
    for step, query in enumerate(queries):
        for sequence, length in enumerate(workload.prompt_lengths):
            new = (sequence, slice(length + step, length + step + 1))
            cache.append(sequence, keys[new], values[new])
        outputs.append(decode_step(query, cache, workload.heads.scale, group, workload.log_base, workload.merge))
    return torch.stack(outputs).cpu()


@functools.cache
def _dcp_group(size):
    ranks = range(dist.get_world_size())
    groups = [dist.new_group(list(ranks[first : first + size])) for first in ranks[::size]]  # all ranks make each
    return groups[dist.get_rank() // size]
