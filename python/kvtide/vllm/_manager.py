"""The scheduler's side: a request's blocks grow to its budget, and no further."""

import bisect
import dataclasses
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager


def _blocks(config: Any, tokens: int) -> int:
    return bisect.bisect_left(config.params.capacities, tokens) + 1


class Manager(FullAttentionManager):
    """It tells the stock manager of as many tokens as would fill the blocks that are needed."""

    @dataclasses.dataclass(frozen=True, slots=True)
    class Params:
        # The most tokens for one block, two, and so on. One block more holds any number.
        capacities: tuple[int, ...]

    uses_slot_mapping = False
    zeroes_new_blocks = False
    supports_fine_grained_hash_lookup = False

    @classmethod
    def prefix_cacheable(cls, config: Any) -> bool:
        return False

    @classmethod
    def max_allocated_blocks_per_request(
        cls, config: Any, block_size: int, dcp_sharded: bool, vllm_config: Any
    ) -> int:
        return _blocks(config, vllm_config.model_config.max_model_len)

    @classmethod
    def max_num_blocks_per_req(
        cls, config: Any, block_size: int, dcp_sharded: bool, vllm_config: Any, max_len: int
    ) -> int:
        # vLLM's warm-up makes up requests with stock blocks.
        return max(_blocks(config, max_len), -(-max_len // block_size))

    def _slots(self, tokens: int) -> int:
        return _blocks(self.manager_config, tokens) * int(self.block_size) if tokens else 0

    def get_num_blocks_to_allocate(
        self, request_id: str, num_tokens: int, *args: Any, **kwargs: Any
    ) -> Any:
        return super().get_num_blocks_to_allocate(
            request_id, self._slots(num_tokens), *args, **kwargs
        )

    def allocate_new_blocks(
        self, request_id: str, num_tokens: int, num_tokens_main_model: int
    ) -> Any:
        slots = self._slots(num_tokens)
        return super().allocate_new_blocks(request_id, slots, slots)

    def allocate_external_computed_blocks(
        self,
        request_id: str,
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        slots = self._slots(num_external_computed_tokens)
        super().allocate_external_computed_blocks(request_id, 0, slots, *args, **kwargs)
