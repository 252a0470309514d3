"""Has vLLM choose kvtide's attention, worker, connector and scheduler, with no flags."""

from typing import Any

from vllm.config import KVTransferConfig, SchedulerConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from kvtide.vllm._config import check_config
from kvtide.vllm._settings import WORKER, read_settings

_stock_config = EngineArgs.create_engine_config
_stock_scheduler = SchedulerConfig.get_scheduler_cls


def _create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
    if arguments.worker_cls == "auto":
        arguments.worker_cls = WORKER
    if arguments.kv_transfer_config is None:
        arguments.kv_transfer_config = KVTransferConfig("kvtide", kv_role="kv_both")
    # vLLM's compiled graphs are cached by this, and its own also write keys to blocks.
    arguments.additional_config = {**arguments.additional_config, "kvtide": True}
    config = _stock_config(arguments, *args, **kwargs)
    check_config(config)
    return config


def _get_scheduler_cls(config: Any) -> type:
    from kvtide.vllm._scheduler import Scheduler

    base = _stock_scheduler(config)
    return type(base.__name__, (Scheduler, base), {})


def install() -> None:
    read_settings()  # A bad option is refused before the model loads.
    # The CPU platform resolves no other name than its own.
    for name in (AttentionBackendEnum.CPU_ATTN, AttentionBackendEnum.CUSTOM):
        register_backend(name, "kvtide.vllm._backend.Backend")
    KVConnectorFactory.register_connector("kvtide", "kvtide.vllm._connector", "Connector")
    EngineArgs.create_engine_config = _create_engine_config
    SchedulerConfig.get_scheduler_cls = _get_scheduler_cls
