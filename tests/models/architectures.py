"""Real architectures at toy size, with seeded weights, so that nothing is downloaded."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf

VOCABULARY = 512
IMAGE_TOKEN = VOCABULARY - 1
IMAGE_SIZE, PATCH_SIZE = 56, 14
EXPERTS, EXPERTS_PER_TOKEN = 8, 2

# Heads are 64 wide, as in many real models, so the fused kernels take their usual paths.
TRUNK = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**TRUNK, "vocab_size": VOCABULARY, "max_position_embeddings": 256}
GROUPED = {**TEXT, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Architecture:
    name: str
    model_class: type
    config: Callable[[], hf.PreTrainedConfig]
    # These decide which fused attention kernels accept it.
    grouped_query: bool = False
    sliding_window: bool = False
    narrow_values: bool = False


LLAMA = Architecture("llama", hf.LlamaForCausalLM, lambda: hf.LlamaConfig(**GROUPED), grouped_query=True)
MISTRAL = Architecture(
    "mistral",
    hf.MistralForCausalLM,
    lambda: hf.MistralConfig(**GROUPED, sliding_window=24),
    grouped_query=True,
    sliding_window=True,
)
GPT2 = Architecture(
    "gpt2",
    hf.GPT2LMHeadModel,
    lambda: hf.GPT2Config(vocab_size=VOCABULARY, n_embd=256, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2),
)
MIXTRAL = Architecture(
    "mixtral",
    hf.MixtralForCausalLM,
    lambda: hf.MixtralConfig(
        **GROUPED | {"intermediate_size": 128}, num_local_experts=EXPERTS, num_experts_per_tok=EXPERTS_PER_TOKEN
    ),
    grouped_query=True,
)
DEEPSEEK = Architecture(
    "deepseek",
    hf.DeepseekV3ForCausalLM,
    lambda: hf.DeepseekV3Config(
        **TEXT,
        num_key_value_heads=4,
        q_lora_rank=128,
        kv_lora_rank=64,
        qk_nope_head_dim=64,
        qk_rope_head_dim=32,
        v_head_dim=64,
        first_k_dense_replace=1,
        moe_intermediate_size=64,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=EXPERTS_PER_TOKEN,
        n_group=1,
        topk_group=1,
    ),
    narrow_values=True,
)
BERT = Architecture("bert", hf.BertModel, lambda: hf.BertConfig(**TEXT))
LLAVA = Architecture(
    "llava",
    hf.LlavaForConditionalGeneration,
    lambda: hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**TRUNK, image_size=IMAGE_SIZE, patch_size=PATCH_SIZE),
        text_config=hf.LlamaConfig(**GROUPED),
        image_token_id=IMAGE_TOKEN,
        vision_feature_layer=-1,
    ),
    grouped_query=True,
)

MIXTURES = (MIXTRAL, DEEPSEEK)
DECODERS = (LLAMA, MISTRAL, GPT2, *MIXTURES)


def build(architecture, dtype, device, attention="sdpa", experts=None):
    """A new model, with the same weights for every dtype and device."""
    # Not model.to(dtype), which would also round the rotary frequencies.
    with hf.initialization.no_init_weights():
        model = architecture.model_class._from_config(
            architecture.config(), dtype=dtype, attn_implementation=attention, experts_implementation=experts
        )
    model.tie_weights()
    model.load_state_dict(seeded_weights(architecture))
    return model.to(device).eval()


@functools.cache
def reference(architecture):
    """The model that results are judged by: float32, on the CPU, with no fused kernel."""
    return build(architecture, torch.float32, "cpu", attention="eager", experts="eager")


@functools.cache
def seeded_weights(architecture):
    """Weights that keep activations near 1. The library's own are so small that attention hardly affects the output."""
    model = architecture.model_class(architecture.config())
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            parameter.normal_(generator=generator)
            if parameter.ndim == 1:
                parameter.mul_(0.1).add_(1 if name == "weight" else 0)  # a norm's gain, or a bias
            elif not isinstance(module, torch.nn.Embedding):
                parameter.mul_(_fan_in(module, parameter) ** -0.5)
    if architecture in MIXTURES:
        _separate_router_scores(model, generator)
    # Rounded to the narrowest dtype, so that only the arithmetic differs from the reference.
    return {name: weight.bfloat16() for name, weight in model.state_dict().items()}


def _fan_in(module, weight):
    if isinstance(module, hf.pytorch_utils.Conv1D):  # GPT-2's transposed linear layer
        return weight.shape[0]
    return weight[0].numel() if isinstance(module, torch.nn.Conv2d) else weight.shape[-1]


def _separate_router_scores(model, generator):
    """Rule out near-ties, where one rounding sends a token to another expert and no tolerance holds.

    Each token's embedding ranks the experts in its first channels, which no layer writes. Routers read only those.
    """
    ranking = torch.rand(VOCABULARY, EXPERTS, generator=generator).argsort(dim=-1)
    model.get_input_embeddings().weight[:, :EXPERTS] = torch.linspace(-2, 2, EXPERTS)[ranking]
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight[..., :EXPERTS, :] = 0
        elif "post_attention_layernorm" in name:
            weight[:EXPERTS] = 1
        elif name.endswith("gate.weight"):
            weight.copy_(torch.eye(*weight.shape)[torch.randperm(EXPERTS, generator=generator)])
