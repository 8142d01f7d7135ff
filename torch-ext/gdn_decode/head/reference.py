"""The head in plain PyTorch, over all its rows."""

import torch
from torch import Tensor

_ROWS_AT_ONCE = 4096  # a whole head in float64 could take gigabytes


def logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In float64 if `x` is, and else in fp32."""
    wide = x.double()  # in fp32, a library may sum two equal rows differently
    found = torch.cat([wide @ part.double().T for part in weight.split(_ROWS_AT_ONCE)], 1)
    found = found if x.dtype == torch.float64 else found.float()
    return found if bias is None else found + bias


def head_topk(
    x: Tensor, weight: Tensor, k: int, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    values, ids = logits(x, weight, bias).sort(dim=1, descending=True, stable=True)
    return values[:, :k], ids[:, :k]


def head_draft(x: Tensor, weight: Tensor) -> Tensor:
    """The best token, which the kernel may miss."""
    return head_topk(x, weight, 1)[1][:, 0]
