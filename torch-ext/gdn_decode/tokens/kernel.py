"""The kernel for several tokens of each request, with a state kept after each."""

import triton
import triton.language as tl

from ..delta_rule.recurrence import (
    delta_update,
    gates,
    is_live,
    load_chunks,
    locate,
    qk_factors,
    store_chunks,
)
from ..overlap import await_previous_kernel


@triton.jit
def _load_token(
    pointers: tl.tuple,
    strides: tl.tuple,
    token: tl.tensor,
    wanted: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BANDS: tl.constexpr,
) -> tl.tuple:
    """(q, k, v by band, a, b)"""
    BAND: tl.constexpr = rows.shape[0]
    a = tl.load(pointers[3] + token * strides[3], wanted)
    b = tl.load(pointers[4] + token * strides[4], wanted)
    q = load_chunks(pointers[0] + token * strides[0], wanted, columns, K)
    k = load_chunks(pointers[1] + token * strides[1], wanted, columns, K)
    v_ptr = pointers[2] + token * strides[2] + rows
    v: tl.tuple = ()
    for i in tl.static_range(BANDS):
        v += (tl.load(v_ptr + i * BAND, wanted & (rows + i * BAND < V)).to(tl.float32),)
    return q, k, v, a, b


@triton.jit
def _load_bands(
    state_ptr: tl.tensor,
    wanted: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BANDS: tl.constexpr,
) -> tl.tuple:
    BAND: tl.constexpr = rows.shape[0]
    bands: tl.tuple = ()
    for i in tl.static_range(BANDS):
        bands += (
            load_chunks(state_ptr + i * BAND * K, wanted & (rows + i * BAND < V), columns, K),
        )
    return bands


@triton.jit
def _in_fp32(bands: tl.tuple) -> tl.tuple:
    converted: tl.tuple = ()
    for i in tl.static_range(len(bands)):
        chunks: tl.tuple = ()
        for j in tl.static_range(len(bands[i])):
            chunks += (bands[i][j].to(tl.float32),)
        converted += (chunks,)
    return converted


@triton.jit
def _advance(
    state: tl.tuple,
    inputs: tl.tuple,
    fixed: tl.tuple,
    target_ptr: tl.tensor,
    keeps: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
) -> tl.tuple:
    """Take one token and store the state. Returns (state, output, output by band)."""
    q, k, v, a, b = inputs
    A_log, dt_bias, scale, beta_scale, rows, columns, out_bands = fixed
    BAND: tl.constexpr = rows.shape[0]
    g, beta = gates(a, b, A_log, dt_bias)
    factors = qk_factors(q, k, scale, L2_NORM)
    out = tl.zeros((BAND, out_bands.shape[1]), tl.float32)
    updated: tl.tuple = ()
    band_outs: tl.tuple = ()
    for i in tl.static_range(len(state)):
        new, band_out = delta_update(state[i], q, k, v[i], factors, g, beta * beta_scale)
        store_chunks(target_ptr + i * BAND * K, keeps & (rows + i * BAND < V), columns, K, new)
        out = tl.where(out_bands == i, band_out, out)
        updated += (new,)
        band_outs += (band_out,)
    return updated, out, band_outs


