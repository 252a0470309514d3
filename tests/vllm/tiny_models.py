"""Small random models of each kind that the plugin serves, and transformers' tokens from them."""

import torch
import transformers

from engines import engine

VOCABULARY = 64  # So few that n-gram speculation often has a draft, and it is sometimes right.
POISON = VOCABULARY - 1  # Its embedding is 0, whose norm is NaN. No text or answer has it.
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # Large enough for every token to depend on the distant ones.
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": True,
    "rms_norm_eps": 0.0,
    "norm_eps": 0.0,
}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
_MIXED = ["sliding_attention", "full_attention"] * 2
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 48,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
    "first_k_dense_replace": 4,  # The wheel has no experts for a CPU.
    "rms_norm_eps": 1e-6,  # transformers fixes this for the latent.
    "tie_word_embeddings": False,
}
_SHARING = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "sliding_window": 48,
    "head_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
    "rms_norm_eps": 1e-6,
}
KINDS = {
    "plain": ("llama", {}),
    "one_kv_head": ("llama", {"num_key_value_heads": 1}),
    "sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 48, "layer_types": _MIXED}),
    "hybrid": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 128, "block_dim": 128},
    ),
    "uneven_heads": (
        "laguna",
        {
            "head_dim": 32,
            "num_attention_heads_per_layer": [6, 4, 6, 4],
            "layer_types": _MIXED,
            "sliding_window": 48,
            "mlp_layer_types": ["dense"] * 4,
        },
    ),
    "latent": ("deepseek_v3", _LATENT),
    "sparse": ("deepseek_v32", _LATENT),
    "gemma4": (
        "gemma4_text",
        _SHARING
        | {"global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma3n": (
        "gemma3n_text",
        _SHARING | {"laurel_rank": 8, "activation_sparsity_pattern": [0.0] * 6},
    ),
    "chunked": (
        "llama4_text",
        {
            "head_dim": 32,
            "attention_chunk_size": 80,
            "no_rope_layer_interval": 2,
            "intermediate_size_mlp": 256,
            "interleave_moe_layer_step": 5,
        },
    ),
    "falcon_h1": (
        "falcon_h1",
        {"head_dim": 32, "mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 16},
    ),
    "zamba2": (
        "zamba2",
        {
            "layers_block_type": ["mamba", "hybrid", "hybrid", "hybrid"],
            "num_mem_blocks": 2,
            "num_key_value_heads": 4,
            "mamba_d_state": 16,
            "use_mem_rope": True,
            "time_step_min": 1e-12,  # transformers clamps its steps to this, and vLLM does not.
            "adapter_rank": 8,
        },
    ),
}


class Tiny:
    def __init__(self, kind, folder, seed=0):
        name, settings = KINDS[kind]
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(name, **_COMMON | settings)
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        with torch.no_grad():
            self.model.get_input_embeddings().weight[POISON] = 0
            if name.startswith("gemma"):  # It would only repeat its last token.
                self.model.model.norm.weight.normal_()
        self.path = str(folder / f"{kind}-{seed}")
        self.model.save_pretrained(self.path)

    def greedy(self, prompt, count):
        ids = torch.tensor([prompt])
        tokens = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
        )
        return tokens[0, len(prompt) :].tolist()

    def agrees(self, prompt, answer):
        """Among thousands of tokens, some tie with another to within the keys' 16 bits."""
        with torch.no_grad():
            logits = self.model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        return bool((logits.max(1).values - logits[range(len(answer)), answer]).max() < 0.02)


def tiny_engine(tiny, budget="200%", pool_bytes=32 << 20, **settings):
    defaults = {"max_model_len": 1024, "max_num_batched_tokens": 128, "max_num_seqs": 8}
    return engine(tiny.path, budget, pool_bytes, skip_tokenizer_init=True, **defaults | settings)


def text(length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(POISON, (length,), generator=generator).tolist()
