"""The first kernel: for token t, with x [C], and ROWS of the E experts,

    rank[t, e]      = that of router_weight[e] . x + router_bias[e], or of router_logits[t, e]
    shared_share[t] = sigmoid(shared_gate . x)

Memory has little else to do until the experts are known, so it also fetches the shared expert.
"""

import triton
import triton.language as tl

from ..overlap import await_previous_kernel, prefetch
from . import ranks


@triton.jit
def _product(
    x_ptr: tl.tensor, row_ptr: tl.tensor, C: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    lanes = tl.arange(0, CHUNK)[None, :]
    total = tl.zeros([row_ptr.shape[0]], tl.float32)
    for start in tl.static_range(0, C, CHUNK):
        weights = tl.load(row_ptr + start + lanes, start + lanes < C, 0.0)
        x = tl.load(x_ptr + start + lanes, start + lanes < C, 0.0)
        total += tl.sum(weights.to(tl.float32) * x.to(tl.float32), 1)
    return total


@triton.jit(
    do_not_specialize=["logits_stride", "padding_stride"],
    do_not_specialize_on_alignment=["router_logits_ptr", "is_padding_ptr"],
)
def gdn_decode_moe_router_kernel(
    x_ptr: tl.tensor,
    router_weight_ptr: tl.tensor,
    router_bias_ptr: tl.tensor,
    router_logits_ptr: tl.tensor,
    shared_gate_ptr: tl.tensor,
    is_padding_ptr: tl.tensor,
    shared_w13_ptr: tl.tensor,
    shared_w2_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    x_stride: tl.tensor,
    logits_stride: tl.tensor,
    padding_stride: tl.tensor,
    E: tl.constexpr,
    C: tl.constexpr,
    ROUTER_STRIDE: tl.constexpr,
    SCRATCH: tl.constexpr,
    LOGIT: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    FETCHED: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (E + ROWS - 1) // ROWS
    PROGRAMS: tl.constexpr = TILES + (shared_gate_ptr is not None)
    token, tile = (tl.program_id(0) // PROGRAMS).to(tl.int64), tl.program_id(0) % PROGRAMS
    fetches = tl.program_id(0) < TILES
    if FETCHED[0] > 0:
        prefetch(router_weight_ptr, tile, FETCHED[0], fetches)
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    x_ptr += token * x_stride
    scratch_ptr = workspace_ptr + token * SCRATCH.size

    if shared_gate_ptr is not None and tile == TILES:
        logit = _product(x_ptr, shared_gate_ptr + tl.zeros([1, 1], tl.int32), C, CHUNK)
        tl.store(scratch_ptr + SCRATCH.shared_share, tl.sigmoid(tl.sum(logit)))
        return

    experts = tl.minimum(tile * ROWS + tl.arange(0, ROWS), E - 1)
    if is_padding_ptr is not None:
        is_padding = tl.load(is_padding_ptr + token * padding_stride) != 0
    if router_logits_ptr is None:
        row_ptr = router_weight_ptr + experts.to(tl.int64)[:, None] * ROUTER_STRIDE
        logits = _product(x_ptr, row_ptr, C, CHUNK)
    else:
        logits = tl.load(router_logits_ptr + token * logits_stride + experts).to(tl.float32)
    if FETCHED[1] > 0:
        prefetch(shared_w13_ptr, tile, FETCHED[1], fetches)
    if FETCHED[2] > 0:
        prefetch(shared_w2_ptr, tile, FETCHED[2], fetches)
    if router_bias_ptr is not None:
        logits += tl.load(router_bias_ptr + experts).to(tl.float32)
    rank = ranks.rank_of(logits, experts, LOGIT)
    if is_padding_ptr is not None:
        rank = tl.where(is_padding, ranks.lowest(rank), rank)
    real = tile * ROWS + tl.arange(0, ROWS) < E
    tl.store(ranks.ranks_in(scratch_ptr, LOGIT) + experts, rank, real)
