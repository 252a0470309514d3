"""Where a model's attention goes while it runs with one of kvtide's caches."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kvtide._options import Layer
from kvtide.hf._arguments import check_keywords
from kvtide.hf._mask import Mask, UnservableError


class Call(NamedTuple):
    """One call of the attention function, with [batch, heads, tokens, dim] as kvtide takes them.

    Attributes:
        number: The calling layer's, in the model.
        source: That of the layer which cached the keys.
    """

    number: int
    source: int
    latent: bool
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: Any
    keywords: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's attention, as it was surveyed.

    Attributes:
        shapes: The layers that attend.
        numbers: Theirs in the model, whose other layers may be recurrent.
        settings: For each, the plain values that it passes to attention.
        keywords: The arguments of the model's own, which it may hand on to attention unused.
        states: The shape of each recurrent state, for one row.
        device: Where it makes its keys, and `dtype` in what type.
    """

    shapes: list[Layer]
    numbers: list[int]
    settings: list[dict[str, Any]]
    keywords: frozenset[str]
    states: dict[str, torch.Size]
    device: str
    dtype: torch.dtype

    def owners(self) -> dict[int, Layer]:
        """The layers that hold keys and values of their own, by their numbers."""
        layers = zip(self.numbers, self.shapes, strict=True)
        return {number: shape for number, shape in layers if shape.shares_layer is None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self


class Route(abc.ABC):
    """Shared by the layers of a cache. A pass is `begin`, calls, and then `commit` or `undo`.

    Attributes:
        columns: The tokens of the passes that were committed, padding included.
        cached: The new tokens of each layer that has cached some in this pass, by its number.
        thread: The one that is running a pass, if any is.
    """

    def __init__(self) -> None:
        self.columns = 0
        self.cached: dict[int, int] = {}
        self.thread: int | None = None

    @abc.abstractmethod
    def take(self, call: Call) -> torch.Tensor:
        """Attends, and gives [batch, tokens, heads, dim]."""

    def begin(self) -> None:
        self.cached = {}

    def commit(self) -> None:
        self.columns, self.cached = self.columns + max(self.cached.values(), default=0), {}

    def undo(self) -> bool:
        """False if every layer has attended, and the pass stays for that reason."""
        self.cached = {}
        return True


class SurveyedRoute(Route):
    """Holds each pass to the layout, and leaves the attending to a subclass."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self._waiting: dict[int, int] = {}  # The index of each layer that has yet to attend.

    @abc.abstractmethod
    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask
    ) -> torch.Tensor:
        """As `take`. `layer` is an index into the layout."""

    def begin(self) -> None:
        super().begin()
        self._waiting = {number: index for index, number in enumerate(self.layout.numbers)}

    def take(self, call: Call) -> torch.Tensor:
        if not isinstance(call.mask, Mask):
            raise ValueError("TideCache takes a 2D attention_mask, and no prepared 4D mask")
        if (index := self._waiting.get(call.number)) is None:
            raise UnservableError(f"its layer {call.number} attends more often than it did")
        if str(call.k.device) != self.layout.device:
            raise ValueError(
                f"the model has moved to {call.k.device}, but this cache is on "
                f"{self.layout.device}; save the cache, and load it into a new one"
            )
        shape = self.layout.shapes[index]
        check_keywords(call.keywords, self.layout.settings[index], self.layout.keywords)
        _check_sinks(call, shape)
        call.mask.check(shape, len(call.q), call.q.device)
        output = self.attend(index, call.q, call.k, call.v, call.mask)
        del self._waiting[call.number]
        return output

    def commit(self) -> None:
        if self._waiting:
            raise ValueError(
                f"the model's layer {min(self._waiting)} did not attend, and kvtide needs every "
                "layer in every pass; turn off early exit and layer dropping"
            )
        super().commit()


def _check_sinks(call: Call, shape: Layer) -> None:
    sinks = call.keywords.get("s_aux")
    if sinks is not None and sinks.is_cuda and call.q.shape[2] == 1:
        return  # Reading them would make a decode step wait for the GPU.
    if (None if sinks is None else sinks.flatten().tolist()) != shape.sink_logits:
        raise ValueError(
            f"the sink logits (s_aux) of layer {call.number} have changed since this cache was "
            "made; make a new cache"
        )
