"""A transformers cache whose attention goes to a route, and whose passes are whole or undone."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import transformers

from kvtide.hf._hooks import attending_here
from kvtide.hf._layers import NO_TENSORS, NOT_ROUTED, AttendingLayer, cache_layers
from kvtide.hf._route import Route
from kvtide.hf._side_state import ROPE_DELTAS, SideState
from kvtide.hf._transcript import Transcript

_STATE = re.compile(r"(recurrent|conv(1d)?)_states?")


class Served:
    """The parts of a model that a cache deals with. Forks share it.

    Attributes:
        entries: The modules that a caller may pass a cache to.
        text_config: The decoder's.
        configs: Those that choose the decoder's attention function.
        shifter: The module that keeps `rope_deltas`, if any does.
        slots: Where modules keep recurrent state themselves.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules = list(model.modules())
        self.entries = [m for m in self.modules if isinstance(m, transformers.PreTrainedModel)]
        self.text_config = text = model.config.get_text_config(decoder=True)
        held = (vars(module).get("config") for module in self.modules)
        configs = [model.config, text, *(config for config in held if type(config) is type(text))]
        self.configs = list({id(config): config for config in configs}.values())
        self.shifter = next((m for m in reversed(self.entries) if ROPE_DELTAS in vars(m)), None)
        self.slots = [(m, name) for m in self.modules for name in vars(m) if _STATE.fullmatch(name)]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Served":
        return self


class RoutedCache(transformers.Cache):
    """It works only with a model that `guard` has been called on."""

    def __init__(self, served: Served, route: Route) -> None:
        super().__init__(layers=cache_layers(served.model.config, route))
        self._served = served
        self._route = route
        self._side = SideState(self.layers)
        self._is_torn = False  # Whether its layers disagree for good.
        self._transcript = Transcript()
        self._chunk_tokens = 0  # For the prompt of the current call of `generate`.
        self._is_generating = False  # Whether the next pass is one that `generate` has prepared.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, *args: Any, **kwargs: Any) -> Any:
        if self.offloading:
            self.offload()
        return super().update(*args, **kwargs)

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        self._check_running()
        return super().update_conv_state(*args, **kwargs)

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        self._check_running()
        return super().update_recurrent_state(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_seq_length(self, layer_idx: int = 0) -> int:
        if layer_idx >= len(self.layers):
            return 0
        layer = self.layers[layer_idx]
        return layer.get_seq_length() if isinstance(layer, AttendingLayer) else self._route.columns

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        first = next(layer for layer in self.layers if isinstance(layer, AttendingLayer))
        return first.get_mask_sizes(query_length)

    @property
    def is_initialized(self) -> bool:
        return self._route.columns > 0

    def offload(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a TideCache cannot offload or prefetch; lower its budget, or set backing")

    prefetch = offload

    def __iter__(self) -> NoReturn:
        raise TypeError(NO_TENSORS)

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(NO_TENSORS)

    def _check_running(self) -> None:
        if self._route.thread is None:
            raise RuntimeError(NOT_ROUTED)

    def _check_idle(self) -> None:
        if self._route.thread is not None:
            raise RuntimeError("a forward pass is using this cache; wait, or give each its fork")

    def _check_whole(self) -> None:
        self._check_idle()
        if self._is_torn:
            raise RuntimeError("an earlier forward pass stopped half way; call reset()")

    def _forget(self) -> None:
        """Before `generate` reads the whole text again."""
        raise NotImplementedError

    def _go_back(self, columns: int) -> bool:
        """Keeps only so many columns. False, with nothing changed, if the model cannot."""
        raise NotImplementedError

    def _whole_or_undone(self) -> contextlib.AbstractContextManager[None]:
        """Around the passes that stand for one."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _passing(self, rows: int) -> Iterator[None]:
        """Around one forward pass, over so many rows."""
        self._check_whole()
        self._route.begin()
        checkpoint = self._side.checkpoint()
        try:
            self._route.thread = threading.get_ident()
            self._side.fit(rows)
            with (
                attending_here(self._served.configs),
                self._side.lent_to(self._served.shifter),
                self._side.lent_to_modules(self._served.slots),
            ):
                yield
            self._side.cut_gradients()
            self._route.commit()
        except BaseException:
            if self._route.undo():
                self._side.restore(checkpoint)
            else:
                self._is_torn = bool(self._side.recurrent or self._served.slots)
            raise
        finally:
            self._route.thread = None
