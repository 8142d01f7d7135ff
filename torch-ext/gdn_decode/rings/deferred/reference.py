"""A layer's whole decode step with deferred writes, in plain PyTorch."""

import torch
from torch import Tensor

from ...delta_rule.reference import (
    arithmetic,
    conv_step,
    gated_norm,
    join_halves,
    live_rows,
    prepare_token,
    recur,
    scaled_entry,
    split_halves,
    with_entries,
)
from .ages import entries_of


@torch.no_grad()
def deferred_step(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    state: Tensor,
    d_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    out: Tensor,
    indices: Tensor,
    ages: Tensor,
    *,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: str = "silu",
    first_slot: int = 1,
    half_reads: bool = False,
    ring_indices: Tensor | None = None,
) -> Tensor:
    (_, H, R, K), dtype = k_cache.shape, arithmetic(state)
    live, slots = live_rows(indices, state, first_slot)
    out.zero_()
    for row, slot in zip(live.nonzero()[:, 0].tolist(), slots.tolist(), strict=True):
        history = conv_state[slot, :, : conv_weight.shape[1] - 1]
        qkv, history[:] = conv_step(mixed_qkv[row].to(dtype), history, conv_weight, conv_bias)
        inputs = qkv[None], a[row, None], b[row, None], A_log, dt_bias
        token = prepare_token(*inputs, scale, state, True)

        own = slot if ring_indices is None else int(ring_indices[row])
        if not 0 <= own < len(d_cache):
            out[row] = torch.nan
            continue
        rings = d_cache[own], k_cache[own], g_cache[own]
        start, count = entries_of(max(int(ages[row]), 0), R)
        if half_reads and not count:
            state[slot] = split_halves(state[slot])
        read = join_halves(state[slot], high_only=True) if half_reads else state[slot]
        _, output, delta = recur(with_entries(read.to(dtype), rings, start, count)[None], token)
        if count == R - 1:
            whole = join_halves(state[slot]) if half_reads else state[slot]
            whole = with_entries(whole.to(dtype), rings, start, count).to(state.dtype)
            state[slot] = split_halves(whole) if half_reads else whole
        parts = scaled_entry(delta[0], qkv[H * K : 2 * H * K].view(H, K), token.g[0])
        for ring, part in zip(rings, parts, strict=True):
            ring[:, (start + count) % R] = part
        if z is not None and norm_weight is not None:
            output = gated_norm(output, z[row], norm_weight, norm_eps, gate)
        out[row] = output[0]
    return out
