"""What kvtide would hold in the stock cache's place, as the library itself tells it."""

from typing import NamedTuple

from kvtide._cache import Cache
from kvtide._coding import token_bytes
from kvtide._options import AMPLE, Options
from kvtide._plan.shape import Holding, Shape
from kvtide._precheck import check_early


class Kept(NamedTuple):
    """If the library refuses the layers or the budget, the stock cache stays, with its bytes."""

    bytes: int
    refusal: str | None = None


def _coded_bytes(shape: Shape, tokens: int, kv_types: str) -> int:
    Cache(shape.tide_layers, budget=AMPLE, policy="fixed", kv_types=kv_types)  # It checks the list.
    layers = [layer for layer in shape.tide_layers if layer.shares_layer is None]
    entries = kv_types.split(",")
    entries += entries[-1:] * (len(layers) - len(entries))
    sizes = [
        layer.kv_heads * token_bytes(entry, layer.head_dim, layer.value_dim or layer.head_dim)
        for layer, entry in zip(layers, entries, strict=True)
    ]
    return Holding(layers, sizes).kv_bytes(tokens)


def check_compression(budget: str, kv_types: str | None) -> None:
    """Raises what is wrong whatever the model."""
    if kv_types is None:
        check_early(budget, Options())
    else:
        check_early(AMPLE, Options(policy="fixed", kv_types=kv_types))


def kept_by(shape: Shape, tokens: int, hot_dtype: str, budget: str, kv_types: str | None) -> Kept:
    stock_bytes = shape.stock.kv_bytes(tokens)
    if shape.stock.grouped:
        return Kept(stock_bytes, "kvtide cannot serve compressed or indexed layers")
    try:
        cache = Cache(
            shape.tide_layers,
            budget=AMPLE if kv_types else budget,
            max_tokens=tokens,
            hot_dtype=hot_dtype,
        )
    except ValueError as error:
        return Kept(stock_bytes, f"kvtide cannot make this cache: {error}")
    if kv_types:
        return Kept(_coded_bytes(shape, tokens, kv_types))
    return Kept(min(stock_bytes, cache.stats().budget_bytes))
