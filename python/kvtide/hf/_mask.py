"""What a model gets in place of a queries-by-keys mask."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from kvtide._options import Layer

OWN_MASK = "it builds its own attention mask or bias"


class UnservableError(ValueError):
    """The model does something that kvtide cannot. The text names it, and begins with "it"."""


class _NoTensorError(UnservableError, AttributeError):
    pass


def first_seen(shape: Layer, positions: torch.Tensor) -> torch.Tensor:
    """The oldest position that a query at each of these sees."""
    if shape.attention_chunk:
        return positions - positions % shape.attention_chunk
    if shape.sliding_window:
        return (positions - shape.sliding_window + 1).clamp(min=0)
    return torch.zeros_like(positions)


def unseen(shape: Layer, asking: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """[queries, keys], true where the query does not see the key."""
    return (positions > asking[:, None]) | (positions < first_seen(shape, asking)[:, None])


@dataclasses.dataclass(eq=False)
class Mask:
    """The mask of one pass, for one kind of layer.

    Attributes:
        rule: Whether (row, head, query's column, key's column) may attend, padding aside.
        is_custom: Whether the model has laid a rule of its own over the usual one.
        span: The size of the window or chunk, if transformers knows of one.
        columns: Those of the new tokens.
        given: The caller's attention_mask, as [batch, old and new columns].
        real: [batch, new tokens], False at padding; None if there is no padding.
        unread: The same for a single token on a GPU, in place of `real`. It is not yet known
            whether any is padding.
    """

    rule: Callable[..., torch.Tensor]
    is_custom: bool
    span: int | None
    columns: range
    given: torch.Tensor | None = None
    real: torch.Tensor | None = None
    unread: torch.Tensor | None = None
    _checked: set[tuple[int | None, int | None]] = dataclasses.field(default_factory=set)

    def is_chunked(self, device: torch.device) -> bool:
        """Whether `span` is a chunk, whose first token does not see the one before it."""
        if self.span is None or self.span == 1:
            return False
        zero = torch.zeros(1, dtype=torch.long, device=device)
        return not self.rule(zero, zero, zero + self.span, zero + self.span - 1).all()

    def check(self, shape: Layer, rows: int, device: torch.device) -> None:
        """Tries the rule on both sides of both ends of what each new token sees in that layer."""
        kind = (shape.sliding_window, shape.attention_chunk)
        if kind in self._checked:
            return
        if not self.is_custom and self.span != (kind[0] or kind[1]):
            raise ValueError(
                f"the model's attention window is now {self.span}, but was {kind[0] or kind[1]} "
                "when this cache was made; make a new cache"
            )
        if (len(self.columns) > 1 or self.is_custom) and not self._agrees(shape, rows, device):
            raise ValueError(
                "the attention mask is not causal, as where the tokens of an image or a prefix "
                "see each other, and kvtide attends only causally"
            )
        self._checked.add(kind)

    def _agrees(self, shape: Layer, rows: int, device: torch.device) -> bool:
        row = torch.arange(rows, device=device)[:, None, None]
        asking = torch.arange(self.columns.start, self.columns.stop, device=device)[:, None]
        asking, lead = asking + row * 0, row * 0
        if self.given is not None:
            lead = (self.given.cumsum(1) == 0).sum(1)[:, None, None]
        first = lead + first_seen(shape, asking - lead)
        keys = torch.cat([first - 1, first, (first + asking) // 2, asking, asking + 1], 2)
        keys = keys.clamp(0, self.columns.stop - 1)
        wrong = self.rule(row, row * 0, asking, keys) != ((first <= keys) & (keys <= asking))
        return not (wrong & (keys >= lead) & (asking >= lead)).any()

    def __getitem__(self, index: Any) -> "Mask":
        """Some models take a slice of the queries, which must be all of them."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(p, slice) and not (p.start or p.stop or p.step) for p in parts):
            raise UnservableError(OWN_MASK)
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoTensorError(OWN_MASK)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UnservableError(OWN_MASK)
