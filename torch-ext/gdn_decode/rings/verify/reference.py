"""Speculation on one checkpoint, in plain PyTorch."""

import torch
from torch import Tensor

from ...delta_rule.reference import (
    Token,
    arithmetic,
    conv_step,
    gated_norm,
    join_halves,
    prepare_token,
    recur,
    scaled_entry,
    split_halves,
    with_entries,
)


def most_tokens(room: int, conv_state: Tensor | None, conv_weight: Tensor | None) -> int:
    """Of a row, with this room in the rings."""
    if conv_state is None or conv_weight is None:
        return room
    return min(room, conv_state.shape[2] - conv_weight.shape[1] + 2)


def _convolve_row(
    qkv: Tensor, history: Tensor, accepted: int, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Updates `history`."""
    kept, found = weight.shape[1] - 1, []
    skipped = min(max(accepted - 1, 0), history.shape[1] - kept)
    window = history[:, skipped : skipped + kept].clone()
    history[:, : kept - 1 + len(qkv)] = torch.cat([window[:, 1:], qkv.T], 1)
    for token in qkv:
        convolved, window = conv_step(token, window, weight, bias)
        found.append(convolved)
    return torch.stack(found)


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
    conv_state: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    workspace: Tensor | None = None,
    ring_indices: Tensor | None = None,
) -> Tensor:
    (_, H, R, K), dtype = k_cache.shape, arithmetic(state)
    starts, rows = cu_seqlens.clamp(0, len(out)).tolist(), {}
    own = (indices if ring_indices is None else ring_indices).tolist()
    most = most_tokens(R - window, conv_state, conv_weight)
    for row, (slot, first, end) in enumerate(
        zip(indices.tolist(), starts, starts[1:], strict=False)
    ):
        live = first_slot <= slot < len(state)
        if live and 0 <= own[row] < len(d_cache) and 0 < end - first <= most:
            rows[row] = slot, first, end
        else:
            out[first:end] = torch.nan if live else 0
    if conv_state is not None and conv_weight is not None and num_accepted_tokens is not None:
        mixed_qkv = mixed_qkv.clone()
        for row, (slot, first, end) in rows.items():
            conv = conv_state[slot], int(num_accepted_tokens[row]), conv_weight, conv_bias
            mixed_qkv[first:end] = _convolve_row(mixed_qkv[first:end].to(dtype), *conv)
    tokens = prepare_token(mixed_qkv, a, b, A_log, dt_bias, scale, state, use_qk_l2norm_in_kernel)
    raw_keys = mixed_qkv[:, H * K : 2 * H * K].unflatten(1, (H, K)).to(dtype)
    for row, (slot, first, end) in rows.items():
        start = min(max(int(ring_start[slot]), 0), R - 1)
        count = min(max(int(ring_count[slot]), 0), window)
        rings, checkpoint = [cache[own[row]] for cache in (d_cache, k_cache, g_cache)], state[slot]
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
