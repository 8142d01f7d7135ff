"""Rewrites one head's checkpoint, in Triton: with its ring (rings.py) folded in, or as it is.

Source and destination may be the same, in either layout (halves.py).
"""

import triton
import triton.language as tl

from .halves import load_joined, store_split
from .rings import load_decays, load_entries, scaled_weights, wide_dot


@triton.jit
def _load(
    ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    if SPLIT:
        tile = load_joined(ptr.to(tl.pointer_type(tl.int16)) + rows * 2 * K, rows < V, columns, K)
    else:
        tile = tl.load(ptr + rows * K + columns, (rows < V) & (columns < K), other=0.0)
    return tile


@triton.jit
def _store(
    ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    if SPLIT:
        store_split(ptr.to(tl.pointer_type(tl.int16)) + rows * 2 * K, rows < V, columns, K, tile)
    else:
        tl.store(ptr + rows * K + columns, tile, (rows < V) & (columns < K))


@triton.jit
def copy_head(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    TO_SPLIT: tl.constexpr,
    PADDED_K: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """From the ordinary layout."""
    columns = tl.arange(0, PADDED_K)[None, :]
    for first in range(0, V, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        tile = _load(source_ptr, rows, columns, K, V, False)
        tl.debug_barrier()  # a thread's halves land on other threads' values
        _store(target_ptr, rows, columns, tile, K, V, TO_SPLIT)


@triton.jit
def fold_head(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    rings: tl.tuple,
    count: tl.tensor,
    circle: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    FROM_SPLIT: tl.constexpr,
    TO_SPLIT: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """target = G source + sum_j w_j d_j k_j^T"""
    d_ring_ptr, k_ring_ptr, g_ring_ptr = rings
    columns = tl.arange(0, PADDED_K)[None, :]
    decays = load_decays(g_ring_ptr, count, RING, circle)
    keys = load_entries(k_ring_ptr, count, columns, K, RING, circle)
    G, w = scaled_weights(decays)
    for first in range(0, V, ROWS):
        rows = first + tl.arange(0, ROWS)
        deltas = load_entries(d_ring_ptr, count, rows[None, :], V, RING, circle)
        checkpoint = _load(source_ptr, rows[:, None], columns, K, V, FROM_SPLIT)
        tl.debug_barrier()  # a thread's values land on other threads' halves
        recent = tl.zeros((ROWS, PADDED_K), tl.float32)
        recent = wide_dot(tl.trans(w * deltas.to(tl.float32)), keys, recent, PRECISION)
        state = tl.fma(G, checkpoint.to(tl.float32), recent)
        _store(target_ptr, rows[:, None], columns, state, K, V, TO_SPLIT)
