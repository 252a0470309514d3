"""What the plugin refuses in vLLM's configuration, and how it tells one engine from another."""

import json
from typing import Any

from kvtide.vllm._settings import WORKER, read_settings, sidecar_address

_SPECULATION = ("ngram", "ngram_gpu", "suffix")  # The others have a model with a cache of its own.


def check_config(config: Any) -> None:
    """Refuses a VllmConfig with anything that would give wrong answers, or be ignored."""
    model, parallel, graphs = config.model_config, config.parallel_config, config.compilation_config
    if getattr(model.hf_text_config, "index_topk", None) is not None:
        raise ValueError(
            "kvtide cannot serve a model with sparse attention, whose indexer picks the tokens "
            "(index_topk); unset KVTIDE_BUDGET"
        )
    transfer, speculation = config.kv_transfer_config, config.speculative_config
    problems = {
        "give no --worker-cls": parallel.worker_cls != WORKER,
        "use piecewise graphs or --enforce-eager, as attention cannot be captured": (
            graphs.cudagraph_mode is not None and graphs.cudagraph_mode.has_full_cudagraphs()
        ),
        "speculate by ngram or suffix, and not with a draft model": (
            speculation is not None and speculation.method not in _SPECULATION
        ),
        "use KVTIDE_KV_TYPES and not --kv-cache-dtype": config.cache_config.cache_dtype != "auto",
        "use no pipeline or context parallelism": any(
            getattr(parallel, f"{split}_parallel_size") > 1
            for split in ("pipeline", "decode_context", "prefill_context")
        ),
        "turn micro-batches off": parallel.use_ubatching,
        "turn sleep mode off": model.enable_sleep_mode,
        "use no other KV connector or offloading, as the blocks hold no plain keys": (
            transfer is None or transfer.kv_connector != "kvtide"
        ),
        "turn KV cache events off, as no block belongs to a prefix": (
            config.cache_config.enable_prefix_caching
            and config.kv_events_config is not None
            and config.kv_events_config.enable_kv_cache_events
        ),
        "turn auxiliary outputs off, as they are kept by block": config.aux_output_config.enabled,
        "unset KVTIDE_SERVER, as a sidecar cannot hold a hybrid model's recurrent states": (
            model.is_hybrid and sidecar_address() is not None
        ),
        "add --language-model-only, as this model's images are not attended causally": (
            model.is_mm_prefix_lm
        ),
        "turn use_non_causal off, as kvtide attends only causally": (
            config.attention_config.use_non_causal
        ),
        "turn --kv-sharing-fast-prefill off, as every layer must attend every token": (
            config.cache_config.kv_sharing_fast_prefill
        ),
        "turn fuse_rope_kvcache_cat_mla off, as it rotates only keys that it writes to blocks": (
            model.use_mla and graphs.pass_config.fuse_rope_kvcache_cat_mla
        ),
    }
    if found := [remedy for remedy, holds in problems.items() if holds]:
        raise ValueError(f"kvtide cannot run with these settings: {'; '.join(found)}")


def describe_overrides(model_config: Any) -> str:
    """What changes the keys, though not the weights, such as RoPE's settings; or nothing."""
    overrides = model_config.hf_overrides
    if callable(overrides):
        return str(model_config.hf_config.to_json_string())
    return json.dumps(overrides, sort_keys=True, default=str) if overrides else ""


def describe_engine(config: Any) -> str:
    """Keeps unlike replicas from replacing each other's snapshots. Each is checked when loaded."""
    model, settings = config.model_config, read_settings()
    local = ("threads", "kernels", "backing", "profile")
    options = sorted(item for item in settings.options.items() if item[0] not in local)
    parts = (model.served_model_name, model.revision, model.dtype, model.max_model_len)
    ranks = config.parallel_config.tensor_parallel_size
    return repr((*parts, describe_overrides(model), ranks, settings.budget, options))
