"""Requests with few queries: memory is the limit, so their keys are spread over the GPU."""

import triton
import triton.language as tl

from ..overlap import await_previous_kernel
from . import softmax, work

# These vary from batch to batch, and must not make Triton compile again.
COUNTS = (
    *("B", "T", "most_keys", "pool_size", "table_stride", "starts_stride", "lengths_stride"),
    *("window", "most_queries"),
)
TABLES = ("block_table_ptr", "seq_lens_ptr", "cu_seqlens_q_ptr")


@triton.jit(
    do_not_specialize=(*COUNTS, "promised_queries", "slot_lines", "programs"),
    do_not_specialize_on_alignment=TABLES,
)
def gdn_decode_attention_decode_kernel(
    q_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    cu_seqlens_q_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    scale: tl.tensor,
    v_factor: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    most_keys: tl.tensor,
    pool_size: tl.tensor,
    q_stride: tl.tensor,
    out_stride: tl.tensor,
    table_stride: tl.tensor,
    starts_stride: tl.tensor,
    lengths_stride: tl.tensor,
    window: tl.tensor,
    most_queries: tl.tensor,
    promised_queries: tl.tensor,
    slot_lines: tl.tensor,
    programs: tl.tensor,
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
    STAGES: tl.constexpr,
    MOST_PIECES: tl.constexpr,
    SCAN: tl.constexpr,
    ONE_SCAN: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out = softmax([sink, scale q K^T]) [0, V], for requests of up to `most_queries` queries.

    q, out: [T, H GROUP, D]. K, V: [blocks, N, H, D]. work.py says what a program takes. One that
    has all of a tile's pieces writes `out`; the others leave theirs to the merging kernel.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    head = tl.program_id(0) % H
    batch = cu_seqlens_q_ptr, starts_stride, seq_lens_ptr, lengths_stride, B, T, most_keys
    rules = window, most_queries, promised_queries, MOST_PIECES
    row, sizes, item, parts, divided_before, divided, early_items = work.assign(
        tl.program_id(0) // H, batch, rules, programs, H, (ROWS, GROUP), SCAN, ONE_SCAN
    )
    # Requests that overlap, in a `cu_seqlens_q` that does not ascend, may need more scratch or more
    # programs than there are. Then nothing is merged, since scratch would hold stale lines.
    overfull = divided > T * ((GROUP + ROWS - 1) // ROWS)
    if tl.program_id(0) == 0:
        is_stale = overfull | (early_items * H > tl.num_programs(0))
        tl.store(work.as_integers(workspace_ptr), tl.where(is_stale, 0, divided * H * slot_lines))
    if (row >= B) | overfull:
        return

    first_token, queries, length = sizes
    tiles = tl.cdiv(queries * GROUP, ROWS)
    part = tl.where(parts > 1, work.quotient(item, tiles), 0)
    tile = item - part * tiles  # tiles run side by side, so that they share keys in L2
    low = tl.maximum(length - queries + 1 - window, 0)
    origin = low // KEYS * KEYS
    span = tl.maximum(tl.cdiv(length - origin, MOST_PIECES), work.SHORTEST_PIECE)
    span = tl.cdiv(span, KEYS) * KEYS
    pieces = tl.cdiv(length - origin, span)
    piece = work.quotient(part * pieces, parts)
    begin = origin + piece * span
    end = tl.minimum(origin + work.quotient((part + 1) * pieces, parts) * span, length)
    pool = k_cache_ptr, v_cache_ptr, pool_size
    table_ptr = block_table_ptr + tl.cast(row, tl.int64) * table_stride
    # The loop reads this only once q has arrived. So both come from memory at the same time.
    tl.load(table_ptr + begin // CACHE[0] * CACHE[1], begin < end, volatile=True)

    pairs = tile * ROWS + tl.arange(0, ROWS)
    real = pairs < queries * GROUP
    tokens, heads = first_token + pairs // GROUP, head * GROUP + pairs % GROUP
    places = length - queries + pairs // GROUP
    columns = tl.arange(0, WIDTH)[None, :]
    inside = real[:, None] & (columns < D)
    q_ptrs = softmax.rows_at(q_ptr, tokens, heads, q_stride, Q_STRIDES, WIDTH)
    q = tl.load(q_ptrs, inside, other=0.0).to(OPERAND)
    scale, v_factor = softmax.factors(
        scale, v_factor, q_scale_ptr, k_scale_ptr, v_scale_ptr, row, head, SCALE_STRIDES
    )
    lines = ((divided_before + tile) * H + head) * slot_lines + tl.arange(0, ROWS)
    lines_ptr = work.line_at(workspace_ptr, lines, MOST_PIECES, WIDTH)

    joined_top = softmax.sink_scores(sinks_ptr, heads, SINKS_STRIDE)
    joined_total = tl.full([ROWS], 1, tl.float32)
    joined = tl.zeros([ROWS, WIDTH], tl.float32)
    top = tl.full([ROWS], softmax.FLOOR, tl.float32)
    totals = tl.zeros([ROWS, KEYS], tl.float32)  # summed late: a row's keys lie in several warps
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    piece_end = tl.minimum(begin + span, end)
    for start in tl.range(begin, end, KEYS, num_stages=STAGES):
        k, v = softmax.load_tile(pool, table_ptr, head, start, low, length, CACHE, D, WIDTH, KEYS)
        scores = tl.dot(q, k.to(OPERAND).T, input_precision=PRECISION) * scale
        top, keep, weights = softmax.weigh(softmax.masked(scores, start, places, window), top)
        totals = totals * keep[:, None] + weights
        sums *= keep[:, None]
        sums = tl.dot(weights.to(OPERAND), v.to(OPERAND), sums, input_precision=PRECISION)

        if start + KEYS >= piece_end:
            total = tl.sum(totals, 1)
            if k.dtype.is_fp8():
                sums *= v_factor
            if parts == 1:
                joined_top, old, new = softmax.join(joined_top, top)
                joined_total = tl.fma(total, new, joined_total * old)
                joined = tl.fma(sums, new[:, None], joined * old[:, None])
            else:
                cells_ptr = lines_ptr + piece * (work.NOTES + WIDTH)
                work.fill_cells(cells_ptr, top, total, sums, real)
            top = tl.full([ROWS], softmax.FLOOR, tl.float32)
            totals = tl.zeros([ROWS, KEYS], tl.float32)
            sums = tl.zeros([ROWS, WIDTH], tl.float32)
            piece += 1
            piece_end = tl.minimum(piece_end + span, end)

    if parts == 1:
        out_ptrs = softmax.rows_at(out_ptr, tokens, heads, out_stride, OUT_STRIDES, WIDTH)
        tl.store(out_ptrs, joined * (1 / joined_total)[:, None], inside)
    elif part == 0:
        notes_ptr, in_slot = work.as_integers(lines_ptr), tl.arange(0, ROWS) < slot_lines
        tl.store(notes_ptr + work.PIECES, tl.where(real, pieces, 0), in_slot)
        tl.store(notes_ptr + work.TOKEN, tokens, real)
        tl.store(notes_ptr + work.HEAD, heads, real)
        tl.store(lines_ptr + work.SINK, softmax.sink_scores(sinks_ptr, heads, SINKS_STRIDE), real)
