"""A worker's statistics, on their way to vLLM's log and its /metrics."""

import math
import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.logger import init_logger

from kvtide._core import format_bytes
from kvtide.vllm._caches import COUNTS, Caches

_MEANINGS = {
    "caches": "Running requests.",
    "hot_bytes": "The running requests' pages at full precision.",
    "warm_bytes": "The running requests' quantized pages.",
    "overhead_bytes": "The running requests' tables and slack.",
    "checkpoints": "Idle caches, from which a request can start.",
    "held_bytes": "The memory in use, with checkpoints. What is shared counts once.",
    "backing_bytes": "The exact pages in the backing store.",
    "demotions": "Windows that were quantized, or quantized further.",
    "promotions": "Windows that became hot again.",
    "recalls": "Windows that were read back from the backing store.",
    "evictions": "Checkpoints that were dropped for room.",
    "parks": "Checkpoints that were sent to the sidecar.",
    "resumes": "Requests that started from the sidecar.",
    "restarts": "Times that a request lost its cache, and read its tokens again.",
    "failures": "Requests that ended in an error.",
}
_SAMPLE_SECONDS = 1
_LOG_SECONDS = 10
_logger = init_logger("vllm.kvtide")


class Stats(KVConnectorStats):
    """By rank and name: levels as they are, and COUNTS by how much they have grown."""

    data: dict[str, dict[str, int]]

    def aggregate(self, other: "Stats") -> "Stats":
        """vLLM joins both ranks and steps with this."""
        data = dict(self.data)
        for rank, figures in other.data.items():
            earlier = data.get(rank, {})
            data[rank] = figures | {name: figures[name] + earlier.get(name, 0) for name in COUNTS}
        return Stats(data)

    def is_empty(self) -> bool:
        return not self.data

    def reduce(self) -> dict[str, int]:
        return {}  # Each worker logs its own.


class Sampler:
    """Reading every cache's statistics is too slow for each step."""

    def __init__(self, caches: Caches, rank: int) -> None:
        self._caches = caches
        self._rank = rank
        self._last = caches.stats()
        self._sampled_at = self._logged_at = -math.inf

    def take(self) -> Stats | None:
        """With no request running, any step may be the last for a long time."""
        now, idle = time.monotonic(), len(self._caches) == 0
        if not idle and now < self._sampled_at + _SAMPLE_SECONDS:
            return None
        last, self._last, self._sampled_at = self._last, self._caches.stats(), now
        if self._last == last:
            return None
        if (idle and last["caches"] > 0) or now > self._logged_at + _LOG_SECONDS:
            self._logged_at = now
            figures = (
                f"{name} {format_bytes(value) if name.endswith('_bytes') else value}"
                for name, value in self._last.items()
            )
            _logger.info("kvtide: %s", ", ".join(figures))
        grown = {name: self._last[name] - last[name] for name in COUNTS}
        return Stats({str(self._rank): self._last | grown})


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {}
        for name, meaning in _MEANINGS.items():
            about = (f"vllm:kvtide_{name}", meaning, [*self._labelnames, "rank"])
            self._metrics[name] = (
                self._counter_cls(*about)
                if name in COUNTS
                else self._gauge_cls(*about, multiprocess_mode="mostrecent")
            )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for rank, figures in transfer_stats_data.items():
            for name, value in figures.items():
                metric = self._metrics[name].labels(*self.per_engine_labelvalues[engine_idx], rank)
                (metric.inc if name in COUNTS else metric.set)(value)
