"""The transformers cache."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from typing_extensions import Unpack

from kvtide._cache import Cache
from kvtide._options import POOL_OPTIONS, Options, check_names
from kvtide._reports import Stats
from kvtide.hf._batch import AnyCache, Batch
from kvtide.hf._chunks import short_rope_tokens
from kvtide.hf._mask import UnservableError
from kvtide.hf._note import Note
from kvtide.hf._probed import with_probe
from kvtide.hf._routed import RoutedCache
from kvtide.hf._shapes import identity, survey
from kvtide.hf._side_state import ROPE_DELTAS
from kvtide.hf._traits import check_same, checksum_of, traits_of

if TYPE_CHECKING:
    from kvtide.client import Client


_Kind = TypeVar("_Kind")


class TideCache(RoutedCache):
    """A transformers cache that holds each sequence under a byte budget.

        cache = TideCache(model, budget="32MiB")
        model.generate(**inputs, cache=cache)

    `generate` reads a long prompt in chunks, and refuses one that changes what the cache has read.
    The model is as before with other caches. A model that it cannot serve raises ValueError here,
    and a forward pass that raises is undone. No gradient flows through it.

    Args:
        model: A decoder-only model on the CPU or on one GPU.
        budget: For each row or beam: bytes, a size such as "64MiB", or a share such as "10%" of a
            16-bit cache of `max_tokens`. That defaults to the model's whole context, and not to
            the prompt: for a tenth of what a prompt would take, give its length as `max_tokens`.
        server: A sidecar to hold the pages: its address, or a `kvtide.client.Client`.
        probe: Whether `adaptive` may run the probe, which finds the heads that look things up. It
            reads about 2,000 tokens, once for each model; the result stays in the cache folder.
        **options: Those of `kvtide.Cache`. `device` defaults to the model's, `hot_dtype` to bf16
            for a bf16 model, and `threads` to torch's.
    """

    def __init__(
        self,
        model: Any,
        budget: str | int,
        *,
        server: "str | Client | None" = None,
        probe: bool = True,
        **options: Unpack[Options],
    ) -> None:
        check_names(options)
        if not isinstance(probe, bool):
            raise TypeError(f"probe is {probe!r}, but must be True or False")
        served, layout = survey(model)
        model, shapes, device = served.model, layout.shapes, layout.device
        config = model.config.get_text_config(decoder=True)
        defaults = {
            "max_tokens": getattr(config, "max_position_embeddings", None),
            "hot_dtype": "bf16" if layout.dtype == torch.bfloat16 else "f16",
            "model_id": identity(model),
        }
        given = {name: value for name, value in options.items() if value is not None}
        settings = defaults | given
        if probe and settings.get("policy", "adaptive") == "adaptive":
            settings["profile"] = with_probe(model, layout, budget, settings)
        self._expected: dict[str, Any] = {"model_id": settings["model_id"], "layers": shapes}
        self._load_options: dict[str, Any] = {}
        cache: AnyCache
        if server is None:
            settings = {"device": device, "threads": torch.get_num_threads()} | settings
            self._load_options = {name: settings.get(name) for name in (*POOL_OPTIONS, "backing")}
            cache = Cache(shapes, budget=budget, **settings)
        else:
            from kvtide.client import connect

            client = connect(server) if isinstance(server, str) else server
            cache = client.create(shapes, budget=budget, **settings)
        if cache.device != device:
            raise ValueError(f"device is {cache.device}, but the model is on {device}; move it")
        self._batch = Batch(cache, layout)
        super().__init__(served, self._batch)
        self._is_named = "model_id" in given  # Then it is the caller who tells weights apart.
        self._traits: dict[str, Any] | None = None  # The model's, when the conversation began.

    @property
    def sequences(self) -> list[AnyCache]:
        """The cache of each row, for inspection. Their layers are those with keys and values."""
        self._batch.drop_late_padding()
        return [row.cache for row in self._batch.rows]

    def stats(self, sequence: int = 0) -> Stats:
        """The tokens, bytes and windows of one row. Padding is not counted."""
        return self.sequences[sequence].stats()

    def pin(self, start: int, end: int) -> None:
        """Keeps the positions [start, end) of every row hot. Padding takes no position."""
        self._check_idle()
        self._batch.in_every_row(lambda row: row.cache.pin(start, end))

    def unpin(self, start: int, end: int) -> None:
        """Lets the policy move every window that those positions touch again."""
        self._check_idle()
        self._batch.in_every_row(lambda row: row.cache.unpin(start, end))

    def set_budget(self, budget: str | int) -> None:
        """Changes the budget of every row. A lower one holds when this returns."""
        self._check_idle()
        self._batch.in_every_row(lambda row: row.cache.set_budget(budget))

    def fork(self) -> "TideCache":
        """Behaves as a copy, but shares pages with this cache until either changes them."""
        return copy.deepcopy(self)

    def save(self, path: str | os.PathLike[str], *, note: bytes = b"") -> None:
        """Writes a snapshot of a single conversation, with any bytes of the caller's own."""
        self._conversation(Cache).save(path, note=self._note(note))

    def load(self, path: str | os.PathLike[str]) -> bytes:
        """Becomes what was saved for this model, budget and all. Gives its note."""
        self._check_kind(Cache)
        return self._become(Cache.load(path, **self._expected, **self._load_options))

    def park(self, name: str, *, note: bytes = b"") -> None:
        """As `save`, into the server's store. The cache is then empty."""
        from kvtide.client import RemoteCache

        self._conversation(RemoteCache).park(name, note=self._note(note), keep=True)
        self.reset()

    def resume(self, name: str) -> bytes:
        """As `load`, from the server's store."""
        from kvtide.client._remote import RemoteCache, resume_cache

        session = self._check_kind(RemoteCache)._session
        return self._become(resume_cache(session, name, **self._expected))

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last `-tokens_to_remove` tokens, however many; see `Cache.truncate`."""
        count, columns = -int(tokens_to_remove), self._batch.columns
        if not 0 <= count <= columns:
            raise ValueError(f"crop takes a count from {-columns} to 0, but got {-count}")
        self._check_whole()
        if count == columns > 0:
            self._forget()
            return
        self._side.check_crop(count, columns)
        if count:
            self._batch.truncate(columns - count)
        self._side.crop(count)

    def reset(self) -> None:
        self._check_idle()
        self._batch.reset()
        self._side.reset()
        self._traits, self._is_torn = None, False

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._check_whole()
        indices, rows = torch.as_tensor(beam_idx).tolist(), len(self._batch.rows)
        self._batch.select(indices)
        self._side.select(indices, rows)
        self._transcript.select(indices)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(torch.arange(len(self._batch.rows))[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._batch.rows)).repeat_interleave(repeats))

    def __repr__(self) -> str:
        return f"TideCache(rows={len(self._batch.rows)}, {self.stats()})"

    def __copy__(self) -> "TideCache":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TideCache":
        self._check_whole()
        self._batch.undo_half_step()
        twin = object.__new__(type(self))
        twin.__dict__ = copy.deepcopy(self.__dict__, memo)
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError("a TideCache cannot be pickled, since it refers to its model; use save")

    @contextlib.contextmanager
    def _passing(self, rows: int) -> Iterator[None]:
        if not self._batch.columns:
            self._traits = self._traits_now()
        try:
            with super()._passing(rows):
                yield
        except UnservableError as error:
            raise ValueError(f"kvtide cannot serve the model in this pass: {error}") from error

    def _forget(self) -> None:
        """Unlike `reset`, it keeps the rows and their pins."""
        self._batch.truncate(0)
        self._side.reset()
        self._traits = None

    def _go_back(self, columns: int) -> bool:
        held, short = self._batch.columns, short_rope_tokens(self._served.text_config)
        if short is not None and 0 < columns <= short < held:
            return False  # The keys that would stay were made with the long RoPE.
        try:
            self.crop(columns - held)
        except ValueError:
            return False
        return True

    @contextlib.contextmanager
    def _whole_or_undone(self) -> Iterator[None]:
        self._check_whole()
        columns, rows, side = self._batch.columns, len(self._batch.rows), self._side.checkpoint()
        try:
            yield
        except BaseException:
            # Where sliding layers cannot go back so far, the chunks that were read stay.
            with contextlib.suppress(ValueError, MemoryError, RuntimeError, ConnectionError):
                self._batch.truncate(columns)
                self._side.restore(side)
                self._is_torn = False
                if rows == 1:
                    self._batch.select([0])
                    self._transcript.select([0])
            raise

    def _check_kind(self, kind: type[_Kind]) -> _Kind:
        self._check_idle()
        if not isinstance(first := self.sequences[0], kind):
            raise ValueError("with server= use park and resume, and without it save and load")
        return first

    def _conversation(self, kind: type[_Kind]) -> _Kind:
        self._check_whole()
        self._batch.check_single()
        return self._check_kind(kind)

    def _traits_now(self) -> dict[str, Any]:
        return traits_of(self._served.model, with_weights=not self._is_named)

    def _checksum(self) -> dict[str, Any]:
        return {} if self._is_named else checksum_of(self._served.model)

    def _note(self, own: bytes) -> bytes:
        traits = (self._traits or self._traits_now()) | self._checksum()
        state = self._side.tensors()
        return Note(own, traits, self._batch.columns, state, self._transcript).to_bytes()

    def _become(self, cache: AnyCache) -> bytes:
        note = Note.from_bytes(cache._whole_note)
        layout, traits = self._batch.layout, self._traits_now()
        check_same(note.traits, traits | self._checksum())
        tokens = cache.stats().whole_tokens
        states = {name: x.shape for name, x in note.state.items() if name != ROPE_DELTAS}
        if tokens and (states != layout.states or (states and note.tokens != tokens)):
            raise ValueError(
                "the snapshot lacks the state of this model's recurrent layers, which only "
                "TideCache's save and park write"
            )
        state = {name: x.to(layout.device) for name, x in note.state.items()}
        self._batch.replace(cache)
        self._side.take(state, tokens)
        self._traits, self._is_torn, self._transcript = traits, False, note.transcript
        return note.own
