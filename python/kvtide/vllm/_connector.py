"""The KV connector, which carries orders to the workers, and their reports and statistics back.

vLLM makes one in the scheduler and one in each worker.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from kvtide.vllm._messages import Order, Report
from kvtide.vllm._metrics import Metrics, Stats
from kvtide.vllm._planner import Planner


@dataclasses.dataclass
class Orders(KVConnectorMetadata):
    orders: list[Order]


class Connector(KVConnectorBase_V1, SupportsHMA):
    planner: Planner  # The scheduler sets it.

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        # A worker sets these once it serves.
        self.begin_batch: Callable[[Sequence[str]], None] = lambda requests: None
        self.take_report: Callable[[], Report | None] = lambda: None
        self.take_stats: Callable[[], Stats | None] = lambda: None

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """None has the scheduler ask again."""
        tokens = self.planner.better_start(request, request.get_max_cache_hit_length())
        return tokens and tokens - num_computed_tokens, False

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        scheduler_output.has_sync_kv_loads = True  # So `start_load_kv` comes before the model.
        return Orders(self.planner.take_orders())

    def has_pending_push_work(self) -> bool:
        return self.planner.busy

    def reset_cache(self) -> bool:
        self.planner.reset()
        return True

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return False, None

    def start_load_kv(self, context: Any, request_ids: Sequence[str] = (), **others: Any) -> None:
        """Nothing else tells the order of a batch's requests in every kind of model."""
        self.begin_batch(request_ids)

    def build_connector_worker_meta(self) -> Report | None:
        return self.take_report()

    def get_kv_connector_stats(self) -> Stats | None:
        return self.take_stats()

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """The worker carries out the orders itself, before its step."""

    update_state_after_alloc = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
