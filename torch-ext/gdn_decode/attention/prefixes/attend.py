"""The third launch: each program takes its share of the track, one tile after the other."""

import triton
import triton.language as tl

from ...launch import INTERPRETED
from ...overlap import await_previous_kernel
from .. import softmax, work
from ..call import MOST_PAIRS
from . import scratch

_ALL_KEYS, _INTERPRETED = tl.constexpr(MOST_PAIRS), tl.constexpr(INTERPRETED)


@triton.jit
def _attend(
    tensors: tl.tuple,
    scales: tl.tuple,
    pool: tl.tuple,
    tile: tl.tuple,
    SIZES: tl.constexpr,
    STRIDES: tl.constexpr,
    CACHE: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Some keys for one tile. If they are all that its queries see, it writes `out`."""
    q_ptr, q_stride, out_ptr, out_stride, sinks_ptr, table_ptr, workspace_ptr = tensors
    head, is_group, pairs, first_pair, line, origin, begin, end, high, cell, is_whole = tile
    H: tl.constexpr = SIZES[0]
    GROUP: tl.constexpr = SIZES[1]
    D: tl.constexpr = SIZES[2]
    WIDTH: tl.constexpr = SIZES[3]
    # The loop reads this only once q has arrived. So both come from memory at the same time.
    tl.load(table_ptr + begin // CACHE[0] * CACHE[1], begin < end, volatile=True)
    pair = first_pair + tl.arange(0, HEIGHT)
    real = pair < pairs
    grouped, is_grouped = (line + pair) // GROUP, pair < tl.where(is_group, pairs, 0)
    tokens = scratch.read(workspace_ptr, scratch.GROUPED, grouped, is_grouped)
    tokens = tl.where(is_group, tokens, origin + pair // GROUP)
    heads = head * GROUP + pair % GROUP
    seen_by_all = tl.where(is_group, high, high - pairs // GROUP + 1)
    places = seen_by_all - 1 + pair // GROUP
    columns = tl.arange(0, WIDTH)[None, :]
    inside = real[:, None] & (columns < D)
    q_ptrs = softmax.rows_at(q_ptr, tokens, heads, q_stride, STRIDES[0], WIDTH)
    q = tl.load(q_ptrs, inside, other=0.0).to(OPERAND)
    rows = scratch.read(workspace_ptr, scratch.REQUEST_OF, tokens, real)
    ones = tl.full([HEIGHT], 1, tl.float32)
    scale, v_factor = softmax.factors(
        scales[0] * ones, scales[1] * ones, scales[2], scales[3], scales[4], rows, head, STRIDES[2]
    )

    top = tl.full([HEIGHT], softmax.FLOOR, tl.float32)
    # A low tile's keys lie in several warps, so its weights are summed late.
    totals = tl.zeros([HEIGHT, KEYS if HEIGHT == scratch.LOW_ROWS else 1], tl.float32)
    sums = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for start in tl.range(begin, end, KEYS, num_stages=STAGES):
        k, v = softmax.load_tile(pool, table_ptr, head, start, 0, high, CACHE, D, WIDTH, KEYS)
        scores = tl.dot(q, k.to(OPERAND).T, input_precision=PRECISION) * scale[:, None]
        if start + KEYS > seen_by_all:
            scores = softmax.masked(scores, start, places, _ALL_KEYS)
        top, keep, weights = softmax.weigh(scores, top)
        totals *= keep[:, None]
        totals += weights if HEIGHT == scratch.LOW_ROWS else tl.sum(weights, 1, keep_dims=True)
        sums *= keep[:, None]
        sums = tl.dot(weights.to(OPERAND), v.to(OPERAND), sums, input_precision=PRECISION)

    total = tl.sum(totals, 1)
    if is_whole:
        _, of_sink, of_keys = softmax.join(softmax.sink_scores(sinks_ptr, heads, STRIDES[3]), top)
        factor = v_factor * of_keys / (of_sink + total * of_keys)
        out_ptrs = softmax.rows_at(out_ptr, tokens, heads, out_stride, STRIDES[1], WIDTH)
        tl.store(out_ptrs, sums * factor[:, None], inside)
    else:
        cells_ptr = scratch.cell_at(workspace_ptr, cell + pair, head, H, WIDTH)
        work.fill_cells(cells_ptr, top, total, sums * v_factor[:, None], real)


@triton.jit(
    do_not_specialize=("pool_size", "table_stride", "stamp"),
    do_not_specialize_on_alignment=("block_table_ptr",),
)
def gdn_decode_prefixes_attend_kernel(
    q_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    scale: tl.tensor,
    v_factor: tl.tensor,
    pool_size: tl.tensor,
    q_stride: tl.tensor,
    out_stride: tl.tensor,
    table_stride: tl.tensor,
    stamp: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    Q_STRIDES: tl.constexpr,
    OUT_STRIDES: tl.constexpr,
    CACHE: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    SINKS_STRIDE: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    COSTS: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """top, total, sums of softmax(scale q K^T) V, over the keys in a share of the track.

    q, out: [T, H GROUP, D]. K, V: [blocks, N, H, D].
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    SIZES: tl.constexpr = H, GROUP, D, WIDTH
    STRIDES: tl.constexpr = Q_STRIDES, OUT_STRIDES, SCALE_STRIDES, SINKS_STRIDE
    head, program = tl.program_id(0) % H, tl.program_id(0) // H
    is_planned = scratch.read(workspace_ptr, scratch.STAMP, 0) == stamp
    share = tl.where(is_planned, scratch.read(workspace_ptr, scratch.SHARE, 0), 0)
    at = program * share
    stop = tl.minimum(at + share, scratch.read(workspace_ptr, scratch.LENGTH, 0))
    groups = scratch.read(workspace_ptr, scratch.GROUPS, 0)
    segment = scratch.read(workspace_ptr, scratch.FIRST_SEGMENT, program)
    pool = k_cache_ptr, v_cache_ptr, pool_size
    scales = scale, v_factor, q_scale_ptr, k_scale_ptr, v_scale_ptr
    # Hoisted addresses would spill. To the interpreter of Triton 3.6, a condition is always true.
    while at < stop if _INTERPRETED else tl.condition(at < stop, disable_licm=True):
        segment_begin = scratch.field(workspace_ptr, scratch.BEGIN, segment)
        units = scratch.field(workspace_ptr, scratch.UNITS, segment)
        pairs = scratch.field(workspace_ptr, scratch.PAIRS, segment)
        line = scratch.field(workspace_ptr, scratch.LINE, segment)
        low = scratch.field(workspace_ptr, scratch.LOW, segment)
        high = scratch.field(workspace_ptr, scratch.HIGH, segment)
        origin = scratch.field(workspace_ptr, scratch.ORIGIN, segment)
        row = scratch.field(workspace_ptr, scratch.ROW, segment).to(tl.int64)
        number, is_group = (at - segment_begin) // units, segment < groups
        tile_begin, first_pair = segment_begin + number * units, number * ROWS
        steps_begin, cost = tile_begin + COSTS[0], scratch.step_cost(pairs, COSTS)
        first_step = tl.cdiv(tl.maximum(at - steps_begin, 0), cost)
        at = tl.minimum(tile_begin + units, stop)
        steps_end = tl.cdiv(tl.maximum(at - steps_begin, 0), cost)
        _, sharers = scratch.programs_of(tile_begin, units, pairs, share, COSTS)
        is_whole = (segment >= groups) & (low == 0) & (sharers == 1)
        segment += (first_pair + ROWS >= pairs).to(tl.int32)

        if steps_end > first_step:
            begin = tl.multiple_of(low + first_step * STEP, STEP)
            end = tl.minimum(low + steps_end * STEP, high)
            table_ptr, cell = block_table_ptr + row * table_stride, program * ROWS + line
            tensors = q_ptr, q_stride, out_ptr, out_stride, sinks_ptr, table_ptr, workspace_ptr
            tile = head, is_group, pairs, first_pair, line, origin, begin, end, high, cell, is_whole
            for height in tl.static_range(1 + (ROWS > scratch.LOW_ROWS)):
                if (pairs > scratch.LOW_ROWS) * (ROWS > scratch.LOW_ROWS) == height:
                    _attend(
                        tensors, scales, pool, tile, SIZES, STRIDES, CACHE, OPERAND, PRECISION,
                        ROWS if height else scratch.LOW_ROWS, KEYS if height else STEP, STAGES,
                    )  # fmt: skip
