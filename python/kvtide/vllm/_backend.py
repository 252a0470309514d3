"""The attention backend: one call into the library for each layer serves the whole batch."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvtide._options import Layer
from kvtide.vllm._requests import Requests, Rows
from kvtide.vllm._settings import check_config, read_settings

# A block of so many tokens holds any page, and is small enough to waste little of a budget.
BLOCK_TOKENS = 32


class Builder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Rows:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError("the attention is not causal, and kvtide attends only causally")
        # All these are on the host, so nothing waits for a GPU. With no speculation, the upper
        # bound on a length is exact.
        count = len(batch.req_idx)
        return Rows(
            indices=batch.req_idx.tolist(),
            starts=batch.query_start_loc_cpu[: count + 1].tolist(),
            lengths=batch.seq_lens_cpu_upper_bound[:count].tolist(),
        )


class Impl(AttentionImpl):
    """One layer. The worker numbers it, and gives it the requests, once it has memory for them."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        check_config(get_current_vllm_config(), read_settings())
        refused = {
            "attention biases": alibi_slopes is not None,
            f"{attn_type} attention": attn_type != AttentionType.DECODER,
            "layers that share keys": kv_sharing_target_layer_name is not None,
            "a quantized KV cache in the checkpoint": kv_cache_dtype != "auto",
        } | {name: value is not None for name, value in others.items()}
        if found := [what for what, holds in refused.items() if holds]:
            raise ValueError(f"kvtide cannot serve a model with {found[0]}; unset KVTIDE_BUDGET")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self._shape = Layer(
            num_heads,
            num_kv_heads,
            head_size,
            scale=scale,
            soft_cap=logits_soft_cap or None,
            sliding_window=sliding_window,
        )
        self._sinks = sinks
        self.index = 0
        self.requests: Requests | None = None

    def shape(self) -> Layer:
        """The sinks are weights, and so are known only once the model is loaded."""
        sinks = None if self._sinks is None else self._sinks.flatten().tolist()
        return dataclasses.replace(self._shape, sink_logits=sinks)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Rows | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output.zero_()  # For warm-up, and for rows that only pad the batch.
        if attn_metadata is not None and self.requests is not None:
            self.requests.attend(self.index, attn_metadata, query, key, value, output)
        return output


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = True
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(BLOCK_TOKENS)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return BLOCK_TOKENS

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
