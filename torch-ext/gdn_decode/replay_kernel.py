"""The kernel of a decode step with deferred writes.

The slot holds a checkpoint S0. The tokens since then lie in rings, as their delta d_j, their
normalised key k_j and their log decay g_j, so that the true state is

    S = G S0 + sum_j w_j d_j k_j^T      G = exp(sum of g)      w_j = exp(sum of g after j)
"""

import triton
import triton.language as tl

from .halves import load_joined, store_split
from .recurrence import (
    await_previous_kernel,
    delta_and_output,
    delta_update,
    dot,
    gates,
    is_live,
    load_chunks,
    locate,
    scalar_qk_factors,
    store_chunks,
)


@triton.jit
def _load_decays(g_ptr: tl.tensor, position: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    entries = tl.arange(0, RING)[None, :]
    return tl.load(g_ptr + entries, entries < position, other=0.0)


@triton.jit
def _weights(decays: tl.tensor) -> tl.tuple:
    """(G, w [RING, 1]). Each sum stands alone: a difference of sums would cancel."""
    entries = tl.arange(0, decays.shape[1])
    later = tl.where(entries[None, :] > entries[:, None], decays, 0.0)
    return tl.exp(tl.sum(tl.sum(decays, 1))), tl.exp(tl.sum(later, 1, keep_dims=True))


@triton.jit
def _gates_and_factors(token: tl.tuple, L2_NORM: tl.constexpr) -> tl.tuple:
    q, k, _, gate_inputs, scale = token
    g, beta = gates(*gate_inputs)
    return scalar_qk_factors(q, k, scale, L2_NORM), g, beta


@triton.jit
def _append_key_and_decay(
    rings: tl.tuple,
    position: tl.tensor,
    duties: tl.tuple,
    k: tl.tensor,
    g: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Others read only the entries before `position`, so this races with nobody."""
    _, k_ring_ptr, g_ring_ptr = rings
    _, writes_key, writes_decay = duties
    lanes = tl.arange(0, k.shape[0])
    tl.store(k_ring_ptr + position * K + lanes, k, writes_key & (lanes < K))
    tl.store(g_ring_ptr + position, g, writes_decay)


@triton.jit
def _plain_step(
    token: tl.tuple,
    state_ptr: tl.tensor,
    rings: tl.tuple,
    out_ptr: tl.tensor,
    position: tl.tensor,
    duties: tl.tuple,
    first_row: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    SPLIT: tl.constexpr,
    RING: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """S x = G S0 x + sum_j w_j (k_j.x) d_j for x = k and q, so S itself is never formed."""
    q_ptr, k_ptr, v_ptr = token[2]
    d_ring_ptr, k_ring_ptr, g_ring_ptr = rings
    rows = first_row + tl.arange(0, ROWS)
    columns = tl.arange(0, CHUNK)[None, :]
    entries = tl.arange(0, RING)[:, None]
    held = entries < position

    decays = _load_decays(g_ring_ptr, position, RING)
    keys = load_chunks(k_ring_ptr + entries * K, held, columns, K)
    deltas = tl.load(d_ring_ptr + entries * V + rows, held & (rows < V), other=0.0)
    q, k = load_chunks(q_ptr, True, columns, K), load_chunks(k_ptr, True, columns, K)
    v = tl.load(v_ptr + rows, rows < V)
    if SPLIT:
        row_ptr = state_ptr.to(tl.pointer_type(tl.bfloat16)) + rows[:, None] * 2 * K
    else:
        row_ptr = state_ptr + rows[:, None] * K
    state = load_chunks(row_ptr, rows[:, None] < V, columns, K)
    tl.debug_barrier()  # or ptxas delays loads to save registers, at a round trip each

    factors, g, beta = _gates_and_factors(token, L2_NORM)
    _append_key_and_decay(rings, position, duties, token[1].to(tl.float32) * factors[1], g, K)
    G, w = _weights(decays)
    # Products with k and q are joined wherever they cross between warps.
    shares = tl.join(w * dot(keys, k), w * dot(keys, q))
    recent = tl.sum(shares * tl.join(deltas, deltas).to(tl.float32), 0)
    old = tl.join(tl.sum(dot(state, k), 1), tl.sum(dot(state, q), 1))
    state_k, state_q = tl.split(tl.fma(G, old, recent))
    delta, out = delta_and_output(state_k, state_q, v, factors, g, beta)
    tl.store(out_ptr + rows, out, rows < V)
    tl.store(d_ring_ptr + position * V + rows, delta, duties[0] & (rows < V))


@triton.jit
def _first_split_step(
    token: tl.tuple,
    state_ptr: tl.tensor,
    rings: tl.tuple,
    out_ptr: tl.tensor,
    flush: tl.tensor,
    duties: tl.tuple,
    first_row: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The rings are empty and the slot is ordinary fp32. Split it, unless this is a flush."""
    columns = tl.arange(0, K)[None, :]
    q, k, v_ptr = (token[0][None, :],), (token[1][None, :],), token[2][2]
    factors, g, beta = _gates_and_factors(token, L2_NORM)
    _append_key_and_decay(rings, 0, duties, token[1].to(tl.float32) * factors[1], g, K)
    for start in range(0, ROWS, TILE):
        rows = first_row + start + tl.arange(0, TILE)[:, None]
        state = load_chunks(state_ptr + rows * K, rows < V, columns, K)
        v = tl.load(v_ptr + rows, rows < V)
        tl.debug_barrier()  # a thread's halves land on other threads' values
        if flush:
            updated, out = delta_update(state, q, k, v, factors, g, beta)
            store_chunks(state_ptr + rows * K, rows < V, columns, K, updated)
        else:
            halves_ptr = state_ptr.to(tl.pointer_type(tl.int16)) + rows * 2 * K
            store_split(halves_ptr, rows < V, columns, K, state[0])
            delta, out = delta_and_output(dot(state, k), dot(state, q), v, factors, g, beta)
            tl.store(rings[0] + rows, delta, rows < V)
        tl.store(out_ptr + rows, out, rows < V)


@triton.jit
def _outer_products(weighted: tl.tensor, keys: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """fp32 [RING, rows] and [RING, K] -> the sum of their rows' outer products, [rows, K]."""
    if keys.dtype == tl.float16:
        # In two parts, so that the tensor cores add no rounding to the ring's own.
        high = weighted.to(tl.float16)
        low = (weighted - high.to(tl.float32)).to(tl.float16)
        total = tl.dot(tl.trans(high), keys, tl.dot(tl.trans(low), keys))
    else:
        total = tl.dot(tl.trans(weighted), keys.to(tl.float32), input_precision=PRECISION)
    return total


@triton.jit
def _flush(
    token: tl.tuple,
    state_ptr: tl.tensor,
    rings: tl.tuple,
    out_ptr: tl.tensor,
    position: tl.tensor,
    first_row: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    SPLIT: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Form S, take an ordinary step from it, and store that as the new checkpoint."""
    q, k, v_ptr = (token[0][None, :],), (token[1][None, :],), token[2][2]
    d_ring_ptr, k_ring_ptr, g_ring_ptr = rings
    columns = tl.arange(0, PADDED_K)[None, :]
    entries = tl.arange(0, RING)[:, None]
    held = entries < position
    decays = _load_decays(g_ring_ptr, position, RING)
    keys = load_chunks(k_ring_ptr + entries * K, held, columns, K)[0]
    factors, g, beta = _gates_and_factors(token, L2_NORM)
    G, w = _weights(decays)
    for start in range(0, ROWS, TILE):
        tile = first_row + start + tl.arange(0, TILE)
        rows = tile[:, None]
        deltas = tl.load(d_ring_ptr + entries * V + tile, held & (tile < V), other=0.0)
        v = tl.load(v_ptr + rows, rows < V)
        if SPLIT:
            halves_ptr = state_ptr.to(tl.pointer_type(tl.int16)) + rows * 2 * K
            checkpoint = load_joined(halves_ptr, rows < V, columns, K)
        else:
            checkpoint = load_chunks(state_ptr + rows * K, rows < V, columns, K)[0]
        tl.debug_barrier()  # a thread's values land on other threads' halves
        recent = _outer_products(w * deltas.to(tl.float32), keys, PRECISION)
        state = tl.fma(G, checkpoint.to(tl.float32), recent)
        updated, out = delta_update((state,), q, k, v, factors, g, beta)
        store_chunks(state_ptr + rows * K, rows < V, columns, K, updated)
        tl.store(out_ptr + rows, out, rows < V)


@triton.jit(
    do_not_specialize=[
        *("a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "g_ring_ptr", "out_ptr", "indices_ptr"),
        *("position_ptr", "flush_ptr", "a_stride", "b_stride", "g_ring_stride", "out_stride"),
        *("indices_stride", "position_stride", "flush_stride", "first_slot", "slots"),
    ]
)
def gdn_decode_replay_kernel(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    d_ring_ptr: tl.tensor,
    k_ring_ptr: tl.tensor,
    g_ring_ptr: tl.tensor,
    out_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    position_ptr: tl.tensor,
    flush_ptr: tl.tensor,
    scale: tl.float32,
    qkv_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    state_stride: tl.int64,
    d_ring_stride: tl.int64,
    k_ring_stride: tl.int64,
    g_ring_stride: tl.int64,
    out_stride: tl.int64,
    indices_stride: tl.int64,
    position_stride: tl.int64,
    flush_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    L: tl.constexpr,
    L2_NORM: tl.constexpr,
    HALF_READS: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """d = beta (v - decay S k);  out = (decay S + d k^T) q
    then, on a flush, S0 <- decay S + d k^T; otherwise rings[position] <- (d, k, g)

    qkv [B, 2*H*K + HV*V]    a, b [B, HV]    A_log, dt_bias [HV]    out [B, HV, V]
    state [slots, HV, V, K]  indices, position, flush [B]
    d_ring [slots, HV, L, V] k_ring [slots, H, L, K]    g_ring [slots, HV, L]

    A program takes ROWS rows of one head. With HALF_READS, a slot is split (halves.py) exactly
    while its rings hold something.
    """
    row, head, first_row = locate(HV, V, ROWS)
    key_head = head // (HV // H)
    qkv_ptr += row * qkv_stride
    q_ptr, k_ptr = qkv_ptr + key_head * K, qkv_ptr + (H + key_head) * K
    lanes = tl.arange(0, PADDED_K)

    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    slot = tl.load(indices_ptr + row * indices_stride).to(tl.int64)
    position = tl.load(position_ptr + row * position_stride)
    position = tl.minimum(tl.maximum(position, 0), L).to(tl.int32)
    flush = tl.load(flush_ptr + row * flush_stride) != 0
    a = tl.load(a_ptr + row * a_stride + head)
    b = tl.load(b_ptr + row * b_stride + head)
    token = (
        tl.load(q_ptr + lanes, lanes < K, other=0.0),
        tl.load(k_ptr + lanes, lanes < K, other=0.0),
        (q_ptr, k_ptr, qkv_ptr + 2 * H * K + head * V),
        (a, b, tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head)),
        scale,
    )
    state_ptr += slot * state_stride + head * V * K
    rings = (
        d_ring_ptr + slot * d_ring_stride + head * L * V,
        k_ring_ptr + slot * k_ring_stride + key_head * L * K,
        g_ring_ptr + slot * g_ring_stride + head * L,
    )
    out_ptr += row * out_stride + head * V
    # Whether this program appends to each ring. `where`: see is_live.
    appends = tl.where((position < L) & (not flush), True, False)
    writes_decay = appends & (first_row == 0)
    duties = appends, tl.where(writes_decay & (head % (HV // H) == 0), True, False), writes_decay

    if not is_live(slot, first_slot, slots):
        rows = first_row + tl.arange(0, ROWS)
        tl.store(out_ptr + rows, 0.0, rows < V)
    elif HALF_READS and position == 0:
        _first_split_step(
            token, state_ptr, rings, out_ptr, flush, duties, first_row, K, V, L2_NORM, TILE, ROWS
        )
    elif flush:
        _flush(
            token, state_ptr, rings, out_ptr, position, first_row,
            K, V, L2_NORM, HALF_READS, RING, PADDED_K, TILE, ROWS, PRECISION,
        )  # fmt: skip
    else:
        _plain_step(
            token, state_ptr, rings, out_ptr, position, duties, first_row,
            K, V, L2_NORM, HALF_READS, RING, CHUNK, ROWS,
        )  # fmt: skip
