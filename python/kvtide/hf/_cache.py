"""The transformers cache."""

from functools import partial
from typing import Any

import torch
import transformers
from typing_extensions import Unpack

from kvtide._cache import Cache
from kvtide._options import Options, check_names
from kvtide._reports import Stats
from kvtide.hf._batch import Batch
from kvtide.hf._hooks import AttendingLayer, Handover, Mask
from kvtide.hf._probe import cache_layers, probe


class _TideLayer(AttendingLayer):
    def __init__(self, batch: Batch, handover: Handover, index: int) -> None:
        super().__init__(handover)
        self._batch = batch
        self._index = index  # Among the layers that have a KV cache.

    def get_seq_length(self) -> int:
        return self._batch.columns[self._index]

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **kwargs: Any
    ) -> torch.Tensor:
        if not isinstance(mask, Mask):
            raise ValueError("TideCache takes a 2D attention_mask, and no prepared 4D mask")
        if kwargs.get("dropout"):
            raise ValueError("TideCache is for inference, but dropout is on; call model.eval()")
        return self._batch.attend(self._index, q, k, v, mask.real)


class TideCache(transformers.Cache):
    """A transformers cache that holds each sequence under a byte budget.

        cache = TideCache(model, budget="32MiB")
        model.generate(**inputs, past_key_values=cache)

    It selects the model's attention function itself; the model still works with other caches. A
    model that it cannot serve raises ValueError here. No gradient flows through it.

    Args:
        model: A decoder-only model on the CPU or on one GPU.
        budget: For each row or beam: bytes, a size such as "64MiB", or a share such as "10%" of a
            16-bit cache of `max_tokens`, which defaults to the model's context length.
        **options: Those of `kvtide.Cache`. `device` defaults to the model's, `hot_dtype` to bf16
            for a bf16 model, and `threads` to torch's.
    """

    def __init__(self, model: Any, budget: str | int, **options: Unpack[Options]) -> None:
        check_names(options)
        shapes, (device, dtype) = probe(model)
        config = model.config.get_text_config(decoder=True)
        defaults = {
            "max_tokens": getattr(config, "max_position_embeddings", None),
            "hot_dtype": "bf16" if dtype == torch.bfloat16 else "f16",
            "device": device,
            "threads": torch.get_num_threads(),
        }
        given = {name: value for name, value in options.items() if value is not None}
        cache = Cache(shapes, budget=budget, **(defaults | given))
        if cache.device != device:
            raise ValueError(f"device is {cache.device}, but the model is on {device}; move it")
        self._batch = Batch(cache, len(shapes))
        super().__init__(layers=cache_layers(model.config, partial(_TideLayer, self._batch)))
        self._batch.can_roll_back = not self._other_layers()

    @property
    def sequences(self) -> list[Cache]:
        """The cache of each row, for inspection. Their layers are those with keys and values."""
        return [row.cache for row in self._batch.rows]

    def stats(self, sequence: int = 0) -> Stats:
        """The tokens, bytes and windows of one row. Padding is not counted."""
        return self.sequences[sequence].stats()

    def pin(self, start: int, end: int) -> None:
        """Keeps the positions [start, end) of every row hot. Padding takes no position."""
        for cache in self.sequences:
            cache.pin(start, end)

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last `-tokens_to_remove` tokens; it reaches back about `recent_tokens`."""
        count, columns = -int(tokens_to_remove), self._batch.columns[0]
        if not 0 <= count <= columns:
            raise ValueError(f"crop takes a count from {-columns} to 0, but got {-count}")
        if count:
            self._batch.truncate(columns - count)
        for layer in self._other_layers():
            layer.crop(-count)

    def reset(self) -> None:
        self._batch.reset()
        for layer in self.layers:
            layer.reset()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._batch.select(beam_idx.tolist())
        for layer in self._other_layers():
            layer.reorder_cache(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(torch.arange(len(self._batch.rows))[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._batch.rows)).repeat_interleave(repeats))

    def __repr__(self) -> str:
        return f"TideCache(rows={len(self._batch.rows)}, {self.stats()})"

    def _other_layers(self) -> list[Any]:
        """The recurrent layers of a hybrid model, which are the stock cache's own."""
        return [layer for layer in self.layers if not isinstance(layer, _TideLayer)]
