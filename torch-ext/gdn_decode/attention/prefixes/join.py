"""The last launch: it joins each pair's results for its group's keys and for its own."""

import triton
import triton.language as tl

from ...bounds import is_below
from ...overlap import await_previous_kernel
from .. import softmax, work
from . import scratch


@triton.jit
def _cells(
    workspace_ptr: tl.tensor,
    segment: tl.tensor,
    token: tl.tensor,
    member: tl.tensor,
    share: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The first of a pair's cells for this segment, and their number. They lie ROWS apart."""
    pair = (token - scratch.read(workspace_ptr, scratch.ORIGIN, segment)) * GROUP + member
    units = scratch.read(workspace_ptr, scratch.UNITS, segment)
    begin = scratch.read(workspace_ptr, scratch.BEGIN, segment) + pair // ROWS * units
    first, count = scratch.programs_of(begin, units, share, KEYS)
    line = scratch.read(workspace_ptr, scratch.LINE, segment) + pair
    return first * ROWS + line, tl.where(units > 0, count, 0)


@triton.jit(do_not_specialize=("T", "stamp"))
def gdn_decode_prefixes_join_kernel(
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    T: tl.tensor,
    out_stride: tl.tensor,
    stamp: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_STRIDES: tl.constexpr,
    SINKS_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out = sum_i 2^top_i sums_i / (2^sink + sum_i 2^top_i total_i), for pairs with several cells.

    out: [T, H GROUP, D]. Tokens that no request has get zeros. Without a plan, all get NaN.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    is_planned = scratch.read(workspace_ptr, scratch.STAMP, 0) == stamp
    first_token = scratch.read(workspace_ptr, scratch.FIRST_TOKEN, 0)
    tokens = tl.where(is_planned, scratch.read(workspace_ptr, scratch.TOKENS, 0), 0)
    share = scratch.read(workspace_ptr, scratch.SHARE, 0)
    columns, lanes = tl.arange(0, WIDTH), tl.arange(0, AT_ONCE)
    for pair in range(tl.program_id(0), T * H * GROUP, tl.num_programs(0)):
        token, head = pair // (H * GROUP), pair % (H * GROUP)
        offset = tl.cast(token, tl.int64) * out_stride + tl.cast(head, tl.int64) * OUT_STRIDES[0]
        out_ptrs = out_ptr + offset + columns.to(tl.int64) * OUT_STRIDES[1]
        row = scratch.read(workspace_ptr, scratch.REQUEST_OF, token)
        if is_below(token - first_token, tokens):
            place = token, head % GROUP, share
            shared_cell, shared = _cells(workspace_ptr, row, *place, GROUP, ROWS, KEYS)
            row += scratch.MOST_REQUESTS
            own_cell, own = _cells(workspace_ptr, row, *place, GROUP, ROWS, KEYS)
            if shared + own > 1:
                # Each lane joins every AT_ONCE-th cell, and the first starts with the sink.
                sink = softmax.sink_scores(sinks_ptr, head + tl.zeros_like(lanes), SINKS_STRIDE)
                top, total = tl.where(lanes == 0, sink, softmax.FLOOR), (lanes == 0).to(tl.float32)
                sums = tl.zeros([AT_ONCE, WIDTH], tl.float32)
                for first in range(0, shared + own, AT_ONCE):
                    piece = first + lanes
                    cell = tl.where(piece < shared, shared_cell, own_cell - shared * ROWS)
                    cell += piece * ROWS
                    cells_ptr = scratch.cell_at(workspace_ptr, cell, head // GROUP, H, WIDTH)
                    real, sums_ptr = piece < shared + own, cells_ptr[:, None] + work.NOTES + columns
                    its_top = tl.load(cells_ptr + work.TOP, real, other=softmax.FLOOR)
                    its_total = tl.load(cells_ptr + work.TOTAL, real, other=0.0)
                    its = tl.load(sums_ptr, real[:, None], other=0.0, eviction_policy="evict_first")
                    top, old, new = softmax.join(top, its_top)
                    total = total * old + its_total * new
                    sums = sums * old[:, None] + its * new[:, None]
                weights = tl.exp2(top - tl.max(top))
                joined = tl.sum(sums * weights[:, None], 0) / tl.sum(total * weights)
                tl.store(out_ptrs, joined, columns < D)
        else:
            tl.store(out_ptrs, tl.where(is_planned, 0.0, float("nan")), columns < D)
