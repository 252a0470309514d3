"""The layers of a cache that does the attending itself.

transformers never shows the cache to the attention function. So a layer tags the keys that it hands
on, and kvtide's attention function reads the tag. Likewise it tags the length that it gives for the
mask.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from transformers import DynamicCache, cache_utils
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from kvtide.hf._mask import UnservableError
from kvtide.hf._route import Route

_TAG = "_kvtide_tag"
_ATTENDING = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRID = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
_KEPT = (LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None))
NOT_ROUTED = (
    "the model did not attend through kvtide, so its output would be wrong; use a TideCache only "
    "by passing it to the model that it was made for, and never update it by hand"
)
NO_TENSORS = (
    "a TideCache has no tensors of keys and values, since it holds pages in several formats; "
    "use cache.sequences[row].read(layer)"
)


class TaggedLength(int):
    pass


class Tag(NamedTuple):
    layer: "AttendingLayer"
    values: torch.Tensor


def tag_of(keys: torch.Tensor) -> Tag | None:
    return getattr(keys, _TAG, None)


def _only_whole(name: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"the layers of a TideCache share one budget, so one alone cannot {name}; call "
            f"cache.{name}"
        )

    return refuse


class AttendingLayer(CacheLayerMixin):
    """Keeps no tensors. The keys that it is given go to its route, with their queries."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, route: Route, number: int, sliding_window: int | None) -> None:
        self.route = route
        self.number = number
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None

    @property
    def keys(self) -> NoReturn:
        raise TypeError(NO_TENSORS)

    @keys.setter
    def keys(self, _: Any) -> NoReturn:
        raise TypeError(NO_TENSORS)

    values = keys

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.route.thread is None:
            raise RuntimeError(NOT_ROUTED)
        if self.number in self.route.cached:
            raise UnservableError(f"it caches keys in layer {self.number} twice in one pass")
        self.route.cached[self.number] = key_states.shape[-2]
        keys = key_states.view_as(key_states)  # The values may be the very same tensor.
        setattr(keys, _TAG, Tag(self, value_states))
        return keys, value_states

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to allocate."""

    def get_seq_length(self) -> int:
        """The tokens seen, padding included, and never the tokens kept."""
        return self.route.columns + self.route.cached.get(self.number, 0)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return TaggedLength(self.route.columns + query_length), 0

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def offload(self) -> NoReturn:
        raise TypeError("a TideCache cannot offload or prefetch; lower its budget, or set backing")

    prefetch = offload
    reset = _only_whole("reset")
    crop = _only_whole("crop")
    reorder_cache = _only_whole("reorder_cache")
    batch_select_indices = _only_whole("batch_select_indices")
    batch_repeat_interleave = _only_whole("batch_repeat_interleave")


class HybridLayer(AttendingLayer, LinearAttentionLayer):
    """Attends, and has the stock cache's recurrent state too."""

    is_croppable = LinearAttentionLayer.is_croppable

    def __init__(self, route: Route, number: int, sliding_window: int | None, states: int) -> None:
        AttendingLayer.__init__(self, route, number, sliding_window)
        LinearAttentionLayer.__init__(self, number_of_states=states)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        if not args:  # Keys and values come by position, and states by name.
            LinearAttentionLayer.lazy_initialization(self, **kwargs)


def _feature(kind: str) -> str:
    if "compress" in kind.lower():
        return "compressed keys, or a sparse indexer over them"
    if "index" in kind.lower() or "sparse" in kind.lower():
        return "a sparse indexer"
    return f"a cache of its own kind ({kind})"


def cache_layers(config: Any, route: Route) -> list[Any]:
    """The stock cache's layers, with those that hold keys and values replaced."""
    try:
        layers = list(DynamicCache(config=config).layers)
    except KeyError as error:
        raise UnservableError(f"it has layers with {_feature(str(error.args[0]))}") from error
    except AttributeError as error:
        raise UnservableError("it is made of several models, each with its own cache") from error
    for number, layer in enumerate(layers):
        window = getattr(layer, "sliding_window", None)
        # Older releases of transformers give its recurrent blocks an idle layer for keys.
        if (
            config.model_type == "recurrent_gemma"
            and config.layers_block_type[number] == "recurrent"
        ):
            layers[number] = LinearAttentionLayer()
        elif type(layer) in _ATTENDING:
            layers[number] = AttendingLayer(route, number, window)
        elif type(layer) in _HYBRID:
            layers[number] = HybridLayer(route, number, window, layer.number_of_states)
        elif type(layer) not in _KEPT:
            raise UnservableError(f"its layer {number} has {_feature(type(layer).__name__)}")
    return layers
