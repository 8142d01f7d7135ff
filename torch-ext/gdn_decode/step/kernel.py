"""The kernel of a layer's whole decode step."""

import triton
import triton.language as tl

from ..delta_rule.conv import convolve, load_weights, load_window, shift_history
from ..delta_rule.recurrence import (
    delta_update,
    gates,
    is_live,
    is_set,
    load_chunks,
    locate,
    scalar_qk_factors,
    store_chunks,
)
from ..overlap import await_previous_kernel


@triton.jit
def _columns_of(x: tl.tensor) -> tl.tuple:
    """[CHUNK, N] -> its N columns in order, each as [1, CHUNK]. N is a power of two."""
    CHUNK: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    columns: tl.tuple = ()
    if N == 2:
        left, right = tl.split(x)
        columns += (left[None, :], right[None, :])
    else:
        even, odd = tl.split(tl.reshape(x, (CHUNK, N // 2, 2)))
        evens, odds = _columns_of(even), _columns_of(odd)
        for i in tl.static_range(N // 2):
            columns += (evens[i], odds[i])
    return columns


@triton.jit
def _as_chunks(q: tl.tensor, k: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """Flat vectors -> (q's chunks, k's chunks). Joined, they cross between threads only once."""
    N: tl.constexpr = q.shape[0] // CHUNK
    both = tl.permute(tl.reshape(tl.join(q, k), (N, CHUNK, 2)), (1, 2, 0))
    chunks = _columns_of(tl.reshape(both, (CHUNK, 2 * N)))
    q_chunks: tl.tuple = ()
    k_chunks: tl.tuple = ()
    for i in tl.static_range((K + CHUNK - 1) // CHUNK):
        q_chunks += (chunks[i],)
        k_chunks += (chunks[N + i],)
    return q_chunks, k_chunks


@triton.jit(
    do_not_specialize=[
        *("a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "out_ptr", "indices_ptr", "z_ptr"),
        *("norm_weight_ptr", "arrivals_ptr", "a_stride", "b_stride", "out_stride", "z_stride"),
        *("indices_stride", "first_slot", "slots", "initial_ptr", "initial_stride"),
    ]
)
def gdn_decode_step_kernel(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    history_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    z_ptr: tl.tensor | None,
    norm_weight_ptr: tl.tensor | None,
    arrivals_ptr: tl.tensor | None,
    initial_ptr: tl.tensor | None,
    scale: tl.float32,
    norm_eps: tl.float32,
    qkv_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    state_stride: tl.int64,
    out_stride: tl.int64,
    indices_stride: tl.int64,
    history_stride: tl.int64,
    z_stride: tl.int64,
    initial_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,  # strides: (channel, tap)
    WEIGHTS: tl.constexpr,
    SILU_GATE: tl.constexpr,
    CHUNK: tl.constexpr,
    PADDED_K: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """q, k, v = SiLU(conv(history, qkv));  history <- its newer entries, then qkv
    S <- decay S + beta (v - decay S k) k^T;  o = S q;  out = o / rms(o) * norm_weight * gate(z)

    qkv [B, D]    history [slots, D, >= WIDTH - 1]    weight [D, WIDTH]    bias [D]
    a, b [B, HV]  A_log, dt_bias [HV]    indices [B]  state [slots, HV, V, K]
    z, out [B, HV, V]    norm_weight [V]    arrivals [B, H]

    A program takes ROWS rows of a value head: all of them, if there is a norm. The programs of a
    key head all read its q and k history, so they count themselves in `arrivals`, and the last
    one shifts it. Nobody waits.
    """
    token, head, first_row = locate(HV, V, ROWS)
    SHARERS: tl.constexpr = HV // H * ((V + ROWS - 1) // ROWS)
    key_head = head // (HV // H)
    lanes, rows = tl.arange(0, PADDED_K), first_row + tl.arange(0, ROWS)
    columns = tl.arange(0, CHUNK)[None, :]
    # Each of these has an entry for q, k and v.
    channels = key_head * K + lanes, (H + key_head) * K + lanes, 2 * H * K + head * V + rows
    masks = lanes < K, lanes < K, rows < V
    inputs: tl.tuple = ()
    weights: tl.tuple = ()
    windows: tl.tuple = ()

    if DEPENDENT_LAUNCH and not PREFETCH:
        await_previous_kernel()
    slot = tl.load(indices_ptr + token * indices_stride).to(tl.int64)
    live = is_live(slot, first_slot, slots)
    resumes = live
    if initial_ptr is not None:
        resumes &= is_set(initial_ptr + token * initial_stride)
    state_ptr += slot * state_stride + (head * V + rows[:, None]) * K
    history_ptr += slot * history_stride
    if PREFETCH:
        state = load_chunks(state_ptr, resumes & (rows[:, None] < V), columns, K)
        await_previous_kernel()

    # First what does not wait for the slot's number.
    for i in tl.static_range(3):
        inputs += (tl.load(qkv_ptr + token * qkv_stride + channels[i], masks[i], other=0.0),)
        weights += (load_weights(weight_ptr, bias_ptr, channels[i], masks[i], WEIGHTS, WIDTH),)
    a = tl.load(a_ptr + token * a_stride + head)
    b = tl.load(b_ptr + token * b_stride + head)
    A_log, dt_bias = tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head)
    if z_ptr is not None:
        z = tl.load(z_ptr + token * z_stride + head * V + rows, rows < V)
        norm_weight = tl.load(norm_weight_ptr + rows, rows < V)
    for i in tl.static_range(3):
        windows += (
            load_window(history_ptr, channels[i], resumes & masks[i], inputs[i], HISTORY, WIDTH),
        )
    if not PREFETCH:
        state = load_chunks(state_ptr, resumes & (rows[:, None] < V), columns, K)

    out_ptr += token * out_stride + head * V + rows
    if live:
        g, beta = gates(a, b, A_log, dt_bias)
        q, k = convolve(windows[0], weights[0]), convolve(windows[1], weights[1])
        v = convolve(windows[2], weights[2])[:, None]
        factors = scalar_qk_factors(q, k, scale, True)
        # Past this barrier the q and k history has been used, not only asked for, by every
        # thread. So the count needs no fence.
        tl.debug_barrier()
        if SHARERS > 1:
            arrivals_ptr += token * H + key_head
            # One lane of a vector, as a scalar's result would be waited for at once.
            earlier = tl.atomic_add(arrivals_ptr + 0 * lanes, 1, lanes == 0, sem="relaxed")
        shift_history(history_ptr, channels[2], masks[2], windows[2], HISTORY)

        q_chunks, k_chunks = _as_chunks(q, k, K, CHUNK)
        updated, column = delta_update(state, q_chunks, k_chunks, v, factors, g, beta)
        store_chunks(state_ptr, rows[:, None] < V, columns, K, updated)
        out = tl.sum(column, axis=1)
        if z_ptr is not None:
            gate = tl.sigmoid(z.to(tl.float32))
            if SILU_GATE:
                gate *= z.to(tl.float32)
            gate *= norm_weight.to(tl.float32)
            out *= tl.rsqrt(tl.sum(out * out) / V + norm_eps) * gate
        tl.store(out_ptr, out, rows < V)

        last = True
        if SHARERS > 1:
            last = tl.sum(tl.where(lanes == 0, earlier, 0)) == SHARERS - 1
            tl.store(arrivals_ptr, 0, last)
        if last:
            for i in tl.static_range(2):
                shift_history(history_ptr, channels[i], masks[i], windows[i], HISTORY)
    else:
        tl.store(out_ptr, 0.0, rows < V)
