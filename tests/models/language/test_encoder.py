"""A bidirectional encoder, as used for embeddings and reranking."""

import torch

from models.accuracy import assert_rows_close
from models.architectures import BERT, reference
from models.inference import pad, random_tokens
from models.variants import variants


def encode(model, tokens, mask=None):
    mask = None if mask is None else mask.to(model.device)
    return model(input_ids=tokens.to(model.device), attention_mask=mask).last_hidden_state


@variants(BERT, same_inputs_as_reference=True)
def test_hidden_states_match_reference(variant, device):
    tokens = random_tokens(2, 72)
    with variant.on(device) as model:
        actual = encode(model, tokens)
    assert_rows_close(actual, encode(reference(BERT), tokens), variant.tolerance)


@variants(BERT, padded=True)
def test_right_padded_batch_matches_each_text_alone(variant, device):
    texts = [random_tokens(length, seed=length) for length in (72, 33, 1)]
    tokens, mask = pad(texts, "right")
    with variant.on(device) as model:
        batched = encode(model, tokens, mask)
    alone = [encode(reference(BERT), text[None])[0] for text in texts]
    assert_rows_close(batched[mask.bool()], torch.cat(alone), variant.tolerance)
