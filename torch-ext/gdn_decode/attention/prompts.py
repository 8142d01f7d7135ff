"""Requests with many queries: arithmetic is the limit, so a program takes a large tile whole."""

import triton
import triton.language as tl

from ..overlap import await_previous_kernel
from . import softmax, work
from .decode import COUNTS, TABLES


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=TABLES)
def gdn_decode_attention_prompts_kernel(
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
    SCAN: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out = softmax([sink, scale q K^T]) [0, V], for requests of over `most_queries` queries.

    q, out: [T, H GROUP, D]. K, V: [blocks, N, H, D]. A program takes ROWS (query, head) pairs.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    head, item = tl.program_id(0) % H, tl.program_id(0) // H
    batch = cu_seqlens_q_ptr, starts_stride, seq_lens_ptr, lengths_stride, B, T, most_keys
    row, first = 0, 0
    while (row == first) & (first < B):
        _, counts, _ = work.sizes_of(first + tl.arange(0, SCAN), batch)
        items = tl.where(counts > most_queries, tl.cdiv(counts * GROUP, ROWS), 0)
        passed = tl.cumsum(items, 0) <= item
        row += tl.sum(passed.to(tl.int32))
        item -= tl.sum(tl.where(passed, items, 0))
        first += SCAN
    if row >= B:
        return

    first_token, queries, length = work.sizes_of(row, batch)
    first_pair = (tl.cdiv(queries * GROUP, ROWS) - 1 - item) * ROWS  # the longest start first
    pairs = first_pair + tl.arange(0, ROWS)
    tokens, heads = first_token + pairs // GROUP, head * GROUP + pairs % GROUP
    places = length - queries + pairs // GROUP
    inside = (pairs < queries * GROUP)[:, None] & (tl.arange(0, WIDTH) < D)[None, :]
    q_ptrs = softmax.rows_at(q_ptr, tokens, heads, q_stride, Q_STRIDES, WIDTH)
    q = tl.load(q_ptrs, inside, other=0.0).to(OPERAND)
    scale, v_factor = softmax.factors(
        scale, v_factor, q_scale_ptr, k_scale_ptr, v_scale_ptr, row, head, SCALE_STRIDES
    )

    first_place = length - queries + first_pair // GROUP
    low = tl.maximum(first_place + 1 - window, 0)
    high = tl.minimum(length - queries + (first_pair + ROWS - 1) // GROUP + 1, length)
    pool = k_cache_ptr, v_cache_ptr, pool_size
    table_ptr = block_table_ptr + tl.cast(row, tl.int64) * table_stride
    top = softmax.sink_scores(sinks_ptr, heads, SINKS_STRIDE)
    total = tl.full([ROWS], 1, tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in tl.range(low // KEYS * KEYS, high, KEYS, num_stages=STAGES):
        k, v = softmax.load_tile(pool, table_ptr, head, start, low, high, CACHE, D, WIDTH, KEYS)
        scores = tl.dot(q, k.to(OPERAND).T, input_precision=PRECISION) * scale
        if (start + KEYS > first_place + 1) | (start < high - window):
            scores = softmax.masked(scores, start, places, window)
        top, keep, weights = softmax.weigh(scores, top)
        total = total * keep + tl.sum(weights, 1)
        sums *= keep[:, None]
        sums = tl.dot(weights.to(OPERAND), v.to(OPERAND), sums, input_precision=PRECISION)

    out_ptrs = softmax.rows_at(out_ptr, tokens, heads, out_stride, OUT_STRIDES, WIDTH)
    tl.store(out_ptrs, sums * (v_factor / total)[:, None], inside)
