"""The worker: it alone learns which requests start, grow, finish or are preempted."""

import dataclasses
import math
import time
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from kvtide._core import BudgetError, format_bytes, parse_bytes
from kvtide._identity import weights_digest
from kvtide._profile import read_profile
from kvtide.vllm._backend import Impl
from kvtide.vllm._manager import Manager
from kvtide.vllm._requests import Requests
from kvtide.vllm._settings import check_config, read_settings

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker

_LOG_SECONDS = 10
_logger = init_logger("vllm.kvtide")


class Worker(StockWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        self._settings = read_settings()
        check_config(vllm_config, self._settings)
        if not current_platform.is_cpu():
            vllm_config.attention_config.backend = AttentionBackendEnum.CUSTOM
        super().__init__(vllm_config, *args, **kwargs)
        self._layers: list[Any] = []
        self._requests: Requests
        self._serving = False  # Warm-up makes up requests, and blocks for them.
        self._logged_at = -math.inf

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """Puts every layer under the one manager, in blocks of 16-bit size."""
        stock = super().get_kv_cache_layer_configs()
        self._layers = [self.compilation_config.static_forward_context[name] for name in stock]
        for name, layer in zip(stock, self._layers, strict=True):
            if type(layer) is not Attention or not isinstance(layer.impl, Impl):
                raise ValueError(f"kvtide cannot serve {name}, a {type(layer).__name__}")
        changes = {"block_size": self.cache_config.block_size, "dtype": torch.bfloat16}
        specs = {dataclasses.replace(config.spec, **changes) for config in stock.values()}
        if len(specs) != 1:
            raise ValueError("kvtide cannot serve a model whose layers differ in their KV heads")
        (spec,) = specs
        self._requests = self._make_requests(spec.page_size_bytes)
        try:
            capacities = self._requests.capacities(self.model_config.max_model_len)
        except BudgetError as error:
            raise ValueError(f"{error}; or lower --max-model-len") from None
        _logger.info("kvtide gives a request at most %d blocks", len(capacities) + 1)
        return {name: Manager.layer_config(spec, capacities=capacities) for name in stock}

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        for index, layer in enumerate(self._layers):
            layer.impl.index, layer.impl.requests = index, self._requests
        self._serving = True
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if not self._serving:
            return super().execute_model(scheduler_output)
        had_requests = len(self._requests) > 0
        self._follow(scheduler_output)
        self._requests.ids = self.model_runner.req_states.index_to_req_id
        try:
            output = super().execute_model(scheduler_output)
        finally:
            self._requests.ids = {}
        fell_idle = had_requests and len(self._requests) == 0
        if fell_idle or time.monotonic() > self._logged_at + _LOG_SECONDS:
            self._log()
        return output

    def kvtide_stats(self) -> dict[str, int]:
        """For `collective_rpc`."""
        return self._requests.stats()

    def _make_requests(self, extent_bytes: int) -> Requests:
        ranks, budget = self.parallel_config.tensor_parallel_size, self._settings.budget
        if not budget.endswith("%"):
            budget = str(parse_bytes("KVTIDE_BUDGET", budget) // ranks)
        options = {
            "max_tokens": self.model_config.max_model_len,
            "hot_dtype": "bf16" if self.model_config.dtype == torch.bfloat16 else "f16",
            "model_id": f"vllm-{weights_digest(self.get_model())}",
            "device": str(self.device),
            "threads": torch.get_num_threads(),
            **self._settings.options,
        }
        if "profile" in options:
            options["profile"] = self._profile_for_rank(
                options["profile"], str(options["model_id"])
            )
        shapes = [layer.impl.shape() for layer in self._layers]
        return Requests(
            shapes,
            budget,
            options,
            extent_bytes,
            lambda: [layer.kv_cache for layer in self._layers],
        )

    def _profile_for_rank(self, path: object, model_id: str) -> object:
        """vLLM fuses and splits the weights, so only the profile's shape can be checked."""
        profile = read_profile(path)
        ranks, heads = self.parallel_config.tensor_parallel_size, self._layers[0].num_kv_heads
        if len(profile.layers[0].heads) != self.model_config.get_total_num_kv_heads():
            raise ValueError("the profile is for another model: its KV heads differ")
        first = self.rank % ranks * len(profile.layers[0].heads) // ranks
        layers = [
            dataclasses.replace(layer, heads=layer.heads[first : first + heads])
            for layer in profile.layers
        ]
        return dataclasses.replace(profile, model_id=model_id, layers=layers)

    def _follow(self, step: Any) -> None:
        """A block can change hands within a step, so all releases come before any start."""
        requests = self._requests
        connector = get_kv_transfer_group() if has_kv_transfer_group() else None
        if connector is not None:
            connector.park(step.kv_connector_metadata, requests)
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            requests.release(request_id)
        for new in step.scheduled_new_reqs:
            resumed = new.num_computed_tokens > 0
            (requests.grow if resumed else requests.start)(new.req_id, new.block_ids[0])
        running = step.scheduled_cached_reqs
        for request_id, added in zip(running.req_ids, running.new_block_ids, strict=True):
            if added is not None:
                requests.grow(request_id, added[0])
        if connector is not None:
            connector.resume(step.kv_connector_metadata, requests)

    def _log(self) -> None:
        self._logged_at = time.monotonic()
        figures = (
            f"{name} {format_bytes(value) if name.endswith('_bytes') else value}"
            for name, value in self._requests.stats().items()
        )
        _logger.info("kvtide: %s", ", ".join(figures))
