"""The softmax over keys that arrive a tile at a time, which all three kernels share.

For each of a program's rows (one query in one head) it keeps `top`, the largest score so far,
`total`, the sum of 2^(score - top), and `sums`, the values with those weights.
"""

import triton
import triton.language as tl

from ..arithmetic import LOG2_E
from ..bounds import is_below

FLOOR = tl.constexpr(-1e30)  # stands for minus infinity in `top`, where that would give NaN


@triton.jit
def rows_at(
    base_ptr: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    token_stride: tl.tensor,
    STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[rows, WIDTH] pointers into q or out."""
    offsets = tokens.to(tl.int64) * token_stride + heads.to(tl.int64) * STRIDES[0]
    return base_ptr + offsets[:, None] + tl.arange(0, WIDTH).to(tl.int64)[None, :] * STRIDES[1]


@triton.jit
def factors(
    scale: tl.tensor,
    v_factor: tl.tensor,
    q_scale_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    STRIDES: tl.constexpr,
) -> tl.tuple:
    """For a request's scores, as powers of 2, and for its values."""
    scale *= LOG2_E
    if q_scale_ptr is not None:
        scale *= tl.load(q_scale_ptr + row * STRIDES[0] + head * STRIDES[1]).to(tl.float32)
    if k_scale_ptr is not None:
        scale *= tl.load(k_scale_ptr + row * STRIDES[2] + head * STRIDES[3]).to(tl.float32)
    if v_scale_ptr is not None:
        v_factor *= tl.load(v_scale_ptr + row * STRIDES[4] + head * STRIDES[5]).to(tl.float32)
    return scale, v_factor


@triton.jit
def sink_scores(sinks_ptr: tl.tensor, heads: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """A softmax starts as one key with this score and a value of zero."""
    top = tl.full(heads.shape, FLOOR, tl.float32)
    if sinks_ptr is not None:
        top = tl.maximum(tl.load(sinks_ptr + heads * STRIDE).to(tl.float32) * LOG2_E, top)
    return top


@triton.jit
def _cached(
    cache_ptr: tl.tensor,
    head: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    CACHE: tl.constexpr,
    AT: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    # Where a tile lies in one block, the first part is a scalar and the second a constant.
    cache_ptr += head.to(tl.int64) * CACHE[AT + 2] + blocks * CACHE[AT] + places * CACHE[AT + 1]
    columns = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    offsets = tl.arange(0, live.shape[0]).to(tl.int64)[:, None] * CACHE[AT + 1]
    mask = live[:, None] if D == WIDTH else live[:, None] & (columns < D)
    return tl.load(cache_ptr + (offsets + columns * CACHE[AT + 3]), mask, other=0.0)


@triton.jit
def load_tile(
    pool: tl.tuple,
    table_ptr: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    CACHE: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """K and V at KEYS positions from `start`, a multiple of KEYS.

    CACHE is the block size N, the table's stride, and the four strides of K and of V.
    Outside `low` to `high` they are zero and are not read: a stale NaN would survive a weight of 0.
    So are those in a block that the pool lacks.
    """
    N: tl.constexpr = CACHE[0]
    k_ptr, v_ptr, pool_size = pool
    keys = start + tl.arange(0, KEYS)
    live = is_below(keys - low, high - low)
    if N % KEYS == 0:
        first = tl.cast(start, tl.uint32)
        blocks, places = tl.load(table_ptr + first // N * CACHE[1]), first % N
        exists = (blocks >= 0) & (blocks < pool_size)
        # Two forms of one mask. On an H200, each costs up to 4% in the other's case.
        if k_ptr.dtype.element_ty.is_fp8():
            live = is_below(keys - low, tl.where(exists, high - low, 0))
        else:
            live &= tl.where(exists, True, False)  # the interpreter cannot broadcast a comparison
    else:
        unsigned = keys.to(tl.uint32)  # which divide faster
        blocks = tl.load(table_ptr + unsigned // N * CACHE[1], live, other=-1)
        live, blocks = (blocks >= 0) & (blocks < pool_size), blocks[:, None]
        places = ((unsigned % N).to(tl.int32) - tl.arange(0, KEYS))[:, None]
    blocks, places = blocks.to(tl.int64), places.to(tl.int64)
    k = _cached(k_ptr, head, blocks, places, live, CACHE, 2, D, WIDTH)
    v = _cached(v_ptr, head, blocks, places, live, CACHE, 6, D, WIDTH)
    return k, v


@triton.jit
def masked(scores: tl.tensor, start: tl.tensor, places: tl.tensor, window: tl.tensor) -> tl.tensor:
    """Each row sees `window` keys, up to its own place."""
    behind = places[:, None] - (start + tl.arange(0, scores.shape[1]))[None, :]
    return tl.where(is_below(behind, window), scores, -float("inf"))


@triton.jit
def weigh(scores: tl.tensor, top: tl.tensor) -> tl.tuple:
    """The new top, the factor for what was summed under the old one, and the weights."""
    higher = tl.maximum(top, tl.max(scores, 1))
    return higher, tl.exp2(top - higher), tl.exp2(scores - higher[:, None])


@triton.jit
def join(top: tl.tensor, other_top: tl.tensor) -> tl.tuple:
    """The top over two sets of keys, and the factors for what was summed under each one's own."""
    higher = tl.maximum(top, other_top)
    return higher, tl.exp2(top - higher), tl.exp2(other_top - higher)
