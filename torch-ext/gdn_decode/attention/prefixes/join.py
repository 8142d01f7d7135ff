"""The last launch: it joins each pair's results for its group's keys and for its own."""

import triton
import triton.language as tl

from ...overlap import await_previous_kernel
from .. import softmax, work
from . import scratch


@triton.jit
def _cells(
    workspace_ptr: tl.tensor,
    segment: tl.tensor,
    pair: tl.tensor,
    share: tl.tensor,
    ROWS: tl.constexpr,
    COSTS: tl.constexpr,
) -> tl.tuple:
    """The first of a pair's cells for this segment, and their number. They lie ROWS apart."""
    exists = segment >= 0
    units = scratch.field(workspace_ptr, scratch.UNITS, segment, exists)
    pairs = scratch.field(workspace_ptr, scratch.PAIRS, segment, exists)
    begin = scratch.field(workspace_ptr, scratch.BEGIN, segment, exists) + pair // ROWS * units
    first, count = scratch.programs_of(begin, units, pairs, share, COSTS)
    line = scratch.field(workspace_ptr, scratch.LINE, segment, exists) + pair
    return first * ROWS + line, tl.where(exists, count, 0)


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
    COSTS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out = sum_i 2^top_i sums_i / (2^sink + sum_i 2^top_i total_i), for pairs with several cells.

    out: [T, H GROUP, D]. Tokens that no request has get zeros. Without a plan, all get NaN.
    """
    is_planned = scratch.read(workspace_ptr, scratch.STAMP, 0) == stamp
    first_token = scratch.read(workspace_ptr, scratch.FIRST_TOKEN, 0)
    tokens = tl.where(is_planned, scratch.read(workspace_ptr, scratch.TOKENS, 0), 0)
    to_join = tl.where(is_planned, scratch.read(workspace_ptr, scratch.TO_JOIN, 0), 0)
    share = scratch.read(workspace_ptr, scratch.SHARE, 0)
    columns, lanes = tl.arange(0, WIDTH), tl.arange(0, AT_ONCE)
    columns_ptr = out_ptr + columns.to(tl.int64) * OUT_STRIDES[1]
    for pair in range(tl.program_id(0), to_join * H * GROUP, tl.num_programs(0)):
        number, head, member = pair // (H * GROUP), pair % (H * GROUP), pair % GROUP
        token = scratch.read(workspace_ptr, scratch.JOINED, number)
        group = scratch.read(workspace_ptr, scratch.SHARED_SEGMENT, number)
        alone = scratch.read(workspace_ptr, scratch.OWN_SEGMENT, number)
        place = scratch.read(workspace_ptr, scratch.PLACE, number) * GROUP + member
        shared_cell, shared = _cells(workspace_ptr, group, place, share, ROWS, COSTS)
        query = token - scratch.field(workspace_ptr, scratch.ORIGIN, alone)
        own_cell, own = _cells(workspace_ptr, alone, query * GROUP + member, share, ROWS, COSTS)
        if DEPENDENT_LAUNCH:  # only now: the plan was whole before the previous kernel started
            await_previous_kernel()

        if shared + own > 1:
            top = softmax.sink_scores(sinks_ptr, tl.cast(head, tl.int32), SINKS_STRIDE)
            total, sums = 1.0, tl.zeros([WIDTH], tl.float32)
            for first in range(0, shared + own, AT_ONCE):
                piece = first + lanes
                cell = tl.where(piece < shared, shared_cell, own_cell - shared * ROWS)
                cell += piece * ROWS
                cells_ptr = scratch.cell_at(workspace_ptr, cell, head // GROUP, H, WIDTH)
                real, sums_ptr = piece < shared + own, cells_ptr[:, None] + work.NOTES + columns
                its_top = tl.load(cells_ptr + work.TOP, real, other=softmax.FLOOR)
                its_total = tl.load(cells_ptr + work.TOTAL, real, other=0.0)
                its = tl.load(sums_ptr, real[:, None], other=0.0, eviction_policy="evict_first")
                top, old, _ = softmax.join(top, tl.max(its_top))
                weights = tl.exp2(its_top - top)
                total = total * old + tl.sum(its_total * weights)
                sums = sums * old + tl.sum(its * weights[:, None], 0)
            offset = token.to(tl.int64) * out_stride + tl.cast(head, tl.int64) * OUT_STRIDES[0]
            tl.store(columns_ptr + offset, sums / total, columns < D)

    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    value, span = tl.where(is_planned, 0.0, float("nan")), (T, first_token, tokens)
    work.fill_unused(columns_ptr, columns < D, value, span, out_stride, H * GROUP, OUT_STRIDES[0])
