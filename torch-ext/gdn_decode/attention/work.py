"""Which program takes which keys. A CUDA graph fixes the grid, so each program works that out.

A *tile* is ROWS of a request's (query, head) pairs under one KV head. A request's keys are cut into
*pieces* by its own sizes alone, and pieces are always joined in order. So the batch may decide who
joins them, and change no bit: one program in its registers, or the merging kernel from scratch.
"""

import triton
import triton.language as tl

from ..bounds import within

SHORTEST_PIECE = tl.constexpr(32)
SLOTS = tl.constexpr(128)  # the most tiles whose pieces go through scratch

# Scratch, in words: the number of lines in use, then one line for each row of a slot. A line has a
# cell for each piece: these notes, and its sums. The last four are filled in the first cell only.
NOTES = tl.constexpr(8)
TOP, TOTAL, SINK, TOKEN, HEAD, PIECES = map(tl.constexpr, range(6))


@triton.jit
def line_at(
    workspace_ptr: tl.tensor, line: tl.tensor, MOST_PIECES: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return workspace_ptr + NOTES + line * (MOST_PIECES * (NOTES + WIDTH))


@triton.jit
def as_integers(words_ptr: tl.tensor) -> tl.tensor:
    return words_ptr.to(tl.pointer_type(tl.int32))


@triton.jit
def fill_cells(
    cells_ptr: tl.tensor, top: tl.tensor, total: tl.tensor, sums: tl.tensor, real: tl.tensor
) -> None:
    """One for each `real` row of a tile."""
    sums_ptr = cells_ptr[:, None] + NOTES + tl.arange(0, sums.shape[1])[None, :]
    # Otherwise the keys that stream through L2 would push these out.
    tl.store(cells_ptr + TOP, top, real, eviction_policy="evict_last")
    tl.store(cells_ptr + TOTAL, total, real, eviction_policy="evict_last")
    tl.store(sums_ptr, sums, real[:, None], eviction_policy="evict_last")


@triton.jit
def quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x // y for x below 2^20, in a tenth of the instructions."""
    return ((x + 0.5) / y).to(tl.int32)


@triton.jit
def sizes_of(rows: tl.tensor, batch: tl.tuple) -> tl.tuple:
    """First token, number of queries and length, cut to the tensors. Past the batch, all are 0."""
    starts_ptr, starts_stride, lengths_ptr, lengths_stride, B, T, most_keys = batch
    first = within(tl.load(starts_ptr + rows * starts_stride, rows < B, other=0), 0, T)
    end = within(tl.load(starts_ptr + (rows + 1) * starts_stride, rows < B, other=0), first, T)
    length = tl.load(lengths_ptr + rows * lengths_stride, rows < B, other=0)
    return first, end - first, within(length, 0, most_keys)


@triton.jit
def _demand(sizes: tl.tuple, rules: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """Each request's tiles under a KV head, its keys, and whether scratch has lines for it."""
    window, most_queries, promised_queries, _ = rules
    _, queries, length = sizes
    tiles = tl.where(queries <= most_queries, tl.cdiv(queries * TILE[1], TILE[0]), 0)
    keys = tl.minimum(length, window + queries - 1).to(tl.float32)
    return tiles, keys, queries <= promised_queries


@triton.jit
def _parts(keys: tl.tensor, fits: tl.tensor, limits: tl.tuple, rules: tl.tuple) -> tl.tensor:
    """Among how many programs each tile is divided."""
    whole, share = limits
    parts = tl.ceil(keys / tl.maximum(share, SHORTEST_PIECE)).to(tl.int32)
    return tl.where(fits & (keys > whole), tl.minimum(parts, rules[3]), 1)


@triton.jit
def assign(
    item: tl.tensor,
    batch: tl.tuple,
    rules: tl.tuple,
    programs: tl.tensor,
    H: tl.constexpr,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
    ONE_SCAN: tl.constexpr,
) -> tl.tuple:
    """Share the batch's keys out among about `programs` programs. `item` counts those of a KV head.

    Returns the item's request (at least B if there is none), that request's sizes, the item's
    place in it, its parts, the divided tiles before it and in all, and a number of items that
    holds all divided tiles.
    """
    end, lanes = SCAN if ONE_SCAN else batch[4], tl.arange(0, SCAN)
    work = tl.zeros([SCAN], tl.float32)
    for first in range(0, end, SCAN):
        tiles, keys, fits = _demand(sizes_of(first + lanes, batch), rules, TILE)
        work += tiles * keys
    total = tl.sum(work) * (H * 1.001)  # the margin keeps rounding from breaking a bound
    limits = total / SLOTS, total / programs
    long = total / (4 * SLOTS)  # such requests start first, so that none of them ends alone

    early, divided = tl.zeros([SCAN], tl.int32), tl.zeros([SCAN], tl.int32)
    for first in range(0, end, SCAN):
        tiles, keys, fits = _demand(sizes_of(first + lanes, batch), rules, TILE)
        parts = _parts(keys, fits, limits, rules)
        early += tl.where(keys > long, tiles * parts, 0)
        divided += tl.where(parts > 1, tiles, 0)
    early_items = tl.sum(early)
    is_early = item < early_items
    item -= tl.where(is_early, 0, early_items)

    row, divided_before = 0, 0
    for first in range(0, end, SCAN):
        tiles, keys, fits = _demand(sizes_of(first + lanes, batch), rules, TILE)
        parts = _parts(keys, fits, limits, rules)
        items = tl.where((keys > long).to(tl.int32) == is_early.to(tl.int32), tiles * parts, 0)
        passed = tl.cumsum(items, 0) <= tl.where(row == first, item, -1)
        row += tl.sum(passed.to(tl.int32))
        item -= tl.sum(tl.where(passed, items, 0))
        divided_before += tl.sum(tl.where(passed & (parts > 1), tiles, 0))
    sizes = sizes_of(row, batch)
    _, own_keys, own_fits = _demand(sizes, rules, TILE)
    own_parts = _parts(own_keys, own_fits, limits, rules)
    return row, sizes, item, own_parts, divided_before, tl.sum(divided), early_items


@triton.jit
def fill_unused(
    columns_ptr: tl.tensor,
    inside: tl.tensor,
    value: tl.tensor,
    tokens: tl.tuple,
    token_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
) -> None:
    """The rows of `out` that no request has. `tokens` are (all, the first used one, those used)."""
    T, first_used, used = tokens
    for pair in range(tl.program_id(0), (T - used) * HEADS, tl.num_programs(0)):
        token, head = pair // HEADS, pair % HEADS
        token += tl.where(token < first_used, 0, used)
        offset = token.to(tl.int64) * token_stride + tl.cast(head, tl.int64) * HEAD_STRIDE
        tl.store(columns_ptr + offset, value, inside)
