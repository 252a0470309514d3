"""The transformers cache."""

import copy
import os
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import transformers
from typing_extensions import Unpack

from kvtide._cache import Cache
from kvtide._options import POOL_OPTIONS, Options, check_names
from kvtide._reports import Stats
from kvtide.hf._batch import AnyCache, Batch
from kvtide.hf._hooks import AttendingLayer, Handover, Mask
from kvtide.hf._probed import with_probe
from kvtide.hf._shapes import cache_layers, identity, shapes_of

if TYPE_CHECKING:
    from kvtide.client import Client


_Kind = TypeVar("_Kind")


class _TideLayer(AttendingLayer):
    def __init__(self, batch: Batch, handover: Handover, index: int) -> None:
        super().__init__(handover)
        self._batch = batch
        self._index = index  # Among the layers that have a KV cache.

    def get_seq_length(self) -> int:
        return self._batch.columns

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **kwargs: Any
    ) -> torch.Tensor:
        if not isinstance(mask, Mask):
            raise ValueError("TideCache takes a 2D attention_mask, and no prepared 4D mask")
        if kwargs.get("dropout"):
            raise ValueError("TideCache is for inference, but dropout is on; call model.eval()")
        return self._batch.attend(self._index, q, k, v, mask)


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
        server: A sidecar to hold the pages: its address, or a `kvtide.client.Client`.
        probe: Whether `adaptive` may run the probe, which finds the heads that look things up. It
            reads about 2,000 tokens, once for each model; the result stays in the cache folder.
        **options: Those of `kvtide.Cache`. `device` defaults to the model's, `hot_dtype` to bf16
            for a bf16 model, and `threads` to torch's.
    """

    def __init__(
        self,
        model: Any,
        budget: str | int,
        *,
        server: "str | Client | None" = None,
        probe: bool = True,
        **options: Unpack[Options],
    ) -> None:
        check_names(options)
        if not isinstance(probe, bool):
            raise TypeError(f"probe is {probe!r}, but must be True or False")
        shapes, (device, dtype) = shapes_of(model)
        config = model.config.get_text_config(decoder=True)
        defaults = {
            "max_tokens": getattr(config, "max_position_embeddings", None),
            "hot_dtype": "bf16" if dtype == torch.bfloat16 else "f16",
            "model_id": identity(model),
        }
        given = {name: value for name, value in options.items() if value is not None}
        settings = defaults | given
        if probe and settings.get("policy", "adaptive") == "adaptive":
            settings["profile"] = with_probe(model, shapes, budget, settings)
        self._expected: dict[str, Any] = {"model_id": settings["model_id"], "layers": shapes}
        self._load_options: dict[str, Any] = {}
        cache: AnyCache
        if server is None:
            settings = {"device": device, "threads": torch.get_num_threads()} | settings
            self._load_options = {name: settings.get(name) for name in (*POOL_OPTIONS, "backing")}
            cache = Cache(shapes, budget=budget, **settings)
        else:
            from kvtide.client import connect

            client = connect(server) if isinstance(server, str) else server
            cache = client.create(shapes, budget=budget, **settings)
        if cache.device != device:
            raise ValueError(f"device is {cache.device}, but the model is on {device}; move it")
        self._batch = Batch(cache, len(shapes))
        super().__init__(layers=cache_layers(model.config, partial(_TideLayer, self._batch)))
        self._batch.can_roll_back = not self._other_layers()

    @property
    def sequences(self) -> list[AnyCache]:
        """The cache of each row, for inspection. Their layers are those with keys and values."""
        self._batch.drop_late_padding()
        return [row.cache for row in self._batch.rows]

    def stats(self, sequence: int = 0) -> Stats:
        """The tokens, bytes and windows of one row. Padding is not counted."""
        return self.sequences[sequence].stats()

    def pin(self, start: int, end: int) -> None:
        """Keeps the positions [start, end) of every row hot. Padding takes no position."""
        for cache in self.sequences:
            cache.pin(start, end)

    def unpin(self, start: int, end: int) -> None:
        """Lets the policy move every window that those positions touch again."""
        self._batch.in_every_row(lambda row: row.cache.unpin(start, end))

    def set_budget(self, budget: str | int) -> None:
        """Changes the budget of every row. A lower one holds when this returns."""
        self._batch.in_every_row(lambda row: row.cache.set_budget(budget))

    def fork(self) -> "TideCache":
        """Behaves as a copy, but shares pages with this cache until either changes them."""
        self._batch.undo_half_step()
        return copy.deepcopy(self)

    def save(self, path: str | os.PathLike[str], *, note: bytes = b"") -> None:
        """Writes a snapshot of a single conversation, with any bytes of the caller's own."""
        self._conversation(Cache).save(path, note=note)

    def load(self, path: str | os.PathLike[str]) -> bytes:
        """Becomes what was saved for this model, budget and all. Gives its note."""
        self._check_kind(Cache)
        return self._become(Cache.load(path, **self._expected, **self._load_options))

    def park(self, name: str, *, note: bytes = b"") -> None:
        """As `save`, into the server's store. The cache is then empty."""
        from kvtide.client import RemoteCache

        self._conversation(RemoteCache).park(name, note=note, keep=True)
        self.reset()

    def resume(self, name: str) -> bytes:
        """As `load`, from the server's store."""
        from kvtide.client._remote import RemoteCache, resume_cache

        session = self._check_kind(RemoteCache)._session
        return self._become(resume_cache(session, name, **self._expected))

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last `-tokens_to_remove` tokens, however many; see `Cache.truncate`."""
        count, columns = -int(tokens_to_remove), self._batch.columns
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

    def _check_kind(self, kind: type[_Kind]) -> _Kind:
        if self._other_layers():
            raise ValueError("a snapshot cannot hold the recurrent layers of a hybrid model")
        if not isinstance(first := self.sequences[0], kind):
            raise ValueError("with server= use park and resume, and without it save and load")
        return first

    def _conversation(self, kind: type[_Kind]) -> _Kind:
        self._batch.check_single()
        return self._check_kind(kind)

    def _become(self, cache: AnyCache) -> bytes:
        self._batch.replace(cache)
        for layer in self.layers:
            layer.reset()
        return cache.note

    def _other_layers(self) -> list[Any]:
        """The recurrent layers of a hybrid model, which are the stock cache's own."""
        return [layer for layer in self.layers if not isinstance(layer, _TideLayer)]
