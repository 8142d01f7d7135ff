"""A mixture-of-experts layer in plain PyTorch."""

import torch
from torch import Tensor

from .experts import Experts, block_side, orders, with_expert_axis

OAI_LIMIT, OAI_SLOPE = 7.0, 1.702


def logits_dtype(x: Tensor, weight: Tensor | None, logits: Tensor | None) -> torch.dtype:
    """Hosts round the logits to this, which decides their near-ties."""
    if logits is not None:
        return logits.dtype
    return x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)


def _project(
    x: Tensor, expert: int, w: Tensor, scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    matrix = w[expert].to(x.dtype)
    if scale is not None:
        rows, columns = (
            torch.arange(size, device=x.device) // block_side(size, blocks)
            for size, blocks in zip(matrix.shape, scale.shape[1:], strict=True)
        )
        matrix = matrix * scale[expert].to(x.dtype)[rows[:, None], columns]
    return matrix @ x if bias is None else matrix @ x + bias[expert]


def _expert(x: Tensor, experts: Experts, expert: int, activation: str) -> Tensor:
    both = _project(x, expert, experts.w13, experts.w13_scale, experts.w13_bias)
    order = orders(len(both) // 2)[experts.gate_up]
    units = torch.arange(len(both) // 2, device=x.device)
    rows = units + units // order.run * order.run
    gate, up = both[rows + order.gate], both[rows + order.up]
    if activation == "silu":
        hidden = up * gate * gate.sigmoid()
    else:
        gate = gate.clamp(max=OAI_LIMIT)
        hidden = (up.clamp(-OAI_LIMIT, OAI_LIMIT) + 1) * gate * (OAI_SLOPE * gate).sigmoid()
    return _project(hidden, expert, experts.w2, experts.w2_scale, experts.w2_bias)


def moe_decode(
    x: Tensor,
    experts: Experts,
    *,
    top_k: int,
    router_weight: Tensor | None = None,
    router_bias: Tensor | None = None,
    router_logits: Tensor | None = None,
    activation: str = "silu",
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    out: Tensor | None = None,
    shared_out: Tensor | None = None,
    workspace: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> Tensor:
    """The arithmetic is in float64 if `out` is."""
    out = x.new_empty(x.shape) if out is None else out
    wide = torch.promote_types(out.dtype, torch.float32)
    rounded = logits_dtype(x, router_weight, router_logits)
    experts = with_expert_axis(experts)
    for t, token in enumerate(x.to(wide)):
        total, extra = token.new_zeros(2, len(token))
        if is_padding is None or not is_padding[t]:
            if router_logits is not None:
                logits = router_logits[t]
            elif router_weight is not None:
                logits = router_weight.to(wide) @ token + (
                    0 if router_bias is None else router_bias
                )
            ranked = logits.to(rounded).to(wide).sort(descending=True, stable=True)
            shares = ranked.values[:top_k].softmax(0)
            for share, expert in zip(shares, ranked.indices[:top_k].tolist(), strict=True):
                total = total + share * _expert(token, experts, expert, activation)
            if shared is not None:
                extra = _expert(token, with_expert_axis(shared), 0, activation)
            if shared_gate is not None:
                extra = extra * (shared_gate.to(wide) @ token).sigmoid()
        if shared_out is None:
            out[t] = total + extra
        else:
            out[t], shared_out[t] = total, extra
    return out
