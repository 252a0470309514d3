"""Has vLLM choose kvtide's attention, worker, connector and scheduler, with no flags."""

import copy
from typing import Any

from vllm.config import KVTransferConfig, SchedulerConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_interface import KVCacheSpecKind

from kvtide.vllm._config import check_config
from kvtide.vllm._settings import WORKER, read_settings

# The CPU platform resolves no other names than its own, and a GPU has only one that is free.
_PLAIN = (AttentionBackendEnum.CPU_ATTN, AttentionBackendEnum.CUSTOM)
_LATENT = (
    AttentionBackendEnum.CPU_MLA,
    AttentionBackendEnum.AMX_MLA,
    AttentionBackendEnum.TRITON_MLA,
)

_stock_config = EngineArgs.create_engine_config
_stock_scheduler = SchedulerConfig.get_scheduler_cls


def choose_gpu_backends(attention_config: Any) -> None:
    latent = (KVCacheSpecKind.MLA_ATTENTION, KVCacheSpecKind.SLIDING_WINDOW_MLA)
    attention_config.backend = AttentionBackendEnum.CUSTOM
    attention_config.backend_per_kind = {
        kind.value: AttentionBackendEnum.TRITON_MLA for kind in latent
    }


def _create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
    attention = arguments.attention_config
    if arguments.attention_backend or attention.backend or attention.backend_per_kind:
        raise ValueError("kvtide cannot run with these settings: choose no attention backend")
    if arguments.worker_cls == "auto":
        arguments.worker_cls = WORKER
    if arguments.kv_transfer_config is None:
        arguments.kv_transfer_config = KVTransferConfig("kvtide", kv_role="kv_both")
    # vLLM's compiled graphs are cached by this, and its own also write keys to blocks.
    arguments.additional_config = {**arguments.additional_config, "kvtide": True}
    if arguments.compilation_config.pass_config.fuse_rope_kvcache_cat_mla is None:
        arguments.compilation_config = copy.deepcopy(arguments.compilation_config)
        arguments.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False
    config = _stock_config(arguments, *args, **kwargs)
    check_config(config)
    return config


def _get_scheduler_cls(config: Any) -> type:
    from kvtide.vllm._scheduler import Scheduler

    base = _stock_scheduler(config)
    return type(base.__name__, (Scheduler, base), {})


def _lift_the_cpus_limits() -> None:
    """For its own latent attention, it fixes the block size and reads each prompt whole."""
    from vllm.platforms.cpu import CpuPlatform

    stock = CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(platform: type, config: Any) -> None:
        cache, steps = config.cache_config, config.scheduler_config
        blocks = cache.block_size, cache.enable_prefix_caching
        chunks = steps.enable_chunked_prefill, steps.max_num_batched_tokens
        stock(platform, config)
        if config.model_config is not None and config.model_config.use_mla:
            cache.block_size, cache.enable_prefix_caching = blocks
            steps.enable_chunked_prefill, steps.max_num_batched_tokens = chunks

    CpuPlatform.check_and_update_config = classmethod(check_and_update_config)


def install() -> None:
    read_settings()  # A bad option is refused before the model loads.
    for name in _PLAIN:
        register_backend(name, "kvtide.vllm._backend.Backend")
    for name in _LATENT:
        register_backend(name, "kvtide.vllm._latent.LatentBackend")
    if current_platform.is_cpu():
        _lift_the_cpus_limits()
    KVConnectorFactory.register_connector("kvtide", "kvtide.vllm._connector", "Connector")
    EngineArgs.create_engine_config = _create_engine_config
    SchedulerConfig.get_scheduler_cls = _get_scheduler_cls
