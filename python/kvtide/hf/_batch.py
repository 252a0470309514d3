"""A padded batch, held as one cache for each row."""

import bisect
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

import torch

from kvtide._arrays import readable
from kvtide._cache import Cache
from kvtide.hf._hooks import Mask
from kvtide.hf._padding import LatePadding

if TYPE_CHECKING:
    from kvtide.client import RemoteCache

AnyCache: TypeAlias = "Cache | RemoteCache"


@dataclasses.dataclass
class Row:
    cache: AnyCache
    padding: list[int]  # The columns that never reached the cache, ascending.

    def tokens_before(self, column: int) -> int:
        return column - bisect.bisect_left(self.padding, column)

    def truncate(self, column: int) -> None:
        self.cache.truncate(self.tokens_before(column))
        del self.padding[bisect.bisect_left(self.padding, column) :]


class Batch:
    """The rows of a batch. Columns count padding; positions in a row's cache do not."""

    def __init__(self, first: AnyCache, layers: int) -> None:
        self.rows = [Row(first, [])]
        self.columns = 0  # Those of the steps that reached every layer.
        self._layers = layers
        self.can_roll_back = True  # False if the model has other state, which has moved on.
        self._within_step = False
        self._late: LatePadding | None = None  # That of the last step.

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: Mask,
    ) -> torch.Tensor:
        """Takes [batch, heads, tokens, dim]; gives [batch, tokens, heads, dim], zero at padding.

        A step that fails, or that stops between layers, is undone.
        """
        if layer == 0:
            self._begin_step(q.shape[0], mask.real)
            self._late = None if mask.unread is None else LatePadding(mask.unread)
        try:
            output = self._attend_rows(layer, q, k, v, mask.real)
        except (ValueError, MemoryError):
            with contextlib.suppress(ValueError, MemoryError, RuntimeError):
                self.undo_half_step()
            raise
        if layer + 1 == self._layers:
            self.columns, self._within_step = self.columns + q.shape[2], False
        return output

    def drop_late_padding(self) -> None:
        """A token that was attended before it was known to be padding is taken back."""
        if self._late is None or self._within_step:
            return
        for index in self._late.padded_rows():
            self.rows[index].truncate(self.columns - 1)
            self.rows[index].padding.append(self.columns - 1)
        self._late = None

    def undo_half_step(self) -> None:
        self.drop_late_padding()
        if not self._within_step:
            return
        if not self.can_roll_back:
            raise RuntimeError("an earlier forward pass stopped half way; call reset()")
        self._truncate_rows(self.columns)
        self._within_step, self._late = False, None

    def _begin_step(self, size: int, real: torch.Tensor | None) -> None:
        self.undo_half_step()
        column = self.columns
        if size != len(self.rows):
            if len(self.rows) != 1 and column > 0:
                raise ValueError(
                    f"the input has {size} rows, but the cache holds {len(self.rows)}; "
                    "call reset() before a new batch"
                )
            self.select([0] * size)
        self._within_step = True
        if real is not None:
            for row, flags in zip(self.rows, real, strict=True):
                row.padding += (column + torch.nonzero(~flags)[:, 0]).tolist()

    def _attend_rows(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        real: torch.Tensor | None,
    ) -> torch.Tensor:
        q, k, v = (cast(torch.Tensor, readable(x)).transpose(1, 2) for x in (q, k, v))
        shape = (*q.shape[:3], v.shape[3])
        caches = [row.cache for row in self.rows]
        if real is None:
            output = q.new_empty(shape)
            caches[0]._attend_batch(
                layer, [(c, q[i], k[i], v[i], output[i]) for i, c in enumerate(caches)]
            )
            return output
        packed = q.new_empty(int(real.sum()), *shape[2:])
        counts = real.sum(1).tolist()
        parts = [x.split(counts) for x in (q[real], k[real], v[real], packed)]
        caches[0]._attend_batch(layer, list(zip(caches, *parts, strict=True)))
        output = q.new_zeros(shape)
        output[real] = packed
        return output

    def select(self, indices: Sequence[int]) -> None:
        """Row i becomes the old row indices[i]. Only a row that is wanted twice is forked."""
        self.drop_late_padding()
        if not indices or not all(0 <= index < len(self.rows) for index in indices):
            raise ValueError(f"cannot select rows {indices} of a batch of {len(self.rows)}")
        self.rows = [
            self.rows[index] if indices.index(index) == i else copy.deepcopy(self.rows[index])
            for i, index in enumerate(indices)
        ]

    def in_every_row(self, change: Callable[[Row], None]) -> None:
        """Makes the change in every row or in none, by trying it on forks first."""
        self.undo_half_step()
        for row in self.rows[1:]:
            change(copy.deepcopy(row))
        for row in self.rows:
            change(row)

    def truncate(self, column: int) -> None:
        """Forgets the columns from `column` on, in every row or in none."""
        self.undo_half_step()
        if any(
            row.tokens_before(column) < row.cache.stats().sealed_tokens for row in self.rows[1:]
        ):
            self.in_every_row(lambda row: row.truncate(column))
        else:
            self._truncate_rows(column)  # Only the first row can refuse.
        self.columns = column

    def _truncate_rows(self, column: int) -> None:
        for row in self.rows:
            row.truncate(column)

    def check_single(self) -> None:
        self.undo_half_step()
        if len(self.rows) > 1 or self.rows[0].padding:
            raise ValueError("only a single row with no padding can be saved")

    def replace(self, cache: AnyCache) -> None:
        # It may have been saved within a step.
        stats = cache.stats()
        if stats.whole_tokens < stats.tokens_seen:
            cache.truncate(stats.whole_tokens)
        self.rows = [Row(cache, [])]
        self.columns, self._within_step, self._late = stats.whole_tokens, False, None

    def reset(self) -> None:
        self.rows = [Row(self.rows[0].cache, [])]
        self.rows[0].cache.reset()
        self.columns, self._within_step, self._late = 0, False, None
