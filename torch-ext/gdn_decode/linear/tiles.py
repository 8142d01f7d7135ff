"""Loads the operands of a product straight into the registers that tensor cores read.

Each warp multiplies its own columns: [rows, depth] of the weights by [depth, lanes] of x.

Folding. A product has at least 8 lanes. With fewer tokens, each token and each row of the weights
is cut into `fold` strands, which take the place of more tokens and more rows. Only the products
of matching strands count. So no lane idles, and a load covers `fold` times 64 adjacent bytes.

Order. A sum over columns may take them in any order, if both operands agree. So each thread loads
16 adjacent bytes, and `as_operand` calls them the columns that this thread is expected to hold.
Triton then has nothing to move. With other layouts it goes through shared memory: slower, as right.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Tile(NamedTuple):
    rows: int
    lanes: int
    fold: int
    warps: int
    depth: int
    run: int  # the weights in 16 bytes
    columns: int  # that a program takes in one step
    ahead: int  # steps
    looped: int  # steps, a multiple of `ahead`. The rest are unrolled.


@triton.jit
def places(HEIGHT: tl.constexpr, LOADED: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """(row or token, column) for one step of an operand, of which a thread loads LOADED at once.

    A line is what 4 threads load. Lines count 8 strands, then warps, further strands, and loads.
    """
    line = tl.arange(0, TILE.depth // (4 * LOADED) * HEIGHT * TILE.warps)[:, None]
    k = tl.arange(0, 4 * LOADED)[None, :]
    strand = line % 8 + line // (8 * TILE.warps) % (HEIGHT // 8) * 8
    warp, load = line // 8 % TILE.warps, line // (HEIGHT * TILE.warps)
    PARTS: tl.constexpr = TILE.run // LOADED  # 2 for the x that meets FP8 weights
    first = warp * TILE.depth * TILE.fold + load % PARTS * LOADED
    first += (load // PARTS * TILE.fold + strand % TILE.fold) * 4 * TILE.run
    if PARTS > 1:
        k = k // LOADED * TILE.run + k % LOADED
    return strand // TILE.fold, first + k


@triton.jit
def as_operand(
    lines: tl.tensor, HEIGHT: tl.constexpr, ADJACENT: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[warps, HEIGHT, depth], where a thread is expected to hold ADJACENT columns in a row."""
    WARPS: tl.constexpr = TILE.warps
    DEPTH: tl.constexpr = TILE.depth
    LOADED: tl.constexpr = lines.shape[1] // 4
    shape: tl.constexpr = (
        DEPTH // (4 * LOADED),
        HEIGHT // 8,
        WARPS,
        8,
        4,
        LOADED // ADJACENT,
        ADJACENT,
    )
    ordered = tl.permute(tl.reshape(lines, shape), (2, 1, 3, 0, 5, 4, 6))
    return tl.reshape(ordered, (WARPS, HEIGHT, DEPTH))


@triton.jit
def no_products(ROWS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    WARPS: tl.constexpr = TILE.warps
    LANES: tl.constexpr = TILE.lanes
    return tl.zeros((WARPS, ROWS, LANES), tl.float32)


@triton.jit
def widened(weights: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Exactly."""
    if weights.dtype.is_fp8() and tl.bfloat16 == DTYPE:  # Triton's own way is several times slower
        bits = weights.to(tl.float16).to(tl.float32).to(tl.uint32, bitcast=True)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return weights.to(DTYPE)


@triton.jit
def unfolded(products: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """[warps, rows, lanes] -> [tokens, rows of the weights]"""
    FOLD: tl.constexpr = TILE.fold
    WARPS: tl.constexpr = TILE.warps
    row, lane = tl.arange(0, TILE.rows)[None, :, None], tl.arange(0, TILE.lanes)[None, None, :]
    matching = tl.where(row % FOLD == lane % FOLD, products, 0.0)
    strands = tl.reshape(matching, (WARPS, TILE.rows // FOLD, FOLD, TILE.lanes // FOLD, FOLD))
    return tl.trans(tl.sum(tl.sum(tl.sum(strands, 4), 2), 0))


@triton.jit
def diagonal(products: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """[warps, lanes, lanes] of x by itself -> each token's sum of squares"""
    FOLD: tl.constexpr = TILE.fold
    lane = tl.arange(0, TILE.lanes)
    own = tl.sum(tl.where(lane[None, :, None] == lane[None, None, :], products, 0.0), 1)
    return tl.sum(tl.sum(tl.reshape(own, (own.shape[0], TILE.lanes // FOLD, FOLD)), 2), 0)
