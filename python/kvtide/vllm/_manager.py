"""How vLLM's blocks are divided: recurrent layers keep a few, and kvtide's pool takes the rest."""

import dataclasses
from typing import Any, NamedTuple

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from kvtide.vllm._shape import Shape


class Manager(FullAttentionManager):
    """For the attention layers. It gives a request no blocks, as the pool has them all."""

    @dataclasses.dataclass(frozen=True, slots=True)
    class Params:
        shape: Shape
        layers: frozenset[str]  # A worker's groups also list those that share their keys.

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
        """By this vLLM checks that a request fits, and tells how many can run at once."""
        shape: Shape = config.params.shape
        return shape.blocks(vllm_config.model_config.max_model_len)

    def get_num_blocks_to_allocate(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def allocate_new_blocks(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    def allocate_external_computed_blocks(self, *args: Any, **kwargs: Any) -> None:
        pass


class Division(NamedTuple):
    shape: Shape
    stock_blocks: int  # The first ones, which stay with vLLM. It reserves block 0.
    pool_blocks: int  # What the rest amount to, as `Shape` counts.
    layers: list[str]  # Their tensors cover the memory, over which other groups of layers lie.


def divide(vllm_config: Any, kv_cache_config: Any) -> Division:
    """Recurrent states get half, or their share of the longest request if that is more.

    They get no more than twice what --max-num-seqs requests need, which leaves some cached.
    """
    groups, blocks = kv_cache_config.kv_cache_groups, kv_cache_config.num_blocks
    ours = [group for group in groups if group.manager_cls is Manager]
    both = sum(group.max_allocated_blocks_per_request(vllm_config) for group in groups)
    pages = sum(group.max_allocated_blocks_per_request(vllm_config) for group in ours)
    states, usable = both - pages, blocks - 1
    share = max(usable * states // both, min(usable // 2, usable - pages))
    stock = 1 + min(share, 2 * vllm_config.scheduler_config.max_num_seqs * states)
    params = ours[0].manager_config.params
    names = [[name for name in group.layer_names if name in params.layers] for group in ours]
    layers = max(names, key=len)
    pool = (blocks - stock) * len(layers) // len(params.layers)
    return Division(params.shape, stock, pool, layers)
