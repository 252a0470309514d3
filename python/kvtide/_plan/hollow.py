"""Builds and runs a transformers model of any size, with no weights and in little memory.

On the meta device alone a model stops at the first branch on data, such as a router's choice. So
here each weight is one number, seen through strides of zero. An operation on large tensors is run
on the meta device, only for its shapes, and gives such a tensor too; the others really run.

torch and transformers are imported late, as a plan can do without them.
"""

import contextlib
import inspect
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

_LARGE = 1 << 16  # In elements.


def _hollow(like: Any) -> Any:
    import torch

    # A model may divide by a whole number that it has stored.
    fill = torch.zeros if like.is_floating_point() else torch.ones
    return fill((), dtype=like.dtype).expand(like.shape)


def _run_if_small(operation: Any, args: Any, kwargs: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    def sizes(tree: Any) -> list[int]:
        return [leaf.numel() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    def stand_in(like: Any) -> Any:
        if like.numel() > _LARGE:
            return _hollow(like)
        return torch.zeros(like.shape, dtype=like.dtype)

    if operation._schema.is_mutable and isinstance(target := args[0], torch.Tensor):
        return target if 0 in target.stride() else operation(*args, **kwargs)
    if operation is torch.ops.aten.embedding.default:  # Its indices may be made up.
        return args[0].new_zeros(*args[1].shape, args[0].shape[1])
    inputs = sizes((args, kwargs))
    if operation.is_view or math.prod(max(1, size) for size in inputs) <= _LARGE:
        return operation(*args, **kwargs)
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
    try:
        outputs = operation(*meta_args, **meta_kwargs)
    except RuntimeError:  # The shape of its result depends on the data.
        return operation(*args, **kwargs)
    if max(inputs + sizes(outputs)) <= _LARGE:
        return operation(*args, **kwargs)
    return tree_map_only(torch.Tensor, stand_in, outputs)


def shapes_only() -> contextlib.AbstractContextManager[Any]:
    """A hollow model must run inside this."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class ShapesOnly(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return _run_if_small(func, args, kwargs or {})

    return ShapesOnly()  # type: ignore[no-untyped-call]


def parse_config(fields: dict[str, Any]) -> Any:
    """As transformers reads a config.json, but never with a model's own code."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(fields))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def multimodal_class(config: Any) -> Any:
    """The model that generates text from more than text, or None."""
    import transformers
    from transformers.models.auto import modeling_auto

    for kind in ("MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT"):
        names = getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES", {})
        if config.model_type in names:
            return getattr(transformers, names[config.model_type])
    return None


def takes_cache(model_class: Any) -> bool:
    names = inspect.signature(model_class.forward).parameters
    return "cache" in names or "past_key_values" in names


def _unlisted_text_model_class(config: Any, text: Any) -> Any:
    """Some multimodal models have one that no auto class knows, in their own module."""
    if (whole := multimodal_class(config)) is None:
        return None
    classes = [
        member
        for member in vars(sys.modules[whole.__module__]).values()
        if getattr(member, "config_class", None) is type(text) and takes_cache(member)
    ]
    return max(classes, key=lambda member: member.can_generate(), default=None)


def text_model_class(config: Any) -> Any:
    """The causal model of the config's text part, or else its decoder with no head, or None."""
    import transformers

    text = config.get_text_config(decoder=True)
    causal, headless = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING
    choices = ((causal, text), (causal, config), (headless, text))
    found = (mapping[type(key)] for mapping, key in choices if type(key) in mapping)
    return next(found, None) or _unlisted_text_model_class(config, text)


def hollow_model(model_class: Any, config: Any, dtype: str) -> Any:
    import torch

    if model_class.config_class is not type(config):
        config = config.get_text_config(decoder=True)
    config.update({"return_dict": True, "output_router_logits": False})
    with torch.device("meta"):
        # A config may name other implementations, which transformers would fetch from the hub.
        model = model_class._from_config(
            config,
            dtype=getattr(torch, dtype),
            attn_implementation="eager",
            experts_implementation="eager",
        )
    # Tied weights stay tied.
    weights = {
        id(old): torch.nn.Parameter(_hollow(old), requires_grad=False) for old in model.parameters()
    }
    for module in model.modules():
        for name, old in module._parameters.items():
            module._parameters[name] = None if old is None else weights[id(old)]
        for name, old in module._buffers.items():
            module._buffers[name] = None if old is None else _hollow(old)
    return model.eval()
