"""Decode context parallelism: ranks that would hold copies of one KV head split its tokens instead."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Sharding:
    """Tokens are dealt out to `size` ranks, `interleave` at a time."""

    size: int
    interleave: int

    def owner(self, position):
        return position // self.interleave % self.size

    def held(self, rank, lengths):
        """How many of the first `lengths` tokens a rank holds. That is also the slot of its next one."""
        rounds, rest = lengths // (self.interleave * self.size), lengths % (self.interleave * self.size)
        return rounds * self.interleave + (rest - rank * self.interleave).clamp(0, self.interleave)


class ShardedCache:
    """One rank's share of one KV head, for a batch of sequences."""

    def __init__(self, sharding, rank, keys, values):
        """`keys` and `values` are the empty slots: [batch, slots, width]."""
        self.sharding, self.rank, self.keys, self.values = sharding, rank, keys, values
        self.lengths = torch.zeros(len(keys), dtype=torch.long, device=keys.device)

    def append(self, sequence, keys, values):
        """Take note of a sequence's new tokens, and store those that this rank owns."""
        positions = self.lengths[sequence] + torch.arange(len(keys), device=keys.device)
        own = self.sharding.owner(positions) == self.rank
        slots = self.sharding.held(self.rank, positions[own])
        self.keys[sequence, slots], self.values[sequence, slots] = keys[own], values[own]
        self.lengths[sequence] += len(keys)

    def attend(self, queries, scale, log_base):
        """Attention over this rank's tokens, and the log-sum-exp of its scores. Put your own kernel here.

        As with many kernels, the output for a sequence with no token here is garbage (NaN).
        """
        scores = scale * queries.float() @ self.keys.float().mT  # [batch, heads, slots]
        slots = torch.arange(scores.shape[-1], device=scores.device)
        scores = scores.masked_fill(slots >= self.sharding.held(self.rank, self.lengths)[:, None, None], -math.inf)
        output = scores.softmax(dim=-1).to(self.values.dtype) @ self.values
        return output, scores.logsumexp(dim=-1) / math.log(log_base)


def merge_weights(lse, log_base):
    """Each rank's share of the whole softmax, from every rank's log-sum-exp: [ranks, ...]."""
    lse = torch.where(lse.isfinite(), lse * math.log(log_base), -math.inf)
    peak = lse.amax(dim=0).nan_to_num(neginf=0)
    mass = (lse - peak).exp()
    return mass / mass.sum(dim=0).clamp_min(1)  # the peak's own term is 1, unless every shard is empty


def weigh(output, weight):
    """One rank's term of the merged output. An empty shard's is forced to zero, since 0 * NaN is NaN."""
    weight = weight[..., None]
    return torch.where(weight == 0, 0, weight * output.float())


def decode_step(queries, cache, scale, group, log_base=math.e, merge=merge_weights):
    """Attention over all tokens for this rank's own query heads: [batch, heads, width]."""
    all_heads = torch.cat(_all_gather(queries, group), dim=1)
    output, lse = cache.attend(all_heads, scale, log_base)
    weights = merge(torch.stack(_all_gather(lse, group)), log_base)
    terms = [part.contiguous() for part in weigh(output, weights[cache.rank]).chunk(group.size(), dim=1)]
    own_heads = torch.empty_like(terms[0])
    dist.reduce_scatter(own_heads, terms, group=group)
    return own_heads.to(queries.dtype)


def _all_gather(tensor, group):
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor, group=group)
    return parts
