from itertools import pairwise

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_QUERIES_AT_ONCE = 256  # bounds the memory for scores


def new_out(q: Tensor) -> Tensor:
    return q.new_empty(q.shape, dtype=torch.bfloat16 if q.dtype == FP8 else q.dtype)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    *,
    max_query_len: int,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    splits: int | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    share_prefixes: bool = False,
    same_batch: bool = False,
) -> Tensor:
    """In float64 when `out` is."""
    out = (new_out(q) if out is None else out).zero_()
    wide = torch.promote_types(out.dtype, torch.float32)
    (_, N, H, D), B, device = k_cache.shape, len(seq_lens), q.device
    scale = D**-0.5 if scale is None else scale
    q_factor, k_factor, v_factor = (
        torch.as_tensor(1 if x is None or of.dtype != FP8 else x, dtype=wide, device=device)
        .expand(B, H)
        .unsqueeze(2)
        for x, of in ((q_scale, q), (k_scale, k_cache), (v_scale, v_cache))
    )
    sinks = torch.full(q.shape[1:2], -torch.inf, device=device) if sinks is None else sinks

    for row, (first, end) in enumerate(pairwise(cu_seqlens_q.clamp(0, len(q)).tolist())):
        length = min(max(int(seq_lens[row]), 0), block_table.shape[1] * N)
        seen = window or length
        low = max(length - (end - first) + 1 - seen, 0)
        keys = torch.arange(min(low, length), length, device=device)
        blocks = block_table[row, keys // N].long()
        exists = (blocks >= 0) & (blocks < len(k_cache))
        where = blocks[exists], keys[exists] % N
        k, v = torch.zeros(2, len(keys), H, D, dtype=wide, device=device)
        k[exists] = k_cache[where].to(wide) * k_factor[row]
        v[exists] = v_cache[where].to(wide) * v_factor[row]
        for start in range(first, end, _QUERIES_AT_ONCE):
            tokens = slice(start, min(start + _QUERIES_AT_ONCE, end))
            grouped = q[tokens].to(wide).unflatten(1, (H, -1)) * q_factor[row, ..., None]
            behind = torch.arange(start, tokens.stop, device=device)[:, None] + length - end - keys
            hidden = ((behind < 0) | (behind >= seen))[:, None, None]
            scores = scale * torch.einsum("thgd,khd->thgk", grouped, k)
            # Finite, so that a query which sees no key gives zero.
            sink = sinks.to(wide).clamp_min(-1e30).view(H, -1, 1).expand(*scores.shape[:3], 1)
            weights = torch.cat([sink, scores.masked_fill(hidden, -torch.inf)], 3).softmax(3)
            out[tokens] = torch.einsum("thgk,khd->thgd", weights[..., 1:], v).flatten(1, 2)
    return out
