"""Seeded prompts, and the ways in which a server runs them."""

import torch
from torch.nn.utils.rnn import pad_sequence

from models.architectures import IMAGE_TOKEN


def random_tokens(*shape, seed=0):
    return torch.randint(3, IMAGE_TOKEN, shape, generator=torch.Generator().manual_seed(seed))


def pad(prompts, side):
    """Prompts of several lengths as one batch, and its mask."""
    tokens = pad_sequence(prompts, batch_first=True, padding_side=side)
    mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side=side)
    return tokens, mask


def logits(model, tokens, mask=None, **inputs):
    """One forward pass with no cache."""
    return logits_in_steps(model, tokens, [tokens.shape[1]], mask, use_cache=False, **inputs)


def logits_in_steps(model, tokens, steps, mask=None, cache=None, use_cache=True, pixel_values=None):
    """Feed `steps[i]` tokens at a time through the KV cache.

    The tokens are given, not sampled, so a near-tie between two logits cannot send two runs different ways.
    """
    tokens = tokens.to(model.device)
    mask = torch.ones_like(tokens) if mask is None else mask.to(model.device)
    positions = (mask.cumsum(dim=1) - 1).clamp_min(0)
    images = {} if pixel_values is None else {"pixel_values": pixel_values.to(model.device, model.dtype)}
    pieces, start = [], 0
    for step in steps:
        end = start + step
        output = model(
            input_ids=tokens[:, start:end],
            attention_mask=mask[:, :end],
            position_ids=positions[:, start:end],
            past_key_values=cache,
            use_cache=use_cache,
            **images,
        )
        pieces.append(output.logits)
        cache, images, start = output.past_key_values, {}, end
    return torch.cat(pieces, dim=1)


def prefill_then_decode(length, decoded=3):
    return [length - decoded] + [1] * decoded
