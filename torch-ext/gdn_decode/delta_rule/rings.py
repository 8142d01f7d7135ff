"""The rings of deferred writes, in Triton. Entries are loaded newest first."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # whose bf16 products are wrong


@triton.jit
def load_entries(
    ring_ptr: tl.tensor,
    position: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    """[RING, columns] of a ring of [L, WIDTH] that holds `position` entries; zero past them."""
    entries = position - 1 - tl.arange(0, RING)[:, None]
    mask = (entries >= 0) & (columns < WIDTH)
    return tl.load(ring_ptr + entries * WIDTH + columns, mask, other=0.0)


@triton.jit
def load_decays(ring_ptr: tl.tensor, position: tl.tensor, RING: tl.constexpr) -> tl.tuple:
    """Each entry's own log decay, and that of the entry after it."""
    entries = position - 1 - tl.arange(0, RING)
    own = tl.load(ring_ptr + entries, entries >= 0, other=0.0)
    has_next = (entries >= 0) & (entries + 1 < position)
    return own, tl.load(ring_ptr + entries + 1, has_next, other=0.0)


@triton.jit
def weights(decays: tl.tuple) -> tl.tuple:
    """(G, w [RING, 1]): how far the checkpoint and each entry have decayed.

    No sum is a difference of sums, which would cancel after a fast decay.
    """
    own, following = decays
    return tl.exp(tl.sum(own)), tl.exp(tl.cumsum(following, 0))[:, None]


@triton.jit
def _fp16_parts(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def exact_dot(x: tl.tensor, y: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """A matrix product that adds no rounding to speak of. PRECISION is the GPU's way for fp32."""
    if x.dtype == tl.float16 and y.dtype == tl.float32:
        high, low = _fp16_parts(y)
        product = tl.dot(x, high, tl.dot(x, low))
    elif x.dtype == tl.float32 and y.dtype == tl.float16:
        high, low = _fp16_parts(x)
        product = tl.dot(high, y, tl.dot(low, y))
    elif x.dtype == tl.float32 or y.dtype == tl.float32 or _INTERPRETED:
        product = tl.dot(x.to(tl.float32), y.to(tl.float32), input_precision=PRECISION)
    else:
        product = tl.dot(x, y)
    return product


@triton.jit
def append_key_and_decay(
    rings: tl.tuple,
    position: tl.tensor,
    writes: tl.tuple,
    k: tl.tuple,
    k_factor: tl.tensor,
    g: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Others read only the entries before `position`, so no other program can see this write."""
    _, k_ring_ptr, g_ring_ptr = rings
    _, writes_key, writes_decay = writes
    CHUNK: tl.constexpr = k[0].shape[0]
    if writes_key:
        for i in tl.static_range(len(k)):
            columns = i * CHUNK + tl.arange(0, CHUNK)
            tl.store(
                k_ring_ptr + position * K + columns, k[i].to(tl.float32) * k_factor, columns < K
            )
    tl.store(g_ring_ptr + position, g, writes_decay)
