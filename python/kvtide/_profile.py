"""The file that `kvtide probe` and `calibrate` write; docs/calibration.md gives its format."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from kvtide import _core
from kvtide._files import replacing
from kvtide._text import read_json

_FORMAT, _VERSION = "kvtide-profile", 2


@dataclasses.dataclass(frozen=True)
class HeadWeights:
    keys: float
    values: float
    deletion: float
    lookup: float = 0.0  # Unknown.


@dataclasses.dataclass(frozen=True)
class LayerProfile:
    number: int  # In the model, whose other layers may have no KV cache.
    head_dim: int
    heads: list[HeadWeights]


@dataclasses.dataclass(frozen=True)
class Profile:
    model_id: str
    kv_types: str
    nvm4_levels: list[float]
    layers: list[LayerProfile]

    @property
    def has_lookups(self) -> bool:
        return any(head.lookup for layer in self.layers for head in layer.heads)

    def with_lookups(self, probed: "Profile") -> "Profile":
        """Unchanged if the layers differ; a cache then refuses it."""
        if [len(one.heads) for one in self.layers] != [len(one.heads) for one in probed.layers]:
            return self
        layers = [
            dataclasses.replace(
                layer,
                heads=[
                    dataclasses.replace(head, lookup=known.lookup)
                    for head, known in zip(layer.heads, other.heads, strict=True)
                ],
            )
            for layer, other in zip(self.layers, probed.layers, strict=True)
        ]
        return dataclasses.replace(self, layers=layers)

    def write(self, path: Path) -> None:
        document = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}
        with replacing(path) as partial:
            partial.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")

    def native(self) -> _core.Profile:
        layers = [
            _core.LayerProfile(
                layer.head_dim, [_core.HeadWeights(**vars(head)) for head in layer.heads]
            )
            for layer in self.layers
        ]
        return _core.Profile(self.model_id, layers, self.kv_types, self.nvm4_levels)


def _from_json(document: dict[str, Any]) -> Profile:
    fields = ["keys", "values", "deletion"] + ["lookup"] * (document["version"] > 1)
    layers = [
        LayerProfile(
            layer["number"],
            layer["head_dim"],
            [HeadWeights(*(head[name] for name in fields)) for head in layer["heads"]],
        )
        for layer in document["layers"]
    ]
    profile = Profile(document["model_id"], document["kv_types"], document["nvm4_levels"], layers)
    profile.native()  # It checks the types.
    return profile


def read_profile(source: Any) -> Profile:
    """From a path. The cache checks the values."""
    if isinstance(source, Profile):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"profile is {source!r}, but must be the path of a profile")
    path = Path(source)
    document = read_json(path)
    if document.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a profile; make one with kvtide calibrate")
    if document.get("version") not in (1, _VERSION):
        raise ValueError(
            f"the profile {path} is of version {document.get('version')!r}, but this kvtide "
            f"reads 1 and {_VERSION}; use a newer kvtide"
        )
    try:
        return _from_json(document)
    except KeyError as error:
        raise ValueError(f"the profile {path} is damaged: it lacks {error}") from None
    except TypeError:
        raise ValueError(f"the profile {path} is damaged: a field has the wrong type") from None
