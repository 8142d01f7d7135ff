"""One decode step with deferred writes, in plain PyTorch."""

import torch
from torch import Tensor

from ..delta_rule.reference import (
    arithmetic,
    join_halves,
    live_rows,
    prepare_token,
    recur,
    split_halves,
)


@torch.no_grad()
def fused_recurrent_gated_delta_rule_replayssm(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    d_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    write_pos: Tensor,
    is_flush: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    first_slot: int = 1,
    half_reads: bool = False,
) -> tuple[Tensor, Tensor]:
    pool, dtype, L = initial_state, arithmetic(initial_state), d_cache.shape[2]
    ratio = d_cache.shape[1] // k_cache.shape[1]
    live, slots = live_rows(ssm_state_indices, pool, first_slot)
    out.zero_()
    for row, slot in zip(live.nonzero()[:, 0].tolist(), slots.tolist(), strict=True):
        held, flush = min(max(int(write_pos[row]), 0), L), bool(is_flush[row])
        state = join_halves(pool[slot], high_only=not flush) if half_reads and held else pool[slot]
        state = state.to(dtype)
        for j in range(held):
            key = k_cache[slot, :, j, None].to(dtype).repeat_interleave(ratio, dim=0)
            decay = g_cache[slot, :, j, None, None].to(dtype).exp()
            state = state * decay + d_cache[slot, :, j, :, None].to(dtype) * key

        inputs = (mixed_qkv[row, None], a[row, None], b[row, None], A_log, dt_bias)
        token = prepare_token(*inputs, scale, pool, use_qk_l2norm_in_kernel)
        state, out[row], delta = recur(state[None], token)
        if flush:
            pool[slot] = state[0]
        elif held < L:
            d_cache[slot, :, held], g_cache[slot, :, held] = delta[0], token.g[0]
            k_cache[slot, :, held] = token.k[0, ::ratio]
            if half_reads and not held:
                pool[slot] = split_halves(pool[slot])
    return out, initial_state
