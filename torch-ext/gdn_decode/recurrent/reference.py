"""The recurrence as transformers calls it, in plain PyTorch."""

import torch
from torch import Tensor

from ..delta_rule.reference import Token, arithmetic, per_value_head, recur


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
    (B, T, HV, V), K, dtype = value.shape, key.shape[3], arithmetic(value)
    q, k = (per_value_head(x.to(dtype), HV, use_qk_l2norm_in_kernel) for x in (query, key))
    tokens = (q * K**-0.5, k, *(x.to(dtype) for x in (value, g, beta)))
    state = q.new_zeros(B, HV, V, K) if initial_state is None else initial_state.to(dtype).mT
    out = query.new_empty(value.shape)
    for t in range(T):
        state, out[:, t], _ = recur(state, Token(*(x[:, t] for x in tokens)))
    return out, state.mT.clone(memory_format=torch.contiguous_format)
