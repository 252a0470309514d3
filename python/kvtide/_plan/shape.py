"""What a plan needs to know of a model."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from kvtide._options import Layer


class Grouped(NamedTuple):
    """Rows that a layer keeps beside its keys and values: one for each group of tokens begun."""

    tokens: int
    row_bytes: int


@dataclasses.dataclass(frozen=True)
class Holding:
    """What a cache holds for one sequence.

    Attributes:
        layers: Those with keys and values of their own.
        token_bytes: For each of them.
        state_bytes: What does not grow, such as a recurrent layer's state.
    """

    layers: Sequence[Layer]
    token_bytes: Sequence[float]
    grouped: Sequence[Grouped] = ()
    state_bytes: int = 0

    def kv_bytes(self, tokens: int) -> int:
        rows = (min(tokens, reach(layer) or tokens) for layer in self.layers)
        plain = sum(count * size for count, size in zip(rows, self.token_bytes, strict=True))
        return round(plain) + sum(-(-tokens // group) * size for group, size in self.grouped)

    def bytes_per_token(self) -> int:
        """Until the first window is full."""
        return round(sum(self.token_bytes) + sum(size / group for group, size in self.grouped))


def token_elements(layer: Layer) -> int:
    return layer.kv_heads * (layer.head_dim + (layer.value_dim or layer.head_dim))


def reach(layer: Layer) -> int | None:
    """The most tokens that a query sees."""
    return layer.sliding_window or layer.attention_chunk


@dataclasses.dataclass(frozen=True)
class Matrices:
    """Some of the weights: how many there are, and how many of them a token's step reads."""

    name: str
    stored: int
    read: int


@dataclasses.dataclass(frozen=True)
class Shape:
    """A model, as far as it can be known from its config.

    Attributes:
        source: "transformers" or "config".
        default_context: The config class's max_position_embeddings.
        stock: What the stock cache holds.
        tide_layers: What kvtide would be given, with the layers that share another's keys.
        refusal: Why a TideCache would refuse the model, if that is known.
        matrices: The weights of the text model, unless `uncounted` says why they are not known.
        unwatched: Why the source is not transformers.
        is_uneven: Whether the weights are `uncounted` although the config lacks nothing.
    """

    source: str
    all_layers: int
    default_context: int | None
    stock: Holding
    tide_layers: Sequence[Layer]
    refusal: str | None
    matrices: Sequence[Matrices]
    uncounted: str | None
    not_modeled: Sequence[str]
    unwatched: str | None = None
    is_uneven: bool = False
