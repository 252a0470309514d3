"""A cache whose pages are in the sidecar."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvtide._arrays import output_for, readable
from kvtide._notes import own_bytes
from kvtide._options import Layer, check_layer, native_layers, size_text
from kvtide._reports import KeptRows, Stats, TierSpan
from kvtide.client._protocol import LostError, fields, layer_message, pb
from kvtide.client._session import Session
from kvtide.client._steps import Entry, before_a_step


class RemoteCache:
    """A sequence in a sidecar, with the methods of `kvtide.Cache`. A `Client` makes it.

    Attributes:
        note: What it was parked with, if it was resumed.
        rescue_name: Its snapshot's name, should the lease run out or the server be stopped.
    """

    device = "cpu"

    def __init__(self, session: Session, info: Any, note: bytes = b"") -> None:
        self.note, self._whole_note = own_bytes(note), note
        self.rescue_name = str(info.rescue_name)
        self._session = session
        self._handle = info.handle
        self._options = info.options
        self._layers = info.options.layers
        self._last_step: int | None = info.last_step  # None if a reply was lost for good.
        abandoned = session.connection.abandoned
        self._abandon = weakref.finalize(self, abandoned.append, info.handle.sequence)

    @property
    def kernels(self) -> str:
        return self._session.connection.kernels

    def attend(self, layer: int, q: Any, k: Any, v: Any, *, out: Any = None) -> Any:
        """If this raises ConnectionError, `stats` tells whether the tokens were stored."""
        check_layer(layer, len(self._layers))
        out = output_for(q, self._layers[layer].value_dim, "cpu") if out is None else out
        self._attend_batch(layer, [(self, readable(q), readable(k), readable(v), out)])
        return out

    def truncate(self, tokens: int) -> None:
        self._call("Truncate", pb.TruncateRequest(handle=self._handle, tokens=tokens))

    def pin(self, start: int, end: int) -> None:
        self._call("Pin", pb.PinRequest(handle=self._handle, start=start, end=end))

    def unpin(self, start: int, end: int) -> None:
        self._call("Unpin", pb.PinRequest(handle=self._handle, start=start, end=end))

    def set_budget(self, budget: str | int) -> None:
        text = size_text("budget", budget)
        self._call("SetBudget", pb.SetBudgetRequest(handle=self._handle, budget=text))

    def fork(self) -> "RemoteCache":
        self._session.connection.release_abandoned()
        return RemoteCache(self._session, self._call("Fork", self._handle), self._whole_note)

    def reset(self) -> None:
        self._call("Reset", self._handle)

    def read(self, layer: int) -> list[KeptRows]:
        heads, shape = self._each_head("Read", layer), self._layers[layer]
        return [
            KeptRows(
                np.array(rows.positions, np.int64),
                np.frombuffer(rows.keys, np.float32).reshape(-1, shape.head_dim),
                np.frombuffer(rows.values, np.float32).reshape(-1, shape.value_dim),
            )
            for rows in heads
        ]

    def tiers(self, layer: int) -> list[list[TierSpan]]:
        heads = self._each_head("GetTiers", layer)
        return [[TierSpan(**fields(span)) for span in head.spans] for head in heads]

    def stats(self) -> Stats:
        return Stats(**fields(self._call("GetSequence", self._handle).stats))

    def park(
        self, name: str, *, note: bytes = b"", keep: bool = False, expendable: bool = False
    ) -> None:
        """Saves it in the server's store. If that succeeds it is released, unless `keep`.

        An `expendable` snapshot gives way to newer ones when the store is full.
        """
        stats = self.stats()
        if stats.whole_tokens < stats.tokens_seen:
            warnings.warn(
                f"parking a step that has stopped half way: some layers have {stats.tokens_seen} "
                f"tokens, and others {stats.whole_tokens}; truncating to whole_tokens undoes it",
                stacklevel=2,
            )
        asked = {"name": name, "note": note, "keep": keep, "expendable": expendable}
        self._call("Park", pb.ParkRequest(handle=self._handle, **asked))
        if not keep:
            self._abandon.detach()

    def release(self) -> None:
        """Gives its memory back now, and not only once it is collected."""
        self._call("Release", self._handle)
        self._abandon.detach()

    def __copy__(self) -> "RemoteCache":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "RemoteCache":
        return self.fork()

    def _attend_batch(self, layer: int, requests: Sequence[tuple[Any, ...]]) -> None:
        """Each request is (cache, q, k, v, output). Raises the first failure."""
        self._session.connection.check_usable()
        with self._session.steps_lock, self._telling_loss():
            entries = [cache._next_entry(arrays) for cache, *arrays in requests]
            try:
                errors = self._session.steps.run(layer, entries)
            except BaseException:
                for cache, *_ in requests:
                    cache._last_step = None
                    cache._handle.round += 1
                raise
            for (cache, *_), entry, error in zip(requests, entries, errors, strict=True):
                cache._last_step = entry.step if error is None else None
        for error in filter(None, errors):
            raise error

    def _next_entry(self, arrays: Sequence[Any]) -> Entry:
        if self._last_step is None:
            with before_a_step():
                info = self._session.connection.call("GetSequence", self._handle)
            self._last_step = info.last_step
        return Entry(self._handle.sequence, self._last_step + 1, self._handle.round, arrays)

    def _each_head(self, call: str, layer: int) -> list[Any]:
        check_layer(layer, len(self._layers))
        return [
            self._call(call, pb.HeadRequest(handle=self._handle, layer=layer, kv_head=head))
            for head in range(self._layers[layer].kv_heads)
        ]

    def _call(self, name: str, request: Any) -> Any:
        try:
            with self._telling_loss():
                return self._session.connection.call(name, request)
        except (ConnectionError, KeyboardInterrupt):
            self._handle.round += 1  # It may still be on its way, and must not follow a later call.
            raise

    @contextlib.contextmanager
    def _telling_loss(self) -> Iterator[None]:
        try:
            yield
        except LostError as error:
            raise LostError(
                f"{error}; unless the server was killed or has no store, connect again and "
                f"resume {self.rescue_name!r}"
            ) from None


def resume_cache(
    session: Session, name: str, *, model_id: str | None, layers: Sequence[Layer]
) -> RemoteCache:
    """As `Client.resume`."""
    session.connection.release_abandoned()
    request = pb.ResumeRequest(
        session=session.connection.session,
        name=name,
        model_id=model_id,
        layers=list(map(layer_message, native_layers(layers))),
    )
    response = session.connection.call("Resume", request)
    return RemoteCache(session, response.sequence, response.note)
