"""Reads a model's shape from what its config states, where transformers cannot be asked.

It takes only the plain fields that most families share, and refuses a config with any other that
bears on the cache. tests/families holds it to the stock cache of every family that it accepts.
"""

import dataclasses
import re

from kvtide._options import Layer
from kvtide._plan.config import Config, UnstatedError
from kvtide._plan.estimate import UnevenError, estimate_matrices
from kvtide._plan.shape import Holding, Shape, token_elements

_FULL, _SLIDING, _CHUNKED, _NONE = "full_attention", "sliding_attention", "chunked_attention", ""
_KINDS = {
    **dict.fromkeys([_FULL, "attention", "global", "hybrid", "*"], _FULL),
    **dict.fromkeys([_SLIDING, "local"], _SLIDING),
    _CHUNKED: _CHUNKED,
    **dict.fromkeys(["linear_attention", "mamba", "conv", "recurrent", "mlp", "moe"], _NONE),
    **dict.fromkeys("M-E", _NONE),
}
_LISTS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
# Every nth layer has full attention, where an older config does not say so.
_SLIDING_PATTERNS = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "cohere2": 4}
# A field with such a name bears on the cache, and is refused unless it is read below.
_BEARS_ON_CACHE = re.compile(
    r"^swa_|sliding|window|local_att|compress|^index(er)?_|(^|_)kv_|key_value_heads|head_(dim|size)"
    r"|heads_per_layer|per_layer_config|pattern|^attn_config|(attn|attention)_(layers|types)"
    r"|block_types|loop|cycles|mem_len|prompt_length|decoder_layers|is_encoder_decoder"
)
_READ = re.compile(
    r"_?(use_)?sliding_window(_pattern)?|max_window_layers|hybrid_override_pattern|kv_channels"
    r"|num_(key_value|kv)_heads|(attention_|v_|qk_(rope_|nope_)?)?head_dim|kv_lora_rank"
    r"|num_kv_shared_layers|(linear|mamba|mtp)_.*|activation_sparsity_pattern|.*_token_id"
    r"|num_sliding_attention_heads"
)
# Their fields look plain, but their caches are not.
_UNSTATED = re.compile("longcat_flash|mamba2|mimo_v2_flash|openai-gpt|xlstm")
# Their fields do not look plain, but their caches are.
_PLAIN = re.compile("cohere2_moe|doge|gpt_neo|laguna|minimax_m3_vl_text|modernbert-decoder|mpt")


def _check_fields(config: Config) -> None:
    if _PLAIN.fullmatch(config.family):
        return
    # Only with this field does its num_hidden_layers count each pass of a layer.
    if config.family == "hrm_text" and config.get("num_layers_per_stack"):
        return
    is_like_bert = config.get("type_vocab_size") or config.family == "bert-generation"
    if is_like_bert and not config.get("is_decoder"):
        raise ValueError("the model is an encoder, and has no KV cache")
    if _UNSTATED.fullmatch(config.family):
        raise UnstatedError(f"the cache of a {config.family} model does not follow from its config")
    for name, value in config.text_fields.items():
        if value and _BEARS_ON_CACHE.search(name) and not _READ.fullmatch(name):
            raise UnstatedError(f"cannot tell what the config's {name} does to the cache")


def _kinds(config: Config, count: int) -> list[str]:
    for name in _LISTS:
        if listed := config.get(name):
            listed = list(listed) if isinstance(listed, str) else config.items(name)
            if unknown := [kind for kind in listed if str(kind) not in _KINDS]:
                raise UnstatedError(f"cannot model a layer of type {unknown[0]!r}, in {name}")
            if len(listed) != count:
                raise ValueError(f"the config has {len(listed)} {name}, but {count} layers")
            return [_KINDS[kind] for kind in listed]

    def every(period: int, offset: int, others: str) -> list[str]:
        return [_FULL if i % period == offset % period else others for i in range(count)]

    if config.get("attention_chunk_size"):
        raise UnstatedError("the config does not say which layers its attention_chunk_size is for")
    if config.get("full_attention_interval"):
        return every(config.count("full_attention_interval"), -1, _NONE)
    if config.get("attn_layer_period"):
        offset = config.count("attn_layer_offset", least=0)
        return every(config.count("attn_layer_period"), offset, _NONE)
    if config.get("full_attn_idxs") or "attn_layer_indices" in config.text_fields:
        full = config.items("full_attn_idxs") or config.items("attn_layer_indices")
        return [_FULL if i in full else _NONE for i in range(count)]
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return [_FULL] * count
    if config.get("sliding_window_pattern") or config.family in _SLIDING_PATTERNS:
        period = config.count("sliding_window_pattern", _SLIDING_PATTERNS.get(config.family))
        return every(period, -1, _SLIDING)
    first = config.count("max_window_layers", 0, least=0)
    return [_FULL if i < first else _SLIDING for i in range(count)]


