"""The kernel that verifies a row's tokens against one checkpoint and its ring.

A token has two columns, for its k and then its q. All products with the state are taken at once,
for all columns, from the state before the step. Each token's delta then corrects the later ones.
"""

import triton
import triton.language as tl

from ...bounds import within
from ...delta_rule.recurrence import gates, is_live
from ...overlap import await_previous_and_keep_next_out
from ..checkpoint import copy_head
from ..entries import (
    FASTEST_DECAY,
    excess,
    place,
    power_of_2,
    scaled_decay,
)
from ..products import pairs, products
from .conv import convolve_head


@triton.jit
def _append_keys(
    x: tl.tensor, k_ring_ptr: tl.tensor, entries: tl.tensor, writes: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Raw, so 16-bit keys lose nothing. Returns each column's factor, a power of two."""
    cut, lanes = power_of_2(-excess(tl.sum(tl.abs(x), 1))), tl.arange(0, x.shape[1])[None, :]
    mask = writes[:, None] & (lanes < K)
    tl.store(k_ring_ptr + entries[:, None] * K + lanes, x * cut[:, None], mask)
    return cut


@triton.jit
def _solve(sums: tl.tensor, effects: tl.tensor) -> tl.tensor:
    """In turn, each token's column of k, times its row of `effects`, leaves all later columns."""
    columns = tl.arange(0, sums.shape[1])
    for own in tl.static_range(0, sums.shape[1], 2):
        effect = tl.sum(tl.where(columns[:, None] == own, effects, 0.0), 0)[None, :]
        error = tl.sum(tl.where(columns[None, :] == own, sums, 0.0), 1)[:, None]
        # Not a factor of 0: a NaN must not reach the tokens before it.
        sums = tl.where(columns[None, :] > own, tl.fma(-error, effect, sums), sums)
    return sums


@triton.jit(
    do_not_specialize=[
        *("a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "g_ring_ptr", "indices_ptr"),
        *("starts_ptr", "ring_start_ptr", "ring_count_ptr", "norm_weight_ptr", "a_stride"),
        *("b_stride", "g_ring_stride", "indices_stride", "starts_stride", "ring_start_stride"),
        *("ring_count_stride", "tokens", "first_slot", "slots", "has_norm", "silu_gate"),
        *("accepted_ptr", "arrivals_ptr", "accepted_stride"),
        *("ring_indices_ptr", "ring_indices_stride", "rings"),
    ]
)
def gdn_decode_verify_kernel(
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
    ring_indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ring_start_ptr: tl.tensor,
    ring_count_ptr: tl.tensor,
    z_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    convolved_ptr: tl.tensor | None,
    history_ptr: tl.tensor | None,
    weight_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    accepted_ptr: tl.tensor | None,
    arrivals_ptr: tl.tensor | None,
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
    ring_indices_stride: tl.int64,
    starts_stride: tl.int64,
    ring_start_stride: tl.int64,
    ring_count_stride: tl.int64,
    z_stride: tl.int64,
    convolved_stride: tl.int64,
    history_stride: tl.int64,
    accepted_stride: tl.int64,
    tokens: tl.int32,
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
    WINDOW: tl.constexpr,
    MOST: tl.constexpr,  # tokens in a row
    CONV: tl.constexpr,
    L2_NORM: tl.constexpr,
    HALF_READS: tl.constexpr,
    TOKENS: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    PADDED_V: tl.constexpr,
    CHUNK: tl.constexpr,
    PLAIN_CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """If count + n > WINDOW, S0 <- S and the ring's entries are dropped. Then for each of n tokens:
    d = beta (v - decay S k);  S <- decay S + d k^T;  o = S q;  rings[next] <- (d, k, g)
    out = o, or with the norm o / rms(o) * norm_weight * gate(z)

    qkv [tokens, 2*H*K + HV*V]   a, b [tokens, HV]   A_log, dt_bias [HV]   z, out [tokens, HV, V]
    state [slots, HV, V, K]      indices [N]   starts [N + 1]   ring_start, ring_count [slots]
    d_ring [rings, HV, R, V]     k_ring [rings, H, R, K]   g_ring [rings, HV, R]   ring_indices [N]

    With a conv, convolved = SiLU(conv(history, qkv)) takes the place of qkv (conv.py).
    convolved [tokens, D]    history [slots, D, length]    accepted [N]    arrivals [N, H]

    A program takes a whole value head, as an entry's scale and the norm both span one. The
    entries are scaled (rings/entries.py). New ones never land on one that is being read.
    """
    row = (tl.program_id(0).to(tl.uint32) // HV).to(tl.int64)
    head = (tl.program_id(0).to(tl.uint32) % HV).to(tl.int32)
    key_head = head // (HV // H)
    rows, lanes = tl.arange(0, PADDED_V), tl.arange(0, PADDED_K)[None, :]
    own, columns = tl.arange(0, TOKENS), tl.arange(0, 2 * TOKENS)
    token, is_k = columns // 2, columns % 2 == 0

    if DEPENDENT_LAUNCH:
        await_previous_and_keep_next_out()
    slot = tl.load(indices_ptr + row * indices_stride).to(tl.int64)
    ring = tl.load(ring_indices_ptr + row * ring_indices_stride).to(tl.int64)
    first = within(tl.load(starts_ptr + row * starts_stride), 0, tokens)
    n = within(tl.load(starts_ptr + (row + 1) * starts_stride), first, tokens) - first
    first = first.to(tl.int64)
    live = is_live(slot, first_slot, slots)
    out_ptr += first * out_stride + head * V
    if live & is_live(ring, 0, rings) & (n > 0) & (n <= MOST):
        start = tl.load(ring_start_ptr + slot * ring_start_stride)
        count = tl.load(ring_count_ptr + slot * ring_count_stride)
        state_ptr += slot * state_stride + head * V * K
        d_ring_ptr += ring * d_ring_stride + head * R * V
        k_ring_ptr += ring * k_ring_stride + key_head * R * K
        g_ring_ptr += ring * g_ring_stride + head * R
        qkv_ptr += first * qkv_stride
        if history_ptr is not None:
            convolved_ptr += first * convolved_stride
            keys = tl.arange(0, PADDED_K)
            skipped = tl.load(accepted_ptr + row * accepted_stride) - 1
            convolve_head(
                (qkv_ptr, qkv_stride), (convolved_ptr, convolved_stride),
                history_ptr + slot * history_stride,
                within(skipped, 0, CONV.length - CONV.width + 1),
                weight_ptr, bias_ptr, arrivals_ptr + row * H + key_head,
                (key_head * K + keys, (H + key_head) * K + keys, 2 * H * K + head * V + rows),
                (keys < K, keys < K, rows < V), n, HV // H, CONV,
            )  # fmt: skip
            qkv_ptr, qkv_stride = convolved_ptr, convolved_stride
        columns_ptr = qkv_ptr + token * qkv_stride + tl.where(is_k, H + key_head, key_head) * K
        columns_ptr, real = columns_ptr[:, None], (token < n)[:, None]
        outputs = (rows[:, None] < V) & (own[None, :] < n)
        normed = tl.where(has_norm != 0, True, False)
        x = tl.load(columns_ptr + lanes, real & (lanes < K), other=0.0)
        a = tl.load(a_ptr + (first + token) * a_stride + head, token < n, other=0.0)
        b = tl.load(b_ptr + (first + token) * b_stride + head, token < n, other=0.0)
        A_log, dt_bias = tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head)
        v_ptr = qkv_ptr + 2 * H * K + head * V
        v = tl.load(v_ptr + own[None, :] * qkv_stride + rows[:, None], outputs, other=0.0)
        z_ptr += first * z_stride + head * V
        z = tl.load(z_ptr + own[None, :] * z_stride + rows[:, None], outputs & normed, other=0.0)
        norm_weight = tl.load(norm_weight_ptr + rows[:, None], (rows[:, None] < V) & normed, 0.0)
        count, circle = within(count, 0, WINDOW), (within(start, 0, R - 1), R)
        if HALF_READS and count == 0:
            copy_head(state_ptr, state_ptr, K, V, True, PADDED_K, 32)
            tl.debug_barrier()

        pointers = state_ptr, d_ring_ptr, k_ring_ptr, g_ring_ptr, columns_ptr
        if count + n > WINDOW:
            sums, gram = products(
                pointers, real, count, circle, True,
                K, V, HALF_READS, RING, PADDED_V, CHUNK, STAGES, PRECISION,
            )  # fmt: skip
        else:
            sums, gram = products(
                pointers, real, count, circle, False,
                K, V, HALF_READS, RING, PADDED_V, PLAIN_CHUNK, STAGES, PRECISION,
            )  # fmt: skip

        x, entries = x.to(tl.float32), place(count + token, circle)
        factors = tl.where(is_k, 1.0, scale)
        if L2_NORM:
            factors *= tl.rsqrt(tl.sum(x * x, 1) + 1e-6)
        appends = is_k & (token < n)
        leads = tl.where(head % (HV // H) == 0, True, False)
        key_factors = _append_keys(x, k_ring_ptr, entries, appends & leads, K)
        g, beta = gates(a, b, A_log, dt_bias)
        g = tl.where(g < FASTEST_DECAY, FASTEST_DECAY, g)
        since = tl.cumsum(tl.where(is_k, g, 0.0), 0)
        effects = gram * (beta * factors)[:, None] * factors[None, :]
        effects *= tl.exp(tl.minimum(since[None, :] - since[:, None], 0.0))
        values = tl.reshape(tl.join(v, tl.zeros_like(v)), (PADDED_V, 2 * TOKENS)).to(tl.float32)
        sums = _solve(tl.fma(sums, (factors * tl.exp(since))[None, :], -values), effects)

        sums *= tl.where(is_k, -beta * (factors / key_factors), 1.0)[None, :]
        sizes = tl.sum(tl.where(is_k[None, :], tl.abs(sums), sums * sums), 0)
        norm = tl.where(normed, tl.rsqrt(sizes / V + norm_eps), 1.0)
        delta, out = pairs(sums * tl.where(is_k, power_of_2(-excess(sizes)), norm)[None, :])
        tl.store(g_ring_ptr + entries, scaled_decay(g, excess(sizes)), appends)
        tl.store(
            d_ring_ptr + place(count + own, circle)[None, :] * V + rows[:, None], delta, outputs
        )
        z = z.to(tl.float32)
        gate = tl.sigmoid(z) * tl.where(silu_gate != 0, z, 1.0) * norm_weight.to(tl.float32)
        out *= tl.where(normed, gate, 1.0)
        tl.store(out_ptr + own[None, :] * out_stride + rows[:, None], out, outputs)
    else:
        for i in range(n):
            tl.store(out_ptr + i * out_stride + rows, tl.where(live, float("nan"), 0.0), rows < V)
