"""Finds a model's config.json, and reads its fields under the names that families give them."""

from pathlib import Path
from typing import Any

from kvtide._extras import require
from kvtide._text import read_json

_ALIASES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "hidden_size": ("n_embd", "d_model"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "block_ff_dim"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "n_shared_experts": ("num_shared_experts",),
    "first_k_dense_replace": ("num_dense_layers",),
    "max_position_embeddings": ("n_positions",),
    "dtype": ("torch_dtype",),
}
_NESTS = ("text_config", "llm_config", "language_config")


class UnstatedError(ValueError):
    """The config is sound, but does not say enough by itself."""


class Config:
    """A config's `fields`, and its `text_fields`: the text model's, over those that it inherits."""

    def __init__(self, fields: dict[str, Any]) -> None:
        nested = (fields[name] for name in _NESTS if isinstance(fields.get(name), dict))
        inner = next(nested, None)
        self.is_nested = inner is not None
        self.fields = self.text_fields = fields
        if inner is not None:
            shared = ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")
            self.text_fields = {name: fields.get(name) for name in shared} | inner

    def get(self, name: str, default: Any = None) -> Any:
        values = (self.text_fields.get(key) for key in (name, *_ALIASES.get(name, ())))
        return next((value for value in values if value is not None), default)

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if value is None:
            raise UnstatedError(f"the config lacks {name}")
        if type(value) is not int or not least <= value < 2**31:
            raise ValueError(f"the config's {name} is {value!r}, but must be a count")
        return value

    def items(self, name: str) -> list[Any]:
        value = self.get(name, [])
        if not isinstance(value, list):
            raise ValueError(f"the config's {name} is {value!r}, but must be a list")
        return value

    @property
    def family(self) -> str:
        return str(self.get("model_type", ""))


def _download(name: str) -> Path:
    require("hf", "huggingface_hub")
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub and its HTTP client each have theirs.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"cannot find the model {name!r} ({cause}); give a config.json, its folder, or a name "
            "on huggingface.co"
        ) from error


def load_config(model: str) -> Config:
    """From a file, a folder or a hub name."""
    path = Path(model)
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and path.suffix != ".json":
        path = _download(model)
    return Config(read_json(path))
