"""A tiny model with random weights for each architecture of transformers that generates text.

It is the family's default config with every size cut down, and with the fewest layers that still
show each kind of layer. `_EXCEPTIONS` has what that rule gets wrong, and what the released models
of a family use but its defaults leave out.
"""

import copy
import dataclasses
import re

import torch
import transformers

from architectures import ARCHITECTURES

VOCABULARY = 256
WINDOW = 24  # Of sliding layers, and the length of a chunk.
_MOST_PARAMETERS = 20_000_000

_DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "num_decoder_layers",
]
# Each value, and the fields that get it wherever a config class gives them a default.
_SIZES = {
    512: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"
    " ngram_vocab_size_base encoder_hash_byte_group_vocab shape_vocab_size",
    64: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim input_embedding_size"
    " output_embedding_size word_embed_proj_dim lru_width ple_embed_dim"
    " adapter_in_dim adapter_out_dim adapter_input_size",
    48: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size"
    " decoder_ffn_dim encoder_ffn_dim d_ff dff dim_ff d_inner feed_forward_size"
    " first_dense_intermediate_size mlp_only_intermediate_size speech_encoder_intermediate_size"
    " projector_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size"
    " kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim prompt_mid_dim",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size attention_window_size"
    " window_size keep_window_size index_topk indexer_budget",
    16: "head_dim swa_head_dim kv_channels d_head dim_head d_kv qk_nope_head_dim v_head_dim"
    " qk_rope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head"
    " mamba_head_dim mamba_chunk_size chunk_size hidden_size_per_layer_input router_hidden_size"
    " shape_embed_dim pronunciation_embed_dim",
    8: "mamba_d_state ssm_state_size state_size mamba_n_heads mamba_num_heads rotary_dim"
    " adapter_rank laurel_rank hc_lowrank loop_gate_rank mamba_dt_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads"
    " swa_num_attention_heads linear_num_heads linear_num_value_heads num_experts"
    " num_local_experts n_routed_experts moe_num_experts",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok"
    " num_experts_per_token moe_k moe_topk zero_expert_num index_n_heads index_num_heads"
    " indexer_n_heads o_groups n_groups encoder_layers num_encoder_layers",
    1: "n_group topk_group num_expert_group first_k_dense_replace",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
# A tower for images or sound is built but never run.
_TOWER_NAME = re.compile("vision|audio|(vq|codec|semantic_model|_encoder)_config")
_TOWER = {"depth": 1, "num_position_embeddings": 16, "num_filters": 2, "base_channels": 32}
_TOWER |= dict.fromkeys(["out_hidden_size", "text_hidden_size", "projection_dim", "embed_dim"], 64)

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def _layers(*kinds, field="layer_types"):
    return {"num_hidden_layers": len(kinds), field: list(kinds)}


_MIXED = _layers(_SLIDING, _FULL)
_LAST_SLIDES = {"use_sliding_window": True, "max_window_layers": 1}
_SHARING = _layers(*[_SLIDING, _FULL] * 3) | {"num_kv_shared_layers": 2}
_ASSISTANT = {
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
}
_QWEN4_INDEX = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": WINDOW,
    "indexer_compress_ratio": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_size": [3]},
    "cohere_compass_text": _MIXED | {"rope_parameters": {_SLIDING: _ROPE, _FULL: None}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rate_hca": 8},
    "dory": _layers(_SLIDING, _FULL, _SLIDING) | {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {"vision_config": {"mlp_layer_types": ["dense"]}},
    "dots3_note_text": {
        "num_hidden_layers": 3,
        "sliding_window": WINDOW,
        "head_dim": 32,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 48,
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3n_text": _SHARING,
    "gemma4_assistant": {"text_config": {"model_type": "gemma4_text"} | _ASSISTANT},
    "gemma4_text": _SHARING,
    "gemma4_unified": {"vision_config": None, "audio_config": None},
    "gemma4_unified_text": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _layers(_LINEAR, _FULL),
    "hrm_text": {"num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 2, "embedding_scale": 1.0},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling2_loop_text": {
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
        "n_layers_per_attn_res_block": 2,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": _layers(_SLIDING, "indexed_attention", "indexed_attention")
    | {"index_pool_size": 32, "index_compression": 4, "index_num_local_tokens": 8},
    "laguna": _MIXED | {"num_attention_heads_per_layer": [6, 4]},
    "lfm2": _layers("conv", _FULL),
    "lfm2_moe": _layers("conv", _FULL, "conv"),
    "mamba2": {"num_heads": 8},
    "mellum": _MIXED,
    "mimo_v2_flash": {"head_dim": 48, "v_head_dim": 32},
    "minimax_m3_vl_text": _layers(_FULL, "indexed_attention")
    | {"index_block_size": 8, "index_topk_blocks": 2},
    "ministral": _MIXED | {"head_dim": 16},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "phi3": {"sliding_window": WINDOW},
    "qwen2": _LAST_SLIDES,
    "qwen4_exp_text": _QWEN4_INDEX | {"ple_layer_ids": [1], "eos_token_id": 0},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [16, 32],
    },
    "smollm3": {"num_hidden_layers": 4},  # Its fourth layer has no RoPE.
    "starcoder2": {"sliding_window": WINDOW},
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _layers(_LINEAR, "hybrid", "hybrid", field="layers_block_type"),
    "zamba2": _layers(_LINEAR, "hybrid", "hybrid", field="layers_block_type"),
    "zaya": _layers("hybrid_sliding", "hybrid")
    | {"sliding_window": WINDOW, "num_experts_per_tok": 1},
}


def _each(names, settings):
    return dict.fromkeys(names.split(), settings)


_CLIP = {"model_type": "clip_vision_model"}  # In place of a tower that needs timm.
# The same, for the models that also take images or sound.
_EXCEPTIONS |= {
    **_each("chameleon emu3", {"vocabulary_map": {"<image>": VOCABULARY - 1}}),
    **_each(
        "cosmos3_edge_text glm4v_text glm_ocr_text hy_v4_vl_text paddleocr_vl_text"
        " qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text",
        {"rope_parameters": _ROPE},
    ),
    **_each("granite_speech_encoder granite_speech_plus_encoder", {"hidden_dim": 64}),
    **_each("kosmos_2_text_model kosmos_2_5_text_model", {"embed_dim": 64, "layers": 2}),
    **_each("molmo2 molmo3", {"adapter_config": {"vision_feature_layer": [0]}}),
    **_each("muse_glimmer muse_spark", {"out_hidden_size": 64}),
    **_each("qwen2_5_omni qwen3_omni_moe", {"enable_audio_output": False}),
    **_each("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"vision_start_token_id": VOCABULARY}),
    "apertus1p5": {
        "image_token_offset": VOCABULARY - 32,
        "audio_token_offset": VOCABULARY - 16,
        "audio_config": {"codebook_dim": 64, "codebook_size": 16},
        "vision_config": {"codebook_size": 16},
    },
    "cohere_asr_v2": {
        "alignment_head_config": {"word_timestamp_layer": 0, "word_boundary_layer": 1}
    },
    "deepseek_ocr2_text": _layers("dense", "sparse", field="mlp_layer_types")
    | {"num_experts_per_tok": 2},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [32, 16],
    },
    "fast_vlm": {"vision_config": _CLIP},
    "florence_vision": {"embed_dim": [32] * 4, "depths": [1] * 4},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "glm5_next_text": {"index_kpool": 4, "qk_rope_head_dim": 0},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granite_docling": {"text_config": {"attention_multiplier": 0.25}},
    "hunyuan_vl_text": {"rope_parameters": _ROPE, "head_dim": 16},
    "inkling_mm_model": {
        "vision_config": {"patch_size": 2, "num_hidden_layers": 4}
    },  # Else, SciPy.
    "janus_vqgan": {"image_token_embed_dim": 64, "num_embeddings": 16},
    "kyutai_speech_to_text": {"audio_pad_token_id": 0, "codec_config": {"upsample_groups": 64}},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_spark_audio": {
        "num_hidden_layers": 1,
        "depths": [1],
        "hidden_sizes": [64],
        "patch_sizes": [16],
    },
    "nemotron3_diarization": {"head_config": {"audio_hidden_size": 64}},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "perception_lm": {"vision_config": _CLIP | {"model_args": {"embed_dim": 64}}},
    "step3p5": _MIXED | {"sliding_window": WINDOW, "mlp_layer_types": ["dense", "sparse"]},
}


def _defaults(config_class):
    return {
        field.name: None if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(config_class)
    }


def _kinds_of_layer(config):
    depth = config.num_hidden_layers
    return {
        (name, kind)
        for name, kinds in vars(config).items()
        if isinstance(kinds, list | tuple) and len(kinds) == depth and name != "architectures"
        for kind in kinds
        if isinstance(kind, str)
    }


def _fewest_layers(config_class, settings, depth):
    wanted = _kinds_of_layer(config_class(**settings))
    for count in range(2, _defaults(config_class)[depth]):
        if _kinds_of_layer(config_class(**settings, **{depth: count})) >= wanted:
            return count
    return _defaults(config_class)[depth]


def _settings(config_class, overrides, tower=False):
    defaults = _defaults(config_class)
    sizes = _SIZE_OF | (_TOWER | dict.fromkeys(_DEPTHS, 1) if tower else {})
    settings = {name: sizes[name] for name in sizes if type(defaults.get(name)) is int}
    if "kv_lora_rank" in settings:  # It has no grouped queries, and works out its own head size.
        settings |= {"num_key_value_heads": settings["num_attention_heads"]}
    elif "num_key_value_heads" in defaults and not tower:
        settings |= {"num_key_value_heads": 2}
    for name in ("pad_token_id", "bos_token_id", "eos_token_id", "blank_token_id"):
        if defaults.get(name) is not None:
            settings[name] = 0
    if "forced_eos_token_id" in defaults:
        settings["forced_eos_token_id"] = None
    if "is_decoder" in defaults:
        settings["is_decoder"] = True
    overrides = _EXCEPTIONS.get(config_class.model_type, {}) | overrides
    settings |= overrides
    for name, inner_class in config_class.sub_configs.items():
        given = overrides.get(name, {})
        if given is None:
            continue
        if inner_class is transformers.AutoConfig:
            if "model_type" in given:
                inner_class = transformers.CONFIG_MAPPING[given["model_type"]]
            elif (inner := getattr(config_class(), name)) is not None:
                inner_class = type(inner)
                given = given | {"model_type": inner.model_type}
            else:
                continue
        settings[name] = _settings(inner_class, given, bool(_TOWER_NAME.search(name)))
    depth = next((name for name in _DEPTHS if type(defaults.get(name)) is int), None)
    if depth and depth not in settings:
        settings[depth] = _fewest_layers(config_class, settings, depth)
    return settings


def tiny_config(architecture, **overrides):
    config_class = transformers.CONFIG_MAPPING[ARCHITECTURES[architecture].model_type]
    return config_class(**copy.deepcopy(_settings(config_class, overrides)))


def _from_config(architecture, config):
    model_class = getattr(transformers, ARCHITECTURES[architecture].class_name)
    if architecture == "gemma3n":  # Its vision tower needs timm.
        model_class = transformers.Gemma3nForCausalLM
    if model_class.config_class in config.sub_configs.values():
        config = config.get_text_config(decoder=True)
    # Only eager attention applies every family's soft caps and sinks.
    return model_class._from_config(config, attn_implementation="eager", dtype=torch.float32)


@torch.no_grad()
def tiny(architecture, **overrides):
    """The same model each time, in float32. `overrides` are fields of its config."""
    with torch.device("meta"):
        count = _from_config(architecture, tiny_config(architecture, **overrides)).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"the tiny {architecture} has {count:,} parameters; add an exception")
    torch.manual_seed(0)
    model = _from_config(architecture, tiny_config(architecture, **overrides)).eval()
    # The usual weights give nearly even attention, and some gates start shut.
    for weights in model.parameters():
        if weights.is_floating_point():
            weights.add_(torch.randn_like(weights), alpha=0.12)
    return model
