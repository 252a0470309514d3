"""Tiny models with random weights, and short ways to drive them."""

from pathlib import Path

import torch
import transformers

from kvtide.hf import TideCache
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
JAMBA = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "num_experts": 1,
    "use_mamba_kernels": False,
}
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
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "q_lora_rank": 16,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 20,
    },
    "llama4_text": {
        "head_dim": 32,
        "attention_chunk_size": 40,
        "no_rope_layers": [1, 0],
        "floor_scale": 16,
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 24,
        "layer_types": 2 * _SLIDING["layer_types"],
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "falcon_h1": {
        "head_dim": 16,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_head": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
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


def _with_tower(family, text, vision, **settings):
    config = transformers.AutoConfig.for_model(
        family, text_config=_SHAPE | text, vision_config=vision, **settings
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def tiny_gemma3():
    vision = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    model = _with_tower("gemma3", FAMILIES["gemma3_text"], vision, mm_tokens_per_image=4)
    for weights in model.model.language_model.layers.parameters():
        weights.data.normal_(0, 0.15)
    return model


def tiny_qwen_vl():
    """The model, and a prompt whose image is 16 tokens that take 4 positions."""
    text = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 1, "patch_size": 2}
    marks = {"image_token_id": 1, "vision_start_token_id": 2, "vision_end_token_id": 3}
    model = _with_tower("qwen2_vl", text, vision, **marks)
    ids = torch.tensor([[9, 8, 2, *[1] * 16, 3, 7, 6]])
    return model, {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 1).int(),
        "pixel_values": torch.randn(64, 24),
        "image_grid_thw": torch.tensor([[1, 8, 8]]),
    }


class LowRank(torch.nn.Module):
    """A linear layer with two LoRA adapters, switched by the attributes that PEFT uses."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.adapters = torch.nn.ModuleDict(
            {
                name: torch.nn.Sequential(
                    torch.nn.Linear(base.in_features, 2), torch.nn.Linear(2, base.out_features)
                )
                for name in "ab"
            }
        )
        self.active_adapter, self.disable_adapters, self.scaling = "a", False, 1.0

    def forward(self, x):
        change = 0 if self.disable_adapters else self.adapters[self.active_adapter](x)
        return self.base(x) + self.scaling * change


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
        options[cache_keyword(model)] = cache
    return model.generate(
        ids, max_new_tokens=count, do_sample=False, suppress_tokens=[0], **options
    )


def ample(model, **options):
    """A TideCache that loses nothing."""
    return TideCache(model, "64MiB", hot_dtype="f32", **options)


def stock(model):
    return transformers.DynamicCache(config=model.config)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def left_pad(rows):
    width = max(row.shape[1] for row in rows)
    return torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])


def contents(cache, layers=2):
    """Everything that a kvtide.Cache holds, in a form that compares with ==."""
    return [
        (cache.tiers(layer), [[part.tobytes() for part in head] for head in cache.read(layer)])
        for layer in range(layers)
    ]
