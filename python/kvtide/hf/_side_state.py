"""What a conversation holds besides keys and values.

That is the state of recurrent layers, which are the stock cache's own; and `rope_deltas`, by which
an image shifts all later positions, and which transformers keeps on the model.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

ROPE_DELTAS = "rope_deltas"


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

    def checkpoint(self) -> Any:
        """For one call of `restore`."""
        return [_copied(vars(layer)) for layer in self.recurrent.values()], self.rope_deltas

    def restore(self, checkpoint: Any) -> None:
        states, self.rope_deltas = checkpoint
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

    def reset(self) -> None:
        """The stock layers' own would keep the size of the batch."""
        self.rope_deltas = None
        for layer in self.recurrent.values():
            LinearAttentionLayer.__init__(layer, number_of_states=layer.number_of_states)

    def select(self, indices: Sequence[int], rows: int) -> None:
        """Row i becomes the old row indices[i], of so many."""
        index = torch.tensor(indices)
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
        for number, layer in self.recurrent.items():
            for i in range(layer.number_of_states):
                if (state := tensors.get(f"layers.{number}.conv.{i}")) is not None:
                    layer.update_conv_state(state, i)
                if (state := tensors.get(f"layers.{number}.recurrent.{i}")) is not None:
                    layer.update_recurrent_state(state, i)
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(columns)

    def _states(self) -> Iterator[tuple[str, torch.Tensor]]:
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
