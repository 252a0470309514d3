"""The KV layers and the weights that a config describes."""

import dataclasses

from kvtide._options import MAX_LAYERS, Layer
from kvtide._plan.config import Config

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_KINDS = {
    **dict.fromkeys([_FULL, "attention", "global", "hybrid", "*"], _FULL),
    **dict.fromkeys([_SLIDING, "chunked_attention", "local"], _SLIDING),
    **dict.fromkeys([_LINEAR, "mamba", "conv", "recurrent", "mlp", "moe", "M", "-", "E"], _LINEAR),
}
# Every nth layer has full attention, where an older config does not say so.
_SLIDING_PATTERNS = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "cohere2": 4}
# Their feed-forward blocks have two matrices, and by default four times the width.
_UNGATED = (
    "gpt2",
    "gpt_bigcode",
    "gpt_neox",
    "gptj",
    "opt",
    "falcon",
    "phi",
    "bloom",
    "starcoder2",
)


@dataclasses.dataclass(frozen=True)
class Shape:
    """`layers` are those with keys and values of their own."""

    all_layers: int
    layers: list[Layer]
    not_modeled: list[str]


def _kinds(config: Config, count: int) -> list[str]:
    for name in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if listed := config.get(name):
            listed = list(listed) if isinstance(listed, str) else config.items(name)
            if unknown := [kind for kind in listed if str(kind) not in _KINDS]:
                raise ValueError(f"cannot model a layer of type {unknown[0]!r}, in {name}")
            if len(listed) != count:
                raise ValueError(f"the config has {len(listed)} {name}, but {count} layers")
            return [_KINDS[kind] for kind in listed]

    def every(period: int, offset: int, others: str) -> list[str]:
        return [_FULL if i % period == offset % period else others for i in range(count)]

    if config.get("full_attention_interval"):
        return every(config.count("full_attention_interval"), -1, _LINEAR)
    if config.get("attn_layer_period"):
        offset = config.count("attn_layer_offset", least=0)
        return every(config.count("attn_layer_period"), offset, _LINEAR)
    if full := config.items("full_attn_idxs") or config.items("attn_layer_indices"):
        return [_FULL if i in full else _LINEAR for i in range(count)]
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return [_FULL] * count
    if config.get("sliding_window_pattern") or config.family in _SLIDING_PATTERNS:
        period = config.count("sliding_window_pattern", _SLIDING_PATTERNS.get(config.family))
        return every(period, -1, _SLIDING)
    first = config.count("max_window_layers", 0, least=0)
    return [_FULL if i < first else _SLIDING for i in range(count)]


def _attention(config: Config) -> Layer:
    heads = config.count("num_attention_heads")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    else:
        kv_heads = config.count("num_key_value_heads", heads)
    # Gemma's head size never follows from its width.
    if config.get("head_dim") is not None or config.family.startswith("gemma"):
        head_dim = config.count("head_dim")
    else:
        head_dim = max(1, config.count("hidden_size") // heads)
    return Layer(heads, kv_heads, head_dim, config.count("v_head_dim", head_dim))


def _not_modeled(config: Config, kinds: list[str]) -> list[str]:
    reasons = {
        f"the constant state of {kinds.count(_LINEAR)} layers with no KV": _LINEAR in kinds,
        "the parts of the model beside its text model": config.is_nested,
        "the further experts that a batch reads": config.get("num_experts"),
        "chunked attention, which is counted as sliding": config.get("attention_chunk_size"),
        "layers that read another layer's KV again": config.get("num_kv_shared_layers"),
    }
    return [reason for reason, holds in reasons.items() if holds]


def shape_of(config: Config) -> Shape:
    for field, what in (
        ("is_encoder_decoder", "an encoder-decoder model"),
        ("kv_lora_rank", "latent attention"),
        ("global_head_dim", "head sizes that differ between layers"),
    ):
        if config.get(field):
            raise ValueError(f"cannot model {what} (the config has {field})")
    count = config.count("num_hidden_layers")
    if count > MAX_LAYERS:
        raise ValueError(f"the config has {count} layers, but the limit is {MAX_LAYERS}")
    kinds = _kinds(config, count)
    attention = _attention(config)
    layers = []
    for kind in kinds[: count - config.count("num_kv_shared_layers", 0, least=0)]:
        if kind == _SLIDING:
            window = config.count("sliding_window", config.get("attention_chunk_size"))
            layers.append(dataclasses.replace(attention, sliding_window=window))
        elif kind == _FULL:
            layers.append(attention)
    if not layers:
        raise ValueError("the model has no layer with a KV cache")
    return Shape(count, layers, _not_modeled(config, kinds))


@dataclasses.dataclass(frozen=True)
class Weights:
    """In bytes: all of them, and those that one decode step reads."""

    stored: int
    read: int


def estimate_weights(config: Config, shape: Shape) -> Weights:
    """Counts the matrices. A layer with no KV is taken to be as large as one with."""
    if config.get("quantization_config"):
        raise ValueError("the weights are quantized")
    width, layer = config.count("hidden_size"), shape.layers[0]
    attention = 2 * width * (layer.query_heads + layer.kv_heads) * layer.head_dim
    gated = config.family not in _UNGATED
    inner = config.count("intermediate_size", None if gated else 4 * width)
    expert = (3 if gated else 2) * width * config.count("moe_intermediate_size", inner)
    experts = max(1, config.count("num_experts", 1, least=0))
    active = config.count("num_experts_per_tok") if experts > 1 else 1
    table = config.count("vocab_size") * width
    tables = 1 if config.get("tie_word_embeddings", True) else 2
    size = 4 if config.get("dtype") == "float32" else 2
    return Weights(
        stored=size * (tables * table + shape.all_layers * (attention + experts * expert)),
        read=size * (table + shape.all_layers * (attention + active * expert)),
    )
