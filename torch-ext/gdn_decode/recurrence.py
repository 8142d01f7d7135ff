"""The Triton pieces that the kernels share.

Vectors along K are held as *chunks*: a tuple of [rows, CHUNK] tiles that lie side by side.
A dot product first adds the chunks inside each thread and only then crosses threads, which
saves most of the shuffles. It also fixes the order of summation, because the kernels are
compiled without implicit FMA contraction and spell out each `tl.fma`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_previous_kernel() -> None:
    """With a dependent launch, return once the kernel before this one has finished."""
    gdc_wait()
    # Never before the wait: the next kernel may assume that only this one is still running.
    gdc_launch_dependents()


@triton.jit
def is_live(slot: tl.tensor, first_slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    # Without the `where`, Triton 3.9's interpreter broadcasts the result as an integer.
    return tl.where((slot >= first_slot) & (slot < slots), True, False)


@triton.jit
def load_chunks(
    row_ptr: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    CHUNK: tl.constexpr = columns.shape[1]
    chunks: tl.tuple = ()
    for start in tl.static_range(0, K, CHUNK):
        mask = row_mask & (start + columns < K)
        chunks += (tl.load(row_ptr + start + columns, mask=mask, other=0.0),)
    return chunks


@triton.jit
def store_chunks(
    row_ptr: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, K: tl.constexpr, chunks: tl.tuple
) -> None:
    CHUNK: tl.constexpr = columns.shape[1]
    for i in tl.static_range(len(chunks)):
        mask = row_mask & (i * CHUNK + columns < K)
        tl.store(row_ptr + i * CHUNK + columns, chunks[i], mask=mask)


@triton.jit
def dot(x: tl.tuple, y: tl.tuple) -> tl.tensor:
    """Row-wise dot products in fp32, as [rows, 1]."""
    total = x[0].to(tl.float32) * y[0].to(tl.float32)
    for i in tl.static_range(1, len(x)):
        total = tl.fma(x[i].to(tl.float32), y[i].to(tl.float32), total)
    return tl.sum(total, axis=1, keep_dims=True)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log1p(e) with e = exp(-|x|), through log1p(e) = 2 atanh(e / (2 + e)).

    log(1 + e) would round a small e away, and with it the slowest decays. The series'
    argument is at most 1/3, so seven terms reach fp32's precision.
    """
    e = tl.exp(-tl.abs(x))
    t = e / (2.0 + e)
    series = tl.full(x.shape, 2.0 / 13, tl.float32)
    for power in tl.static_range(11, 0, -2):
        series = tl.fma(series, t * t, 2.0 / power)
    return tl.fma(t, series, tl.maximum(x, 0.0))


@triton.jit
def gates(a: tl.tensor, b: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor) -> tl.tuple:
    """(decay, beta) = (exp(-exp(A_log) softplus(a + dt_bias)), sigmoid(b))"""
    rate = softplus(a.to(tl.float32) + dt_bias.to(tl.float32))
    return tl.exp(-tl.exp(A_log.to(tl.float32)) * rate), tl.sigmoid(b.to(tl.float32))


@triton.jit
def qk_factors(q: tl.tuple, k: tl.tuple, scale: tl.tensor, L2_NORM: tl.constexpr) -> tl.tuple:
    """The factors that scale the raw q and k, and the raw k.q."""
    if L2_NORM:
        q_factor = tl.rsqrt(dot(q, q) + 1e-6) * scale
        k_factor = tl.rsqrt(dot(k, k) + 1e-6)
    else:
        q_factor = scale
        k_factor = 1.0
    return q_factor, k_factor, dot(k, q)


@triton.jit
def delta_update(
    state: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tensor,
    factors: tl.tuple,
    decay: tl.tensor,
    beta: tl.tensor,
) -> tl.tuple:
    """(S', o) for some rows of S, in fp32. `q` and `k` are raw; `factors` is from qk_factors.

        delta = beta (v - decay S k)     S' = decay S + delta k^T
        o = S' q = decay S q + delta (k.q)

    Taking o from the old state lets both products with S run in one pass.
    """
    q_factor, k_factor, k_dot_q = factors
    error = tl.fma(-decay * k_factor, dot(state, k), v.to(tl.float32))
    gain = error * (beta * k_factor)
    out = tl.fma(gain, k_dot_q, decay * dot(state, q)) * q_factor
    updated: tl.tuple = ()
    for i in tl.static_range(len(state)):
        updated += (tl.fma(state[i].to(tl.float32), decay, gain * k[i].to(tl.float32)),)
    return updated, out
