"""One decode step, in plain PyTorch."""

import torch
from torch import Tensor

from ..delta_rule.reference import live_rows, prepare_token, recur, write_live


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
    live, slots = live_rows(ssm_state_indices, initial_state, first_slot)
    row = (mixed_qkv[live], a[live], b[live], A_log, dt_bias)
    token = prepare_token(*row, scale, initial_state, use_qk_l2norm_in_kernel)
    state, output, _ = recur(initial_state[slots], token)
    initial_state[slots] = state.to(initial_state.dtype)
    write_live(out, live, output)
    return out, initial_state
