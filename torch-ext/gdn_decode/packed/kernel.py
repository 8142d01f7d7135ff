"""The kernel of one decode step from packed q, k and v."""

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


# Only what is read in vectors is specialised: hosts vary the rest from call to call.
@triton.jit(
    do_not_specialize=[
        *("a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "out_ptr", "indices_ptr"),
        *("a_stride", "b_stride", "out_stride", "indices_stride", "first_slot", "slots"),
    ]
)
def gdn_decode_packed_kernel(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    scale: tl.float32,
    qkv_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    state_stride: tl.int64,
    out_stride: tl.int64,
    indices_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    CHUNK: tl.constexpr,
    BAND: tl.constexpr,
    BANDS_PER_TILE: tl.constexpr,
    BANDS: tl.constexpr,
    OUT_BANDS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """S <- decay S + beta (v - decay S k) k^T;  out = S q

    qkv [B, 2*H*K + HV*V]    a, b [B, HV]    A_log, dt_bias [HV]    indices [B]
    state [slots, HV, V, K]  out [B, HV, V]

    The rows of S are independent. A program takes BANDS bands of BAND rows of one head, and its
    loads run one tile ahead. A band is the same for every schedule of a shape, so a row's sums
    keep their order.
    """
    token, head, first_row = locate(HV, V, BANDS * BAND)
    rows = first_row + tl.arange(0, BAND)[:, None]
    # q and k take a band's shape, and so its layout: nothing moves between threads.
    columns = tl.broadcast_to(tl.arange(0, CHUNK)[None, :], (BAND, CHUNK))
    out_bands = tl.arange(0, OUT_BANDS)[None, :]
    out_rows = rows + out_bands * BAND
    out_mask = (out_bands < BANDS) & (out_rows < V)
    out_ptr += token * out_stride + head * V + out_rows

    if DEPENDENT_LAUNCH and not PREFETCH:
        await_previous_kernel()
    slot = tl.load(indices_ptr + token * indices_stride).to(tl.int64)
    live = is_live(slot, first_slot, slots)
    wanted: tl.tuple = ()
    for i in tl.static_range(BANDS):
        wanted += (live & (rows + i * BAND < V),)
    state_ptr += slot * state_stride + (head * V + rows) * K
    state: tl.tuple = ()
    for i in tl.static_range(BANDS_PER_TILE):
        state += (load_chunks(state_ptr + i * BAND * K, wanted[i], columns, K),)
    if PREFETCH:
        await_previous_kernel()

    qkv_ptr += token * qkv_stride
    key_head = head // (HV // H)
    a = tl.load(a_ptr + token * a_stride + head, mask=live)
    b = tl.load(b_ptr + token * b_stride + head, mask=live)
    A_log = tl.load(A_log_ptr + head, mask=live)
    dt_bias = tl.load(dt_bias_ptr + head, mask=live)
    q = load_chunks(qkv_ptr + key_head * K, live, columns, K)
    k = load_chunks(qkv_ptr + (H + key_head) * K, live, columns, K)
    v_ptr = qkv_ptr + 2 * H * K + head * V + rows
    v: tl.tuple = ()
    for i in tl.static_range(BANDS):
        v += (tl.load(v_ptr + i * BAND, mask=wanted[i]),)

    out = tl.zeros((BAND, OUT_BANDS), tl.float32)
    # Branching only here also stops ptxas from delaying loads to save registers, which costs
    # a memory round trip each time.
    if live:
        g, beta = gates(a, b, A_log, dt_bias)
        factors = qk_factors(q, k, scale, L2_NORM)
        tiles = state
        for i in tl.static_range(BANDS):
            band_ptr = state_ptr + i * BAND * K
            if i + BANDS_PER_TILE < BANDS:
                ahead_ptr = band_ptr + BANDS_PER_TILE * BAND * K
                tiles += (load_chunks(ahead_ptr, wanted[i + BANDS_PER_TILE], columns, K),)
            updated, band_out = delta_update(tiles[i], q, k, v[i], factors, g, beta)
            store_chunks(band_ptr, wanted[i], columns, K, updated)
            out = tl.where(out_bands == i, band_out, out)
    tl.store(out_ptr, out, mask=out_mask)
