"""Tiny models with random weights, and short ways to drive them."""

from pathlib import Path

import torch
import transformers

from kvtide.hf._hooks import cache_keyword

TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TESTDATA = Path(__file__).parents[2] / "testdata"
VOCABULARY = 200

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # Large enough that attention matters.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 48},
    "mistral": {"sliding_window": 40},
    "gemma": {"head_dim": 32},
    "gemma2": {
        "head_dim": 32,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 9,
        **_SLIDING,
    },
    "gemma3_text": {"head_dim": 32, **_SLIDING},
    "gpt_neox": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1, **_SLIDING},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def tiny_model(family="llama", seed=0, **overrides):
    settings = _SHAPE | FAMILIES.get(family, {}) | overrides
    if family in ("gpt2", "gpt_neox"):
        del settings["num_key_value_heads"]
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(seed)
    # Only eager attention applies soft caps and sinks.
    attention = "eager" if family in ("gemma2", "gpt_oss") else None
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def tokens(count, seed=0, rows=1):
    return torch.randint(
        1, VOCABULARY, (rows, count), generator=torch.Generator().manual_seed(seed)
    )


@torch.no_grad()
def forward(model, cache, ids, chunk=None, **inputs):
    parts = ids.split(chunk or ids.shape[1], dim=1)
    inputs[cache_keyword(model)] = cache
    return torch.cat([model(part, **inputs).logits for part in parts], dim=1)


def generate(model, cache, ids, count, **options):
    options.setdefault("attention_mask", (ids != 0).long())
    if cache is not None:
        options["past_key_values"] = cache
    return model.generate(
        ids, max_new_tokens=count, do_sample=False, suppress_tokens=[0], **options
    )


def left_pad(rows):
    width = max(row.shape[1] for row in rows)
    return torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])


def contents(cache, layers=2):
    """Everything that a kvtide.Cache holds, in a form that compares with ==."""
    return [
        (cache.tiers(layer), [[part.tobytes() for part in head] for head in cache.read(layer)])
        for layer in range(layers)
    ]
