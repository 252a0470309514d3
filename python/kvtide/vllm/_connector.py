"""The KV connector: it parks finished conversations in a sidecar, and resumes them.

vLLM makes one in the scheduler, which decides, and one in each worker, which moves the bytes. A
load is asynchronous to vLLM, so one that fails only sends its request back to its first token.
"""

import dataclasses
from concurrent.futures import Future
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from kvtide import _core
from kvtide.vllm._requests import Requests
from kvtide.vllm._settings import check_config, read_settings
from kvtide.vllm._snapshot_store import Parked, SnapshotStore, key_for, note_for

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_logger = init_logger("vllm.kvtide")


class _Park(NamedTuple):
    key: str
    tokens: list[int]


class _Resume(NamedTuple):
    blocks: list[int]
    snapshots: list[bytes]


@dataclasses.dataclass
class _Transfers(KVConnectorMetadata):
    """By request."""

    parks: dict[str, _Park] = dataclasses.field(default_factory=dict)
    resumes: dict[str, _Resume] = dataclasses.field(default_factory=dict)


def _key(request: Any) -> str | None:
    """None unless the request names a conversation, and its token ids tell all that it holds."""
    name = (request.kv_transfer_params or {}).get("kvtide_conversation")
    if not isinstance(name, str) or request.mm_features or request.prompt_embeds is not None:
        return None
    return key_for(name, request.cache_salt, request.lora_request and request.lora_request.name)


class Connector(KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings = read_settings()
        check_config(vllm_config, settings)
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        self._store = SnapshotStore(str(settings.server))
        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        # The scheduler's, by request. A search becomes None once it has been used.
        self._searches: dict[str, Future[Parked | None] | None] = {}
        self._parking: dict[str, str] = {}
        self._transfers = _Transfers()
        # A worker's.
        self._uploads: dict[str, Future[None]] = {}
        self._results = KVConnectorTransferResults()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        self._store.close()

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """None has the scheduler ask again."""
        key = _key(request)
        if key is None or request.get_prefix_cache_hit_limit() is not None:
            return 0, False
        if request.request_id not in self._searches:
            if key in self._parking.values():
                return None, False
            search = self._store.find(key, self._ranks, list(request.all_token_ids))
            self._searches[request.request_id] = search
        if (pending := self._searches[request.request_id]) is not None and not pending.done():
            return None, False
        parked = pending and pending.result()
        return (parked.tokens, True) if parked else (0, False)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if (search := self._searches.get(request.request_id)) is None:
            return
        self._searches[request.request_id] = None
        if num_external_tokens > 0 and (parked := search.result()) is not None:
            resume = _Resume(blocks.get_block_ids()[0], parked.snapshots)
            self._transfers.resumes[request.request_id] = resume

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        """True keeps the blocks until the workers have parked what is in them."""
        self._searches.pop(request.request_id, None)
        if (key := _key(request)) is None or request.status not in _COMPLETED:
            return False, None
        self._transfers.parks[request.request_id] = _Park(key, list(request.all_token_ids))
        self._parking[request.request_id] = key
        return True, None

    def build_connector_meta(self, scheduler_output: Any) -> _Transfers:
        transfers, self._transfers = self._transfers, _Transfers()
        return transfers

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.finished_sending or ():
            self._parking.pop(request_id, None)

    def park(self, transfers: _Transfers, requests: Requests) -> None:
        for request_id, (key, tokens) in transfers.parks.items():
            if request_id not in requests:  # It was preempted as it finished.
                self._results.finished_sending.add(request_id)
                continue
            cache = requests.cache(request_id)
            snapshot = _core.save(cache, note_for(tokens[: cache.tokens_seen()]))
            self._uploads[request_id] = self._store.put(
                key, get_tensor_model_parallel_rank(), snapshot
            )

    def resume(self, transfers: _Transfers, requests: Requests) -> None:
        for request_id, (blocks, snapshots) in transfers.resumes.items():
            self._results.finished_recving.add(request_id)
            requests.start(request_id, blocks)
            try:
                _core.restore(
                    requests.cache(request_id), snapshots[get_tensor_model_parallel_rank()]
                )
            except (ValueError, MemoryError) as error:
                _logger.warning("kvtide reads a conversation's prompt again: %s", error)
                requests.release(request_id)
                self._results.failed_recving.add(request_id)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results, self._results = self._results, KVConnectorTransferResults()
        for request_id in [name for name, upload in self._uploads.items() if upload.done()]:
            del self._uploads[request_id]
            results.finished_sending.add(request_id)
        return results

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """The worker calls `park` and `resume`, as only it knows when blocks change hands."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
