"""The worker: it lends vLLM's KV memory to a pool, and follows the scheduler's orders."""

import dataclasses
import uuid
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvtide import _core
from kvtide._options import translate
from kvtide.vllm._batch import Batch
from kvtide.vllm._caches import Caches
from kvtide.vllm._config import check_config
from kvtide.vllm._install import choose_gpu_backends
from kvtide.vllm._layers import adopt_layers, find_layers, holders_of_heads
from kvtide.vllm._manager import Manager, divide
from kvtide.vllm._metrics import Sampler
from kvtide.vllm._settings import read_settings, sidecar_address
from kvtide.vllm._translation import budget_for_rank, for_model, options_for_rank, shape_of
from kvtide.vllm._uploads import Uploads

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker

_logger = init_logger("vllm.kvtide")


class Worker(StockWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        self._settings = read_settings()
        check_config(vllm_config)
        if not current_platform.is_cpu():
            choose_gpu_backends(vllm_config.attention_config)
        super().__init__(vllm_config, *args, **kwargs)
        self._rank = self.rank % self.parallel_config.tensor_parallel_size
        self._layers: dict[str, Any] = {}
        self._caches: Caches | None = None  # Until warm-up is over.
        self._uploads: Uploads | None = None
        self._adapters: dict[tuple[str, str], int | None] = {}  # Their ids, by name and path.
        self._adapted: set[str] = set()  # Requests with one. A preempted request comes again.

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """Puts every attention layer under the one manager, and leaves recurrent ones alone."""
        stock: dict[str, Any] = super().get_kv_cache_layer_configs()
        config, most_tokens = self.vllm_config, self.model_config.max_model_len
        self._layers = find_layers(config, self.get_model(), stock)
        owners = [name for name in self._layers if name in stock]  # The rest share their keys.
        # A block is only memory, which any layer may use. So all can have the largest kind.
        size = self.cache_config.block_size
        specs = (dataclasses.replace(stock[name].spec, block_size=size) for name in owners)
        spec = max(specs, key=lambda one: one.page_size_bytes)
        self._extent_bytes = spec.page_size_bytes

        layers = adopt_layers(config, self._layers)
        options = options_for_rank(config, self._settings, self.get_model(), layers, self._rank)
        holders = [holders_of_heads(config, *one) for one in zip(self._layers, layers, strict=True)]
        ranks = self.parallel_config.tensor_parallel_size
        budget = budget_for_rank(self._settings.budget, layers, holders, ranks, most_tokens)
        self._options, pool = translate(layers, budget, options | {"device": str(self.device)})
        self._given = layers, budget, options
        pool.lend(self._extent_bytes)
        self._pool = _core.Pool.create(pool)
        try:
            cache = _core.Cache.create(self._options, self._pool)
        except ValueError as error:
            # An extent is one of vLLM's blocks.
            raise ValueError(str(error).replace("extent_bytes", "--block-size")) from None
        self._backing_limit = cache.stats().backing_limit_bytes
        try:
            shape = shape_of(cache, layers, self._extent_bytes, most_tokens)
        except _core.BudgetError as error:
            raise ValueError(f"{error}; or lower --max-model-len") from None
        ours = Manager.layer_config(spec, shape=shape, layers=frozenset(owners))
        return stock | dict.fromkeys(owners, ours)

    def notify_kv_cache_ready(self) -> None:
        """Warm-up is over, and the KV tensors have their final size."""
        super().notify_kv_cache_ready()
        pool_bytes = self._lend_memory()
        if "backing_limit" not in self._settings.options:
            self._backing_limit = max(self._backing_limit, pool_bytes)
        if (server := sidecar_address()) is not None:
            self._uploads = Uploads(server, self._rank)
        self._caches = Caches(
            self._options,
            self._pool,
            rank=self._rank,
            backing_limit=self._backing_limit,
            uploads=self._uploads,
        )
        self._batch = Batch(self._caches, self._given[0])
        for layer in self._layers.values():
            layer.impl.batch = self._batch
        connector = get_kv_transfer_group()
        connector.begin_batch = self._batch.begin
        connector.take_report = self._caches.take_report
        connector.take_stats = Sampler(self._caches, self._rank).take
        _logger.info(
            "kvtide serves %d layers from a pool of %s, with a budget of %s for each request",
            len(self._layers),
            _core.format_bytes(pool_bytes),
            self._settings.budget,
        )

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._caches is None:
            return super().execute_model(scheduler_output)
        self._adapted -= scheduler_output.finished_req_ids
        for new in scheduler_output.scheduled_new_reqs:
            if new.lora_request is not None and new.req_id not in self._adapted:
                self._adapted.add(new.req_id)
                self._note_adapter(new.lora_request)
        self._caches.obey(scheduler_output.kv_connector_metadata.orders)
        try:
            output = super().execute_model(scheduler_output)
        finally:
            self._batch.end()
        if scheduler_output.num_scheduled_tokens and self._batch.layers_attended < len(
            self._layers
        ):
            raise RuntimeError("a graph has captured kvtide's attention; add --enforce-eager")
        return output

    def reload_weights(self, *args: Any, **kwargs: Any) -> Any:
        self._change_weights()
        return super().reload_weights(*args, **kwargs)

    def start_weight_update(self, *args: Any, **kwargs: Any) -> Any:
        self._change_weights()  # vLLM may borrow the KV memory meanwhile.
        return super().start_weight_update(*args, **kwargs)

    def update_weights(self, *args: Any, **kwargs: Any) -> Any:
        self._change_weights()
        return super().update_weights(*args, **kwargs)

    def finish_weight_update(self, *args: Any, **kwargs: Any) -> Any:
        self._change_weights()
        return super().finish_weight_update(*args, **kwargs)

    def add_lora(self, lora_request: Any) -> Any:
        self._note_adapter(lora_request)
        return super().add_lora(lora_request)

    def remove_lora(self, lora_id: int) -> Any:
        self._adapters |= {key: None for key, number in self._adapters.items() if number == lora_id}
        return super().remove_lora(lora_id)

    def sleep(self, *args: Any, **kwargs: Any) -> Any:
        self._leave_memory()
        return super().sleep(*args, **kwargs)

    def discard(self, *args: Any, **kwargs: Any) -> Any:
        self._leave_memory()
        return super().discard(*args, **kwargs)

    def shutdown(self) -> None:
        if self._uploads is not None:
            self._uploads.close()
        super().shutdown()

    def kvtide_stats(self) -> dict[str, int]:
        """For `collective_rpc`."""
        return {} if self._caches is None else self._caches.stats()

    def _lend_memory(self) -> int:
        config = dataclasses.replace(
            self.model_runner.kv_cache_config, num_blocks=self.cache_config.num_gpu_blocks
        )
        division = divide(self.vllm_config, config)
        blocks = range(division.stock_blocks, config.num_blocks)
        for name in division.layers:
            tensor = self._layers[name].kv_cache
            first, stride = tensor.data_ptr(), tensor.stride(0) * tensor.element_size()
            if not tensor[0].is_contiguous() or stride < self._extent_bytes:
                raise ValueError("vLLM's blocks are not contiguous; leave its KV layout unset")
            self._pool.add_extents([first + block * stride for block in blocks])
        return int(len(division.layers) * len(blocks) * self._extent_bytes)

    def _leave_memory(self) -> None:
        """vLLM is about to unmap it."""
        if self._caches is not None:
            self._caches.clear()
            self.synchronize_device()

    def _note_adapter(self, adapter: Any) -> None:
        """Hashes cover only its name and path, so one that is loaded anew counts as new weights."""
        key = adapter.lora_name, adapter.lora_path
        if (
            adapter.load_inplace
            or self._adapters.get(key, adapter.lora_int_id) != adapter.lora_int_id
        ):
            self._change_weights()
        self._adapters[key] = adapter.lora_int_id

    def _change_weights(self) -> None:
        if self._caches is not None:
            layers, budget, options = self._given
            options = for_model(options, f"vllm-{uuid.uuid4().hex}")
            self._caches.change_weights(translate(layers, budget, options)[0])
