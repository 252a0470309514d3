"""Latent attention in the absorbed form, which never expands a token to heads.

The model would project each latent up to a key and a value for every head. That projection is
linear, so its key half can be applied to the queries instead, and its value half to the output.
"""

import weakref
from typing import Any, NamedTuple

import torch

from kvtide.hf._mask import UnservableError


class UpProjection(NamedTuple):
    """`keys` and `values` are [heads, dim, rank], and `bias` is [heads, value's dim].

    A bias of the keys moves all the logits of a query alike, so the softmax drops it.
    """

    keys: torch.Tensor
    values: torch.Tensor
    bias: torch.Tensor | None

    def absorb(self, q: torch.Tensor) -> torch.Tensor:
        """Takes and gives [batch, heads, tokens, dim], with the rotary part last."""
        plain = self.keys.shape[1]
        absorbed = torch.einsum("bhtd,hdr->bhtr", q[..., :plain], self.keys.to(q.dtype))
        return torch.cat([absorbed, q[..., plain:]], -1)

    def expand(self, output: torch.Tensor) -> torch.Tensor:
        """Takes and gives [batch, tokens, heads, dim]."""
        values = torch.einsum("bthr,hdr->bthd", output, self.values.to(output.dtype))
        return (values if self.bias is None else values + self.bias.to(values.dtype)).contiguous()


# For each projection that is no plain matrix: what it made of a sample, and its matrix then.
_measured: "weakref.WeakKeyDictionary[Any, tuple[torch.Tensor, torch.Tensor, torch.Tensor]]" = (
    weakref.WeakKeyDictionary()
)


def _is_plain(projection: Any) -> bool:
    return (
        type(projection) is torch.nn.Linear
        and type(projection.weight) is torch.nn.Parameter
        and "forward" not in vars(projection)
        and not (projection._forward_hooks or projection._forward_pre_hooks)
    )


@torch.no_grad()
def _measure(projection: Any, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and bias of whatever the module is, found again whenever its output changes."""
    rank = latents.shape[-1]
    sample = torch.randn(1, 1, 2, rank, generator=torch.Generator().manual_seed(0)).to(latents)
    answer = projection(sample)[0, 0]
    known = _measured.get(projection)
    alike = known and (known[0].device, known[0].dtype) == (answer.device, answer.dtype)
    if known and alike and known[0].equal(answer):
        return known[1:]
    units = torch.eye(rank + 1, rank).to(latents)  # The last is zero.
    columns = projection(units[None, None])[0, 0]
    weight, bias = (columns[:-1] - columns[-1]).T.contiguous(), columns[-1].clone()
    error = sample[0, 0].float() @ weight.float().T + bias - answer
    tolerance = 2e-3 if answer.dtype == torch.float32 else 0.06
    if not error.norm() <= tolerance * answer.float().norm():
        raise UnservableError(
            "it has latent attention whose up-projection, kv_b_proj, is not linear"
        )
    _measured[projection] = (answer, weight, bias)
    return weight, bias


def up_projection(module: Any, q: torch.Tensor, latents: torch.Tensor, rotary: int) -> UpProjection:
    """That of an attention module, as it is now."""
    projection = getattr(module, "kv_b_proj", None)
    if projection is None:
        raise UnservableError("it has latent attention, but no kv_b_proj to absorb")
    if _is_plain(projection):
        weight, bias = projection.weight, projection.bias
    else:
        weight, bias = _measure(projection, latents)
    heads, plain = q.shape[1], q.shape[3] - rotary
    weight = weight.unflatten(0, (heads, -1))
    bias = None if bias is None else bias.unflatten(0, (heads, -1))[:, plain:]
    return UpProjection(weight[:, :plain], weight[:, plain:], bias)
