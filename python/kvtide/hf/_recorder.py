"""Records what a model passes to attention, as a trace; see docs/replay.md."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from kvtide._cache import Cache
from kvtide._options import AMPLE, Layer
from kvtide.hf._batch import Batch
from kvtide.hf._mask import Mask
from kvtide.hf._route import Layout
from kvtide.hf._routed import RoutedCache
from kvtide.hf._runner import Runner
from kvtide.hf._shapes import identity, survey

_SETTINGS = ("scale", "soft_cap", "sliding_window", "sink_logits", "rope_frequencies")
_SETTINGS_OF_VERSION_2 = ("attention_chunk", "latent")


class _Recorder(Batch):
    """Copies what passes through the `wanted` layers into tensors of [tokens, heads, dim]."""

    def __init__(
        self, layout: Layout, wanted: Collection[int], tokens: int, dtype: torch.dtype
    ) -> None:
        options = {"device": layout.device, "threads": torch.get_num_threads()}
        super().__init__(Cache(layout.shapes, budget=AMPLE, hot_dtype="f32", **options), layout)
        self._wanted = wanted
        self._tokens = tokens
        self._dtype = dtype
        self.tensors: dict[str, torch.Tensor] = {}

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask
    ) -> torch.Tensor:
        if (number := self.layout.numbers[layer]) in self._wanted:
            letters = "qkv" if self.layout.shapes[layer].shares_layer is None else "q"
            for letter, part in zip(letters, (q, k, v), strict=False):
                name, (_, heads, tokens, dim) = f"layers.{number}.{letter}", part.shape
                if name not in self.tensors:
                    self.tensors[name] = torch.empty(self._tokens, heads, dim, dtype=self._dtype)
                self.tensors[name][self.columns : self.columns + tokens] = part[0].transpose(0, 1)
        return super().attend(layer, q, k, v, mask)


def _settings(shapes: Mapping[int, Layer]) -> dict[str, str]:
    """Each setting once if the layers agree on it, and otherwise for each layer."""
    metadata = {}
    for name in (*_SETTINGS, *_SETTINGS_OF_VERSION_2):
        texts = {number: json.dumps(getattr(shape, name)) for number, shape in shapes.items()}
        shared = len(set(texts.values())) == 1
        for number, text in texts.items():
            if text not in ("null", "false"):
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
    """The tensors and metadata of the `wanted` layers, by default all, with nothing compressed.

    A layer whose keys one of those shares is recorded too.
    """
    served, layout = survey(runner.model)
    numbers = layout.numbers
    shapes = dict(zip(numbers, layout.shapes, strict=True))
    if absent := [number for number in wanted or [] if number not in shapes]:
        raise ValueError(
            f"--layers has {absent[0]}, but the model's layers with a KV cache are "
            + ", ".join(map(str, numbers))
        )
    wanted = wanted or numbers
    shared = {n: numbers[index] for n in wanted if (index := shapes[n].shares_layer) is not None}
    shapes = {number: shapes[number] for number in sorted({*wanted, *shared.values()})}
    recorder = _Recorder(layout, shapes, len(tokens), dtype)
    runner.read(RoutedCache(served, recorder), tokens, chunk, advance)

    for name, tensor in recorder.tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} overflows {dtype}; set --trace-dtype to bfloat16 or float32")
    metadata = _settings(shapes) | {f"layers.{n}.shares_layer": str(m) for n, m in shared.items()}
    is_newer = shared or any(name.endswith(_SETTINGS_OF_VERSION_2) for name in metadata)
    metadata |= {"format_version": "2" if is_newer else "1", "model_id": identity(runner.model)}
    return recorder.tensors, metadata
