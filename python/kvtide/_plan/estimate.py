"""Estimates a model's weights from its config's plain fields, where transformers cannot count."""

import re
from collections.abc import Sequence

from kvtide._options import Layer
from kvtide._plan.config import Config
from kvtide._plan.shape import Matrices

# Their feed-forward blocks have two matrices, and by default four times the width.
_UNGATED = re.compile(
    "apertus.*|arcee|biogpt|bloom|falcon|gpt2|gpt_bigcode|gpt_neox|gptj|jais2|nanochat|nemotron"
    "|opt|persimmon|phi|starcoder2"
)
# A field with such a name says that the layers differ, or have more in them.
_UNEVEN = re.compile(
    "block_configs|hybrid_override_pattern|layers_block_type|kv_lora_rank"
    "|dense_intermediate|interleave_moe|expert_layer|moe_layer|moe_.*shared|shared_intermediate"
    "|per_layer_input|auto_adjust"
)
_UNUSUAL = re.compile("doge|git|hrm_text|jetmoe|moshi|phi4_multimodal")
# In these, such fields mean what they are taken for below.
_UNDERSTOOD = re.compile("llama4_text|minimax_m3_vl_text")


class UnevenError(ValueError):
    """The config is sound, but its weights do not follow from its plain fields."""


def _has_experts(config: Config, index: int) -> bool:
    if config.get("moe_layers") is not None and config.family == "llama4_text":
        return index in config.items("moe_layers")
    step = config.count("interleave_moe_layer_step", config.get("decoder_sparse_step", 1))
    return (
        (index + 1) % step == 0
        and index >= config.count("first_k_dense_replace", 0, least=0)
        and index not in config.items("mlp_only_layers")
        and config.items("mlp_layer_types")[index : index + 1] != ["dense"]
    )


def _feed_forward(config: Config, count: int) -> list[tuple[int, int]]:
    """Each layer's inner width, over all its experts and over those that a token uses."""
    gated = not _UNGATED.fullmatch(config.family)
    inner = config.count("intermediate_size", None if gated else 4 * config.count("hidden_size"))
    dense = config.count("dense_intermediate_size", config.get("intermediate_size_mlp", inner))
    experts = config.count("num_experts", 1, least=0)
    if experts <= 1:
        return [(dense, dense)] * count
    expert = config.count("moe_intermediate_size", inner)
    shared = expert * config.count("n_shared_experts", int(config.family == "llama4_text"), least=0)
    shared = config.get("shared_intermediate_size") or shared
    shared = config.count("shared_expert_intermediate_size", shared, least=0)
    sparse = (experts * expert + shared, config.count("num_experts_per_tok") * expert + shared)
    return [sparse if _has_experts(config, index) else (dense, dense) for index in range(count)]


def estimate_matrices(config: Config, layers: Sequence[Layer]) -> list[Matrices]:
    """A layer with no KV is taken to be as large as one with."""
    if _UNUSUAL.fullmatch(config.family):
        raise UnevenError(f"cannot count the weights of a {config.family} model from its config")
    for name, value in config.text_fields.items():
        if value and _UNEVEN.search(name) and not _UNDERSTOOD.fullmatch(config.family):
            raise UnevenError(f"cannot count the weights from a config with {name}")
    width, layer = config.count("hidden_size"), layers[0]
    attention = 2 * width * (layer.query_heads + layer.kv_heads) * layer.head_dim
    column = (2 if _UNGATED.fullmatch(config.family) else 3) * width
    matrices = []
    for index, (stored, read) in enumerate(
        _feed_forward(config, config.count("num_hidden_layers"))
    ):
        matrices.append(Matrices(f"model.layers.{index}.self_attn", attention, attention))
        matrices.append(Matrices(f"model.layers.{index}.mlp", column * stored, column * read))
    table = config.count("vocab_size") * width
    matrices.append(Matrices("lm_head", table, table))
    if not config.get("tie_word_embeddings", True):
        matrices.append(Matrices("model.embed_tokens", table, width))
    return matrices
