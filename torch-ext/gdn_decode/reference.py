"""The operations in plain PyTorch: their specification, and what CPU tensors run.

Arithmetic is in fp32, or in float64 when the state is. Inputs are not checked here.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _live_rows(indices: Tensor, state: Tensor, first_slot: int) -> tuple[Tensor, Tensor]:
    live = (indices >= first_slot) & (indices < len(state))
    return live, indices[live].long()


def _recur(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    state: Tensor,
    l2_norm: bool,
) -> tuple[Tensor, Tensor]:
    """(new state [B, HV, V, K], output [B, HV, V]) for one token of each row."""
    dtype = torch.promote_types(state.dtype, torch.float32)
    qkv, a, b, A_log, dt_bias, state = (t.to(dtype) for t in (qkv, a, b, A_log, dt_bias, state))
    _, HV, V, K = state.shape
    H = (qkv.shape[1] - HV * V) // (2 * K)
    q, k, v = qkv.split([H * K, H * K, HV * V], dim=1)
    q, k = (x.unflatten(1, (H, 1, K)).repeat_interleave(HV // H, dim=1) for x in (q, k))
    if l2_norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))

    decay = torch.exp(-A_log.exp() * functional.softplus(a + dt_bias))
    state = state * decay[..., None, None]
    delta = b.sigmoid()[..., None] * (v.unflatten(1, (HV, V)) - (state * k).sum(-1))
    state = state + delta[..., None] * k
    return state, (state * q).sum(-1) * scale


@torch.no_grad()
def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    first_slot: int = 1,
    prefetch_state: bool = False,
) -> tuple[Tensor, Tensor]:
    live, slots = _live_rows(ssm_state_indices, initial_state, first_slot)
    row = (mixed_qkv[live], a[live], b[live], A_log, dt_bias)
    state, output = _recur(*row, scale, initial_state[slots], use_qk_l2norm_in_kernel)
    initial_state[slots] = state.to(initial_state.dtype)
    out.zero_()
    out[live] = output[:, None].to(out.dtype)
    return out, initial_state
