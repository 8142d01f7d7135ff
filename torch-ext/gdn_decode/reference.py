"""The operations in plain PyTorch: their specification, and what CPU tensors run.

Arithmetic is in fp32, or in float64 when the state is. Inputs are not checked here.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class _Token(NamedTuple):
    """One token of each row, ready for the recurrence."""

    q: Tensor  # [B, HV, K], scaled
    k: Tensor  # [B, HV, K]
    v: Tensor  # [B, HV, V]
    g: Tensor  # [B, HV], the log decay
    beta: Tensor  # [B, HV]


def _arithmetic(state: Tensor) -> torch.dtype:
    return torch.promote_types(state.dtype, torch.float32)


def _live_rows(indices: Tensor, state: Tensor, first_slot: int) -> tuple[Tensor, Tensor]:
    live = (indices >= first_slot) & (indices < len(state))
    return live, indices[live].long()


def _per_value_head(x: Tensor, HV: int, l2_norm: bool) -> Tensor:
    """q or k, from [..., H, K] to [..., HV, K]."""
    x = x.repeat_interleave(HV // x.shape[-2], dim=-2)
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() if l2_norm else x


def _token(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    pool: Tensor,
    l2_norm: bool,
) -> _Token:
    qkv, a, b, A_log, dt_bias = (t.to(_arithmetic(pool)) for t in (qkv, a, b, A_log, dt_bias))
    _, HV, V, K = pool.shape
    H = (qkv.shape[1] - HV * V) // (2 * K)
    q, k, v = qkv.split([H * K, H * K, HV * V], dim=1)
    q, k = (_per_value_head(x.unflatten(1, (H, K)), HV, l2_norm) for x in (q, k))
    g = -A_log.exp() * functional.softplus(a + dt_bias)
    return _Token(q * scale, k, v.unflatten(1, (HV, V)), g, b.sigmoid())


def _recur(state: Tensor, token: _Token) -> tuple[Tensor, Tensor, Tensor]:
    """(new state [B, HV, V, K], output [B, HV, V], delta [B, HV, V])"""
    q, k = token.q[:, :, None], token.k[:, :, None]
    state = state * token.g.exp()[..., None, None]
    delta = token.beta[..., None] * (token.v - (state * k).sum(-1))
    state = state + delta[..., None] * k
    return state, (state * q).sum(-1), delta


def _write_live(out: Tensor, live: Tensor, output: Tensor) -> None:
    out.zero_()
    out[live] = output.view(len(output), *out.shape[1:]).to(out.dtype)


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
    token = _token(*row, scale, initial_state, use_qk_l2norm_in_kernel)
    state, output, _ = _recur(initial_state[slots], token)
    initial_state[slots] = state.to(initial_state.dtype)
    _write_live(out, live, output)
    return out, initial_state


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
) -> Tensor:
    live, slots = _live_rows(indices, state, first_slot)
    dtype, kept = _arithmetic(state), conv_weight.shape[1] - 1
    history = conv_state[slots, :, :kept]
    window = torch.cat([history.to(dtype), mixed_qkv[live, :, None].to(dtype)], dim=-1)
    conv_state[slots, :, :kept] = window[..., 1:].to(conv_state.dtype)
    qkv = (window * conv_weight.to(dtype)).sum(-1) + (0 if conv_bias is None else conv_bias)

    token = _token(functional.silu(qkv), a[live], b[live], A_log, dt_bias, scale, state, True)
    updated, output, _ = _recur(state[slots], token)
    state[slots] = updated.to(state.dtype)
    if z is not None and norm_weight is not None:
        output = output / (output.square().mean(-1, keepdim=True) + norm_eps).sqrt()
        activation = functional.silu if gate == "silu" else torch.sigmoid
        output = output * norm_weight.to(dtype) * activation(z[live].to(dtype))
    _write_live(out, live, output)
    return out


def split_halves(state: Tensor) -> Tensor:
    """fp32 rows in the layout of half reads: the rounded high halves, then the low ones."""
    bits = torch.where(state.isnan(), 0x7FC00000, state.view(torch.int32))
    return torch.cat([(bits + 0x8000) >> 16, bits], dim=-1).short().view(torch.float32)


def join_halves(split: Tensor, *, high_only: bool = False) -> Tensor:
    high, low = split.view(torch.int16).int().chunk(2, dim=-1)
    return ((high << 16) + (0 if high_only else low)).view(torch.float32)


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
    pool, dtype, L = initial_state, _arithmetic(initial_state), d_cache.shape[2]
    ratio = d_cache.shape[1] // k_cache.shape[1]
    live, slots = _live_rows(ssm_state_indices, pool, first_slot)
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
        token = _token(*inputs, scale, pool, use_qk_l2norm_in_kernel)
        state, out[row], delta = _recur(state[None], token)
        if flush:
            pool[slot] = state[0]
        elif held < L:
            d_cache[slot, :, held], g_cache[slot, :, held] = delta[0], token.g[0]
            k_cache[slot, :, held] = token.k[0, ::ratio]
            if half_reads and not held:
                pool[slot] = split_halves(pool[slot])
    return out, initial_state


def as_pool(state: Tensor, HV: int, V: int, K: int) -> Tensor:
    """A pool that is given as whole pages, [slots, >= HV * V * K], in its usual shape."""
    if state.ndim == 2 and state.shape[1] >= HV * V * K:
        return state[:, : HV * V * K].unflatten(1, (HV, V, K))
    return state


@torch.no_grad()
def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    initial_state: Tensor,
    ssm_state_indices: Tensor,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    beta_scale: float = 1.0,
    first_slot: int = 1,
) -> tuple[Tensor, Tensor]:
    (B, T, HV, V), K = v.shape, k.shape[-1]
    pool = as_pool(initial_state, HV, V, K)
    live_slots = range(first_slot, len(pool))
    qkv = torch.cat([x.flatten(2).flatten(0, 1).to(_arithmetic(pool)) for x in (q, k, v)], dim=1)
    a, b = (x.reshape(-1, HV)[: B * T] for x in (a, b))
    scale = K**-0.5 if scale is None else scale
    tokens = _token(qkv, a, b, A_log, dt_bias, scale, pool, use_qk_l2norm_in_kernel)
    tokens = tokens._replace(beta=tokens.beta * beta_scale)

    out = q.new_zeros((B * T, HV, V))
    starts = [n * T for n in range(B + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    for n in range(len(starts) - 1):
        slots = ssm_state_indices[n].reshape(-1).tolist()
        accepted = 1 if num_accepted_tokens is None else int(num_accepted_tokens[n])
        if not 1 <= accepted <= len(slots) or slots[accepted - 1] not in live_slots:
            continue
        state = pool[slots[accepted - 1], None]
        for column, t in enumerate(range(max(starts[n], 0), min(starts[n + 1], B * T))):
            state, out[t, None], _ = _recur(state, _Token(*(x[t, None] for x in tokens)))
            if (target := slots[min(column, len(slots) - 1)]) in live_slots:
                pool[target] = state[0]
    return out.view(v.shape), initial_state


@torch.no_grad()
def fused_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    (B, T, HV, V), K, dtype = value.shape, key.shape[3], _arithmetic(value)
    q, k = (_per_value_head(x.to(dtype), HV, use_qk_l2norm_in_kernel) for x in (query, key))
    tokens = (q * K**-0.5, k, *(x.to(dtype) for x in (value, g, beta)))
    state = q.new_zeros(B, HV, V, K) if initial_state is None else initial_state.to(dtype).mT
    out = query.new_empty(value.shape)
    for t in range(T):
        state, out[:, t], _ = _recur(state, _Token(*(x[:, t] for x in tokens)))
    return out, state.mT.clone(memory_format=torch.contiguous_format)
