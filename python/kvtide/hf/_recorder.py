"""Records what a model passes to attention, as a trace; see docs/replay.md."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kvtide._options import AMPLE, Layer
from kvtide.hf._cache import TideCache
from kvtide.hf._hooks import AttendingLayer
from kvtide.hf._runner import Runner
from kvtide.hf._shapes import identity, shapes_of

FORMAT_VERSION = "1"
_SETTINGS = ("scale", "soft_cap", "sliding_window", "sink_logits", "rope_frequencies")


class _RecordingLayer(AttendingLayer):
    """Copies what passes through a layer into tensors of [tokens, heads, dim]."""

    def __init__(self, inner: AttendingLayer, tokens: int, dtype: torch.dtype) -> None:
        super().__init__(inner.handover)
        self._inner = inner
        self._tokens = tokens
        self._dtype = dtype
        self.parts: dict[str, torch.Tensor] = {}

    def get_seq_length(self) -> int:
        return self._inner.get_seq_length()

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **kwargs: Any
    ) -> torch.Tensor:
        start = self.get_seq_length()
        for name, part in zip("qkv", (q, k, v), strict=True):
            _, heads, tokens, dim = part.shape
            if name not in self.parts:
                self.parts[name] = torch.empty(self._tokens, heads, dim, dtype=self._dtype)
            self.parts[name][start : start + tokens] = part[0].transpose(0, 1)
        return self._inner.attend(q, k, v, mask, **kwargs)


def _settings(shapes: Mapping[int, Layer]) -> dict[str, str]:
    """Each setting once if the layers agree on it, and otherwise for each layer."""
    metadata = {}
    for name in _SETTINGS:
        texts = {number: json.dumps(getattr(shape, name)) for number, shape in shapes.items()}
        shared = len(set(texts.values())) == 1
        for number, text in texts.items():
            if text != "null":
                metadata[name if shared else f"layers.{number}.{name}"] = text
    return metadata


def record(
    runner: Runner,
    tokens: Sequence[int],
    wanted: Sequence[int] | None,
    dtype: torch.dtype,
    chunk: int,
    advance: Callable[[int], None],
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors and metadata of the `wanted` layers, by default all, with nothing compressed."""
    cache = TideCache(runner.model, AMPLE, hot_dtype="f32")
    numbers = [n for n, layer in enumerate(cache.layers) if isinstance(layer, AttendingLayer)]
    shapes = dict(zip(numbers, shapes_of(runner.model)[0], strict=True))
    if absent := [number for number in wanted or [] if number not in shapes]:
        raise ValueError(
            f"--layers has {absent[0]}, but the model's layers with a KV cache are "
            + ", ".join(map(str, numbers))
        )
    recorders = {n: _RecordingLayer(cache.layers[n], len(tokens), dtype) for n in wanted or numbers}
    for number, recorder in recorders.items():
        cache.layers[number] = recorder
    runner.read(cache, tokens, chunk, advance)

    tensors = {
        f"layers.{n}.{name}": x
        for n, recorder in recorders.items()
        for name, x in recorder.parts.items()
    }
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} overflows {dtype}; set --trace-dtype to bfloat16 or float32")
    metadata = {"format_version": FORMAT_VERSION, "model_id": identity(runner.model)}
    return tensors, metadata | _settings({n: shapes[n] for n in recorders})
