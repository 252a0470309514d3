"""What a conversation holds besides keys and values.

That is the state of recurrent layers, which are the stock cache's own; and what transformers keeps
on the model: RecurrentGemma's state, and `rope_deltas`, by which an image shifts later positions.
"""

import contextlib
import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

ROPE_DELTAS = "rope_deltas"
_IN_MODULES = "modules."
_lending = threading.RLock()  # A module has room for one conversation's state.
# A module, and the attribute in which it keeps a tensor that it replaces and never changes.
Slot = tuple[Any, str]


def _copied(value: Any) -> Any:
    """Deep for what a layer changes in place. Its lists hold tensors that it only replaces."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, list) else value


class SideState:
    def __init__(self, layers: Sequence[Any]) -> None:
        self.recurrent = {
            number: layer
            for number, layer in enumerate(layers)
            if isinstance(layer, LinearAttentionLayer)
        }
        self.rope_deltas: torch.Tensor | None = None
        self._of_modules: dict[str, torch.Tensor] = {}

    def checkpoint(self) -> Any:
        """For one call of `restore`."""
        states = [_copied(vars(layer)) for layer in self.recurrent.values()]
        return states, self.rope_deltas, self._of_modules

    def restore(self, checkpoint: Any) -> None:
        states, self.rope_deltas, self._of_modules = checkpoint
        for layer, state in zip(self.recurrent.values(), states, strict=True):
            layer.__dict__ = state

    def cut_gradients(self) -> None:
        """Lets go of the graph of a pass that ran with gradients on."""
        if any(state.requires_grad for _, state in self._states()):
            self.restore(self.checkpoint())

    @contextlib.contextmanager
    def lent_to(self, holder: Any) -> Iterator[None]:
        """Has the module that keeps `rope_deltas`, if there is one, use this conversation's."""
        if holder is None:
            yield
            return
        before, holder.rope_deltas = holder.rope_deltas, self.rope_deltas
        try:
            yield
            self.rope_deltas = holder.rope_deltas
        finally:
            holder.rope_deltas = before

    @contextlib.contextmanager
    def lent_to_modules(self, slots: Sequence[Slot]) -> Iterator[None]:
        """Likewise, for the modules that keep their recurrent state themselves."""
        if not slots:
            yield
            return
        named = {f"{_IN_MODULES}{index}": slot for index, slot in enumerate(slots)}
        with _lending:
            before = [getattr(*slot) for slot in slots]
            try:
                for name, slot in named.items():
                    setattr(*slot, self._of_modules.get(name))
                yield
                self._of_modules = {name: getattr(*slot).detach() for name, slot in named.items()}
            finally:
                for slot, state in zip(slots, before, strict=True):
                    setattr(*slot, state)

    def reset(self) -> None:
        """The stock layers' own would keep the size of the batch."""
        self.rope_deltas, self._of_modules = None, {}
        for layer in self.recurrent.values():
            LinearAttentionLayer.__init__(layer, number_of_states=layer.number_of_states)

    def select(self, indices: Sequence[int], rows: int) -> None:
        """Row i becomes the old row indices[i], of so many."""
        index = torch.tensor(indices)
        self._of_modules = {name: state[index] for name, state in self._of_modules.items()}
        for layer in self.recurrent.values():
            for states in (layer.conv_states, layer.recurrent_states):
                states.update({i: x[index] for i, x in states.items() if x is not None})
            for history in getattr(layer, "recurrent_states_history", {}).values():
                history[:] = [state[index] for state in history]
        if self.rope_deltas is not None and len(self.rope_deltas) > 1:
            # The beams of one prompt have one between them.
            self.rope_deltas = self.rope_deltas[index * len(self.rope_deltas) // rows]

    def fit(self, rows: int) -> None:
        """A single row becomes as many as the input has."""
        if rows > 1 and any(len(state) == 1 for _, state in self._states()):
            self.select([0] * rows, 1)

    def check_crop(self, count: int, columns: int) -> None:
        if count and self._of_modules:
            raise ValueError(
                f"crop cannot remove {count} tokens, since the model's recurrent state cannot go "
                "back; fork the cache beforehand"
            )
        for number, layer in self.recurrent.items():
            if count > (reach := _reach(layer, columns)):
                raise ValueError(
                    f"crop cannot remove {count} tokens, since the recurrent state of layer "
                    f"{number} can go back {reach}; fork the cache beforehand, or call "
                    "activate_past_recording"
                )

    def crop(self, count: int) -> None:
        for layer in self.recurrent.values():
            if layer.record_past and any(layer.has_previous_state.values()):
                LinearAttentionLayer.crop(layer, -count)

    def tensors(self) -> dict[str, torch.Tensor]:
        """All that `take` needs, with no record of the past."""
        found = dict(self._states())
        for number, layer in self.recurrent.items():
            for i, size in layer.conv_kernel_size.items():
                if (state := found.get(name := f"layers.{number}.conv.{i}")) is not None:
                    found[name] = torch.nn.functional.pad(state, (size - state.shape[-1], 0))
        return found if self.rope_deltas is None else found | {ROPE_DELTAS: self.rope_deltas}

    def take(self, tensors: Mapping[str, torch.Tensor], columns: int) -> None:
        self.reset()
        self.rope_deltas = tensors.get(ROPE_DELTAS)
        self._of_modules = {name: x for name, x in tensors.items() if name.startswith(_IN_MODULES)}
        for number, layer in self.recurrent.items():
            for i in range(layer.number_of_states):
                if (state := tensors.get(f"layers.{number}.conv.{i}")) is not None:
                    layer.update_conv_state(state, i)
                if (state := tensors.get(f"layers.{number}.recurrent.{i}")) is not None:
                    layer.update_recurrent_state(state, i)
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(columns)

    def _states(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self._of_modules.items()
        for number, layer in self.recurrent.items():
            for kind in ("conv", "recurrent"):
                for i, state in getattr(layer, f"{kind}_states").items():
                    if state is not None:
                        yield f"layers.{number}.{kind}.{i}", state


def _reach(layer: Any, columns: int) -> int:
    """The tokens that a layer can take back. The stock crop would go further, and be wrong."""
    reach = [columns]
    for i, state in layer.conv_states.items():
        if state is not None and not layer.record_past:
            return 0
        if state is not None and state.shape[-1] != columns:
            reach.append(state.shape[-1] - layer.conv_kernel_size[i])
    for i, state in layer.recurrent_states.items():
        if state is not None:
            reach.append(len(getattr(layer, "recurrent_states_history", {}).get(i, ())))
            reach.append(getattr(layer, "recurrent_states_to_keep", 0))
    return max(0, min(reach))
