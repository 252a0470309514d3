"""The attention backend: one call into the library for each layer serves the whole batch."""

import abc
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
from kvtide.vllm._batch import Batch, Rows
from kvtide.vllm._config import check_config

# A block of so many tokens holds any page, and is small enough to waste little of a budget.
BLOCK_TOKENS = 32


class Builder(AttentionMetadataBuilder):
    rows_class: ClassVar[type[Rows]] = Rows

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # Then the host does not yet know how many of the last step's drafts were rejected.
        self._lags = vllm_config.scheduler_config.async_scheduling and bool(
            vllm_config.speculative_config
        )

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Rows:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError("the attention is not causal, and kvtide attends only causally")
        # Only this can wait for a GPU.
        lengths = batch.seq_lens if self._lags else batch.seq_lens_cpu_upper_bound
        return self.rows_class(batch.query_start_loc_cpu.tolist(), lengths.tolist())


class Served(abc.ABC):
    """One layer. The worker numbers it, and gives it the batch once it has memory."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        *,
        alibi_slopes: list[float] | None,
        kv_cache_dtype: str,
        attn_type: str,
        **others: Any,
    ) -> None:
        check_config(get_current_vllm_config())
        refused = {
            "attention biases": alibi_slopes is not None,
            f"{attn_type} attention": attn_type != AttentionType.DECODER,
            "a quantized KV cache in the checkpoint": kv_cache_dtype != "auto",
        } | {name: value is not None for name, value in others.items()}
        if found := [what for what, holds in refused.items() if holds]:
            raise ValueError(f"kvtide cannot serve a model with {found[0]}; unset KVTIDE_BUDGET")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self.index = 0
        self.batch: Batch | None = None

    @abc.abstractmethod
    def adopt(self, module: Any, config: Any) -> Layer:
        """Readies the loaded module that owns this for kvtide, and gives its shape."""


class Impl(Served, AttentionImpl):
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
        super().__init__(
            num_heads,
            head_size,
            scale,
            num_kv_heads,
            alibi_slopes=alibi_slopes,
            kv_cache_dtype=kv_cache_dtype,
            attn_type=attn_type,
            **others,
        )
        self._shape = Layer(
            num_heads,
            num_kv_heads,
            head_size,
            scale=scale,
            soft_cap=logits_soft_cap or None,
            sliding_window=sliding_window,
        )
        self._sinks = sinks  # They are weights, which are not loaded yet.

    def adopt(self, module: Any, config: Any) -> Layer:
        # A chunked layer's own backend would present each chunk as a request.
        module.attn_backend = Backend
        return dataclasses.replace(
            self._shape,
            value_dim=module.head_size_v,
            sink_logits=None if self._sinks is None else self._sinks.flatten().tolist(),
            attention_chunk=getattr(module, "attention_chunk_size", None),
        )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Rows | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output.zero_()  # For warm-up, and for rows that pad the batch or have failed.
        if attn_metadata is not None and self.batch is not None:
            self.batch.attend(self.index, attn_metadata, query, key, value, output)
        return output


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = True
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Served]:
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
