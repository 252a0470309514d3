"""A padded batch, held as one cache for each row."""

import bisect
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast

import torch

from kvtide._arrays import readable
from kvtide._cache import Cache
from kvtide.hf._mask import Mask
from kvtide.hf._padding import LatePadding
from kvtide.hf._route import Layout, SurveyedRoute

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


class _NoGradient(torch.autograd.Function):
    """Ties an output to its inputs, so that a backward pass is refused and not silently cut."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(output)
        return output

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError("no gradient flows through a TideCache; train without it")


class Batch(SurveyedRoute):
    """The rows of a batch. Columns count padding; positions in a row's cache do not."""

    def __init__(self, first: AnyCache, layout: Layout) -> None:
        super().__init__(layout)
        self.rows = [Row(first, [])]
        self._rows_before: list[Row] | None = None  # Within a step, which may have forked them.
        self._late: LatePadding | None = None  # That of the last step.

    def begin(self) -> None:
        self.undo_half_step()
        super().begin()

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask
    ) -> torch.Tensor:
        """The output is zero at padding."""
        if self._rows_before is None:
            self._begin_step(len(q), mask)
        output = self._attend_rows(layer, q, k, v, mask.real)
        if q.requires_grad or k.requires_grad or v.requires_grad:
            output = _NoGradient.apply(output, q, k, v)
        return output

    def commit(self) -> None:
        super().commit()
        self._rows_before = None

    def undo(self) -> bool:
        try:
            self.undo_half_step()
        except (ValueError, MemoryError, RuntimeError, ConnectionError) as error:
            # Sliding layers can go back only so far once every layer has the step. After any
            # other failure, the next call tries again.
            if isinstance(error, ValueError) and not self._waiting:
                self.commit()
                return False
        return super().undo()

    def drop_late_padding(self) -> None:
        """A token that was attended before it was known to be padding is taken back."""
        if self._late is None or self._rows_before is not None:
            return
        for index in self._late.padded_rows():
            self.rows[index].truncate(self.columns - 1)
            self.rows[index].padding.append(self.columns - 1)
        self._late = None

    def undo_half_step(self) -> None:
        self.drop_late_padding()
        if self._rows_before is None:
            return
        if len(self._rows_before) == len(self.rows):
            self._truncate_rows(self.columns)
        else:
            self.rows = self._rows_before
        self._rows_before = self._late = None

    def _begin_step(self, size: int, mask: Mask) -> None:
        if size != len(self.rows) and len(self.rows) != 1 and self.columns > 0:
            raise ValueError(
                f"the input has {size} rows, but the cache holds {len(self.rows)}; "
                "call reset() before a new batch"
            )
        rows = self.rows
        if size != len(rows):
            rows = [copy.deepcopy(rows[0]) for _ in range(size)]
        if mask.unread is None:
            self._check_past(rows, mask.given)
        self._rows_before, self.rows = self.rows, rows
        self._late = None if mask.unread is None else LatePadding(mask.unread)
        if mask.real is not None:
            for row, flags in zip(rows, mask.real, strict=True):
                row.padding += (self.columns + torch.nonzero(~flags)[:, 0]).tolist()

    def _check_past(self, rows: Sequence[Row], given: torch.Tensor | None) -> None:
        past = None if given is None or not self.columns else ~given[:, : self.columns].cpu()
        for index, row in enumerate(rows):
            if ([] if past is None else past[index].nonzero()[:, 0].tolist()) != row.padding:
                raise ValueError(
                    f"attention_mask must hide just the padding that row {index} was given "
                    "before, since a TideCache keeps no padding, and cannot hide a token later"
                )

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
        self.undo_half_step()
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
        self.columns, self._rows_before, self._late = stats.whole_tokens, None, None

    def reset(self) -> None:
        self.rows = [Row(self.rows[0].cache, [])]
        self.rows[0].cache.reset()
        self.columns, self._rows_before, self._late = 0, None, None
