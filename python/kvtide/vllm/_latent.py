"""The backend for latent attention. Prompts too are attended in the absorbed form."""

import dataclasses
from typing import Any

import torch
from vllm.v1.attention.backend import MLAAttentionImpl

from kvtide._options import Layer
from kvtide.vllm._backend import Backend, Builder, Served
from kvtide.vllm._batch import Rows


@dataclasses.dataclass
class LatentRows(Rows):
    """It calls every token a prompt's, as vLLM passes on the new latents only for those."""

    num_decodes = num_decode_tokens = 0
    prefill = None

    @property
    def num_prefills(self) -> int:
        return len(self.lengths)

    @property
    def num_actual_tokens(self) -> int:
        return self.starts[-1]


class LatentBuilder(Builder):
    rows_class = LatentRows


class LatentImpl(Served, MLAAttentionImpl):
    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        sliding_window: int | None,
        logits_soft_cap: float | None,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        **others: Any,
    ) -> None:
        super().__init__(num_heads, head_size, scale, num_kv_heads, **others)
        self._shape = Layer(
            num_heads,
            num_kv_heads,
            qk_rope_head_dim,
            kv_lora_rank,
            scale=scale,
            soft_cap=logits_soft_cap or None,
            sliding_window=sliding_window,
            latent=True,
        )

    def adopt(self, module: Any, config: Any) -> Layer:
        # vLLM has the weights that absorb, with their adapters.
        self._absorb, self._expand = module._prepare_mqa_query, module._v_up_proj
        # When it measures free memory, vLLM holds so many tokens' keys and values for every head.
        # Here that room is for a step's absorbed queries, apart and then joined, and its output.
        channels = 2 * module.kv_lora_rank + module.head_size
        module._chunked_prefill_workspace_size = -(
            -config.scheduler_config.max_num_batched_tokens
            * channels
            // (module.qk_nope_head_dim + module.v_head_dim)
        )
        return self._shape

    def do_kv_cache_update(self, *args: Any, **kwargs: Any) -> None:
        """Attending stores them. The base class would write over the pool's memory."""

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Rows,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        if self.batch is None:
            output.zero_()
            return
        queries = torch.cat(self._absorb(q, qrep_decode=False), dim=-1)
        latents = kv_c_normed.unsqueeze(1)
        mixed = q.new_zeros(*q.shape[:2], latents.shape[2])  # A row that has failed stays 0.
        self.batch.attend(self.index, attn_metadata, queries, k_pe, latents, mixed)
        self._expand(mixed, out=output)

    def forward_mqa(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("vLLM decodes apart from prompts, though LatentRows has no decodes")


class LatentBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type[Served]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False
