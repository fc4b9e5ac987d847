"""A vision-language model: a CLIP tower, whose patch features replace the image tokens in a Llama's prompt."""

import torch

from models.accuracy import assert_rows_close, row_errors
from models.architectures import IMAGE_SIZE, IMAGE_TOKEN, LLAVA, PATCH_SIZE, reference
from models.inference import logits, logits_in_steps, pad, prefill_then_decode, random_tokens
from models.variants import PORTABLE, variants

PATCHES = (IMAGE_SIZE // PATCH_SIZE) ** 2
TEXT_RUN = 6


def random_images(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 3, IMAGE_SIZE, IMAGE_SIZE, generator=generator).bfloat16()


def prompt_with(images):
    """Text, then each image followed by more text."""
    runs = random_tokens(images + 1, TEXT_RUN, seed=images)
    return torch.cat([torch.full((images + 1, PATCHES), IMAGE_TOKEN), runs], dim=1).flatten()[PATCHES:]


def patch_features(model, images):
    return model.model.vision_tower(images.to(model.device, model.dtype)).last_hidden_state


@variants(LLAVA, same_inputs_as_reference=True)
def test_vision_tower_matches_reference(variant, device):
    images = random_images(3)
    with variant.on(device) as model:
        actual = patch_features(model, images)
    assert_rows_close(actual, patch_features(reference(LLAVA), images), variant.tolerance)


@variants(LLAVA, same_inputs_as_reference=True)
def test_prefill_matches_reference(variant, device):
    tokens, images = prompt_with(2)[None], random_images(2)
    with variant.on(device) as model:
        actual = logits(model, tokens, pixel_values=images)
    assert_rows_close(actual, logits(reference(LLAVA), tokens, pixel_values=images), variant.tolerance)


@variants(LLAVA)
def test_cached_decoding_matches_full_pass(variant, device):
    tokens, images = prompt_with(2)[None], random_images(2)
    with variant.on(device) as model:
        cached = logits_in_steps(model, tokens, prefill_then_decode(tokens.shape[1]), pixel_values=images)
        assert_rows_close(cached, logits(model, tokens, pixel_values=images), variant.tolerance)


@variants(LLAVA, padded=True)
def test_each_prompt_in_a_batch_gets_its_own_images(variant, device):
    counts = (1, 0, 2)
    prompts, images = [prompt_with(count) for count in counts], random_images(sum(counts))
    tokens, mask = pad(prompts, "left")
    with variant.on(device) as model:
        batched = logits(model, tokens, mask, pixel_values=images)
    alone = [
        logits(reference(LLAVA), prompt[None], pixel_values=own if len(own) else None)[0]
        for prompt, own in zip(prompts, images.split(counts), strict=True)
    ]
    assert_rows_close(batched[mask.bool()], torch.cat(alone), variant.tolerance)


@variants(LLAVA, attention=PORTABLE)
def test_an_image_changes_only_the_text_after_it(variant, device):
    tokens = prompt_with(1)[None]
    with variant.on(device) as model:
        first, second = (logits(model, tokens, pixel_values=random_images(1, seed))[0] for seed in (0, 1))
    assert_rows_close(first[:TEXT_RUN], second[:TEXT_RUN], variant.tolerance)
    assert row_errors(first[-TEXT_RUN:], second[-TEXT_RUN:]).min() > variant.tolerance
