"""The gated delta rule in plain PyTorch, for the operations' references."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Token(NamedTuple):
    """One token of each row, ready for the recurrence."""

    q: Tensor  # [B, HV, K], scaled
    k: Tensor  # [B, HV, K]
    v: Tensor  # [B, HV, V]
    g: Tensor  # [B, HV], the log decay
    beta: Tensor  # [B, HV]


class Update(NamedTuple):
    state: Tensor  # [B, HV, V, K]
    output: Tensor  # [B, HV, V]
    delta: Tensor  # [B, HV, V]


def arithmetic(state: Tensor) -> torch.dtype:
    return torch.promote_types(state.dtype, torch.float32)


def live_rows(indices: Tensor, state: Tensor, first_slot: int) -> tuple[Tensor, Tensor]:
    live = (indices >= first_slot) & (indices < len(state))
    return live, indices[live].long()


def per_value_head(x: Tensor, HV: int, l2_norm: bool) -> Tensor:
    """q or k, from [..., H, K] to [..., HV, K]."""
    x = x.repeat_interleave(HV // x.shape[-2], dim=-2)
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() if l2_norm else x


def prepare_token(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    pool: Tensor,
    l2_norm: bool,
) -> Token:
    qkv, a, b, A_log, dt_bias = (t.to(arithmetic(pool)) for t in (qkv, a, b, A_log, dt_bias))
    _, HV, V, K = pool.shape
    H = (qkv.shape[1] - HV * V) // (2 * K)
    q, k, v = qkv.split([H * K, H * K, HV * V], dim=1)
    q, k = (per_value_head(x.unflatten(1, (H, K)), HV, l2_norm) for x in (q, k))
    g = -A_log.exp() * functional.softplus(a + dt_bias)
    return Token(q * scale, k, v.unflatten(1, (HV, V)), g, b.sigmoid())


def recur(state: Tensor, token: Token) -> Update:
    q, k = token.q[:, :, None], token.k[:, :, None]
    state = state * token.g.exp()[..., None, None]
    delta = token.beta[..., None] * (token.v - (state * k).sum(-1))
    state = state + delta[..., None] * k
    return Update(state, (state * q).sum(-1), delta)


def with_entries(state: Tensor, rings: Sequence[Tensor], start: int, count: int) -> Tensor:
    """One slot's checkpoint, with entries of either form (rings.py) from its (d, k, g) rings."""
    for entry in range(start, start + count):
        d, k, g = (ring[:, entry % ring.shape[1]].to(state.dtype) for ring in rings)
        bits = g.float().view(torch.int32)
        d = d * 2.0 ** torch.where(bits < 0, 0, bits << 24 >> 24)[:, None]
        k = k.repeat_interleave(len(d) // len(k), dim=0)
        state = state * (-g.abs()).exp()[:, None, None] + d[:, :, None] * k[:, None]
    return state


def _excess(x: Tensor) -> Tensor:
    magnitude = x.float().abs().sum(-1, keepdim=True)
    return ((magnitude.view(torch.int32) >> 23 & 0xFF) - 134).clamp_min(-126)


def scaled_entry(delta: Tensor, raw_key: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of one token, in the form that rings.py describes."""
    key_scale = 2.0 ** _excess(raw_key)
    factor = key_scale * (raw_key.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    delta = delta * factor.repeat_interleave(len(delta) // len(raw_key), dim=0)
    byte = (excess := _excess(delta))[:, 0] & 0xFF
    rest = (g.float().abs().clamp_max(128).view(torch.int32) - byte + 128).clamp_min(0) & -256
    return delta / 2.0**excess, raw_key / key_scale, (rest | byte).view(torch.float32)


def conv_step(
    qkv: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """(SiLU of the conv, the next history), in `qkv`'s dtype."""
    window = torch.cat([history.to(qkv.dtype), qkv[..., None]], dim=-1)
    total = (window * weight.to(qkv.dtype)).sum(-1) + (0 if bias is None else bias)
    return functional.silu(total), window[..., 1:]


def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float, gate: str) -> Tensor:
    z = z.to(x.dtype)
    x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.to(x.dtype)
    return x * (functional.silu(z) if gate == "silu" else z.sigmoid())


def write_live(out: Tensor, live: Tensor, output: Tensor) -> None:
    out.zero_()
    out[live] = output.view(len(output), *out.shape[1:]).to(out.dtype)


def split_halves(state: Tensor) -> Tensor:
    """fp32 rows in the layout of half reads: the rounded high halves, then the low ones."""
    bits = torch.where(state.isnan(), 0x7FC00000, state.view(torch.int32))
    return torch.cat([(bits + 0x8000) >> 16, bits], dim=-1).short().view(torch.float32)


def join_halves(split: Tensor, *, high_only: bool = False) -> Tensor:
    high, low = split.view(torch.int16).int().chunk(2, dim=-1)
    return ((high << 16) + (0 if high_only else low)).view(torch.float32)
