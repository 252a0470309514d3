"""Tiny models with random weights, as GGUF files. The weights never change."""

import string

import gguf
import numpy as np

WIDTH, HEADS, KV_HEADS, HEAD_DIM = 256, 4, 2, 64
_SPECIAL = ["<unk>", "<s>", "</s>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_LETTERS = ["▁", *string.ascii_letters]
# The only tokens that the models give.
LETTERS = range(len(_SPECIAL) + len(_BYTES), len(_SPECIAL) + len(_BYTES) + len(_LETTERS))
# Each one's layers, and those of them that attend to everything.
FAMILIES = {
    "llama": (3, [0, 1, 2]),
    "gemma3": (12, [5, 11]),
    "gpt-oss": (4, [1, 3]),
    "lfm2": (4, [1, 3]),
    "deepseek2": (3, [0, 1, 2]),
    "gemma4": (4, [1, 3]),
    "llama4": (4, [3]),
    "falcon-h1": (2, [0, 1]),
}
_LATENT, _ROTARY, _WIDE_HEAD, _STATE = 128, 32, 512, 16
_CONVOLVED = WIDTH + 2 * _STATE


def _shapes(family, attends):
    shapes = {"attn_norm": [WIDTH]}
    if attends:
        shapes |= {f"attn_{name}": [KV_HEADS * HEAD_DIM, WIDTH] for name in "kv"}
        shapes |= {"attn_q": [HEADS * HEAD_DIM, WIDTH], "attn_output": [WIDTH, HEADS * HEAD_DIM]}
    else:
        shapes |= {"shortconv.conv": [WIDTH, 3], "shortconv.in_proj": [3 * WIDTH, WIDTH]}
        shapes |= {"shortconv.out_proj": [WIDTH, WIDTH]}
    if attends and family in ("gemma3", "lfm2"):
        shapes |= {"attn_q_norm": [HEAD_DIM], "attn_k_norm": [HEAD_DIM]}
    if family == "gemma3":
        shapes |= {"post_attention_norm": [WIDTH], "post_ffw_norm": [WIDTH]}
    if family == "gpt-oss":
        shapes |= {f"ffn_{name}_exps": [2, WIDTH, WIDTH] for name in ("gate", "up", "down")}
        return shapes | {"post_attention_norm": [WIDTH], "ffn_gate_inp": [2, WIDTH]}
    shapes |= {f"ffn_{name}": [WIDTH, WIDTH] for name in ("gate", "up", "down")}
    return shapes | {"ffn_norm": [WIDTH]}


def _own_shapes(family, is_full):
    """What a family has in place of the usual tensors of a layer, or beside them."""
    if family == "deepseek2":
        return dict.fromkeys(["attn_k", "attn_v"]) | {
            "attn_q": None,
            "attn_q_a": [WIDTH, WIDTH],
            "attn_q_a_norm": [WIDTH],
            "attn_q_b": [HEADS * HEAD_DIM, WIDTH],
            "attn_kv_a_mqa": [_LATENT + _ROTARY, WIDTH],
            "attn_kv_a_norm": [_LATENT],
            "attn_k_b": [HEADS, _LATENT, HEAD_DIM - _ROTARY],
            "attn_v_b": [HEADS, HEAD_DIM, _LATENT],
        }
    if family == "gemma4":
        dim = _WIDE_HEAD if is_full else HEAD_DIM
        shapes = {f"attn_{name}": [KV_HEADS * dim, WIDTH] for name in "kv"}
        shapes |= {"attn_q": [HEADS * dim, WIDTH], "attn_output": [WIDTH, HEADS * dim]}
        shapes |= {"attn_q_norm": [dim], "attn_k_norm": [dim]}
        return shapes | {"post_attention_norm": [WIDTH], "post_ffw_norm": [WIDTH]}
    if family == "falcon-h1":
        shapes = {"ssm_in": [WIDTH + _CONVOLVED + HEADS, WIDTH], "ssm_conv1d": [_CONVOLVED, 4]}
        return shapes | {"ssm_out": [WIDTH, WIDTH], "ffn_norm": None}
    return {}


def _describe_own(writer, family, shared_layers):
    layers, full = FAMILIES[family]
    if family == "deepseek2":
        writer.add_q_lora_rank(WIDTH)
        writer.add_kv_lora_rank(_LATENT)
        writer.add_key_length_mla(HEAD_DIM)
        writer.add_value_length_mla(HEAD_DIM)
        writer.add_rope_dimension_count(_ROTARY)
        writer.add_leading_dense_block_count(layers)
        writer.add_expert_shared_count(0)
    if family == "gemma4":
        writer.add_sliding_window_pattern([layer not in full for layer in range(layers)])
        writer.add_shared_kv_layers(shared_layers)
        writer.add_embedding_length_per_layer_input(0)
        writer.add_rope_dimension_count_swa(HEAD_DIM)
        writer.add_key_length_swa(HEAD_DIM)
        writer.add_value_length_swa(HEAD_DIM)
        writer.add_tensor("rope_freqs.weight", np.ones(_WIDE_HEAD // 2, np.float32))
    if family == "llama4":
        writer.add_interleave_moe_layer_step(0)
    if family == "falcon-h1":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(WIDTH)
        writer.add_ssm_state_size(_STATE)
        writer.add_ssm_time_step_rank(HEADS)
        writer.add_ssm_group_count(1)
        for layer in range(layers):
            writer.add_tensor(f"blk.{layer}.ssm_conv1d.bias", np.zeros(_CONVOLVED, np.float32))
            writer.add_tensor(f"blk.{layer}.ssm_dt.bias", np.full(HEADS, -3, np.float32))
            writer.add_tensor(f"blk.{layer}.ssm_a", np.full((HEADS, 1), -1, np.float32))
            writer.add_tensor(f"blk.{layer}.ssm_d", np.ones((HEADS, 1), np.float32))
            writer.add_tensor(f"blk.{layer}.ffn_norm", np.ones(WIDTH, np.float32))


def _describe(writer, family):
    layers, full = FAMILIES[family]
    writer.add_context_length(8192)
    writer.add_block_count(layers)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    kv_heads = {"lfm2": [KV_HEADS * (layer in full) for layer in range(layers)], "deepseek2": 1}
    writer.add_head_count_kv(kv_heads.get(family, KV_HEADS))
    dims = {"deepseek2": (_LATENT + _ROTARY, _LATENT), "gemma4": (_WIDE_HEAD, _WIDE_HEAD)}
    keys, values = dims.get(family, (HEAD_DIM, HEAD_DIM))
    writer.add_key_length(keys)
    writer.add_value_length(values)
    writer.add_layer_norm_rms_eps(1e-5)
    if family == "lfm2":
        writer.add_shortconv_l_cache(3)
    if family in ("gemma3", "gemma4", "gpt-oss"):
        writer.add_sliding_window(48)
    if family in ("gpt-oss", "llama4", "deepseek2"):
        writer.add_expert_count(2)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(WIDTH)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_SPECIAL + _BYTES + _LETTERS)
    writer.add_token_scores([0.0] * LETTERS.stop)
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL]
        + [kinds.BYTE] * len(_BYTES)
        + [kinds.NORMAL] * len(_LETTERS)
    )


