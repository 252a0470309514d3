"""What gives a model's keys their meaning, beyond the weights that its `model_id` samples."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kvtide._identity import weights_digest

_HARMLESS = re.compile(
    r"^(_|output_|return_|use_cache|initializer|tie_|max_position_embeddings|chunk_size_feed)"
    r"|_token_(id|index)$|drop|loss|kernels"
)
_OF_ADAPTERS = re.compile(r"adapter|active|scal|alpha|merged|enabled|disabled")
_ADAPTERS = "adapters"


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flat(f"{name}.{key}", item)
    else:
        yield name, value


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _adapters(model: Any) -> list[str]:
    """How the modules that another library has put in, such as PEFT's, are switched."""
    found = {
        f"{name.lstrip('_')}={value!r}"
        for module in model.modules()
        if not type(module).__module__.startswith(("torch.", "transformers"))
        for name, value in vars(module).items()
        if _OF_ADAPTERS.search(name) and _is_plain(value)
    }
    return sorted(found)


def traits_of(model: Any, *, with_weights: bool) -> dict[str, Any]:
    """Quick enough to take at the start of every conversation."""
    traits: dict[str, Any] = {_ADAPTERS: _adapters(model)}
    for name, value in vars(model.config.get_text_config(decoder=True)).items():
        if name == "rope_parameters" or name.startswith("hidden_act"):
            traits.update(_flat(name, value))
        elif isinstance(value, int | float) and not _HARMLESS.search(name):
            traits[name] = value
    if with_weights:
        traits["the sample of its weights"] = weights_digest(model)
    return dict(json.loads(json.dumps(traits, default=str)))


def checksum_of(model: Any) -> dict[str, Any]:
    """A trait that reads every weight, quantized ones too, and is the same on every device."""
    total = 0
    for weights in model.state_dict().values():
        if type(weights) is torch.Tensor and not weights.is_meta and weights.numel():
            raw = weights.contiguous().view(-1).view(torch.uint8)
            if len(raw) % 4 or raw.storage_offset() % 4:
                raw = torch.cat([raw, raw.new_zeros(-len(raw) % 4)])
            total += int(raw.view(torch.int32).sum(dtype=torch.int32))
    return {"the checksum of its weights": total % 2**32}


def check_same(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A trait that only one side has is passed over, since configs gain and lose fields."""
    for name in now:
        if name in saved and saved[name] != now[name]:
            before, after = saved[name], now[name]
            if name == _ADAPTERS:
                before, after = sorted({*before} - {*after}), sorted({*after} - {*before})
            raise ValueError(
                f"the snapshot is of the model with {before} for {name}, but this one has "
                f"{after}, so its keys would mean something else"
            )
