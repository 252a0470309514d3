"""Runs the probe once for each model, and keeps its profile in the user's cache folder."""

import dataclasses
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import transformers

from kvtide._cache import Cache
from kvtide._files import check_writable
from kvtide._options import POOL_OPTIONS, Layer
from kvtide._profile import Profile, read_profile
from kvtide.hf._probe import probe
from kvtide.hf._route import Layout
from kvtide.hf._runner import Runner
from kvtide.hf._shapes import identity

_EDITION = 1  # Of the probe. What another has found is not used.
_LONGEST = 2**24  # The context of a model that states none.
_found: dict[Path, Profile | None] = {}


def cache_folder() -> Path:
    if chosen := os.environ.get("KVTIDE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kvtide"


def _read(path: Path, model_id: str, shapes: Collection[Layer]) -> Profile:
    try:
        profile = read_profile(path)
        heads = [[0 <= head.lookup <= 1e6 for head in layer.heads] for layer in profile.layers]
        sizes = [layer.head_dim for layer in profile.layers]
        if (profile.model_id, heads, sizes) != (
            model_id,
            [[True] * shape.kv_heads for shape in shapes],
            [shape.head_dim for shape in shapes],
        ):
            raise ValueError(f"{path} does not fit the model")
    except ValueError as error:
        raise ValueError(f"{error}; delete the file to probe again") from None
    return profile


def _run(path: Path, model: Any) -> Profile:
    if not model.name_or_path:
        raise ValueError("the model has no name or folder to take a tokenizer from")
    path.parent.mkdir(parents=True, exist_ok=True)
    check_writable(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        model.name_or_path, trust_remote_code=False
    )
    profile = probe(Runner(model, tokenizer))
    profile.write(path)
    return profile


def probed(model: Any, layout: Layout) -> Profile | None:
    """None if it cannot be had, which is told once."""
    model_id, shapes = identity(model), layout.owners().values()
    path = cache_folder() / f"probe{_EDITION}-{model_id}.json"
    if path not in _found:
        try:
            _found[path] = _read(path, model_id, shapes) if path.exists() else _run(path, model)
        except Exception as error:  # Tokenizers, the hub and the model each have their own.
            _found[path] = None
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(
                f"kvtide has no probe of this model ({cause}), so it will learn which heads look "
                "things up as it reads",
                stacklevel=4,
            )
    return _found[path]


def _can_bind(model: Any, layout: Layout, budget: str | int, settings: Mapping[str, Any]) -> bool:
    """Whether the model can read more than the budget holds. It also refuses bad options."""
    elsewhere = (*POOL_OPTIONS, "backing", "backing_limit")  # Perhaps a sidecar's.
    options = {name: value for name, value in settings.items() if name not in elsewhere}
    stats = Cache(layout.shapes, budget=budget, threads=1, **options).stats()
    tokens = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    return stats.lossless_tokens < (tokens or _LONGEST)


def with_probe(
    model: Any, layout: Layout, budget: str | int, settings: Mapping[str, Any]
) -> Profile | None:
    """The profile of `settings`, with the probe's look-ups if it lacks them and they can matter."""
    given = read_profile(settings["profile"]) if "profile" in settings else None
    if (given is not None and given.has_lookups) or not _can_bind(model, layout, budget, settings):
        return given
    if (found := probed(model, layout)) is None:
        return given
    if given is None:
        return dataclasses.replace(found, model_id=settings["model_id"])
    return given.with_lookups(found)
