"""The file that `kvtide calibrate` writes; docs/calibration.md gives its format."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from kvtide import _core
from kvtide._files import replacing
from kvtide._text import read_json

_FORMAT, _VERSION = "kvtide-profile", 1


@dataclasses.dataclass(frozen=True)
class HeadWeights:
    keys: float
    values: float
    deletion: float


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
    layers = [
        LayerProfile(
            layer["number"],
            layer["head_dim"],
            [
                HeadWeights(head["keys"], head["values"], head["deletion"])
                for head in layer["heads"]
            ],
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
    if document.get("version") != _VERSION:
        raise ValueError(
            f"the profile {path} is of version {document.get('version')!r}, but this kvtide "
            f"reads {_VERSION}; use a newer kvtide"
        )
    try:
        return _from_json(document)
    except KeyError as error:
        raise ValueError(f"the profile {path} is damaged: it lacks {error}") from None
    except TypeError:
        raise ValueError(f"the profile {path} is damaged: a field has the wrong type") from None