def _attention(config: Config) -> Layer:
    heads = config.count("num_attention_heads")
    if config.get("kv_lora_rank"):
        rotary, rank = config.count("qk_rope_head_dim"), config.count("kv_lora_rank")
        return Layer(heads, 1, rotary, rank, latent=True)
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


def _listed_layers(config: Config, count: int) -> list[Layer]:
    attention, kinds = _attention(config), _kinds(config, count)
    kinds = [kind for kind in kinds if kind != _NONE]
    owners = kinds[: max(0, len(kinds) - config.count("num_kv_shared_layers", 0, least=0))]
    layers = []
    for kind in owners:
        window = config.count("sliding_window") if kind == _SLIDING else None
        chunk = config.count("attention_chunk_size") if kind == _CHUNKED else None
        layers.append(dataclasses.replace(attention, sliding_window=window, attention_chunk=chunk))
    last = {kind: index for index, kind in enumerate(owners)}
    for kind in kinds[len(owners) :]:
        if kind not in last:
            raise ValueError(f"the config's num_kv_shared_layers leaves no {kind} layer to share")
        layers.append(dataclasses.replace(layers[last[kind]], shares_layer=last[kind]))
    return layers


def _block_layers(config: Config, count: int) -> list[Layer]:
    """Of a model from NVIDIA's architecture search, whose config describes each block."""
    blocks, attention = config.items("block_configs"), _attention(config)
    if len(blocks) != count:
        raise ValueError(f"the config has {len(blocks)} block_configs, but {count} layers")
    layers = []
    for index, block in enumerate(blocks):
        fields = block.get("attention") if isinstance(block, dict) else None
        if not isinstance(fields, dict):
            raise UnstatedError(f"entry {index} of the config's block_configs has no attention")
        if fields.get("no_op") or fields.get("replace_with_linear"):
            continue
        if others := [name for name in fields if fields[name] and name != "n_heads_in_group"]:
            raise UnstatedError(
                f"cannot tell what {others[0]}, in block_configs, does to the cache"
            )
        group = Config(fields).count("n_heads_in_group")
        if attention.query_heads % group:
            raise ValueError(
                f"the config's n_heads_in_group is {group}, but must divide its "
                f"{attention.query_heads} heads"
            )
        layers.append(dataclasses.replace(attention, kv_heads=attention.query_heads // group))
    return layers


def stated_shape(config: Config, element_bytes: int) -> Shape:
    _check_fields(config)
    count = config.count("num_hidden_layers")
    by_block = config.get("block_configs") is not None
    layers = (_block_layers if by_block else _listed_layers)(config, count)
    if not layers:
        raise ValueError("the model has no layer with a KV cache")
    owners = [layer for layer in layers if layer.shares_layer is None]
    not_modeled = []
    if not by_block and (
        len(layers) < count or any("mamba" in name for name in config.text_fields)
    ):
        not_modeled.append("the constant state of recurrent layers")
    try:
        matrices, uncounted, is_uneven = estimate_matrices(config, layers), None, False
    except ValueError as error:
        matrices, uncounted, is_uneven = [], str(error), isinstance(error, UnevenError)
    return Shape(
        source="config",
        all_layers=count,
        default_context=None,
        stock=Holding(owners, [element_bytes * token_elements(layer) for layer in owners]),
        tide_layers=layers,
        refusal=None,
        matrices=matrices,
        uncounted=uncounted,
        not_modeled=not_modeled,
        is_uneven=is_uneven,
    )
