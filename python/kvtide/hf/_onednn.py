"""Has oneDNN multiply a model's float32 matrices on the CPU.

torch gives them to MKL, which takes twice as long on AMD's processors. The results differ only by
rounding.
"""

from typing import Any

import torch


def _enter(_: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(x.to_mkldnn() for x in inputs)


def _leave(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
    return output.to_dense()


def use_onednn(model: Any) -> None:
    """It leaves any other type or device as it is."""
    if not torch.backends.mkldnn.is_available():
        return
    for module in model.modules():
        is_plain = type(module) is torch.nn.Linear
        if is_plain and module.weight.dtype == torch.float32 and module.weight.is_cpu:
            module.register_forward_pre_hook(_enter)
            module.register_forward_hook(_leave)
