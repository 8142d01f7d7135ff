"""A projection with what comes before and after it, in plain PyTorch."""

import torch
from torch import Tensor

from .call import BLOCK, Call

_ROWS_AT_ONCE = 16 * BLOCK  # a whole matrix in float64 could take gigabytes


def _product(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    parts = []
    for first in range(0, len(weight), _ROWS_AT_ONCE):
        part = weight[first : first + _ROWS_AT_ONCE].to(x.dtype)
        if scale is not None:
            blocks = scale[first // BLOCK : (first + _ROWS_AT_ONCE) // BLOCK]
            part = (
                part * blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(part)]
            )
        parts.append(x @ part.T)
    return torch.cat(parts, 1) if parts else x[:, :0]


def fused_linear(
    x: Tensor,
    weight: Tensor,
    *,
    weight_scale: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    x_addend: Tensor | None = None,
    residual_addend: Tensor | None = None,
    side_weight: Tensor | None = None,
    side_out: Tensor | None = None,
    prefetch_weights: bool = False,
    batched: bool = False,
) -> Tensor:
    """Its arithmetic is in float64 if `x` or `out` is."""
    dtype = x.dtype if out is None else out.dtype
    wide = x.to(torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32)
    if x_addend is not None:
        wide = wide + x_addend
    if norm_weight is not None:
        factors = (wide.square().mean(1, keepdim=True) + norm_eps).rsqrt()
        wide = wide * factors * (1 + norm_weight.to(wide.dtype))
    if side_weight is not None and side_out is not None:
        side_out.copy_(_product(wide, side_weight, None))
    found = _product(wide, weight, weight_scale)
    if activation:
        gate, up = found.chunk(2, 1)
        found = torch.nn.functional.silu(gate) * up
    for added in (residual, residual_addend):
        found = found if added is None else found + added
    return found.to(dtype) if out is None else out.copy_(found)


def on_cpu(call: Call) -> None:
    fused_linear(**call._asdict())
