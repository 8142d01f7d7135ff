"""Several tokens of each request, in plain PyTorch."""

import torch
from torch import Tensor

from ..delta_rule.reference import Token, arithmetic, prepare_token, recur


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
    qkv = torch.cat([x.flatten(2).flatten(0, 1).to(arithmetic(pool)) for x in (q, k, v)], dim=1)
    a, b = (x.reshape(-1, HV)[: B * T] for x in (a, b))
    scale = K**-0.5 if scale is None else scale
    tokens = prepare_token(qkv, a, b, A_log, dt_bias, scale, pool, use_qk_l2norm_in_kernel)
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
            state, out[t, None], _ = recur(state, Token(*(x[t, None] for x in tokens)))
            if (target := slots[min(column, len(slots) - 1)]) in live_slots:
                pool[target] = state[0]
    return out.view(v.shape), initial_state