def write(path, family, shared_layers=0):
    random = np.random.RandomState(0)

    def numbers(*shape):
        return (1.3 * random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)

    writer = gguf.GGUFWriter(path, family)
    _describe(writer, family)
    _describe_own(writer, family, shared_layers)
    output = 3 * numbers(LETTERS.stop, WIDTH)
    output[: LETTERS.start] = 0
    writer.add_tensor("output.weight", output)
    writer.add_tensor("token_embd.weight", 6 * numbers(LETTERS.stop, WIDTH))
    last_norm = "token_embd_norm" if family == "lfm2" else "output_norm"
    writer.add_tensor(f"{last_norm}.weight", np.ones(WIDTH, np.float32))
    layers, full = FAMILIES[family]
    for layer in range(layers):
        shapes = _shapes(family, family != "lfm2" or layer in full)
        for name, shape in (shapes | _own_shapes(family, layer in full)).items():
            if shape is None:
                continue
            weights = np.ones(shape, np.float32) if name.endswith("norm") else numbers(*shape)
            if family == "gemma4" and name == "attn_q_norm":
                weights /= np.sqrt(shape[0])  # Its logits have no other scale.
            writer.add_tensor(f"blk.{layer}.{name}.weight", weights)
            if family == "gpt-oss" and len(shape) > 1:
                writer.add_tensor(f"blk.{layer}.{name}.bias", numbers(*shape[:-1]))
        if family == "gpt-oss":
            writer.add_tensor(f"blk.{layer}.attn_sinks.weight", 5 + numbers(HEADS))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def letters(count, seed=0):
    return np.random.RandomState(seed).choice(LETTERS, count).tolist()


def text(count, seed=0):
    return "".join(np.random.RandomState(seed).choice(list(string.ascii_letters), count))
