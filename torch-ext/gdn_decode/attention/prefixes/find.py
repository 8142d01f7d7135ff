"""The first launch: each request picks the prefix that it would like to share."""

import triton
import triton.language as tl

from ...overlap import await_previous_kernel
from .. import work
from ..decode import TABLES
from . import scratch


@triton.jit
def _blocks_to_share(rows: tl.tensor, batch: tl.tuple, N: tl.constexpr) -> tl.tensor:
    """Those that all of a request's queries see whole."""
    _, queries, length = work.sizes_of(rows, batch)
    may_share = (queries > 0) & (queries <= scratch.MOST_QUERIES)
    return tl.where(may_share, tl.maximum(length - queries, 0) // N, 0)


@triton.jit(
    do_not_specialize=("B", "T", "most_keys", "table_stride", "starts_stride", "lengths_stride"),
    do_not_specialize_on_alignment=TABLES,
)
def gdn_decode_prefixes_find_kernel(
    block_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    cu_seqlens_q_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    most_keys: tl.tensor,
    table_stride: tl.tensor,
    starts_stride: tl.tensor,
    lengths_stride: tl.tensor,
    CACHE: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """depth = argmax_d d (the number of other requests whose first d blocks are this one's).

    block_table: [B, width]. So one that leaves a long prefix early does not shorten it for all.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    row, rows = tl.program_id(0), tl.arange(0, LANES)
    batch = cu_seqlens_q_ptr, starts_stride, seq_lens_ptr, lengths_stride, B, T, most_keys
    own_blocks = _blocks_to_share(row, batch, CACHE[0])
    blocks = tl.minimum(_blocks_to_share(rows, batch, CACHE[0]), own_blocks)
    own_ptr = block_table_ptr + tl.cast(row, tl.int64) * table_stride
    others_ptr = block_table_ptr + rows.to(tl.int64)[:, None] * table_stride

    common = tl.zeros([LANES], tl.int32)  # blocks that each has in common with this request
    first, still_alike, most_saved, depth = 0, 2, 0, 0
    while still_alike > 1:
        columns = first + tl.arange(0, COLUMNS)
        own = tl.load(own_ptr + columns * CACHE[1], columns < own_blocks, other=0)
        is_alike = common == first
        wanted = columns[None, :] < tl.where(is_alike, blocks, 0)[:, None]
        others = tl.load(others_ptr + columns[None, :] * CACHE[1], wanted, other=0)
        first += COLUMNS
        differs_at = tl.where(wanted & (others == own[None, :]), first, columns[None, :])
        common = tl.where(is_alike, tl.min(differs_at, 1), common)
        still_alike = tl.sum((common == first).to(tl.int32))

        saved = (tl.sum((common[:, None] > columns[None, :]).to(tl.int32), 0) - 1) * (columns + 1)
        best = tl.max(saved)
        depth = tl.where(best > most_saved, tl.max(tl.where(saved == best, columns + 1, 0)), depth)
        most_saved = tl.maximum(best, most_saved)

    leader = tl.min(tl.where(common >= depth, rows, LANES))
    scratch.write(workspace_ptr, scratch.LEADER, row, leader)
    scratch.write(workspace_ptr, scratch.DEPTH, row, depth)
