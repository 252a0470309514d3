"""Joins the planner and the ledger to whichever scheduler vLLM would have used."""

import dataclasses
import time
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.request import RequestStatus

from kvtide.vllm._config import describe_engine
from kvtide.vllm._ledger import Ledger
from kvtide.vllm._manager import divide
from kvtide.vllm._messages import Failure, Fault
from kvtide.vllm._parking import Parking
from kvtide.vllm._planner import Planner, Rules
from kvtide.vllm._settings import sidecar_address

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_logger = init_logger("vllm.kvtide")


class _Memory:
    """Stands before vLLM's KVCacheManager, which is left with only the recurrent states."""

    def __init__(self, stock: Any, planner: Planner, ledger: Ledger, spare_blocks: int) -> None:
        self._stock = stock
        self._planner = planner
        self._ledger = ledger
        self._spare_blocks = spare_blocks
        self._hybrid = stock.kv_cache_config.has_mamba_layers
        self.crowded = False  # A step has run out of room, and no request has finished since.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    @property
    def usage(self) -> float:
        return max(self._ledger.usage, float(self._stock.usage))

    def get_num_cached_tokens(self, request: Any) -> int:
        return self.get_computed_blocks(request)[1]

    def get_computed_blocks(self, request: Any, limit: int | None = None) -> tuple[Any, int, int]:
        tokens = self._planner.look_up(request, request.get_max_cache_hit_length(limit)).tokens
        while self._hybrid:
            states, state_tokens, _ = self._stock.get_computed_blocks(request, tokens)
            if state_tokens == tokens:
                return states, tokens, 0
            tokens = self._planner.look_up(request, state_tokens).tokens
        return self._stock.empty_kv_cache_blocks, tokens, 0

    def allocate_slots(self, request: Any, num_new_tokens: int, **arguments: Any) -> Any:
        parked = arguments.get("num_external_computed_tokens", 0)
        start = request.num_computed_tokens + arguments.get("num_new_computed_tokens", 0) + parked
        end, name = start + num_new_tokens, request.request_id
        if not (running := name in self._ledger):
            tokens = max(end, request.num_tokens) if arguments["full_sequence_must_fit"] else end
            checkpoint = None if parked else self._planner.hit(request).checkpoint
            others = arguments["has_scheduled_reqs"]
            fits = not (others and self.crowded) and self._ledger.admit(
                name, tokens, checkpoint, start, spare=self._spare_blocks if others else 0
            )
        else:
            fits = self._ledger.grow(name, end)
        if self._hybrid and self._planner.stops_at(request, end):
            request.shared_prefix_boundary = end  # vLLM then keeps the state there.
        blocks = self._stock.allocate_slots(request, num_new_tokens, **arguments) if fits else None
        if blocks is None:
            if not running:
                self._ledger.release(name)
            return None
        if not running:
            self._planner.start(request, start if parked else 0)
        self._planner.advance(request, end)
        return blocks

    def free(self, request: Any) -> None:
        self._stock.free(request)
        self._ledger.release(request.request_id)
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        if request.status == RequestStatus.FINISHED_ERROR:
            settled = 0
        self._planner.end(request, settled, completed=request.status in _COMPLETED)
        self.crowded &= not request.is_finished()

    def reset_prefix_cache(self) -> bool:
        """As vLLM's does, it fails while a request holds memory."""
        if len(self._ledger) > 0 or not self._stock.reset_prefix_cache():
            return False
        self._planner.reset()
        return True


class Scheduler(StockScheduler):
    """It goes before that scheduler among a class's bases."""

    running: list[Any]

    def __init__(self, vllm_config: Any, kv_cache_config: Any, **arguments: Any) -> None:
        shape, stock_blocks, pool_blocks, _ = divide(vllm_config, kv_cache_config)
        states = dataclasses.replace(kv_cache_config, num_blocks=stock_blocks)
        super().__init__(vllm_config=vllm_config, kv_cache_config=states, **arguments)
        self.defer_block_free = False  # The workers follow orders in step with their work.
        rules = Rules(
            self.hash_block_size,
            reuses=self.cache_config.enable_prefix_caching,
            splits=self.scheduler_config.enable_chunked_prefill,
            state_tokens=self.block_size if self.has_mamba_layers else None,
        )
        self._parking = None
        if (server := sidecar_address()) is not None:
            self._parking = Parking(
                server,
                shape,
                ranks=self.parallel_config.tensor_parallel_size,
                engine=describe_engine(vllm_config),
                unnamed=rules.reuses,
            )
        self._planner = self.connector.planner = Planner(shape, rules, self._parking)
        self.kv_cache_manager: _Memory = _Memory(
            self.kv_cache_manager,
            self._planner,
            Ledger(shape, pool_blocks),
            int(self.scheduler_config.watermark * pool_blocks),
        )

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._planner.begin_step()
        return super().schedule(*args, **kwargs)

    def _reserve_prefill_lookahead(self, request: Any, start: int, count: int) -> Any:
        """This is the last thing to shorten a chunk."""
        count = self._planner.clip(request, start, count)
        return super()._reserve_prefill_lookahead(request, start, count)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        output = model_runner_output.kv_connector_output
        if report := output and output.kv_connector_worker_meta:
            self._planner.learn(report)
            if report.failures:
                self._recover(report.failures, scheduler_output)
            if report.new_weights and self.has_mamba_layers:
                self._forget_states(list(self.running))
        return super().update_from_output(scheduler_output, model_runner_output)

    def shutdown(self) -> None:
        super().shutdown()
        if self._parking is not None:
            self._parking.close()

    def _recover(self, failures: list[Failure], step: Any) -> None:
        for name, fault, cause in failures:
            if (request := self.requests.get(name)) is None or request.is_finished():
                continue
            # The report may be of a step from before the request was last preempted.
            if request.num_stale_output_tokens > 0 or request.status != RequestStatus.RUNNING:
                request.drop_stale_output = True
            else:
                self._restart(request)
                outcome = "fails a request" if fault is Fault.FATAL else "reads a prompt again"
                _logger.warning("kvtide %s: %s", outcome, cause)
            if fault is Fault.FATAL:
                self.grammar_compile_error_reqs[name] = RequestError("kvtide", f"kvtide: {cause}")
            self.kv_cache_manager.crowded |= fault is Fault.CROWDED
        if self.has_mamba_layers:
            # The step has spoilt recurrent states, from which a later one may have started.
            later = (one for one in self.running if one.request_id not in step.num_scheduled_tokens)
            self._forget_states([request for request in later if request.num_in_flight_tokens])

    def _restart(self, request: Any) -> None:
        """Preempts it, keeps no checkpoint, and throws away the output of its steps in flight."""
        self._planner.end(request, 0)
        self.running.remove(request)
        self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        if request.prefill_stats is not None:
            request.prefill_stats.set(request.num_prompt_tokens, 0, 0)

    def _forget_states(self, affected: list[Any]) -> None:
        """Empties vLLM's cache of recurrent states, to which `affected` would otherwise add."""
        for request in affected:
            self._restart(request)
        self.kv_cache_manager.evict_blocks(set(range(1, self.kv_cache_config.num_blocks)))
