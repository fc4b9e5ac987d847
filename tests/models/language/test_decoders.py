"""Dense and mixture-of-experts decoders give the same logits however they are run."""

import pytest
import torch
from transformers import StaticCache

from models.accuracy import assert_rows_close, model_tolerance, row_errors
from models.architectures import DECODERS, LLAMA, MISTRAL, build, reference
from models.inference import logits, logits_in_steps, pad, prefill_then_decode, random_tokens
from models.variants import PORTABLE, variants

LENGTH = 72  # more than a 64-token tile and Mistral's window, and a multiple of neither


@variants(*DECODERS, same_inputs_as_reference=True)
def test_prefill_matches_reference(variant, device):
    tokens = random_tokens(2, LENGTH)
    with variant.on(device) as model:
        actual = logits(model, tokens)
    assert_rows_close(actual, logits(reference(variant.architecture), tokens), variant.tolerance)


@variants(*DECODERS)
def test_cached_decoding_matches_full_pass(variant, device):
    tokens = random_tokens(2, LENGTH)
    with variant.on(device) as model:
        assert_rows_close(
            logits_in_steps(model, tokens, prefill_then_decode(LENGTH)), logits(model, tokens), variant.tolerance
        )


@variants(*DECODERS, padded=True)
def test_left_padded_batch_matches_each_prompt_alone(variant, device):
    prompts = [random_tokens(length, seed=length) for length in (LENGTH, 33, 4)]
    tokens, mask = pad(prompts, "left")
    with variant.on(device) as model:
        batched = logits_in_steps(model, tokens, prefill_then_decode(LENGTH), mask)
    alone = [logits(reference(variant.architecture), prompt[None])[0] for prompt in prompts]
    assert_rows_close(batched[mask.bool()], torch.cat(alone), variant.tolerance)


@variants(*DECODERS, attention=PORTABLE)
def test_chunked_prefill_matches_reference(variant, device):
    tokens = random_tokens(1, LENGTH)
    with variant.on(device) as model:
        actual = logits_in_steps(model, tokens, [32, 32, LENGTH - 64])
    assert_rows_close(actual, logits(reference(variant.architecture), tokens), variant.tolerance)


@variants(LLAMA, MISTRAL, attention=PORTABLE)
def test_static_cache_ignores_its_unused_slots(variant, device):
    tokens = random_tokens(2, LENGTH)
    with variant.on(device) as model:
        cache = StaticCache(model.config, max_cache_len=128)
        actual = logits_in_steps(model, tokens, prefill_then_decode(LENGTH), cache=cache)
    assert_rows_close(actual, logits(reference(variant.architecture), tokens), variant.tolerance)


@pytest.mark.parametrize("architecture", DECODERS, ids=lambda architecture: architecture.name)
def test_loosest_tolerance_notices_attention_to_padding(architecture, device):
    """Guards the weights and tolerances above: a dropped mask must not pass as rounding."""
    prompt = random_tokens(12)
    tokens, _ = pad([prompt, random_tokens(16)], "left")
    unmasked = logits(build(architecture, torch.bfloat16, device), tokens)[0, -len(prompt) :]
    errors = row_errors(unmasked, logits(reference(architecture), prompt[None])[0])
    assert errors.min() > model_tolerance(torch.bfloat16)
