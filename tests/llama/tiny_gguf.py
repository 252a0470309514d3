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
}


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


def _describe(writer, family):
    layers, full = FAMILIES[family]
    writer.add_context_length(8192)
    writer.add_block_count(layers)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(
        [KV_HEADS * (layer in full) for layer in range(layers)] if family == "lfm2" else KV_HEADS
    )
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-5)
    if family == "lfm2":
        writer.add_shortconv_l_cache(3)
    if family in ("gemma3", "gpt-oss"):
        writer.add_sliding_window(48)
    if family == "gpt-oss":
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


def write(path, family):
    random = np.random.RandomState(0)

    def numbers(*shape):
        return (1.3 * random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)

    writer = gguf.GGUFWriter(path, family)
    _describe(writer, family)
    output = 3 * numbers(LETTERS.stop, WIDTH)
    output[: LETTERS.start] = 0
    writer.add_tensor("output.weight", output)
    writer.add_tensor("token_embd.weight", 6 * numbers(LETTERS.stop, WIDTH))
    last_norm = "token_embd_norm" if family == "lfm2" else "output_norm"
    writer.add_tensor(f"{last_norm}.weight", np.ones(WIDTH, np.float32))
    layers, full = FAMILIES[family]
    for layer in range(layers):
        for name, shape in _shapes(family, family != "lfm2" or layer in full).items():
            weights = np.ones(shape, np.float32) if name.endswith("norm") else numbers(*shape)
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
