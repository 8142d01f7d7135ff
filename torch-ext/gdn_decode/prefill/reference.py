"""A layer's prefill, token by token, in plain PyTorch."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ..delta_rule.reference import Token, arithmetic, prepare_token, recur


@torch.no_grad()
def prefill_step(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    state: Tensor,
    out: Tensor,
    indices: Tensor,
    cu_seqlens: Tensor,
    *,
    has_initial_state: Tensor,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    first_slot: int = 1,
    workspace: Tensor | None = None,
) -> Tensor:
    dtype, width, live = arithmetic(state), conv_weight.shape[1], range(first_slot, len(state))
    for n, (start, end) in enumerate(pairwise(cu_seqlens.clamp(0, len(out)).tolist())):
        slot, rows = int(indices[n]), slice(start, end)
        if end <= start or slot not in live:
            out[rows] = 0
            continue
        running, history = state[slot, None].to(dtype), conv_state[slot, :, : width - 1].to(dtype)
        if not has_initial_state[n]:
            running, history = torch.zeros_like(running), torch.zeros_like(history)
        stores = [(end - start, slot)]  # after so many tokens, into this slot
        if checkpoint_offsets is not None and checkpoint_indices is not None:
            stores.insert(0, (int(checkpoint_offsets[n]), int(checkpoint_indices[n])))

        inputs = torch.cat([history, mixed_qkv[rows].T.to(dtype)], dim=1)
        qkv = (inputs.unfold(1, width, 1) * conv_weight[:, None].to(dtype)).sum(-1).T
        qkv = functional.silu(qkv if conv_bias is None else qkv + conv_bias)
        tokens = prepare_token(qkv, a[rows], b[rows], A_log, dt_bias, scale, state, True)
        for done in range(1, end - start + 1):
            running, output, _ = recur(running, Token(*(x[done - 1 : done] for x in tokens)))
            out[start + done - 1] = output[0]
            for target in (target for after, target in stores if after == done and target in live):
                state[target] = running[0]
                conv_state[target, :, : width - 1] = inputs[:, done : done + width - 1]
    return out
