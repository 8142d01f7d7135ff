"""The gates and the update of the state, in Triton.

Vectors along K are held as *chunks*: a tuple of [rows, CHUNK] tiles that lie side by side.
A dot product first adds the chunks inside each thread and only then crosses threads, which
saves most of the shuffles. It also fixes the order of summation, because the kernels are
compiled without implicit FMA contraction and spell out each `tl.fma`.
"""

import triton
import triton.language as tl


@triton.jit
def locate(HV: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """(row of the batch, value head, first row of S) of a program that takes ROWS rows of S."""
    PARTS: tl.constexpr = (V + ROWS - 1) // ROWS
    program = tl.program_id(0).to(tl.uint32)  # unsigned division is shorter
    head = (program // PARTS % HV).to(tl.int32)
    first_row = (program % PARTS).to(tl.int32) * ROWS
    if V % ROWS != 0:
        # Adds 0. It hides the shift from Triton 3.6's vectoriser: see _MISCOMPILED in launch.py.
        first_row += tl.num_programs(1) - 1
    return (program // (PARTS * HV)).to(tl.int64), head, first_row


@triton.jit
def is_live(slot: tl.tensor, first_slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    # Without the `where`, Triton 3.9's interpreter broadcasts the result as an integer.
    return tl.where((slot >= first_slot) & (slot < slots), True, False)


@triton.jit
def is_set(flag_ptr: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(flag_ptr) != 0, True, False)


@triton.jit
def load_chunks(
    row_ptr: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    CHUNK: tl.constexpr = columns.shape[len(columns.shape) - 1]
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
    return tl.sum(total, axis=-1, keep_dims=True)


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
    """(g, beta) = (-exp(A_log) softplus(a + dt_bias), sigmoid(b)). The decay is exp(g)."""
    rate = softplus(a.to(tl.float32) + dt_bias.to(tl.float32))
    return -tl.exp(A_log.to(tl.float32)) * rate, tl.sigmoid(b.to(tl.float32))


@triton.jit
def state_decay(g: tl.tensor) -> tl.tensor:
    """exp(g), rounded correctly near 1: the GPU's errs to one side, and a state adds that up."""
    series = tl.full(g.shape, 1.0, tl.float32)
    for power in tl.static_range(5, 0, -1):
        series = tl.fma(series, g * (1.0 / power), 1.0)
    return tl.where(tl.abs(g) < 1 / 16, series, tl.exp(g))


@triton.jit
def _factors(
    q_dot_q: tl.tensor,
    k_dot_k: tl.tensor,
    k_dot_q: tl.tensor,
    scale: tl.tensor,
    L2_NORM: tl.constexpr,
) -> tl.tuple:
    if L2_NORM:
        q_factor = tl.rsqrt(q_dot_q + 1e-6) * scale
        k_factor = tl.rsqrt(k_dot_k + 1e-6)
    else:
        q_factor = scale
        k_factor = 1.0
    return q_factor, k_factor, k_dot_q


@triton.jit
def qk_factors(q: tl.tuple, k: tl.tuple, scale: tl.tensor, L2_NORM: tl.constexpr) -> tl.tuple:
    """The factors that scale the raw q and k, and the raw k.q, for each row of the chunks."""
    return _factors(dot(q, q), dot(k, k), dot(k, q), scale, L2_NORM)


@triton.jit
def warp_qk_factors(q: tl.tuple, k: tl.tuple, scale: tl.tensor, L2_NORM: tl.constexpr) -> tl.tuple:
    """The same as scalars, from flat chunks no wider than a warp: each warp sums by itself."""
    return _factors(tl.sum(dot(q, q)), tl.sum(dot(k, k)), tl.sum(dot(k, q)), scale, L2_NORM)


@triton.jit
def scalar_qk_factors(
    q: tl.tensor, k: tl.tensor, scale: tl.tensor, L2_NORM: tl.constexpr
) -> tl.tuple:
    """The same from flat vectors. Scalars have no layout that Triton might have to convert."""
    q, k = q.to(tl.float32), k.to(tl.float32)
    products = tl.join(tl.join(q * q, k * k), tl.join(k * q, k * q))
    squares, mixed = tl.split(tl.sum(products, axis=0))  # one exchange between warps, not three
    q_dot_q, k_dot_k = tl.split(squares)
    return _factors(q_dot_q, k_dot_k, tl.split(mixed)[0], scale, L2_NORM)


@triton.jit
def delta_and_output(
    state_k: tl.tensor,
    state_q: tl.tensor,
    v: tl.tensor,
    factors: tl.tuple,
    g: tl.tensor,
    beta: tl.tensor,
) -> tl.tuple:
    """(delta, o) in fp32, from the old state's products with the raw k and q.

        delta = beta (v - decay S k)     o = S' q = decay S q + delta (k.q)

    Taking o from the old state lets both products with S run in one pass.
    """
    q_factor, k_factor, k_dot_q = factors
    decay = tl.exp(g)
    delta = beta * tl.fma(-decay * k_factor, state_k, v.to(tl.float32))
    return delta, tl.fma(delta, k_factor * k_dot_q, decay * state_q) * q_factor


@triton.jit
def delta_update(
    state: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tensor,
    factors: tl.tuple,
    g: tl.tensor,
    beta: tl.tensor,
) -> tl.tuple:
    """(S', o) for some rows of S, with S' = decay S + delta k^T. `q` and `k` are raw."""
    delta, out = delta_and_output(dot(state, k), dot(state, q), v, factors, g, beta)
    decay, gain = state_decay(g), delta * factors[1]
    updated: tl.tuple = ()
    for i in tl.static_range(len(state)):
        updated += (tl.fma(state[i].to(tl.float32), decay, gain * k[i].to(tl.float32)),)
    return updated, out
