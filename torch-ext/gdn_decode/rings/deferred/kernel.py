"""The two kernels of a layer's decode step with deferred writes."""

import triton
import triton.language as tl

from ...delta_rule.conv import convolve, load_weights, load_window, shift_history
from ...delta_rule.recurrence import delta_and_output, gates, is_live, locate, scalar_qk_factors
from ...overlap import await_previous_and_keep_next_out, await_previous_kernel
from ..checkpoint import copy_head
from ..entries import FASTEST_DECAY, excess, place, power_of_2, scaled_decay
from ..products import pairs, products


@triton.jit(do_not_specialize=["indices_ptr", "indices_stride", "first_slot", "slots"])
def gdn_decode_deferred_conv_kernel(
    mixed_qkv_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    conv_state_ptr: tl.tensor,
    conv_weight_ptr: tl.tensor,
    conv_bias_ptr: tl.tensor | None,
    parts_ptr: tl.tensor,
    qkv_stride: tl.int64,
    indices_stride: tl.int64,
    history_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,  # strides: (channel, tap)
    WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """parts[0] + parts[1] = SiLU(conv(history, qkv));  history <- its newer entries, then qkv

    qkv [B, D]    history [slots, D, >= WIDTH - 1]    weight [D, WIDTH]    parts [B, 2, D]

    The second part is what rounding took from the first. Tensor cores have columns to spare for it.
    """
    token, _, first = locate(1, D, BLOCK)
    channels = first + tl.arange(0, BLOCK)
    mask = channels < D
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    slot = tl.load(indices_ptr + token * indices_stride).to(tl.int64)
    new = tl.load(mixed_qkv_ptr + token * qkv_stride + channels, mask, other=0.0)
    weights = load_weights(conv_weight_ptr, conv_bias_ptr, channels, mask, WEIGHTS, WIDTH)
    if is_live(slot, first_slot, slots):
        conv_state_ptr += slot * history_stride
        window = load_window(conv_state_ptr, channels, mask, new, HISTORY, WIDTH)
        exact = convolve(window, weights)
        rounded = exact.to(parts_ptr.dtype.element_ty)
        parts_ptr += token * 2 * D
        tl.store(parts_ptr + channels, rounded, mask)
        tl.store(parts_ptr + D + channels, exact - rounded.to(tl.float32), mask)
        tl.debug_barrier()  # threads may hold copies of a channel, or load and store it apart
        shift_history(conv_state_ptr, channels, mask, window, HISTORY)


@triton.jit
def _load_parts(ptr: tl.tensor, mask: tl.tensor, D: tl.constexpr) -> tl.tuple:
    return tl.load(ptr, mask, other=0.0), tl.load(ptr + D, mask, other=0.0)


@triton.jit
def _whole(parts: tl.tuple) -> tl.tensor:
    return parts[0].to(tl.float32) + parts[1].to(tl.float32)


@triton.jit(
    do_not_specialize=[
        *("a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "g_cache_ptr", "out_ptr", "indices_ptr"),
        *("ages_ptr", "z_ptr", "norm_weight_ptr", "a_stride", "b_stride", "g_ring_stride"),
        *("out_stride", "indices_stride", "ages_stride", "z_stride", "first_slot", "slots"),
        *("has_norm", "silu_gate", "ring_indices_ptr", "ring_indices_stride", "rings"),
    ]
)
def gdn_decode_deferred_kernel(
    parts_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    d_cache_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    g_cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    ring_indices_ptr: tl.tensor,
    ages_ptr: tl.tensor,
    z_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    scale: tl.float32,
    norm_eps: tl.float32,
    a_stride: tl.int64,
    b_stride: tl.int64,
    state_stride: tl.int64,
    d_ring_stride: tl.int64,
    k_ring_stride: tl.int64,
    g_ring_stride: tl.int64,
    out_stride: tl.int64,
    indices_stride: tl.int64,
    ring_indices_stride: tl.int64,
    ages_stride: tl.int64,
    z_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    rings: tl.int64,
    has_norm: tl.int32,
    silu_gate: tl.int32,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    R: tl.constexpr,
    HALF_READS: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    PADDED_V: tl.constexpr,
    CHUNK: tl.constexpr,
    PLAIN_CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """If the ring holds R - 1 entries, S0 <- S and those are dropped.
    d = beta (v - decay S k);  o = decay S q + d (k.q);  rings[next] <- (d, k, g)
    out = o, or with the norm o / rms(o) * norm_weight * gate(z)

    parts [B, 2, 2*H*K + HV*V]   a, b [B, HV]   A_log, dt_bias [HV]   z, out [B, HV, V]
    state [slots, HV, V, K]      indices, ring_indices, ages [B]      norm_weight [V]
    d_cache [rings, HV, R, V]    k_cache [rings, H, R, K]             g_cache [rings, HV, R]

    A program takes a whole value head, as an entry's scale and the norm both span one. The
    entries are scaled (rings/entries.py). A new one never lands on one that is being read.
    """
    D: tl.constexpr = 2 * H * K + HV * V
    token, head, _ = locate(HV, PADDED_V, PADDED_V)
    key_head = head // (HV // H)
    lanes, rows, columns = tl.arange(0, PADDED_K), tl.arange(0, PADDED_V), tl.arange(0, 8)[:, None]

    if DEPENDENT_LAUNCH:
        await_previous_and_keep_next_out()
    slot = tl.load(indices_ptr + token * indices_stride).to(tl.int64)
    ring = tl.load(ring_indices_ptr + token * ring_indices_stride).to(tl.int64)
    age = tl.maximum(tl.load(ages_ptr + token * ages_stride), 0)
    out_ptr += token * out_stride + head * V + rows
    live = is_live(slot, first_slot, slots)
    if live & is_live(ring, 0, rings):
        count = tl.where(age > 0, (age - 1) % (R - 1) + 1, 0).to(tl.int32)
        circle = ((age - count) % R).to(tl.int32), R
        parts_ptr += token * 2 * D
        state_ptr += slot * state_stride + head * V * K
        d_cache_ptr += ring * d_ring_stride + head * R * V
        k_cache_ptr += ring * k_ring_stride + key_head * R * K
        g_cache_ptr += ring * g_ring_stride + head * R
        q_parts = _load_parts(parts_ptr + key_head * K + lanes, lanes < K, D)
        k_parts = _load_parts(parts_ptr + (H + key_head) * K + lanes, lanes < K, D)
        v_parts = _load_parts(parts_ptr + 2 * H * K + head * V + rows, rows < V, D)
        a = tl.load(a_ptr + token * a_stride + head)
        b = tl.load(b_ptr + token * b_stride + head)
        A_log, dt_bias = tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head)
        normed = tl.where(has_norm != 0, True, False)
        z = tl.load(z_ptr + token * z_stride + head * V + rows, (rows < V) & normed, other=0.0)
        norm_weight = tl.load(norm_weight_ptr + rows, (rows < V) & normed, other=0.0)
        if HALF_READS and age == 0:
            copy_head(state_ptr, state_ptr, K, V, True, PADDED_K, 32)
            tl.debug_barrier()

        # Each part passes for a token.
        heads = tl.where(columns % 2 == 0, H + key_head, key_head)
        columns_ptr = parts_ptr + columns // 2 * D + heads * K
        pointers = state_ptr, d_cache_ptr, k_cache_ptr, g_cache_ptr, columns_ptr
        if count == R - 1:
            sums = products(
                pointers, columns < 4, count, circle, True,
                K, V, HALF_READS, RING, PADDED_V, CHUNK, STAGES, PRECISION,
            )[0]  # fmt: skip
        else:
            sums = products(
                pointers, columns < 4, count, circle, False,
                K, V, HALF_READS, RING, PADDED_V, PLAIN_CHUNK, STAGES, PRECISION,
            )[0]  # fmt: skip
        of_k, of_q = pairs(sums)
        state_k, state_q = tl.split(tl.sum(tl.join(of_k, of_q), 1))

        q, k = _whole(q_parts), _whole(k_parts)
        g, beta = gates(a, b, A_log, dt_bias)
        g = tl.where(g < FASTEST_DECAY, FASTEST_DECAY, g)
        factors = scalar_qk_factors(q, k, scale, True)
        entry, key_scale = place(count, circle), power_of_2(excess(tl.sum(tl.abs(k))))
        leads = tl.where(head % (HV // H) == 0, True, False)
        tl.store(k_cache_ptr + entry * K + lanes, k / key_scale, leads & (lanes < K))
        delta, out = delta_and_output(state_k, state_q, _whole(v_parts), factors, g, beta)
        delta *= factors[1] * key_scale
        size, squares = tl.split(tl.sum(tl.join(tl.abs(delta), out * out), 0))
        tl.store(d_cache_ptr + entry * V + rows, delta * power_of_2(-excess(size)), rows < V)
        tl.store(g_cache_ptr + entry, scaled_decay(g, excess(size)))
        z = z.to(tl.float32)
        gate = tl.sigmoid(z) * tl.where(silu_gate != 0, z, 1.0) * norm_weight.to(tl.float32)
        out *= tl.where(normed, tl.rsqrt(squares / V + norm_eps) * gate, 1.0)
        tl.store(out_ptr, out, rows < V)
    else:
        tl.store(out_ptr, tl.where(live, float("nan"), 0.0), rows < V)
