"""The kernel of a decode step with deferred writes. Its entries are plain (rings/entries.py)."""

import triton
import triton.language as tl

from ..delta_rule.recurrence import (
    delta_and_output,
    delta_update,
    dot,
    gates,
    is_live,
    load_chunks,
    locate,
    store_chunks,
    warp_qk_factors,
)
from ..overlap import await_previous_kernel
from ..rings.entries import append_key_and_decay, exact_dot, load_decays, load_entries, weights
from ..rings.halves import load_joined, store_split
from .balance import load_plan, take_turn

_WARP = tl.constexpr(32)


@triton.jit
def _gates_and_factors(token: tl.tuple, L2_NORM: tl.constexpr) -> tl.tuple:
    q, k, _, gate_inputs, scale = token
    g, beta = gates(*gate_inputs)
    return warp_qk_factors(q, k, scale, L2_NORM), g, beta


@triton.jit
def _plain_step(
    token: tl.tuple,
    state_ptr: tl.tensor,
    rings: tl.tuple,
    out_ptr: tl.tensor,
    position: tl.tensor,
    writes: tl.tuple,
    first_row: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    SPLIT: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """S x = G S0 x + sum_j w_j (k_j.x) d_j for x = k and q, so S itself is never formed."""
    q_ptr, k_ptr, v_ptr = token[2]
    d_ring_ptr, k_ring_ptr, g_ring_ptr = rings
    writes_delta, _, _ = writes
    rows = first_row + tl.arange(0, ROWS)
    columns = tl.arange(0, PADDED_K)[None, :]
    is_k = tl.arange(0, 2) == 0
    if SPLIT:
        row_ptr = state_ptr.to(tl.pointer_type(tl.bfloat16)) + rows[:, None] * 2 * K
    else:
        row_ptr = state_ptr + rows[:, None] * K
    # Tensor cores multiply two 16-bit values of one type without rounding. Others take FMAs.
    stored: tl.constexpr = row_ptr.dtype.element_ty
    TENSOR_CORES: tl.constexpr = stored != tl.float32 and stored == q_ptr.dtype.element_ty

    decays = load_decays(g_ring_ptr, position, RING)
    v = tl.load(v_ptr + rows, rows < V)
    if not TENSOR_CORES:
        chunk = tl.arange(0, CHUNK)[None, :]
        q, k = load_chunks(q_ptr, True, chunk, K), load_chunks(k_ptr, True, chunk, K)
        state = load_chunks(row_ptr, rows[:, None] < V, chunk, K)
    kq = tl.zeros((2, PADDED_K), q_ptr.dtype.element_ty)
    keys = tl.zeros((RING, PADDED_K), k_ring_ptr.dtype.element_ty)
    deltas = tl.zeros((RING, ROWS), d_ring_ptr.dtype.element_ty)
    # Always true. Triton moves an operand to shared memory right after the statement that makes
    # it, and without this block each load would wait for the one before.
    tile = tl.zeros((ROWS, PADDED_K), stored)
    if position >= 0:
        kq = tl.load(q_ptr + tl.where(is_k, H * K, 0)[:, None] + columns, columns < K, other=0.0)
        keys = load_entries(k_ring_ptr, position, columns, K, RING)
        deltas = load_entries(d_ring_ptr, position, rows[None, :], V, RING)
        if TENSOR_CORES:
            tile = load_chunks(row_ptr, rows[:, None] < V, columns, K)[0]
    tl.debug_barrier()  # or ptxas delays loads to save registers, at a round trip each

    factors, g, beta = _gates_and_factors(token, L2_NORM)
    q_factor, k_factor, k_dot_q = factors
    append_key_and_decay(rings, position, writes, token[1], k_factor, g, K)
    G, w = weights(decays)
    normalising = tl.where(is_k, k_factor, q_factor)
    shares = w * exact_dot(keys, tl.trans(kq.to(tl.float32) * normalising[:, None]), PRECISION)
    recent = exact_dot(tl.trans(deltas), shares, PRECISION)
    if TENSOR_CORES:
        old = exact_dot(tile, tl.trans(kq), PRECISION)
    else:
        old = tl.join(tl.sum(dot(state, k), 1), tl.sum(dot(state, q), 1))
    state_k, state_q = tl.split(tl.fma(G * normalising[None, :], old, recent))
    scaled = 1.0, 1.0, k_dot_q * k_factor * q_factor
    delta, out = delta_and_output(state_k, state_q, v, scaled, g, beta)
    tl.store(out_ptr + rows, out, rows < V)
    tl.store(d_ring_ptr + position * V + rows, delta, writes_delta & (rows < V))


@triton.jit
def _first_split_step(
    token: tl.tuple,
    state_ptr: tl.tensor,
    rings: tl.tuple,
    out_ptr: tl.tensor,
    flush: tl.tensor,
    writes: tl.tuple,
    tiles: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The rings are empty and the slot is ordinary fp32. Split it, unless this is a flush."""
    q_ptr, k_ptr, v_ptr = token[2]
    columns = tl.arange(0, K)[None, :]
    q, k = load_chunks(q_ptr, True, columns, K), load_chunks(k_ptr, True, columns, K)
    factors, g, beta = _gates_and_factors(token, L2_NORM)
    append_key_and_decay(rings, 0, writes, token[1], factors[1], g, K)
    for start in range(tiles[0], tiles[1], tiles[2]):
        rows = tl.multiple_of(start, TILE) + tl.arange(0, TILE)[:, None]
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
def _flush(
    token: tl.tuple,
    state_ptr: tl.tensor,
    rings: tl.tuple,
    out_ptr: tl.tensor,
    position: tl.tensor,
    tiles: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    SPLIT: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Form S, take an ordinary step from it, and store that as the new checkpoint."""
    q_ptr, k_ptr, v_ptr = token[2]
    d_ring_ptr, k_ring_ptr, g_ring_ptr = rings
    columns = tl.arange(0, PADDED_K)[None, :]
    decays = load_decays(g_ring_ptr, position, RING)
    keys = load_entries(k_ring_ptr, position, columns, K, RING)
    q, k = load_chunks(q_ptr, True, columns, K), load_chunks(k_ptr, True, columns, K)
    factors, g, beta = _gates_and_factors(token, L2_NORM)
    G, w = weights(decays)
    for start in range(tiles[0], tiles[1], tiles[2]):
        tile = tl.multiple_of(start, TILE) + tl.arange(0, TILE)
        rows = tile[:, None]
        deltas = load_entries(d_ring_ptr, position, tile[None, :], V, RING)
        v = tl.load(v_ptr + rows, rows < V)
        if SPLIT:
            halves_ptr = state_ptr.to(tl.pointer_type(tl.int16)) + rows * 2 * K
            checkpoint = load_joined(halves_ptr, rows < V, columns, K)
        else:
            checkpoint = load_chunks(state_ptr + rows * K, rows < V, columns, K)[0]
        tl.debug_barrier()  # a thread's values land on other threads' halves
        recent = exact_dot(tl.trans(w * deltas.to(tl.float32)), keys, PRECISION)
        state = tl.fma(G, checkpoint.to(tl.float32), recent)
        updated, out = delta_update((state,), q, k, v, factors, g, beta)
        store_chunks(state_ptr + rows * K, rows < V, columns, K, updated)
        # Flat: for gfx950, Triton before 3.8 fails on storing one column of a product.
        tl.store(out_ptr + tile, tl.sum(out, axis=1), tile < V)


@triton.jit(
    do_not_specialize=[
        *("a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "g_ring_ptr", "out_ptr", "indices_ptr"),
        *("position_ptr", "flush_ptr", "a_stride", "b_stride", "g_ring_stride", "out_stride"),
        *("indices_stride", "position_stride", "flush_stride", "first_slot", "slots"),
        *("batch", "spare"),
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
    batch: tl.int32,
    spare: tl.int32,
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
    BALANCED: tl.constexpr,
) -> None:
    """d = beta (v - decay S k);  out = (decay S + d k^T) q
    then, on a flush, S0 <- decay S + d k^T; otherwise rings[position] <- (d, k, g)

    qkv [B, 2*H*K + HV*V]    a, b [B, HV]    A_log, dt_bias [HV]    out [B, HV, V]
    state [slots, HV, V, K]  indices, position, flush [B]
    d_ring [slots, HV, L, V] k_ring [slots, H, L, K]    g_ring [slots, HV, L]

    A program takes ROWS rows of one head, or with BALANCED a share of them (balance.py). With
    HALF_READS, a slot is split (rings/halves.py) exactly while its rings hold something.
    """
    turn, head, first_row = locate(HV, V, ROWS)
    key_head = head // (HV // H)
    lanes = tl.arange(0, _WARP)
    per_row = (
        (indices_ptr, indices_stride),
        (position_ptr, position_stride),
        (flush_ptr, flush_stride),
    )

    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    if BALANCED:
        sizes = batch, spare, first_slot, slots
        row, slot, position, flush, share = take_turn(
            turn, per_row, sizes, L, ROWS // TILE, HALF_READS
        )
        if row < 0:
            return
    else:
        row, share = turn, (0, 1)
        slot, position, flush = load_plan(row, True, per_row, L)
    tiles = first_row + share[0] * TILE, first_row + ROWS, share[1] * TILE

    qkv_ptr += row * qkv_stride
    q_ptr, k_ptr = qkv_ptr + key_head * K, qkv_ptr + (H + key_head) * K
    a = tl.load(a_ptr + row * a_stride + head)
    b = tl.load(b_ptr + row * b_stride + head)
    token = (
        load_chunks(q_ptr, True, lanes, K),
        load_chunks(k_ptr, True, lanes, K),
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
    writes_delta = tl.where((position < L) & (not flush), True, False)
    writes_decay = writes_delta & (tiles[0] == 0)
    writes_key = tl.where(writes_decay & (head % (HV // H) == 0), True, False)
    writes = writes_delta, writes_key, writes_decay

    if not is_live(slot, first_slot, slots):
        rows = first_row + tl.arange(0, ROWS)
        tl.store(out_ptr + rows, 0.0, rows < V)
    elif HALF_READS and position == 0:
        _first_split_step(
            token, state_ptr, rings, out_ptr, flush, writes, tiles, K, V, L2_NORM, TILE
        )
    elif flush:
        _flush(
            token, state_ptr, rings, out_ptr, position, tiles,
            K, V, L2_NORM, HALF_READS, RING, PADDED_K, TILE, PRECISION,
        )  # fmt: skip
    else:
        _plain_step(
            token, state_ptr, rings, out_ptr, position, writes, first_row,
            H, K, V, L2_NORM, HALF_READS, RING, PADDED_K, CHUNK, ROWS, PRECISION,
        )  # fmt: skip
