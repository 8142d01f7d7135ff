"""The kernel of a layer's whole decode step with deferred writes."""

import triton
import triton.language as tl

from ..delta_rule.conv import convolve, shift_history
from ..delta_rule.fold import copy_head, fold_head
from ..delta_rule.head import (
    arrive,
    as_chunks,
    channels_of,
    load_token,
    load_windows,
    shift_if_last,
)
from ..delta_rule.recurrence import (
    await_previous_kernel,
    delta_and_output,
    dot,
    gates,
    is_live,
    load_chunks,
    locate,
    scalar_qk_factors,
)
from ..delta_rule.rings import (
    FASTEST_DECAY,
    excess,
    load_decays,
    load_entries,
    place,
    power_of_2,
    scaled_decay,
    scaled_weights,
)


@triton.jit
def _load_tile(
    state_ptr: tl.tensor,
    first_row: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    rows = first_row + tl.arange(0, ROWS)[:, None]
    if SPLIT:
        row_ptr = state_ptr.to(tl.pointer_type(tl.bfloat16)) + rows * 2 * K
    else:
        row_ptr = state_ptr + rows * K
    return load_chunks(row_ptr, rows < V, tl.arange(0, CHUNK)[None, :], K)


@triton.jit
def _fetch_into_l2(
    state_ptr: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    SPLIT: tl.constexpr,
    PADDED_K: tl.constexpr,
    PADDED_V: tl.constexpr,
) -> None:
    LINE: tl.constexpr = min(1024 // state_ptr.dtype.element_ty.primitive_bitwidth, PADDED_K)
    PER_ROW: tl.constexpr = PADDED_K // LINE // (2 if SPLIT else 1)
    lines = tl.arange(0, PADDED_V * PER_ROW)
    offsets = tl.minimum(lines // PER_ROW * K + lines % PER_ROW * LINE, V * K - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1];", "=r,l", [state_ptr + offsets], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _from_ring(keys: tl.tensor, w: tl.tensor, deltas: tl.tensor, pair: tl.tensor) -> tl.tensor:
    """sum_j w_j (k_j.x) d_j for both columns x of `pair`, which cross between threads as one."""
    both = tl.split(pair[None, :, :])
    sums: tl.tuple = ()
    for i in tl.static_range(2):
        shares = w * tl.sum(keys.to(tl.float32) * both[i], 1, keep_dims=True)
        sums += (deltas.to(tl.float32) * shares,)
    return tl.sum(tl.join(sums[0], sums[1]), 0)


@triton.jit
def _stacked(tiles: tl.tuple) -> tl.tensor:
    """Tiles of [rows, 2], one below the other. Their number is a power of two."""
    if len(tiles) == 1:
        whole = tiles[0]
    else:
        pairs: tl.tuple = ()
        for i in tl.static_range(0, len(tiles), 2):
            both = tl.permute(tl.join(tiles[i], tiles[i + 1]), (2, 0, 1))
            pairs += (tl.reshape(both, (2 * tiles[0].shape[0], 2)),)
        whole = _stacked(pairs)
    return whole


@triton.jit(
    do_not_specialize=[
        *("a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "g_ring_ptr", "out_ptr", "indices_ptr"),
        *("ages_ptr", "z_ptr", "norm_weight_ptr", "arrivals_ptr", "a_stride", "b_stride"),
        *("g_ring_stride", "out_stride", "indices_stride", "ages_stride", "z_stride"),
        *("first_slot", "slots", "has_norm", "silu_gate"),
    ]
)
def gdn_decode_deferred_kernel(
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
    ages_ptr: tl.tensor,
    history_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    z_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    scale: tl.float32,
    norm_eps: tl.float32,
    qkv_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    state_stride: tl.int64,
    d_ring_stride: tl.int64,
    k_ring_stride: tl.int64,
    g_ring_stride: tl.int64,
    out_stride: tl.int64,
    indices_stride: tl.int64,
    ages_stride: tl.int64,
    history_stride: tl.int64,
    z_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    has_norm: tl.int32,
    silu_gate: tl.int32,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    R: tl.constexpr,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,  # strides: (channel, tap)
    WEIGHTS: tl.constexpr,
    HALF_READS: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    PADDED_V: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    FOLD_ROWS: tl.constexpr,
    MODE: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """q, k, v = SiLU(conv(history, qkv));  history <- its newer entries, then qkv
    S x = G S0 x + sum_j w_j (k_j.x) d_j for x = k and q, so S itself is never formed
    d = beta (v - decay S k);  o = decay S q + d (k.q);  rings[next] <- (d, k, g)
    out = o, or with the norm o / rms(o) * norm_weight * gate(z)
    If the ring held R - 1 entries, S0 <- S and those are dropped.

    qkv [B, D]    history [slots, D, >= WIDTH - 1]    weight [D, WIDTH]    bias [D]
    a, b [B, HV]  A_log, dt_bias [HV]    indices, ages [B]    state [slots, HV, V, K]
    d_ring [slots, HV, R, V]    k_ring [slots, H, R, K]    g_ring [slots, HV, R]
    z, out [B, HV, V]    norm_weight [V]    arrivals [B, H]

    A program takes a whole value head, as an entry's scale and the norm both span one. The
    entries are scaled (delta_rule/rings.py). A new one never lands on one that is being read.
    """
    token, head, _ = locate(HV, PADDED_V, PADDED_V)
    key_head = head // (HV // H)
    lanes, rows = tl.arange(0, PADDED_K), tl.arange(0, PADDED_V)
    channels, masks = channels_of(head, lanes, rows, H, HV, K, V)

    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    slot = tl.load(indices_ptr + token * indices_stride).to(tl.int64)
    age = tl.maximum(tl.load(ages_ptr + token * ages_stride), 0).to(tl.int32)
    qkv_ptr += token * qkv_stride
    inputs, taps = load_token(qkv_ptr, weight_ptr, bias_ptr, channels, masks, WEIGHTS, WIDTH)
    a = tl.load(a_ptr + token * a_stride + head)
    b = tl.load(b_ptr + token * b_stride + head)
    A_log, dt_bias = tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head)
    normed = tl.where(has_norm != 0, True, False)
    z = tl.load(z_ptr + token * z_stride + head * V + rows, (rows < V) & normed, other=0.0)
    norm_weight = tl.load(norm_weight_ptr + rows, (rows < V) & normed, other=0.0)

    out_ptr += token * out_stride + head * V + rows
    if is_live(slot, first_slot, slots):
        count = tl.where(age > 0, (age - 1) % (R - 1) + 1, 0)
        circle = (age - count) % R, R
        history_ptr += slot * history_stride
        state_ptr += slot * state_stride + head * V * K
        d_ring_ptr += slot * d_ring_stride + head * R * V
        k_ring_ptr += slot * k_ring_stride + key_head * R * K
        g_ring_ptr += slot * g_ring_stride + head * R
        if HALF_READS and age == 0:
            copy_head(state_ptr, state_ptr, K, V, True, PADDED_K, FOLD_ROWS)
            tl.debug_barrier()

        windows = load_windows(history_ptr, channels, masks, True, inputs, HISTORY, WIDTH)
        decays = load_decays(g_ring_ptr, count, RING, circle)
        keys = load_entries(k_ring_ptr, count, lanes[None, :], K, RING, circle)
        deltas = load_entries(d_ring_ptr, count, rows[None, :], V, RING, circle)
        if MODE < 4:
            tile = _load_tile(state_ptr, 0, K, V, HALF_READS, ROWS, CHUNK)
        if MODE > 1:
            _fetch_into_l2(state_ptr, K, V, HALF_READS, PADDED_K, PADDED_V)

        # All this runs while the checkpoint is on its way.
        g, beta = gates(a, b, A_log, dt_bias)
        g = tl.where(g < FASTEST_DECAY, FASTEST_DECAY, g)
        q, k = convolve(windows[0], taps[0]), convolve(windows[1], taps[1])
        v = convolve(windows[2], taps[2])
        factors = scalar_qk_factors(q, k, scale, True)
        arrivals_ptr += token * H + key_head
        earlier = arrive(arrivals_ptr, lanes, HV // H)
        shift_history(history_ptr, channels[2], masks[2], windows[2], HISTORY)
        entry, key_scale = place(count, circle), power_of_2(excess(tl.sum(tl.abs(k))))
        leads = tl.where(head % (HV // H) == 0, True, False)
        tl.store(k_ring_ptr + entry * K + lanes, k / key_scale, leads & (lanes < K))
        gate = tl.sigmoid(z.to(tl.float32)) * tl.where(silu_gate != 0, z.to(tl.float32), 1.0)
        gate *= norm_weight.to(tl.float32)
        G, w = scaled_weights(decays, count)
        recent = _from_ring(keys, w, deltas, tl.join(k, q))
        q_chunks, k_chunks = as_chunks(q, k, K, CHUNK)
        shift_if_last(
            arrivals_ptr, earlier, history_ptr, channels, masks, windows, HISTORY, HV // H
        )

        products: tl.tuple = ()
        for first in tl.static_range(0, PADDED_V, ROWS):
            if first > 0 or MODE >= 4:
                tile = _load_tile(state_ptr, first, K, V, HALF_READS, ROWS, CHUNK)
            products += (tl.join(tl.sum(dot(tile, k_chunks), 1), tl.sum(dot(tile, q_chunks), 1)),)
        state_k, state_q = tl.split(tl.fma(G, _stacked(products), recent))
        delta, out = delta_and_output(state_k, state_q, v, factors, g, beta)
        delta *= factors[1] * key_scale
        size, squares = tl.split(tl.sum(tl.join(tl.abs(delta), out * out), 0))
        tl.store(d_ring_ptr + entry * V + rows, delta * power_of_2(-excess(size)), rows < V)
        tl.store(g_ring_ptr + entry, scaled_decay(g, excess(size)))
        out *= tl.where(normed, tl.rsqrt(squares / V + norm_eps) * gate, 1.0)
        tl.store(out_ptr, out, rows < V)

        if count == R - 1:  # last, when the registers are free and the checkpoint is in L2
            fold_head(
                state_ptr, state_ptr, (d_ring_ptr, k_ring_ptr, g_ring_ptr), count, circle,
                K, V, HALF_READS, HALF_READS, RING, PADDED_K, FOLD_ROWS, PRECISION,
            )  # fmt: skip
    else:
        tl.store(out_ptr, 0.0, rows < V)
