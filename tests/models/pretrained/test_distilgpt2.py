"""Real weights, which have the outliers that seeded ones lack. The only group that needs the network."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from models.accuracy import DTYPES, assert_rows_close, dtype_name, model_tolerance
from models.inference import logits, logits_in_steps, prefill_then_decode
from models.variants import PORTABLE

CHECKPOINT = "distilbert/distilgpt2"
TEXT = "The kernel reads each tile from memory once, and keeps the running sum in registers until the row is done."


def load(dtype, device, attention):
    return AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=dtype, attn_implementation=attention).to(device)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(CHECKPOINT, padding_side="left", pad_token="<|endoftext|>")


@pytest.fixture(scope="module")
def reference():
    return load(torch.float32, "cpu", "eager")


@pytest.fixture(
    params=[(dtype, kernel) for dtype in DTYPES for kernel in PORTABLE], ids=lambda p: f"{dtype_name(p[0])}-{p[1]}"
)
def model(request, device):
    dtype, attention = request.param
    return load(dtype, device, attention)


def test_cached_decoding_matches_reference(model, reference, tokenizer):
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    actual = logits_in_steps(model, tokens, prefill_then_decode(tokens.shape[1]))
    # Raw logits share a large offset, which would hide any error.
    assert_rows_close(
        actual.float().log_softmax(dim=-1), logits(reference, tokens).log_softmax(dim=-1), model_tolerance(model.dtype)
    )


def test_greedy_generation_continues_each_pattern_in_a_padded_batch(model, tokenizer):
    prompts = ["1, 2, 3, 4, 5, 6, 7, 8, 9,", "red green blue " * 6 + "red"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    output = model.generate(**batch, max_new_tokens=4, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    assert tokenizer.batch_decode(output[:, -4:]) == [" 10, 11,", " green blue red green"]
