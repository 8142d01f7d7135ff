"""Rewrites a checkpoint, in Triton: with its ring (rings.py) folded in, or as it is.

Source and target may be the same, in either layout (halves.py).
"""

import triton
import triton.language as tl

from .entries import exact_dot
from .halves import store_split


@triton.jit
def folded(
    checkpoint: tl.tensor,
    deltas: tl.tensor,
    keys: tl.tensor,
    weights: tl.tuple,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A tile of G S0 + sum_j w_j d_j k_j^T. `weights` are `relative` ones."""
    G, w, largest = weights
    recent = exact_dot(tl.trans(deltas), w * keys.to(tl.float32), PRECISION)
    return tl.fma(G, checkpoint.to(tl.float32), largest * recent)


@triton.jit
def relative(weights: tl.tuple) -> tl.tuple:
    """(G, w / largest, largest), so that fp16 can hold w_j k_j."""
    G, w = weights
    largest = tl.max(w)
    return G, w / largest, largest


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
        mask = (rows < V) & (columns < K)
        tile = tl.load(source_ptr + rows * K + columns, mask)
        if TO_SPLIT:
            tl.debug_barrier()  # a thread's halves land on other threads' values
            halves_ptr = target_ptr.to(tl.pointer_type(tl.int16)) + rows * 2 * K
            store_split(halves_ptr, mask, columns, K, tile)
        else:
            tl.store(target_ptr + rows * K + columns, tile, mask)