@triton.jit(
    do_not_specialize=[
        *("A_log_ptr", "a_ptr", "b_ptr", "dt_bias_ptr", "v_ptr", "out_ptr", "table_ptr"),
        *("starts_ptr", "accepted_ptr", "a_stride", "b_stride", "v_stride", "table_stride"),
        *("column_stride", "starts_stride", "accepted_stride", "width", "length", "tokens"),
        *("requests", "has_accepted", "first_slot", "slots"),
    ]
)
def gdn_decode_tokens_kernel(
    A_log_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    scale: tl.float32,
    beta_scale: tl.float32,
    a_stride: tl.int64,
    b_stride: tl.int64,
    q_stride: tl.int64,
    k_stride: tl.int64,
    v_stride: tl.int64,
    state_stride: tl.int64,
    table_stride: tl.int64,
    column_stride: tl.int64,
    starts_stride: tl.int64,
    accepted_stride: tl.int64,
    width: tl.int32,
    length: tl.int32,
    tokens: tl.int32,
    requests: tl.int32,
    has_accepted: tl.int32,
    first_slot: tl.int64,
    slots: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    CHUNK: tl.constexpr,
    BAND: tl.constexpr,
    BANDS: tl.constexpr,
    OUT_BANDS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    MOSTLY_SINGLE: tl.constexpr,
) -> None:
    """S = state[table[n, accepted[n] - 1]]; then for each token t of request n:
    S <- decay S + beta (v - decay S k) k^T;  out = S q;  state[table[n, t]] = S

    q, k [tokens, H, K]    v, out [tokens, HV, V]    a, b [tokens, HV]    A_log, dt_bias [HV]
    state [slots, HV, V, K]    table [N, width]    starts [N + 1]    accepted [N]

    A program keeps BANDS bands of one head in registers, in fp32, and loads one token ahead.
    Each request has `length` tokens or, if that is 0, those from starts[n] to starts[n + 1].
    The modes are run-time values, so that a host's warm-up compiles them all. MOSTLY_SINGLE adds
    a short path for one token.
    """
    request, head, first_row = locate(HV, V, BANDS * BAND)
    key_head = head // (HV // H)
    rows = first_row + tl.arange(0, BAND)[:, None]
    columns = tl.broadcast_to(tl.arange(0, CHUNK)[None, :], (BAND, CHUNK))
    out_bands = tl.arange(0, OUT_BANDS)[None, :]
    out_rows = rows + out_bands * BAND
    out_mask = (out_bands < BANDS) & (out_rows < V)
    out_ptr += head * V + out_rows
    state_ptr += (head * V + rows) * K
    table_ptr += request * table_stride
    starts_ptr += request * starts_stride
    pointers: tl.tuple = q_ptr + key_head * K, k_ptr + key_head * K, v_ptr + head * V
    pointers += (a_ptr + head, b_ptr + head)
    strides = q_stride, k_stride, v_stride, a_stride, b_stride

    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    target = tl.load(table_ptr).to(tl.int64)
    accepted = tl.load(accepted_ptr + request * accepted_stride, has_accepted != 0, other=1)
    start = tl.load(starts_ptr, length == 0, other=0) + request * length
    end = tl.load(starts_ptr + starts_stride, length == 0, other=0) + (request + 1) * length
    A_log, dt_bias = tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head)
    token, end = tl.maximum(start, 0), tl.minimum(end, tokens)
    leading = tl.where(request == 0, tl.minimum(token, tokens), 0)
    later = tl.where((accepted > 1) & (accepted <= width), True, False)
    source = tl.load(table_ptr + (accepted - 1) * column_stride, later, other=-1).to(tl.int64)
    source = tl.where(accepted == 1, target, source)
    live = tl.where(is_live(source, first_slot, slots) & (token < end), True, False)
    source_ptr = state_ptr + source * state_stride
    fixed = A_log, dt_bias, scale, beta_scale, rows, columns, out_bands

    if MOSTLY_SINGLE and end - token == 1:
        state = _load_bands(source_ptr, live, rows, columns, K, V, BANDS)
        only = _load_token(pointers, strides, token, live, rows, columns, K, V, BANDS)
        if live:
            keeps, target_ptr = (
                is_live(target, first_slot, slots),
                state_ptr + target * state_stride,
            )
            single = _advance(state, only, fixed, target_ptr, keeps, K, V, L2_NORM)[1]
            tl.store(out_ptr + token * HV * V, single, out_mask)
            token += 1
    else:
        start = token
        running = _in_fp32(_load_bands(source_ptr, live, rows, columns, K, V, BANDS))
        inputs = _load_token(pointers, strides, token, live, rows, columns, K, V, BANDS)
        while live & (token < end):
            keeps = is_live(target, first_slot, slots)
            target_ptr = state_ptr + target * state_stride
            more = tl.where(token + 1 < end, True, False)
            ahead = _load_token(pointers, strides, token + 1, more, rows, columns, K, V, BANDS)
            column = tl.minimum(token + 1 - start, width - 1)
            target = tl.load(table_ptr + column * column_stride).to(tl.int64)
            running, out, band_outs = _advance(
                running, inputs, fixed, target_ptr, keeps, K, V, L2_NORM
            )
            tl.store(out_ptr + token * HV * V, out, out_mask)
            # Meeting the outputs gives v their layout; otherwise Triton converts it in each round.
            next_v: tl.tuple = ()
            for i in tl.static_range(BANDS):
                next_v += (tl.where(more, ahead[2][i], band_outs[i]),)
            inputs = ahead[0], ahead[1], next_v, ahead[3], ahead[4]
            token += 1

    # Zeros for a skipped request's tokens, and for any after the last request or before the first.
    end = tl.where(request == requests - 1, tokens, end)
    while token < end:
        tl.store(out_ptr + token * HV * V, 0.0, out_mask)
        token += 1
    while leading > 0:
        leading -= 1
        tl.store(out_ptr + leading * HV * V, 0.0, out_mask)
