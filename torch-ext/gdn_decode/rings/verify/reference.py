"""Speculation on one checkpoint, in plain PyTorch."""

import torch
from torch import Tensor

from ...delta_rule.reference import (
    Token,
    arithmetic,
    gated_norm,
    join_halves,
    prepare_token,
    recur,
    scaled_entry,
    split_halves,
    with_entries,
)


@torch.no_grad()
def verify_tokens(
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
    cu_seqlens: Tensor,
    ring_start: Tensor,
    ring_count: Tensor,
    *,
    window: int,
    first_slot: int = 1,
    half_reads: bool = False,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: str = "silu",
    use_qk_l2norm_in_kernel: bool = True,
) -> Tensor:
    (_, H, R, K), dtype = k_cache.shape, arithmetic(state)
    tokens = prepare_token(mixed_qkv, a, b, A_log, dt_bias, scale, state, use_qk_l2norm_in_kernel)
    raw_keys = mixed_qkv[:, H * K : 2 * H * K].unflatten(1, (H, K)).to(dtype)
    starts = cu_seqlens.clamp(0, len(out)).tolist()
    for slot, first, end in zip(indices.tolist(), starts, starts[1:], strict=False):
        live = first_slot <= slot < len(state)
        if not (live and 0 < end - first <= R - window):
            out[first:end] = torch.nan if live else 0
            continue
        start = min(max(int(ring_start[slot]), 0), R - 1)
        count = min(max(int(ring_count[slot]), 0), window)
        rings, checkpoint = (d_cache[slot], k_cache[slot], g_cache[slot]), state[slot]
        checkpoint = join_halves(checkpoint) if half_reads and count else checkpoint
        if count + end - first > window:
            checkpoint = with_entries(checkpoint.to(dtype), rings, start, count).to(state.dtype)
            start, count = start + count, 0
        state[slot] = split_halves(checkpoint) if half_reads else checkpoint
        checkpoint = join_halves(state[slot], high_only=True) if half_reads else state[slot]
        running = with_entries(checkpoint.to(dtype), rings, start, count)[None]
        for entry, t in enumerate(range(first, end), start + count):
            running, output, delta = recur(running, Token(*(x[t, None] for x in tokens)))
            parts = scaled_entry(delta[0], raw_keys[t], tokens.g[t])
            for ring, part in zip(rings, parts, strict=True):
                ring[:, entry % R] = part
            if z is not None and norm_weight is not None:
                output = gated_norm(output, z[t], norm_weight, norm_eps, gate)
            out[t] = output[0]
    return out
