"""A true state's products with a few columns, on tensor cores, in Triton. It is never formed.

A token has two columns, for its k and then its q.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..delta_rule.schedule import Shape
from ..schedule import Gpu, padded
from .checkpoint import folded, relative
from .entries import load_decays, load_entries, scaled_weights, wide_dot
from .halves import joined, store_split
from .schedule import Schedule


def product_arguments(
    gpu: Gpu, schedule: Schedule, shape: Shape, qkv: Tensor, half_reads: bool
) -> dict[str, Any]:
    """Those of a kernel that calls `products`."""
    K, V = padded(shape.K), padded(shape.V)
    return dict(
        HALF_READS=bool(half_reads),
        PADDED_K=K,
        PADDED_V=V,
        CHUNK=min(schedule.columns, K),
        PLAIN_CHUNK=min(schedule.columns * (2 if half_reads else 1), K),
        # Larger tiles than a 16-bit Qwen's would not fit in shared memory several times.
        STAGES=schedule.stages if shape.V * qkv.itemsize <= 256 else 1,
        PRECISION=gpu.fp32_products,
        DEPENDENT_LAUNCH=schedule.dependent_launch,
    )


@triton.jit
def products(
    pointers: tl.tuple,
    real: tl.tensor,
    count: tl.tensor,
    circle: tl.tuple,
    FOLD: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPLIT: tl.constexpr,
    RING: tl.constexpr,
    PADDED_V: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Of the raw columns with the true state, and with each other. The same pass may fold."""
    state_ptr, d_ring_ptr, k_ring_ptr, g_ring_ptr, columns_ptr = pointers
    decays = load_decays(g_ring_ptr, count, RING, circle)
    deltas = load_entries(d_ring_ptr, count, tl.arange(0, PADDED_V)[None, :], V, RING, circle)
    COLUMNS: tl.constexpr = real.shape[0]
    rows = tl.arange(0, PADDED_V)[:, None]
    if SPLIT:
        row_ptr = state_ptr.to(tl.pointer_type(tl.int16)) + rows * 2 * K
    else:
        row_ptr = state_ptr + rows * K
    old = tl.zeros((PADDED_V, COLUMNS), tl.float32)
    overlaps = tl.zeros((RING, COLUMNS), tl.float32)
    gram = tl.zeros((COLUMNS, COLUMNS), tl.float32)
    if FOLD:
        weights = relative(scaled_weights(decays, count))
    for first in tl.range(0, K, CHUNK, num_stages=STAGES):
        lanes = first + tl.arange(0, CHUNK)[None, :]
        mask = (rows < V) & (lanes < K)
        tile = tl.load(row_ptr + lanes, mask, other=0)
        if SPLIT and FOLD:
            low = tl.load(row_ptr + K + lanes, mask, other=0)
        x = tl.load(columns_ptr + lanes, real & (lanes < K), other=0.0)
        keys = load_entries(k_ring_ptr, count, lanes, K, RING, circle)
        gram = wide_dot(x, tl.trans(x), gram, PRECISION)
        overlaps = wide_dot(keys, tl.trans(x), overlaps, PRECISION)
        numbers = tile.to(tl.bfloat16, bitcast=True) if SPLIT else tile
        old = wide_dot(numbers, tl.trans(x), old, PRECISION)
        if FOLD:
            state = folded(joined(tile, low) if SPLIT else tile, deltas, keys, weights, PRECISION)
            if SPLIT:
                store_split(row_ptr, mask, lanes, K, state)
            else:
                tl.store(row_ptr + lanes, state, mask)
    G, w = scaled_weights(decays, count)
    return wide_dot(tl.trans(deltas), w * overlaps, G * old, PRECISION), gram


@triton.jit
def pairs(x: tl.tensor) -> tl.tuple:
    """[rows, columns] -> (those of k, those of q)"""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
