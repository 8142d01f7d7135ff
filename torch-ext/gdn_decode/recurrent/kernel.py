"""The kernel of the recurrence as transformers calls it."""

import triton
import triton.language as tl

from ..delta_rule.recurrence import delta_and_output, locate, scalar_qk_factors
from ..overlap import await_previous_kernel

# The kernel's parameters `q_b`, `q_t` and so on are the strides along these axes.
AXES = {"q": "bthd", "k": "bthd", "v": "bthd", "g": "bth", "beta": "bth"}


@triton.jit(
    do_not_specialize=[
        *(f"{name}_{part}" for name, axes in AXES.items() for part in ("ptr", *axes)),
        *("out_ptr", "T"),
    ]
)
def gdn_decode_recurrent_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, g_ptr: tl.tensor, beta_ptr: tl.tensor,
    old_ptr: tl.tensor | None, out_ptr: tl.tensor, new_ptr: tl.tensor,
    scale: tl.float32,
    q_b: tl.int64, q_t: tl.int64, q_h: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_t: tl.int64, k_h: tl.int64, k_d: tl.int64,
    v_b: tl.int64, v_t: tl.int64, v_h: tl.int64, v_d: tl.int64,
    g_b: tl.int64, g_t: tl.int64, g_h: tl.int64,
    beta_b: tl.int64, beta_t: tl.int64, beta_h: tl.int64,
    old_stride: tl.int64,
    T: tl.int32,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    L2_NORM: tl.constexpr, SINGLE: tl.constexpr, PADDED_K: tl.constexpr, COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:  # fmt: skip
    """S = old; for each token: S <- exp(g) S + k beta (v - exp(g) k^T S); out = q^T S. new = S

    q, k [B, T, H, K]    v, out [B, T, HV, V]    g, beta [B, T, HV]    old, new [B, HV, K, V]

    This S is the transpose of the other kernels'. A program takes COLUMNS columns of one head.
    """
    row, head, first_column = locate(HV, V, COLUMNS)
    key_head = head // (HV // H)
    lanes, columns = tl.arange(0, PADDED_K), first_column + tl.arange(0, COLUMNS)
    tile = (head * K + lanes[:, None]) * V + columns[None, :]
    in_tile = (lanes[:, None] < K) & (columns[None, :] < V)
    q_ptr += row * q_b + key_head * q_h + lanes * q_d
    k_ptr += row * k_b + key_head * k_h + lanes * k_d
    v_ptr += row * v_b + head * v_h + columns * v_d
    g_ptr += row * g_b + head * g_h
    beta_ptr += row * beta_b + head * beta_h

    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    state = tl.zeros((PADDED_K, COLUMNS), tl.float32)
    if old_ptr is not None:
        state = tl.load(old_ptr + row * old_stride + tile, in_tile, other=0.0).to(tl.float32)
    for t in range(1 if SINGLE else T):
        q = tl.load(q_ptr + t * q_t, lanes < K, other=0.0).to(tl.float32)
        k = tl.load(k_ptr + t * k_t, lanes < K, other=0.0).to(tl.float32)
        v = tl.load(v_ptr + t * v_t, columns < V, other=0.0)
        g = tl.load(g_ptr + t * g_t).to(tl.float32)
        beta = tl.load(beta_ptr + t * beta_t).to(tl.float32)
        factors = scalar_qk_factors(q, k, scale, L2_NORM)
        # Joined, both products cross between the warps at once.
        products = tl.sum(tl.join(state * k[:, None], state * q[:, None]), axis=0)
        state_k, state_q = tl.split(products)
        delta, out = delta_and_output(state_k, state_q, v, factors, g, beta)
        state = tl.fma(state, tl.exp(g), k[:, None] * (delta * factors[1])[None, :])
        tl.store(out_ptr + ((row * T + t) * HV + head) * V + columns, out, columns < V)
    tl.store(new_ptr + row * HV * K * V + tile, state, in_tile)
