"""A layer's whole decode step, in plain PyTorch."""

import torch
from torch import Tensor

from ..delta_rule.reference import (
    arithmetic,
    conv_step,
    gated_norm,
    live_rows,
    prepare_token,
    recur,
    write_live,
)


@torch.no_grad()
def decode_step(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    state: Tensor,
    out: Tensor,
    indices: Tensor,
    *,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: str = "silu",
    first_slot: int = 1,
    prefetch_state: bool = False,
    workspace: Tensor | None = None,
    has_initial_state: Tensor | None = None,
) -> Tensor:
    live, slots = live_rows(indices, state, first_slot)
    dtype, kept = arithmetic(state), conv_weight.shape[1] - 1
    history, initial = conv_state[slots, :, :kept], state[slots]
    if has_initial_state is not None:
        fresh = has_initial_state[live] == 0
        history[fresh], initial[fresh] = 0, 0
    qkv, history = conv_step(mixed_qkv[live].to(dtype), history, conv_weight, conv_bias)
    conv_state[slots, :, :kept] = history.to(conv_state.dtype)

    token = prepare_token(qkv, a[live], b[live], A_log, dt_bias, scale, state, True)
    updated, output, _ = recur(initial, token)
    state[slots] = updated.to(state.dtype)
    if z is not None and norm_weight is not None:
        output = gated_norm(output, z[live], norm_weight, norm_eps, gate)
    write_live(out, live, output)
    return out
